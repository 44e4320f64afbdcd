"""The geometry of a run's curves, which the report draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 52, 328, 12, 156


@dataclass(frozen=True)
class Curve:
    """Points and ticks in the coordinates of a picture 340 wide and 190 high."""

    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    kept: float | None
    baseline: float | None


def curves(
    history: Sequence[Mapping[str, Any]], kept: int | None, baseline: Mapping[str, float | None]
) -> list[Curve]:
    """A curve for each validation and training metric, without their bands and parts."""
    drawn = []
    for split in ("validation", "training"):
        names = dict.fromkeys(name for record in history for name in record[split])
        for name in [name for name in names if name.rpartition(".")[0] not in names]:
            values = {r["epoch"]: v for r in history if _finite(v := r[split].get(name))}
            level = baseline.get(name) if split == "validation" else None
            level = level if _finite(level) else None
            if values:
                title = f"{split.capitalize()} {name}"
                drawn.append(_curve(title, values, history[-1]["epoch"], kept, level))
    return drawn


def _finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _curve(
    title: str, values: dict[int, float], last: int, kept: int | None, level: float | None
) -> Curve:
    spanned = [*values.values(), *([] if level is None else [level])]
    low, high = min(spanned), max(spanned)
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 1
    low, high = low - margin, high + margin

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (epoch / last if last else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (value - low) / (high - low), 1)

    return Curve(
        title,
        [(x(epoch), y(value)) for epoch, value in values.items()],
        [(x(tick), f"{tick:g}") for tick in _ticks(0, last, smallest=1)],
        [(y(tick), f"{tick:.6g}") for tick in _ticks(low, high)],
        None if kept is None else x(kept),
        None if level is None else y(level),
    )


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Up to six round numbers from `low` to `high`."""
    least = max((high - low) / 5.5, smallest)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
