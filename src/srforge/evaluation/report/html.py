"""One self-contained HTML file for a run or a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from srforge.evaluation.report import tables
from srforge.evaluation.report.curves import curves
from srforge.evaluation.report.pictures import draw
from srforge.evaluation.report.styles import printable
from srforge.evaluation.report.tables import Evaluations
from srforge.evaluation.results import Evaluation, View
from srforge.files.overwrite import writing_result

_SHOWN = 3  # Of the worst images, and of the best.


def write_report(
    evaluations: Evaluations,
    path: str | Path,
    *,
    title: str = "Scores",
    history: Sequence[Mapping[str, Any]] = (),
    kept_epoch: int | None = None,
    facts: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write the tables and the worst and best images, with the curves of `history` if given.

    `facts` are short statements to stand under the title. The baseline of the first evaluation is
    drawn on the validation curves, so with a history that must be of the validation set.

    Without `overwrite`, only an unchanged file that SR-Forge wrote is replaced.
    """
    import jinja2

    path = tables.checked_destination(path, overwrite)
    listed = tables.several(evaluations)
    first = listed[0] if listed else None
    baseline = first.results[first.baseline].summary if first and first.baseline else {}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("srforge.evaluation.report", "page"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Not markup.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = pages.get_template("report.html").render(
        title=title,
        facts=facts,
        curves=curves(history, kept_epoch, baseline),
        baseline=first and first.baseline,
        sections=[_section(_shortened(evaluation)) for evaluation in listed],
    )
    with writing_result(path, overwrite) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _shortened(evaluation: Evaluation) -> Evaluation:
    """Methods without the folders that their paths share, so that they fit under a picture."""
    paths = {name: Path(name).parts for name in evaluation.results if name != evaluation.baseline}
    shared = len(commonprefix([parts[:-1] for parts in paths.values()]))  # noqa: RUF071
    short = {name: name for name in evaluation.results}
    short |= {name: str(Path(*parts[shared:])) for name, parts in paths.items()}
    if not shared or len(set(short.values())) < len(short):
        return evaluation

    def view(image: str) -> View | None:
        seen = evaluation.view(image)
        return seen and replace(
            seen, predictions={short[n]: p for n, p in seen.predictions.items()}
        )

    results = {short[name]: result for name, result in evaluation.results.items()}
    return replace(evaluation, results=results, view=view)


def _section(evaluation: Evaluation) -> dict[str, Any]:
    method, rival = evaluation.contenders()
    ranked = evaluation.ranked_images(method)
    worst = ranked[::-1][: min(_SHOWN, (len(ranked) + 1) // 2)]
    best = [name for name in ranked[:_SHOWN] if name not in worst]
    galleries = {
        heading: [card for name in names if (card := _card(evaluation, name, method, rival))]
        for heading, names in (("Worst", worst), ("Best", best))
    }
    return {
        "title": evaluation.title,
        "verdicts": tables.verdicts(evaluation),
        "summary": tables.summary_table(evaluation),
        "differences": tables.difference_table(evaluation),
        "bands": tables.band_table(evaluation),
        "images": tables.image_table(evaluation),
        "galleries": {heading: cards for heading, cards in galleries.items() if cards},
        "ranked_by": f"{next(iter(evaluation.metrics))} of {method}",
    }


def _card(evaluation: Evaluation, name: str, method: str, rival: str | None) -> dict | None:
    if (view := evaluation.view(name)) is None:
        return None
    metric = next(iter(evaluation.metrics))
    scores = {
        each: evaluation.figure(metric, evaluation.results[each].images[name].get(metric))
        for each in (method, rival)
        if each is not None
    }
    return {"name": name, "metric": metric, "scores": scores, "pictures": draw(view, method, rival)}
