"""`srforge score` and `srforge test`."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from srforge.cli.arguments import Numbers, Overrides, Whole, Words, named_groups
from srforge.cli.output import show
from srforge.cli.progress import progress_bar
from srforge.errors import BadValueError

if TYPE_CHECKING:
    from srforge.evaluation import Evaluation


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Output:
    """Where scores go.

    Attributes:
        format: How to print the tables.
        json: Print every score as JSON instead.
        csv: Write each image's scores to this file.
        report: Write an HTML report to this file.
        overwrite: Let the CSV and the report replace files that SR-Forge did not write.
    """

    format: Literal["text", "markdown", "latex"] = "text"
    json: bool = False
    csv: Path | None = None
    report: Path | None = None
    overwrite: bool = False

    def check(self, inputs: list[Path]) -> None:
        """Before the work, which may be long."""
        from srforge.evaluation.report.tables import checked_destination
        from srforge.files.overwrite import InputFiles

        paths = [path.expanduser() for path in (self.csv, self.report) if path]
        if len({path.resolve() for path in paths}) < len(paths):
            raise BadValueError(
                f"The CSV and the report cannot both be {self.csv}. Name two files."
            )
        for path in paths:
            InputFiles(inputs).refuse(path)
            checked_destination(path, self.overwrite)

    def deliver(self, scored: list["Evaluation"], title: str, per_image: bool = False) -> None:
        from srforge.evaluation import as_json, as_table, write_csv, write_report

        # First, so that a file that cannot be written does not cost the scores.
        show(as_json(scored) if self.json else as_table(scored, self.format, per_image))
        if self.csv is not None:
            write_csv(scored, self.csv, overwrite=self.overwrite)
        if self.report is not None:
            write_report(scored, self.report, title=title, overwrite=self.overwrite)
            print(f"Report: {self.report}", file=sys.stderr)


_PRINTED = Output()


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Scoring is brief, so searching torch's objects for garbage, at import and at exit, shows."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_collections()
def score(
    *predictions: Annotated[str, Parameter(name="PRED")],
    target: str,
    protocol: str | None = None,
    scale: Whole = None,
    metrics: Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)] = None,
    norm: Path | None = None,
    groups: Words = None,
    mask: str | None = None,
    lr: str | None = None,
    max_value: Whole = None,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    mask_clouds: Annotated[bool, Parameter(negative="--no-mask-clouds")] = True,
    allow_missing: bool = False,
    output: Output = _PRINTED,
) -> None:
    """Score predictions against the targets of the same names. Several folders are compared.

    Args:
        predictions: Folders or files.
        target: The true images: a folder, a file, a pattern such as 'scenes/*/HR.png', or
            Sentinel-2 products.
        protocol: rgb (the default), sr-y, sr-y-float, probav, multispectral or binary.
        scale: The factor of enlargement, which sr-y crops from each border.
        metrics: Names such as PSNR L1, nodes in YAML, or a YAML file. They follow the metrics of
            --protocol, or stand alone.
        norm: A baseline's PSNR on each image, such as PROBA-V's norm.csv. Adds the metric score.
        groups: Also give figures for the images with each of these words in their names or
            folders, such as RED NIR, or for those that fit NAME=PATTERN.
        mask: Masks that are zero where nothing is to be scored.
        lr: The low-resolution inputs, to add a row for bicubic.
        max_value: The stored integer that stands for 1, such as 10000.
        value_scale: The value of one stored step, in files that give no scale. One, or one a band.
        value_offset: The value of a stored 0, in such files.
        nodata: The no-data value of files that give none.
        mask_clouds: Leave out the clouds and shadows of Sentinel-2 Level-2A targets.
        allow_missing: Score only the names that every folder has.
    """
    from srforge import evaluation

    # A node in YAML may be too long for a file's name, on which `Path.is_file` raises.
    listed = filter(os.path.isfile, map(os.path.expanduser, metrics or ()))
    output.check([*map(Path, listed), *([norm.expanduser()] if norm else [])])
    patterns = named_groups(groups)
    criterion = None
    if metrics is not None:
        from srforge.experiment import build_metrics

        criterion = build_metrics(metrics)
    with progress_bar("Scoring") as progress:
        scored = evaluation.score(
            predictions,
            target,
            protocol=protocol,
            scale=scale,
            metrics=criterion,
            norm=norm,
            mask=mask,
            lr=lr,
            max_value=max_value,
            value_scale=value_scale,
            value_offset=value_offset,
            nodata=nodata,
            mask_clouds=mask_clouds,
            allow_missing=allow_missing,
            progress=progress,
        )
    output.deliver(evaluation.by_group(scored, patterns), f"Scores on {target}")


def test(
    run: Path, /, *overrides: Overrides, output: Output = _PRINTED, trust: bool = False
) -> None:
    """Score a run's best model on its test sets, beside bicubic.

    Args:
        run: The run folder.
        overrides: Changes to its config, such as dataset.test.params.folders.hr=Set14.
        trust: Let the run's config read the environment, use the network, and import and run any
            code.
    """
    from srforge import experiment

    kept = ("config.yaml", "summary.json", "*.safetensors", "*.pth")
    output.check([p for k in kept for p in run.expanduser().glob(k)])
    with progress_bar("Testing") as progress:
        scored = experiment.evaluate_run(run, overrides, progress, trust)
    output.deliver(scored, f"Test of {run}", per_image=True)
