"""Evaluations as tables, CSV and JSON."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srforge.errors import BadFileError, one_of
from srforge.evaluation.comparison import RESAMPLES, differences
from srforge.evaluation.report.styles import STYLES, Table, printable
from srforge.evaluation.results import MODEL, Evaluation, Result
from srforge.files import is_image, probe
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.tracking import strict_json

Evaluations = Evaluation | Sequence[Evaluation]


def summary_table(evaluation: Evaluation) -> Table:
    """A row for each method, best first."""
    methods, metrics = evaluation.ranking(), evaluation.metrics
    count, about = len(evaluation.names), evaluation.protocol
    header, rows, best = ["Method"], [[method] for method in methods], set()
    for metric, entry in metrics.items():
        values = {method: evaluation.summaries[method].get(metric) for method in methods}
        rivals = [method for method, v in values.items() if v is not None and not math.isnan(v)]
        defeats = evaluation.defeats(metric)
        if len(rivals) > 1:
            best |= {(methods.index(m), len(header)) for m in rivals if not defeats[m]}
        first, *more = _headings(evaluation, metric, [metric])
        header += [f"{first} {'↓' if entry.best_min else '↑'}", *more]
        for row, method in zip(rows, methods, strict=True):
            row += _figures(evaluation, metric, metric, method, 1 + len(more))
    label = f"Protocol {about['name']}" if about["name"] else "Metrics"
    caption = f"{count} image{'s' * (count != 1)} of {evaluation.title}. {label}: "
    caption += about["description"]
    if empty := next(iter(metrics.values())).left_out:
        caption += f" {empty} had nothing valid to score."
    return Table(caption + _on_caps(evaluation), header, rows, best=best)


def band_table(evaluation: Evaluation) -> Table | None:
    """A row for each band, if any metric scores bands apart."""
    banded = {name: entry for name, entry in evaluation.metrics.items() if entry.bands}
    if not banded:
        return None
    bands = list(dict.fromkeys(band for entry in banded.values() for band in entry.raw))
    header, rows = ["Band"], [[str(band)] for band in bands]
    for heading, (metric, method) in _columns(evaluation, banded).items():
        keys = [f"{metric}.{band}" for band in bands]
        header += (headings := _headings(evaluation, heading, keys))
        for row, key in zip(rows, keys, strict=True):
            row += _figures(evaluation, metric, key, method, len(headings))
    return Table(f"Each band of {evaluation.title}.", header, rows)


def difference_table(evaluation: Evaluation) -> Table | None:
    """The paired differences, if there is more than one method."""
    rows = []
    for each in differences(evaluation):
        ends = [evaluation.figure(each.metric, end, "+") for end in each.interval or ()]
        value, interval = (
            evaluation.figure(each.metric, each.value, "+"),
            " to ".join(ends) or "n/a",
        )
        capped = evaluation.capped.get(each.metric)
        if capped and not capped.kept(each.method, each.reference).any():
            value = "n/a"
        counts = str(each.wins), str(each.losses)
        rows.append([each.method, each.reference, each.metric, value, interval, *counts])
    header = ["Method", "Against", "Metric", "Difference", "95% interval", "Better on", "Worse on"]
    caption = f"Paired differences, with intervals from {RESAMPLES} resamples of the images."
    if evaluation.capped:
        caption += " Images at the cap count only under Better on and Worse on."
    return Table(caption, header, rows, labels=3) if rows else None


def image_table(evaluation: Evaluation) -> Table:
    """Every metric of every method, and what the best method gains on the first metric."""
    results, lead = evaluation.results, next(iter(evaluation.metrics))
    (method, rival), columns = evaluation.contenders(), _columns(evaluation, evaluation.metrics)
    rows = []
    capped = evaluation.capped.get(lead)
    for index, image in enumerate(evaluation.names):
        row = [
            image,
            *(evaluation.figure(m, results[n].images[image].get(m)) for m, n in columns.values()),
        ]
        if rival is not None:
            ours, theirs = (results[name].images[image].get(lead) for name in (method, rival))
            gap = evaluation.figure(
                lead, None if ours is None or theirs is None else ours - theirs, "+"
            )
            hits = capped.hits if capped else {}
            exact = any(hits[name][index].any() for name in (method, rival) if name in hits)
            row.append("at cap" if exact else gap)
        rows.append(row)
    gain = [] if rival is None else [f"{lead} {method} - {rival}"]
    return Table(f"Each image of {evaluation.title}.", ["Image", *columns, *gain], rows)


def verdicts(evaluation: Evaluation) -> list[tuple[bool, str]]:
    """For each method, whether it beats the baseline on the first metric, and a sentence."""
    if evaluation.baseline is None:
        return []
    metric, entry = next(iter(evaluation.metrics.items()))
    found = []
    for each in differences(evaluation):
        if (each.reference, each.metric) != (evaluation.baseline, metric):
            continue
        ours, base = evaluation.compared(metric, each.method, each.reference)
        if ours is None or base is None or math.isnan(base):
            continue
        wins = entry.sign * ours < entry.sign * base
        subject = "The model" if each.method == MODEL else each.method
        verb = "beats" if wins else "only ties with" if ours == base else "loses to"
        figures = f"{metric} " + " against ".join(
            evaluation.figure(metric, v) for v in (ours, base)
        )
        if metric in evaluation.capped and not math.isnan(each.value):
            figures += ", without the images at the cap"
        unsure = each.interval is not None and each.interval[0] < 0 < each.interval[1]
        doubt = " The 95% interval of the difference includes 0." * unsure
        found.append((wins, f"{subject} {verb} {each.reference}: {figures}.{doubt}"))
    return found


def as_table(evaluations: Evaluations, style: str = "text", per_image: bool = False) -> str:
    """The summary, the bands and the differences as `text`, `markdown` or `latex`."""
    one_of("A table", "style", style, STYLES)
    parts = []
    for each in several(evaluations):
        images = image_table(each) if per_image else None
        tables = images, summary_table(each), band_table(each), difference_table(each)
        parts += [STYLES[style](table) for table in tables if table]
        if style == "text":
            parts += [printable(sentence) for wins, sentence in verdicts(each) if not wins]
    return "\n\n".join(parts)


def as_json(evaluations: Evaluations) -> str:
    """The protocol, every score and the differences. Values that are not finite are null."""
    listed = several(evaluations)
    results = _results(listed)
    document: dict[str, Any] = {
        "protocol": listed[0].protocol,
        "results": {
            name: {"summary": r.summary, "images": r.images} for name, r in results.items()
        },
    }
    compared: dict[str, Any] = {}
    for each in listed:
        prefix = f"{each.title}/" * (len(listed) > 1)
        for key, capped in each.capped.items():
            for method in capped.scores:
                counted = {"images": capped.count(method), "rest": capped.rest(method)}
                document["results"][prefix + method].setdefault("capped", {})[key] = counted
        for facts in map(asdict, differences(each)):
            against = compared.setdefault(prefix + facts.pop("method"), {})
            against.setdefault(prefix + facts.pop("reference"), {})[facts.pop("metric")] = facts
    return strict_json(document | ({"differences": compared} if compared else {}), indent=2)


def write_csv(evaluations: Evaluations, path: str | Path, *, overwrite: bool = False) -> None:
    """A row for each method and image, at full precision.

    Without `overwrite`, only an unchanged file that SR-Forge wrote is replaced.
    """
    results = _results(several(evaluations))
    columns = list({key: None for r in results.values() for key in r.summary})
    with (
        writing_result(checked_destination(path, overwrite), overwrite) as temporary,
        temporary.open("w", newline="", encoding="utf-8") as file,
    ):
        rows = csv.writer(file)
        rows.writerow(["method", "image", *map(_cell, columns)])
        for method, result in results.items():
            for name, values in result.images.items():
                rows.writerow([_cell(method), _cell(name), *map(values.get, columns)])


def several(evaluations: Evaluations) -> list[Evaluation]:
    return [evaluations] if isinstance(evaluations, Evaluation) else list(evaluations)


def checked_destination(path: str | Path, overwrite: bool) -> Path:
    """Scores never take the place of an image, which may be one that was scored."""
    path = Path(path).expanduser()
    if path.is_file() and (is_image(path) or _reads_as_image(path)):
        raise BadFileError(f"{path} is an image, which scores never replace. Name another file.")
    refuse_overwriting([path], overwrite)
    return path


def _reads_as_image(path: Path) -> bool:
    try:
        return bool(probe(path))
    except BadFileError:
        return False


def _headings(evaluation: Evaluation, name: str, keys: list[str]) -> list[str]:
    """The columns for a score. The one that ranks comes first."""
    capped = [evaluation.capped[key] for key in keys if key in evaluation.capped]
    if any(each.rest(method) is not None for each in capped for method in each.scores):
        return [f"{name} of the rest", f"{name} of all", f"{name} at cap"]
    return [name, f"{name} at cap"] if capped else [name]


def _figures(evaluation: Evaluation, metric: str, key: str, method: str, columns: int) -> list[str]:
    """The cells under `_headings`."""
    plain, capped = evaluation.summaries[method].get(key), evaluation.capped.get(key)
    rest, count = (capped.rest(method), capped.count(method)) if capped else (plain, 0)
    cells = [evaluation.figure(metric, rest), evaluation.figure(metric, plain), str(count)]
    return cells[1:2] if columns == 1 else cells[-columns:]


def _on_caps(evaluation: Evaluation) -> str:
    """What the columns about caps mean, and what the order of the rows then follows."""
    text = ""
    for metric, entry in evaluation.metrics.items():
        if capped := evaluation.capped.get(metric):
            unit = "bands of images" if entry.bands else "images"
            text += (
                f" An exact match has a {metric} of {capped.cap:g}; 'at cap' counts the images"
                f"{' with such a band' * entry.bands or ' that have it'}."
            )
            if capped.rest(next(iter(capped.scores))) is not None:
                text += f" Methods are ranked on the rest: the {unit} where no method is at the cap"
                always = any(not capped.kept(method).any() for method in capped.scores)
                text += ", except one that always is." if always else "."
            elif len(capped.scores) > 1:
                text += (
                    f" Two methods are ranked on the {unit} where neither is at the cap or, if"
                    " there are none, on all."
                )
    return text


def _columns(evaluation: Evaluation, metrics: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The metric and the method under each heading."""
    methods = evaluation.ranking()
    return {f"{m} {name}" if methods[1:] else m: (m, name) for m in metrics for name in methods}


def _results(listed: list[Evaluation]) -> Mapping[str, Result]:
    if len(listed) == 1:
        return listed[0].results
    return {f"{e.title}/{name}": result for e in listed for name, result in e.results.items()}


def _cell(text: str) -> str:
    """Spreadsheets take a cell that starts like a formula for one, unless an apostrophe leads."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
