"""The rule that a target's no-data pixels are not scored, under whatever name it ends up."""

from collections.abc import Iterable
from typing import Any

from srforge.config.source import KeyPath, dotted
from srforge.dataset import Dataset
from srforge.dataset.base import View
from srforge.errors import BadValueError
from srforge.experiment.assembly import TRAINING, Experiment
from srforge.metrics import Metric
from srforge.transform import CopyFields, DataTransform, RenameFields, SelectBands

Masks = dict[str, str]
"""For each field with no-data, the field that says where."""


def refuse_unmasked(metric: Metric, experiment: Experiment, path: KeyPath) -> None:
    """Refuse a metric that could leave out a target's no-data pixels, but would score them."""
    dataset, reads = experiment.dataset(path), metric.binding.fields()
    trains = path == TRAINING
    after = experiment.postprocessors()[not trains] if experiment.has_trainer else ()
    masks = _followed(_masks_of(dataset), after)
    target, mask = reads.get("y"), reads.get("y_mask")
    if mask is None or target not in masks or mask == masks[target]:
        return
    from_files = mask in dataset.scaling()
    # A mask that a transform makes may well be derived from the no-data one; a file's cannot be.
    if from_files or "y_mask" not in metric.binding.calls[0].inputs:
        other = f" To use {mask} as well, call that field {masks[target]}: the two are then joined."
        raise BadValueError(
            f"{target!r} has no-data pixels in {dotted(path)}, which would be scored as zeros. "
            f"Add y_mask: {masks[target]} to these inputs.{other * from_files}"
        ).at(metric, "io.inputs")


def _masks_of(dataset: Any) -> Masks:
    if not isinstance(dataset, Dataset):
        return {}
    if isinstance(dataset, View):
        masks = {f: mask for each in dataset.datasets for f, mask in _masks_of(each).items()}
    else:
        masks = {field: f"{field}_mask" for field in dataset.masked_fields()}
    return _followed(masks, dataset.transforms)


def _followed(masks: Masks, steps: Iterable[Any]) -> Masks:
    """The fields with no-data once the steps have renamed, copied and converted them."""
    for step in steps:
        if isinstance(step, RenameFields):
            new = step.mapping
            masks = {new.get(f, f): new.get(mask, mask) for f, mask in masks.items()}
        elif isinstance(step, CopyFields):
            masks = masks | {new: masks[old] for old, new in step.mapping.items() if old in masks}
        elif isinstance(step, SelectBands) and step.field in masks:
            follows = masks[step.field] == f"{step.field}_mask"
            masks = masks | {step.output: f"{step.output}_mask" if follows else masks[step.field]}
        elif isinstance(step, DataTransform):
            for call in step.binding.calls:
                if read := [f for f in step.binding.fields(call).values() if f in masks]:
                    masks = masks | dict.fromkeys(call.outputs, masks[read[0]])
    return masks
