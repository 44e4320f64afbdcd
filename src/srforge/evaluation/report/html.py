"""One self-contained HTML file for a run or a comparison."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from srforge.errors import check_positive, check_whole
from srforge.evaluation.names import shortened
from srforge.evaluation.report import tables
from srforge.evaluation.report.curves import charts
from srforge.evaluation.report.matrix import matrices
from srforge.evaluation.report.paper import paper_table
from srforge.evaluation.report.pictures import pictures
from srforge.evaluation.report.records import Evaluations, checked_destination, several
from srforge.evaluation.report.styles import printable
from srforge.evaluation.results import MODEL, Evaluation, History
from srforge.files.overwrite import writing_result

_WORDS_ON_PICTURES = 700  # Bytes of a section's page that are there only if it has pictures.


def write_report(
    evaluations: Evaluations,
    path: str | Path,
    *,
    title: str = "Scores",
    history: Sequence[Mapping[str, Any]] = (),
    kept_epoch: int | None = None,
    facts: Sequence[str] = (),
    megabytes: float = 20,
    most_images: int = 200,
    overwrite: bool = False,
) -> None:
    """Write the tables, the curves and a viewer of the images.

    `facts` are short statements to stand under the title. The curves are those of the evaluations'
    runs, or of `history`. The baseline of the first evaluation is drawn on the latter, so that must
    then be of the validation set. Pictures fill the file up to `megabytes`. Each image that it
    holds, up to `most_images`, is read and predicted again.

    Without `overwrite`, only an unchanged file that SR-Forge wrote is replaced.
    """
    import jinja2

    check_positive("The report", "megabytes", megabytes)
    check_whole("The report", "most_images", most_images, 0)
    path = checked_destination(path, overwrite)
    listed = list(map(shortened, several(evaluations)))
    first = listed[0] if listed else None
    histories = first.histories if first else {}
    baseline = None
    if history:
        histories, baseline = {MODEL: [History(history, kept_epoch)]}, first and first.baseline
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("srforge.evaluation.report", "page"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Not markup.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    render = partial(
        pages.get_template("report.html").render,
        title=title,
        facts=facts,
        paper=paper_table(listed) if listed and tables.is_comparison(listed) else None,
        charts=charts(histories, first.summaries[baseline] if first and baseline else {}),
        trained=list(histories),
        baseline=baseline,
        sections=list(map(_section, listed)),
        megabytes=megabytes,
        most_images=most_images,
    )
    viewers = [_viewer(evaluation, len(listed) > 1) for evaluation in listed]
    taken = len(render(viewers=viewers).encode()) + _WORDS_ON_PICTURES * len(listed)
    held = pictures(listed, 1e6 * megabytes - taken, most_images)
    for viewer, images in zip(viewers, held, strict=True):
        viewer["images"] = images
    with writing_result(path, overwrite) as temporary:
        temporary.write_bytes(render(viewers=viewers).encode())


def _section(evaluation: Evaluation) -> dict[str, Any]:
    return {
        "title": evaluation.title,
        "verdicts": tables.verdicts(evaluation),
        "summary": tables.summary_table(evaluation),
        "differences": tables.difference_table(evaluation),
        "bands": tables.band_table(evaluation),
        "classes": tables.class_table(evaluation),
        "matrices": matrices(evaluation),
        "images": tables.image_table(evaluation),
        "ranked_by": f"{next(iter(evaluation.metrics))} of {evaluation.contenders()[0]}",
        "seeded": any(result.runs for result in evaluation.results.values()),
    }


def _viewer(evaluation: Evaluation, one_of_several: bool) -> dict[str, Any]:
    """What the page's script knows of a set."""
    return {
        "prefix": printable(f"{evaluation.title}/") * one_of_several,
        "metrics": printable(" / ".join(list(evaluation.metrics)[:2])),
        "ranking": list(map(printable, evaluation.ranking())),
        "contenders": [printable(method) for method in evaluation.contenders() if method],
        "images": [],
    }
