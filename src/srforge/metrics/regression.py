"""Errors between two images, element by element."""

from typing import Any

from torch import Tensor

from srforge.errors import check_positive
from srforge.metrics.fidelity import FidelityMetric
from srforge.metrics.metric import Metric
from srforge.metrics.metric_entry import mean_of_parts
from srforge.metrics.stages import Measurement, scores_of
from srforge.ops.error_sums import ABSOLUTE, CHARBONNIER, SQUARED, MeanError
from srforge.ops.masking import blank, valid_count, weigh
from srforge.ops.precision import promote
from srforge.ops.primitive import Reduced, run

_SMALLEST_RELATIVE_ERROR = 1e-12  # 120 dB


def _reduced_error(
    metric: Metric, error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None
) -> tuple[Any, Reduced]:
    """An error in the form that the metric's `reduction` and `aggregate` ask for."""
    result = run(error, x, y, mask)
    if metric.aggregate == "macro" and metric.reduction == "mean":
        return result.value, result
    if metric.aggregate == "macro" and metric.reduction == "none":
        x, y = promote(x, y)
        return weigh(error.pointwise(blank(x, mask), blank(y, mask)), mask), result
    count = valid_count(x, None) if result.count is None else result.count
    total = (result.value * count).to(result.value.dtype)
    return total if metric.aggregate == "macro" else {"sum": total, "count": count}, result


class _ElementError(Metric):
    best_min = True
    error: MeanError

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self.error.pointwise(x, y)

    def measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        raw, result = _reduced_error(self, self.error, x, y, y_mask)
        return Measurement(raw, result.count)

    def ranking_error(self) -> MeanError | None:
        """An error whose mean orders images as this metric does, if there is one."""
        return self.error if self.traits.measure and self.reduction == "mean" else None


class L1(_ElementError):
    """Mean absolute error, `|x − y|`, in the units of the inputs.

    >>> L1()(x=torch.zeros(2, 1, 4, 4), y=torch.ones(2, 1, 4, 4))["L1"].raw
    tensor([1., 1.])
    """

    error = MeanError(ABSOLUTE)


class MSE(_ElementError):
    """Mean squared error, `(x − y)²`."""

    error = MeanError(SQUARED)


class Charbonnier(_ElementError):
    """`sqrt((x − y)² + epsilon²)`: L1 with a smooth minimum. Equal images score `epsilon`."""

    def __init__(self, epsilon: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive("Charbonnier", "epsilon", epsilon)
        self.error = MeanError(CHARBONNIER, float(epsilon))

    @property
    def epsilon(self) -> float:
        return self.error.epsilon


class PSNR(FidelityMetric):
    """Peak signal-to-noise ratio in dB, `−10·log10(MSE / data_range²)`, at most 120.

    The error is taken over all channels together, and the prediction is not clipped.

    >>> PSNR()(x=torch.full((1, 3, 4, 4), 0.1), y=torch.zeros(1, 3, 4, 4))["PSNR"].raw
    tensor([20.])
    """

    aggregations = ("macro", "micro")
    uses_reduction = True
    error = MeanError(SQUARED)

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Any:
        return scores_of(self.measure(x, y, y_mask))

    def measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        x, y, mask, data_range = self.frame(x, y, y_mask, smallest=1)
        error, result = _reduced_error(self, self.error, x, y, mask)
        checks = self.check_peak(result.extremes, data_range)
        if self.aggregate != "macro":
            error["sum"] = error["sum"] / data_range**2
            return Measurement(error, result.count, checks)
        if not self.traits.measure:  # A subclass may have its own `reduce`.
            error = self.reduce(
                self.error.pointwise(*(blank(t, mask) for t in promote(x, y))), mask
            )
        decibels = _decibels(error if data_range == 1 else error / data_range**2)
        scored = mask if self.reduction == "none" else result.count
        return Measurement(
            decibels if scored is None else decibels * scored.bool(), result.count, checks
        )

    def finalize(self, raw: dict[str, Tensor]) -> Tensor:
        return _decibels(mean_of_parts(raw))

    def ranking_error(self) -> MeanError | None:
        """An error whose mean orders images as this metric does, if there is one."""
        plain = self.reduction == "mean" and not self.luma and not self.crop_border
        return self.error if plain and self.traits.measure else None


def _decibels(relative_error: Tensor) -> Tensor:
    return relative_error.clamp_min(_SMALLEST_RELATIVE_ERROR).log10().mul_(-10.0)
