"""`Criterion`: what a trainer can optimise or judge by, be it one metric or several."""

import math
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import nn

from srforge.errors import BadValueError
from srforge.metrics.core.scores import MetricScores


class Criterion(nn.Module):
    """Reads an entry and returns `MetricScores`."""

    _weight: float

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    @property
    def weight(self) -> float:
        """The factor in the weighted total. With 0 a score is only watched."""
        return self._weight

    @weight.setter
    def weight(self, weight: float) -> None:
        if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
            raise BadValueError(
                f"The weight of {type(self).__name__} must be a finite number, not {weight!r}."
            ).at(None, "params.weight")
        self._weight = float(weight)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **fields: Any) -> MetricScores: ...
