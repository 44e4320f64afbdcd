"""`ConfusionMetric`: the base of every score made from true and false positives and negatives."""

import math
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from srforge.errors import BadValueError
from srforge.metrics.classification.probabilities import check_probabilities
from srforge.metrics.core.calls import Memo, once
from srforge.metrics.core.checks import extremes
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.ops.confusion import Cells, count_cells
from srforge.ops.masking import blank
from srforge.ops.precision import working_dtype
from srforge.ops.primitive import run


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


class ConfusionMetric(Metric, task="binary", kernel=("predicted", "actual")):
    """Compares a map of probabilities, or of logits, with a yes/no target of the same shape.

    A pixel is predicted positive from `threshold` on, which is 0.5 if unset, and is actually
    positive where `y ≥ 0.5`. Channels are pooled. With its own threshold, a hard metric takes
    values of any range.
    """

    soft = False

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

    def _instance_traits(self) -> dict[str, Any]:
        return {"logits": self.from_logits, "threshold": None if self.soft else self.threshold}

    def predicted(self, x: Tensor) -> Tensor:
        """Where the prediction is positive: booleans, or probabilities for a soft metric."""
        if self.soft:
            return x.sigmoid() if self.from_logits else x
        return x >= self._cut()

    def actual(self, y: Tensor) -> Tensor:
        """Where the target is positive."""
        return y >= 0.5

    def _from_counts(self, counts: Counts) -> Any:
        """The metric's result, given the cells of each sample."""
        raise NotImplementedError

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Any:
        unknown = blank(x.isnan() | y.isnan(), y_mask, False)
        cells = count_cells(self.predicted(x), self.actual(y), unknown, y_mask)
        return self._typed(self._from_counts(Counts(*cells.unbind(1))), x, y)

    def _check_values(self, inputs: dict[str, Any]) -> Any:
        if not self._takes_probabilities or type(self).predicted is not ConfusionMetric.predicted:
            return ()
        return check_probabilities(extremes(blank(inputs["x"], inputs[MASK])), self.name)

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        """The cells, which `_score_band` finishes."""
        if self.soft and self.from_logits:
            x = blank(x.to(working_dtype(x, y)), y_mask).sigmoid()
        cells, support, peaks = run(Cells(None if self.soft else self._cut()), x, y, y_mask)
        checks = check_probabilities(peaks, self._name) if self._takes_probabilities else ()
        return Measurement(cells, support, checks)

    def _score_band(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        count = partial(super()._score_band, inputs, memo)
        if not self._stages.kernel:
            return count()
        # The members of a combiner that count alike do so once.
        how = Cells, self.soft, self.threshold, self.from_logits, self._takes_probabilities
        result = count() if memo is None else once(memo, how, inputs, count)
        if self._part_columns:
            return result
        cells, support, checks, _ = result
        raw = self._typed(self._from_counts(Counts(*cells.unbind(1))), inputs["x"], inputs["y"])
        return Measurement(blank(raw, support) if isinstance(raw, Tensor) else raw, support, checks)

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
