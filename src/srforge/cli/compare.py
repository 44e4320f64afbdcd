"""`srforge test` and `srforge sweep`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from srforge.cli.arguments import Count, Overrides, Whole, Words, named_classes, named_groups
from srforge.cli.score import PRINTED, Output, named_metrics
from srforge.errors import BadValueError
from srforge.progress import progress_bar

if TYPE_CHECKING:
    from srforge.evaluation import Evaluation

Repeated = Annotated[tuple[str, ...], Parameter(consume_multiple=False, json_list=False)]

_RUN_FILES = "config.yaml", "summary.json", "*.safetensors", "*.pth"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Table:
    """What the table holds.

    Attributes:
        on: A set to test on: NAME=HR_FOLDER or NAME=HR_FOLDER,LR_FOLDER. Repeatable. Without it,
            the runs' own test sets.
        protocol: As in score. With --on it is rgb by default; without, the runs' own metrics.
        scale: The factor of enlargement, if no method states it.
        metrics: As in score: names such as PSNR L1, nodes in YAML, or a YAML file.
        norm: As in score: a baseline's PSNR on each image.
        classes: As in score: for the protocol classes, their number or their names.
        ignore: As in score: for the protocol classes, a label to leave out.
        groups: As in score: also give figures for these groups of images.
        max_value: The stored integer that is scored as 1 in the sets of --on.
        costs: Add each network's parameters, FLOPs and time.
        details: Also print each set's images, bands and differences.
    """

    on: Repeated = ()
    protocol: str | None = None
    scale: Whole = None
    metrics: Words = None
    norm: Path | None = None
    classes: Words = None
    ignore: Whole = None
    groups: Words = None
    max_value: Whole = None
    costs: bool = False
    details: bool = False

    def options(self, output: Output, inputs: list[Path]) -> dict[str, Any]:
        """Those of `experiment.compare`, once `output` is known to spare all inputs."""
        criterion = named_metrics(self.metrics, output, [*inputs, *filter(None, [self.norm])])
        on: dict[str, list[str]] = {}
        for each in self.on:
            name, equals, folders = each.partition("=")
            if not equals or name in on:
                raise BadValueError(
                    f"--on {each} needs a name of its own. Write --on NAME=HR_FOLDER, or "
                    "--on NAME=HR_FOLDER,LR_FOLDER."
                )
            on[name] = [folders] if _exists(folders) else folders.split(",")
        plain = {k: vars(self)[k] for k in ("protocol", "scale", "norm", "max_value", "costs")}
        plain |= {"classes": named_classes(self.classes), "ignore": self.ignore}
        return plain | {"on": on, "metrics": criterion, "groups": named_groups(self.groups)}

    def deliver(self, scored: list["Evaluation"], output: Output, title: str) -> None:
        from srforge.evaluation.report.tables import is_comparison

        paper = is_comparison(scored) or self.costs
        output.deliver(scored, title, per_image=self.details or not paper, paper=paper)


_PLAIN = Table()


def test(
    *methods: Annotated[str, Parameter(name="METHOD")],
    table: Table = _PLAIN,
    output: Output = PRINTED,
    device: str | None = None,
    trust: bool = False,
) -> None:
    """Score runs, model files, checkpoints and bicubic on test sets, in one table.

    Args:
        methods: Run folders, model files, checkpoints that spandrel knows, or the word bicubic.
            KEY=VALUE changes the config of each run, as dataset.test.params.folders.hr=Set14 does.
        device: cpu, cuda, cuda:1, ... By default that of the first run's config, or a GPU if any.
        trust: Let configs and model files read the environment, use the network, and import and
            run any code.
    """
    from dataclasses import replace

    from srforge import distributed, experiment
    from srforge.evaluation.names import short_path
    from srforge.evaluation.results import MODEL

    # The folders of a sweep have = in their names too.
    overrides = [m for m in methods[1:] if re.match(r"[^/\\=]*=", m) and not _exists(m)]
    named = [*methods[:1], *(each for each in methods[1:] if each not in overrides)]
    paths = [Path(each).expanduser() for each in named]
    folders = {path if path.is_dir() else path.parent for path in paths}
    kept = [file for folder in folders for pattern in _RUN_FILES for file in folder.glob(pattern)]
    options, alone = table.options(output, [*paths, *kept]), len(named) == 1 and not table.on
    with distributed.join(device) as world, progress_bar("Testing") as progress:
        scored = experiment.compare(
            {MODEL: named[0]} if alone else named,
            overrides,
            device=device,
            trust=trust,
            progress=progress,
            world=world,
            **options,
        )
    if not world.is_main:
        return
    title = f"Test of {short_path(named[0]) if len(named) == 1 else f'{len(named)} methods'}"
    table.deliver([replace(each, titled=not alone) for each in scored], output, title)


def sweep(
    config: Path,
    /,
    *overrides: Overrides,
    vary: Repeated = (),
    seeds: Count = 1,
    out: Path | None = None,
    table: Table = _PLAIN,
    output: Output = PRINTED,
) -> None:
    """Train variants of a config, and compare them. Copies of the command share the work.

    Args:
        config: A YAML file.
        overrides: Changes to the config for all variants, such as training.epochs=10.
        vary: A key and its values, such as 'training.lr=[1e-3, 1e-4]'. Repeat it for a grid.
        seeds: How many seeds to train each variant with.
        out: The folder of the runs; runs/<name of the config>-sweep unless given.
    """
    from srforge import experiment

    options = table.options(output, [config.expanduser()])
    swept = experiment.sweep(config, overrides, vary=vary, seeds=seeds, out=out, **options)
    if swept.evaluations:
        table.deliver(swept.evaluations, output, f"Sweep of {config.name}")
    if swept.failures:
        listed = "".join(f"\n  {folder}: {why}" for folder, why in swept.failures.items())
        raise BadValueError(
            f"{len(swept.failures)} run(s) failed, and are in no table:{listed}\n"
            "The same command tries them again."
        )


def _exists(path: str) -> bool:
    """An override may be too long for a file's name, on which `Path.exists` raises."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
