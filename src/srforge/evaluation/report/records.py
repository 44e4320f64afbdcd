"""Evaluations as JSON and CSV, and the files that scores may be written to."""

import csv
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srforge.errors import BadFileError
from srforge.evaluation.comparison import differences
from srforge.evaluation.report.styles import printable
from srforge.evaluation.results import Evaluation, Result
from srforge.files import is_image, probe
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.tracking import strict_json

Evaluations = Evaluation | Sequence[Evaluation]


def as_json(evaluations: Evaluations) -> str:
    """The protocol, every score and the differences. Values that are not finite are null."""
    listed = several(evaluations)
    document: dict[str, Any] = {"protocol": listed[0].protocol, "results": {}}
    compared: dict[str, Any] = {}
    for prefix, each in _prefixed(listed):
        for method, result in each.results.items():
            document["results"][prefix + method] = record = _record(result)
            if result.runs:
                record["deviation"] = {
                    key: each.spread(key, method)[1] for key in record["summary"]
                }
                record["runs"] = {name: _record(run) for name, run in result.runs.items()}
            if method in each.costs:
                record["cost"] = each.costs[method]._asdict()
        for key, capped in each.capped.items():
            for method in capped.scores:
                counted = {"images": capped.count(method), "rest": capped.rest(method)}
                document["results"][prefix + method].setdefault("capped", {})[key] = counted
        for facts in map(asdict, differences(each)):
            if facts["seed_interval"] is None:
                del facts["seed_interval"]
            against = compared.setdefault(prefix + facts.pop("method"), {})
            against.setdefault(prefix + facts.pop("reference"), {})[facts.pop("metric")] = facts
    return strict_json(document | ({"differences": compared} if compared else {}), indent=2)


def write_csv(evaluations: Evaluations, path: str | Path, *, overwrite: bool = False) -> None:
    """A row for each method and image, at full precision. Each seed is a method of its own.

    Without `overwrite`, only an unchanged file that SR-Forge wrote is replaced.
    """
    results = [
        (prefix + name, run)
        for prefix, each in _prefixed(several(evaluations))
        for method, result in each.results.items()
        for name, run in (result.runs or {method: result}).items()
    ]
    columns = list({key: None for _, r in results for key in r.summary})
    with (
        writing_result(checked_destination(path, overwrite), overwrite) as temporary,
        temporary.open("w", newline="", encoding="utf-8") as file,
    ):
        rows = csv.writer(file)
        rows.writerow(["method", "image", *map(_cell, columns)])
        for method, result in results:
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


def _prefixed(listed: list[Evaluation]) -> list[tuple[str, Evaluation]]:
    return [(f"{each.title}/" * (len(listed) > 1 or each.titled), each) for each in listed]


def _record(result: Result) -> dict[str, Any]:
    record: dict[str, Any] = {"summary": result.summary, "images": result.images}
    return record if (matrix := result.matrix) is None else record | {"matrix": matrix.tolist()}


def _cell(text: str) -> str:
    """Spreadsheets take a cell that starts like a formula for one, unless an apostrophe leads."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
