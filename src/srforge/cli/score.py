"""`srforge score`, and where scores go."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from srforge.cli.arguments import Numbers, Whole, Words, named_classes, named_groups
from srforge.cli.output import show
from srforge.errors import BadValueError, check_positive
from srforge.progress import progress_bar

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
        report_size: The most megabytes for the report, which its pictures fill.
        figure: Write zoomed crops of each method to this PDF or PNG file.
        crop: A row of the figure: IMAGE, or IMAGE:X,Y,SIZE as the report shows it. Repeatable.
        overwrite: Let these replace files that SR-Forge did not write.
    """

    format: Literal["text", "markdown", "latex"] = "text"
    json: bool = False
    csv: Path | None = None
    report: Path | None = None
    report_size: float = 20
    figure: Path | None = None
    crop: Annotated[tuple[str, ...], Parameter(consume_multiple=False)] = ()
    overwrite: bool = False

    def check(self, inputs: list[Path]) -> None:
        """Before the work, which may be long."""
        from srforge.evaluation.report.figure import checked_figure
        from srforge.evaluation.report.records import checked_destination
        from srforge.files.overwrite import InputFiles

        check_positive("The report", "--report-size", self.report_size)
        if self.crop and self.figure is None:
            raise BadValueError("--crop chooses what a figure shows. Add --figure FILE.pdf.")
        paths = {"CSV": self.csv, "report": self.report, "figure": self.figure}
        taken: dict[Path, str] = {}
        for kind, path in ((kind, path.expanduser()) for kind, path in paths.items() if path):
            if (other := taken.setdefault(path.resolve(), kind)) != kind:
                raise BadValueError(
                    f"The {other} and the {kind} cannot both be {path}. Name two files."
                )
            InputFiles(inputs).refuse(path)
            (checked_figure if kind == "figure" else checked_destination)(path, self.overwrite)

    def deliver(
        self, scored: list["Evaluation"], title: str, per_image: bool = False, paper: bool = False
    ) -> None:
        from srforge.evaluation import (
            as_json,
            as_paper_table,
            as_table,
            write_csv,
            write_figure,
            write_report,
        )

        # First, so that a file that cannot be written does not cost the scores.
        if self.json:
            show(as_json(scored))
        else:
            tables = [as_table(scored, self.format, per_image)] if per_image or not paper else []
            show("\n\n".join([*tables, as_paper_table(scored, self.format)] if paper else tables))
        if self.csv is not None:
            write_csv(scored, self.csv, overwrite=self.overwrite)
        if self.report is not None:
            write_report(
                scored,
                self.report,
                title=title,
                megabytes=self.report_size,
                overwrite=self.overwrite,
            )
            print(f"Report: {self.report}", file=sys.stderr)
        if self.figure is not None:
            write_figure(scored, self.figure, self.crop, overwrite=self.overwrite)
            print(f"Figure: {self.figure}", file=sys.stderr)


PRINTED = Output()


def named_metrics(metrics: list[str] | None, output: Output, inputs: list[Path]) -> Any:
    """The criterion of `--metrics`, if `output` spares its files and these other inputs."""
    # A node in YAML may be too long for a file's name, on which `Path.is_file` raises.
    listed = filter(os.path.isfile, map(os.path.expanduser, metrics or ()))
    output.check([*map(Path, listed), *(path.expanduser() for path in inputs)])
    if metrics is None:
        return None
    from srforge.experiment import build_metrics

    return build_metrics(metrics)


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
    target: str | None = None,
    protocol: str | None = None,
    scale: Whole = None,
    metrics: Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)] = None,
    norm: Path | None = None,
    classes: Words = None,
    ignore: Whole = None,
    ignore_colours: Words = None,
    groups: Words = None,
    mask: str | None = None,
    lr: str | None = None,
    max_value: Whole = None,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    mask_clouds: Annotated[bool, Parameter(negative="--no-mask-clouds")] = True,
    allow_missing: bool = False,
    output: Output = PRINTED,
) -> None:
    """Score predictions against the targets of the same names. Several folders are compared.

    Args:
        predictions: Folders or files.
        target: The true images: a folder, a file, a pattern such as 'scenes/*/HR.png', or
            Sentinel-2 products. Metrics such as TBE need none.
        protocol: rgb (the default), sr-y, sr-y-float, probav, multispectral, binary or classes.
        scale: The factor of enlargement, which sr-y crops from each border.
        metrics: Names such as PSNR L1, nodes in YAML, or a YAML file. They follow the metrics of
            --protocol, or stand alone.
        norm: A baseline's PSNR on each image, such as PROBA-V's norm.csv. Adds the metric score.
        classes: For the protocol classes: their number, or their names in order. For labels in
            colour, each with its own: land=8429F6 water=226,169,41.
        ignore: For the protocol classes: a label whose pixels are left out, such as 255.
        ignore_colours: Colours that are no class and are left out, or the word others for all such.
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
    from srforge import distributed, evaluation
    from srforge.evaluation.names import short_path

    criterion = named_metrics(metrics, output, [norm] if norm else [])
    patterns = named_groups(groups)
    with distributed.join("cpu") as world, progress_bar("Scoring") as progress:
        scored = evaluation.score(
            predictions,
            target,
            protocol=protocol,
            scale=scale,
            metrics=criterion,
            norm=norm,
            classes=named_classes(classes),
            ignore=ignore,
            ignore_colours=ignore_colours == ["others"] or ignore_colours or False,
            mask=mask,
            lr=lr,
            max_value=max_value,
            value_scale=value_scale,
            value_offset=value_offset,
            nodata=nodata,
            mask_clouds=mask_clouds,
            allow_missing=allow_missing,
            progress=progress,
            world=world,
        )
    if not world.is_main:
        return
    output.deliver(evaluation.by_group(scored, patterns), f"Scores on {short_path(scored.title)}")
