"""The geometry of runs' curves, which the report draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from srforge.evaluation.results import History

LEFT, RIGHT, TOP, BOTTOM = 58, 328, 12, 156

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    """One run. The seeds of a method share its number."""

    method: int
    points: list[Point]
    kept: Point | None


@dataclass(frozen=True)
class Chart:
    """Lines and ticks in the coordinates of a picture 340 wide and 190 high."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    baseline: float | None


def charts(
    histories: Mapping[str, Sequence[History]], baseline: Mapping[str, float | None]
) -> list[Chart]:
    """A chart of all runs for each validation and training metric, without bands and parts."""
    runs = [(method, run) for method, seeds in enumerate(histories.values()) for run in seeds]
    last = max((record["epoch"] for _, run in runs for record in run.records), default=0)
    drawn = []
    for split in ("validation", "training"):
        names = dict.fromkeys(n for _, run in runs for record in run.records for n in record[split])
        for name in [name for name in names if name.rpartition(".")[0] not in names]:
            series = [
                (method, values, run.kept_epoch)
                for method, run in runs
                if (
                    values := {
                        r["epoch"]: v for r in run.records if _finite(v := r[split].get(name))
                    }
                )
            ]
            level = baseline.get(name) if split == "validation" else None
            if series:
                title = f"{split.capitalize()} {name}"
                drawn.append(_chart(title, series, last, level if _finite(level) else None))
    return drawn


def _finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _chart(
    title: str,
    series: Sequence[tuple[int, dict[int, float], int | None]],
    last: int,
    level: float | None,
) -> Chart:
    spanned = [value for _, values, _ in series for value in values.values()]
    spanned += [] if level is None else [level]
    low, high = min(spanned), max(spanned)
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 1
    low, high = low - margin, high + margin

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (epoch / last if last else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (value - low) / (high - low), 1)

    lines = []
    for method, values, kept in series:
        points: dict[int | None, Point] = {e: (x(e), y(value)) for e, value in values.items()}
        lines.append(Line(method, list(points.values()), points.get(kept)))
    return Chart(
        title,
        lines,
        [(x(tick), label) for tick, label in _ticks(0, last, smallest=1)],
        [(y(tick), label) for tick, label in _ticks(low, high)],
        None if level is None else y(level),
    )


def _ticks(low: float, high: float, smallest: float = 0) -> list[tuple[float, str]]:
    """Up to six round numbers from `low` to `high`, written with equally many decimals."""
    least = max((high - low) / 5.5, smallest)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    form = f".{decimals}f" if decimals <= 6 and max(-low, high) < 1e6 else ".6g"
    return [(tick, format(tick, form)) for tick in ticks]
