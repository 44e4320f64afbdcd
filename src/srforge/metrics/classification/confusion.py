"""`ConfusionMetric`: the base of every score made from true and false positives and negatives."""

import math
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from srforge.errors import BadValueError
from srforge.metrics.classification.probabilities import check_probabilities, extremes
from srforge.metrics.core.masks import fit_mask
from srforge.metrics.core.memo import Memo, once
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.ops.confusion import Cells, count_cells
from srforge.ops.masking import blank
from srforge.ops.precision import working_dtype
from srforge.ops.primitive import Reduced, run


class Counts(NamedTuple):
    """The cells of a confusion matrix, in float64: per sample, or pooled."""

    tp: Tensor
    fp: Tensor
    fn: Tensor
    tn: Tensor

    @property
    def predicted_positive(self) -> Tensor:
        return self.tp + self.fp

    @property
    def actual_positive(self) -> Tensor:
        return self.tp + self.fn

    @property
    def total(self) -> Tensor:
        return self.tp + self.fp + self.fn + self.tn


class ConfusionMetric(Metric):
    """Compares a map of probabilities, or of logits, with a yes/no target of the same shape.

    A pixel is predicted positive from `threshold` on, which is 0.5 if unset, and is actually
    positive where `y ≥ 0.5`. Channels are pooled. With its own threshold, a hard metric takes
    values of any range.
    """

    soft = False
    task = "binary"
    maths: ClassVar[tuple[str, ...]] = ("predicted", "actual", "calculate_score", "check_values")

    def __init__(
        self, threshold: float | None = None, from_logits: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        low, high = (0, 1) if from_logits else (-math.inf, math.inf)
        if threshold is not None and not (isinstance(threshold, Real) and low <= threshold <= high):
            wanted = (
                "a probability, from 0 to 1, even with from_logits" if from_logits else "a number"
            )
            raise BadValueError(
                f"The threshold of {type(self).__name__} must be {wanted}, not {threshold!r}."
            ).at(None, "params.threshold")
        self.threshold = 0.5 if threshold is None else float(threshold)
        self.from_logits = from_logits
        self._takes_probabilities = threshold is None and not from_logits

    def predicted(self, x: Tensor) -> Tensor:
        """Where the prediction is positive: booleans, or probabilities for a soft metric."""
        if self.soft:
            return x.sigmoid() if self.from_logits else x
        return x >= self._cut()

    def actual(self, y: Tensor) -> Tensor:
        """Where the target is positive."""
        return y >= 0.5

    def from_counts(self, counts: Counts) -> Any:
        """The metric's result, given the cells of each sample."""
        raise NotImplementedError

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Any:
        unknown = blank(x.isnan() | y.isnan(), y_mask, False)
        cells = count_cells(self.predicted(x), self.actual(y), unknown, y_mask)
        return self._typed(self.from_counts(Counts(*cells.unbind(1))), x, y)

    def check_values(self, inputs: dict[str, Any]) -> Any:
        if not self._takes_probabilities or type(self).predicted is not ConfusionMetric.predicted:
            return ()
        return check_probabilities(extremes(blank(inputs["x"], inputs[MASK])), self.name)

    def measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None, memo: Memo) -> Measurement:
        cells = Cells(None if self.soft else self._cut())
        if memo is None:
            raw, support, peaks = self._count(cells, x, y, y_mask)
        else:
            task, given = (cells, self.soft and self.from_logits), {"x": x, "y": y, MASK: y_mask}
            raw, support, peaks = once(memo, task, given, partial(self._count, cells, x, y, y_mask))
        checks = check_probabilities(peaks, self._name) if self._takes_probabilities else ()
        if not self.columns:
            raw = self._typed(self.from_counts(Counts(*raw.unbind(1))), x, y)
            raw = blank(raw, support) if isinstance(raw, Tensor) else raw
        return Measurement(raw, support, checks)

    def _score(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        x, mask = inputs.get("x"), inputs.get(MASK)
        if isinstance(x, Tensor) and isinstance(mask, Tensor) and mask.ndim != x.ndim:
            # Members recognise each other's cells by their inputs, so they must share one view.
            given = {"x": x, MASK: mask}
            fitted = once(memo, "mask axes", given, lambda: fit_mask(mask, x.shape, self.name))
            inputs = inputs | {MASK: fitted}
        return super()._score(inputs, memo)

    def score_settled(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        if self.traits.measure:
            return self.measure(**inputs, memo=memo)
        return self.score_by_stages(inputs)

    def _count(self, cells: Cells, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        if self.soft and self.from_logits:
            x = blank(x.to(working_dtype(x, y)), mask).sigmoid()
        return run(cells, x, y, mask)

    def _cut(self) -> float:
        """The threshold on the scale of `x`, which spares hard metrics the sigmoid."""
        if not self.from_logits:
            return self.threshold
        if self.threshold in (0, 1):
            return math.inf if self.threshold else -math.inf
        return math.log(self.threshold / (1 - self.threshold))

    @staticmethod
    def _typed(raw: Any, x: Tensor, y: Tensor) -> Any:
        """A finished score has the working type; counts stay in float64."""
        return raw.to(working_dtype(x, y)) if isinstance(raw, Tensor) else raw
