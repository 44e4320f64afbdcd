"""`srforge score` and `srforge test`."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from srforge.cli.arguments import Overrides, Whole
from srforge.cli.output import show
from srforge.cli.progress import progress_bar
from srforge.errors import BadValueError

if TYPE_CHECKING:
    from srforge.evaluation import Evaluation

Style = Literal["text", "markdown", "latex"]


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
    mask: str | None = None,
    lr: str | None = None,
    max_value: Whole = None,
    allow_missing: bool = False,
    format: Style = "text",
    json: bool = False,
    csv: Path | None = None,
    report: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Score predictions against the targets of the same names. Several folders are compared.

    Args:
        predictions: Folders or files.
        target: The true images: a folder, a file, or a pattern such as 'scenes/*/HR.png'.
        protocol: rgb (the default), sr-y, sr-y-float, probav, multispectral or binary.
        scale: The factor of enlargement, which sr-y crops from each border.
        metrics: Names such as PSNR L1, nodes in YAML, or a YAML file. They follow the metrics of
            --protocol, or stand alone.
        mask: Masks that are zero where nothing is to be scored.
        lr: The low-resolution inputs, to add a row for bicubic.
        max_value: The stored integer that stands for 1, such as 10000 for Sentinel-2.
        allow_missing: Score only the names that every folder has.
        format: How to print the tables.
        json: Print every score as JSON instead.
        csv: Write each image's scores to this file.
        report: Write an HTML report to this file.
        overwrite: Let the CSV and the report replace files that SR-Forge did not write.
    """
    from srforge import evaluation

    # A node in YAML may be too long for a file's name, on which `Path.is_file` raises.
    listed = filter(os.path.isfile, map(os.path.expanduser, metrics or ()))
    _check_outputs(csv, report, overwrite, list(map(Path, listed)))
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
            mask=mask,
            lr=lr,
            max_value=max_value,
            allow_missing=allow_missing,
            progress=progress,
        )
    _deliver([scored], f"Scores on {target}", format, json, csv, report, overwrite)


def test(
    run: Path,
    /,
    *overrides: Overrides,
    format: Style = "text",
    json: bool = False,
    csv: Path | None = None,
    report: Path | None = None,
    overwrite: bool = False,
    trust: bool = False,
) -> None:
    """Score a run's best model on its test sets, beside bicubic.

    Args:
        run: The run folder.
        overrides: Changes to its config, such as dataset.test.params.folders.hr=Set14.
        format: How to print the tables.
        json: Print every score as JSON instead.
        csv: Write each image's scores to this file.
        report: Write an HTML report to this file.
        overwrite: Let the CSV and the report replace files that SR-Forge did not write.
        trust: Let the run's config read the environment, use the network, and import and run any
            code.
    """
    from srforge import experiment

    kept = ("config.yaml", "summary.json", "*.safetensors", "*.pth")
    _check_outputs(csv, report, overwrite, [p for k in kept for p in run.expanduser().glob(k)])
    with progress_bar("Testing") as progress:
        scored = experiment.evaluate_run(run, overrides, progress, trust)
    _deliver(scored, f"Test of {run}", format, json, csv, report, overwrite, per_image=True)


def _check_outputs(
    csv: Path | None, report: Path | None, overwrite: bool, inputs: list[Path]
) -> None:
    """Before the work, which may be long."""
    from srforge.evaluation.report.tables import checked_destination
    from srforge.files.overwrite import InputFiles

    if csv and report and csv.expanduser().resolve() == report.expanduser().resolve():
        raise BadValueError(f"The CSV and the report cannot both be {csv}. Name two files.")
    for path in filter(None, (csv, report)):
        InputFiles(inputs).refuse(path.expanduser())
        checked_destination(path, overwrite)


def _deliver(
    scored: list["Evaluation"],
    title: str,
    style: Style,
    json: bool,
    csv: Path | None,
    report: Path | None,
    overwrite: bool,
    per_image: bool = False,
) -> None:
    from srforge import evaluation

    # First, so that a file that cannot be written does not cost the scores.
    show(evaluation.as_json(scored) if json else evaluation.as_table(scored, style, per_image))
    if csv is not None:
        evaluation.write_csv(scored, csv, overwrite=overwrite)
    if report is not None:
        evaluation.write_report(scored, report, title=title, overwrite=overwrite)
        print(f"Report: {report}", file=sys.stderr)
