"""Scores as the cells of a column, all in one notation."""

import math
from collections.abc import Iterable

from srforge.evaluation.results import Evaluation

Numbers = Iterable[float | None]


def notation(
    evaluation: Evaluation, metric: str, values: Numbers, sign: str = "", fixed: bool = False
) -> str:
    """The format of a column: the metric's decimals, unless they would hide its values.

    A difference, which has a `sign`, may well be near 0, so there the largest one decides.
    """
    decimals = evaluation.protocol.get("decimals", {}).get(metric, 4)
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    size = (max if sign else min)(sizes, default=1)
    if decimals <= 3 or size >= 10.0 ** (1 - decimals):
        return f"{sign}z.{decimals}f"
    return f"{sign}z.{1 - math.floor(math.log10(size))}f" if fixed else f"{sign}z.3e"


def written(value: float | None, form: str) -> str:
    """A value in a `notation`. What rounds to 0 has no sign.

    >>> [written(value, "+z.3f") for value in (0.25, -0.0001, None)]
    ['+0.250', '0.000', 'n/a']
    """
    if value is None or math.isnan(value):
        return "n/a" if value is None else "nan"
    text = format(value, form)
    return text if float(text) else text.lstrip("+")


def column(evaluation: Evaluation, metric: str, values: Numbers, sign: str = "") -> list[str]:
    values = list(values)
    form = notation(evaluation, metric, values, sign)
    return [written(value, form) for value in values]


def score_column(
    evaluation: Evaluation, metric: str, cells: Iterable[tuple[str, str]], rest: bool = False
) -> list[str]:
    """The score of each key and method, of several seeds as mean ± deviation."""
    found = [evaluation.spread(key, method, rest) for key, method in cells]
    form = notation(evaluation, metric, [mean for mean, _ in found])
    return [
        written(mean, form) + ("" if deviation is None else f" ± {written(deviation, form)}")
        for mean, deviation in found
    ]
