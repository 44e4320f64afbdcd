"""The rule that a target's no-data pixels are not scored, under whatever name it ends up."""

from srforge.config.source import dotted
from srforge.data.colours import IGNORED
from srforge.dataset.base import pipelines, specs_of
from srforge.errors import BadValueError
from srforge.experiment.build.parts import Split
from srforge.metrics import Metric, traits_of
from srforge.transform.lineage import Lineage, links_of


def refuse_unmasked(metric: Metric, split: Split) -> None:
    """Refuse a metric that could leave out a target's no-data pixels, but would score them."""
    reads = metric.binding.fields()
    if not {"y", "y_mask"} <= reads.keys():
        return
    target, mask = reads["y"], reads["y_mask"]
    for dataset, before in pipelines(split.dataset):
        specs, steps = specs_of(dataset), [*before, *split.postprocessing]
        gaps = [f for f in Lineage.of(target, steps).ancestors if f in specs and specs[f].nodata]
        ignores = traits_of(metric).ignore == IGNORED  # As which labels in colour have their gaps.
        needed = {f"{field}_mask" for field in gaps if not (ignores and specs[field].colours)}
        if not needed or needed & Lineage.of(mask, steps).ancestors:
            continue
        # A mask that a transform makes may well be derived from the no-data one; a file's is not.
        if mask in specs or "y_mask" not in metric.binding.calls[0].inputs:
            made = [link.result for link in links_of(steps)]
            names = [f"{target}_mask", *reversed(made), *sorted(needed)]
            right = next(name for name in names if Lineage.of(name, steps).source in needed)
            other = f" To use {mask} as well, call that field {right}: the two are then joined."
            raise BadValueError(
                f"{target!r} has no-data pixels in {dotted(split.path)}, which would be scored as "
                f"zeros. Add y_mask: {right} to these inputs.{other * (mask in specs)}"
            ).at(metric, "io.inputs")
