"""The four cells of the confusion matrix, each as a total over an epoch."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from srforge.errors import BadTypeError
from srforge.metrics.classification.confusion import ConfusionMetric, Counts
from srforge.metrics.core.masks import sum_and_count
from srforge.metrics.core.tally import POOLED_RULES
from srforge.ops.masking import blank
from srforge.ops.precision import exact_dtype


class ConfusionCount(ConfusionMetric):
    """A number of pixels, summed over images and bands. It never enters a total.

    A subclass sets `best_min` and writes `indicator`.
    """

    differentiable = False
    uses_reduction = True
    reductions = POOLED_RULES

    def __init__(
        self, threshold: float | None = None, from_logits: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(threshold, from_logits, **kwargs)
        if type(self).indicator is ConfusionCount.indicator:
            raise BadTypeError(f"{type(self).__name__} must write indicator(self, x, y).")

    def indicator(self, x: Tensor, y: Tensor) -> Tensor:
        """True for each element that counts."""
        raise NotImplementedError

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Any:
        unknown = blank(x.isnan() | y.isnan(), y_mask, False)
        counted = self.indicator(x, y).to(exact_dtype(x)).masked_fill(unknown, torch.nan)
        return sum_and_count(counted, y_mask)

    def finalize(self, raw: dict[str, Tensor]) -> Tensor:
        return raw["sum"]


class _Cell(ConfusionCount, kernel=("indicator",)):
    """A count that the one pass over the pixels already yields."""

    _is_predicted: ClassVar[bool]
    _is_actual: ClassVar[bool]

    def indicator(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.predicted(x) == self._is_predicted) & (self.actual(y) == self._is_actual)

    def _from_counts(self, counts: Counts) -> dict[str, Tensor]:
        cell = counts[2 * (not self._is_predicted) + (not self._is_actual)]
        return {"sum": cell, "count": counts.total}


class TruePositives(_Cell):
    """The number of pixels rightly predicted positive."""

    best_min, _is_predicted, _is_actual = False, True, True


class FalsePositives(_Cell):
    """The number of pixels wrongly predicted positive."""

    best_min, _is_predicted, _is_actual = True, True, False


class FalseNegatives(_Cell):
    """The number of positive pixels that were missed."""

    best_min, _is_predicted, _is_actual = True, False, True


class TrueNegatives(_Cell):
    """The number of pixels rightly predicted negative."""

    best_min, _is_predicted, _is_actual = False, False, False
