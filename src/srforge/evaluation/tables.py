"""Evaluations as tables, CSV and JSON."""

import csv
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srforge.errors import BadFileError, one_of
from srforge.evaluation.comparison import RESAMPLES, differences
from srforge.evaluation.results import MODEL, Evaluation, Result
from srforge.evaluation.styles import STYLES, Table, printable
from srforge.files.atomic import replacing
from srforge.tracking import strict_json

Evaluations = Evaluation | Sequence[Evaluation]

CSV, HTML = (".csv",), (".html", ".htm")


def figure(metric: str, value: float | None, sign: str = "") -> str:
    """A score with the digits that papers give it."""
    if value is None:
        return "n/a"
    if math.isnan(value):
        return "nan"
    if "PSNR" in metric:
        return f"{value:{sign}.3f}"
    small = 0 < abs(value) < 1e-3
    return f"{value:{sign}.3e}" if small else f"{value:{sign}.4f}"


def summary_table(evaluation: Evaluation) -> Table:
    """A row for each method, best first."""
    summaries = {name: evaluation.results[name].summary for name in evaluation.ranking()}
    metrics, count, about = evaluation.metrics, len(evaluation.names), evaluation.protocol
    best = set()
    for column, (metric, entry) in enumerate(metrics.items(), 1):
        values = [summary.get(metric) for summary in summaries.values()]
        losses = {
            row: entry.sign * v
            for row, v in enumerate(values)
            if v is not None and not math.isnan(v)
        }
        lowest = min(losses.values()) if len(losses) > 1 else None
        best |= {(row, column) for row, loss in losses.items() if loss == lowest}
    label = f"Protocol {about['name']}" if about["name"] else "Metrics"
    caption = f"{count} image{'s' * (count != 1)} of {evaluation.title}. {label}: "
    caption += about["description"]
    if empty := next(iter(metrics.values())).left_out:
        caption += f" {empty} had nothing valid to score."
    header = ["Method", *(f"{name} {'↓' if e.best_min else '↑'}" for name, e in metrics.items())]
    rows = [[name, *(figure(m, s.get(m)) for m in metrics)] for name, s in summaries.items()]
    return Table(caption, header, rows, best=best)


def band_table(evaluation: Evaluation) -> Table | None:
    """A row for each band, if any metric scores bands apart."""
    banded = {name: entry for name, entry in evaluation.metrics.items() if entry.bands}
    if not banded:
        return None
    summaries = {name: result.summary for name, result in evaluation.results.items()}
    columns = _columns(evaluation, banded)
    rows = [
        [str(band), *(figure(m, summaries[n].get(f"{m}.{band}")) for m, n in columns.values())]
        for band in dict.fromkeys(band for entry in banded.values() for band in entry.raw)
    ]
    return Table(f"Each band of {evaluation.title}.", ["Band", *columns], rows)


def difference_table(evaluation: Evaluation) -> Table | None:
    """The paired differences, if there is more than one method."""
    rows = []
    for each in differences(evaluation):
        ends = [figure(each.metric, end, "+") for end in each.interval or ()]
        value, interval = figure(each.metric, each.value, "+"), " to ".join(ends) or "n/a"
        counts = str(each.wins), str(each.losses)
        rows.append([each.method, each.reference, each.metric, value, interval, *counts])
    header = ["Method", "Against", "Metric", "Difference", "95% interval", "Better on", "Worse on"]
    caption = f"Paired differences, with intervals from {RESAMPLES} resamples of the images."
    return Table(caption, header, rows, labels=3) if rows else None


def image_table(evaluation: Evaluation) -> Table:
    """Every metric of every method, and what the best method gains on the first metric."""
    results, lead = evaluation.results, next(iter(evaluation.metrics))
    (method, rival), columns = evaluation.contenders(), _columns(evaluation, evaluation.metrics)
    rows = []
    for image in evaluation.names:
        row = [image, *(figure(m, results[n].images[image].get(m)) for m, n in columns.values())]
        if rival is not None:
            ours, theirs = (results[name].images[image].get(lead) for name in (method, rival))
            row.append(figure(lead, None if ours is None or theirs is None else ours - theirs, "+"))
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
        ours, base = (evaluation.results[n].summary[metric] for n in (each.method, each.reference))
        if ours is None or base is None or math.isnan(base):
            continue
        wins = entry.sign * ours < entry.sign * base
        subject = "The model" if each.method == MODEL else each.method
        verb = "beats" if wins else "only ties with" if ours == base else "loses to"
        figures = f"{metric} {figure(metric, ours)} against {figure(metric, base)}"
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
        for facts in map(asdict, differences(each)):
            against = compared.setdefault(prefix + facts.pop("method"), {})
            against.setdefault(prefix + facts.pop("reference"), {})[facts.pop("metric")] = facts
    return strict_json(document | ({"differences": compared} if compared else {}), indent=2)


def write_csv(evaluations: Evaluations, path: str | Path) -> None:
    """A row for each method and image, at full precision."""
    results = _results(several(evaluations))
    columns = list({key: None for r in results.values() for key in r.summary})
    with writing(path, CSV) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["method", "image", *map(_cell, columns)])
        for method, result in results.items():
            for name, values in result.images.items():
                rows.writerow([_cell(method), _cell(name), *map(values.get, columns)])


def several(evaluations: Evaluations) -> list[Evaluation]:
    return [evaluations] if isinstance(evaluations, Evaluation) else list(evaluations)


def checked_destination(path: str | Path, suffixes: Sequence[str]) -> Path:
    """Refuse to replace anything but a file of the same kind, such as an image that was scored."""
    path = Path(path).expanduser()
    if path.is_dir() or (path.exists() and path.suffix.lower() not in suffixes):
        raise BadFileError(
            f"{path} exists and is not a {suffixes[0]} file, so it will not be replaced. "
            f"Name a file such as scores{suffixes[0]}."
        )
    return path


@contextmanager
def writing(path: str | Path, suffixes: Sequence[str]) -> Iterator[Path]:
    """Replace a file whole, making its folder if need be."""
    path = checked_destination(path, suffixes)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            yield temporary
    except OSError as error:
        raise BadFileError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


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
