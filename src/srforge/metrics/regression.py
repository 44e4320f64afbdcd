"""Errors between two images, element by element."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from srforge.errors import check_positive
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.stages import Measurement, as_sum
from srforge.metrics.core.tally import mean_of_parts
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import mixed_types
from srforge.metrics.fidelity import FidelityMetric
from srforge.ops.error_sums import (
    ABSOLUTE,
    CHARBONNIER,
    MOST_DECIBELS,
    SQUARED,
    MeanError,
    decibels,
)
from srforge.ops.masking import blank
from srforge.ops.precision import promote
from srforge.ops.primitive import Reduced, run

Run = Callable[[MeanError, Tensor, Tensor, Tensor | None], Reduced]
"""`ops.primitive.run`, or what `CorrectedLoss` puts in its place."""


class _ElementError(Metric, kernel=True):
    best_min = True
    _mean_error: MeanError
    _unit_pairs = staticmethod(mixed_types)

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self._mean_error.pointwise(x, y)

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None, run: Run = run) -> Measurement:
        if self.reduction == "none":
            return self._run_stages({"x": x, "y": y, MASK: y_mask})
        mean, count, _ = run(self._mean_error, x, y, y_mask)
        pairs = () if x.dtype is y.dtype else self._unit_pairs({"x": x, "y": y, MASK: y_mask})
        if self.aggregate != "macro" or self.reduction == "sum":
            mean = as_sum(mean, count, x, self.aggregate)
        return Measurement(mean, count, (), pairs)

    def _ranking_error(self) -> MeanError | None:
        return self._mean_error if self.reduction == "mean" and self.best_min else None


class L1(_ElementError):
    """Mean absolute error, `|x − y|`, in the units of the inputs.

    >>> L1()(x=torch.zeros(2, 1, 4, 4), y=torch.ones(2, 1, 4, 4))["L1"].raw
    tensor([1., 1.])
    """

    _mean_error = MeanError(ABSOLUTE)


class MSE(_ElementError):
    """Mean squared error, `(x − y)²`."""

    _mean_error = MeanError(SQUARED)


class Charbonnier(_ElementError):
    """`sqrt((x − y)² + epsilon²)`: L1 with a smooth minimum. Equal images score `epsilon`."""

    def __init__(self, epsilon: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive("Charbonnier", "epsilon", epsilon)
        self._mean_error = MeanError(CHARBONNIER, float(epsilon))

    @property
    def epsilon(self) -> float:
        return self._mean_error.epsilon


class PSNR(FidelityMetric, unit="dB", decimals=3, cap=MOST_DECIBELS):
    """Peak signal-to-noise ratio in dB, `−10·log10(MSE / data_range²)`, at most 120.

    The error is taken over all channels together, and the prediction is not clipped.

    >>> PSNR()(x=torch.full((1, 3, 4, 4), 0.1), y=torch.zeros(1, 3, 4, 4))["PSNR"].raw
    tensor([20.])
    """

    aggregations = ("macro", "micro")
    uses_reduction = True
    _mean_error = MeanError(SQUARED)

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None, run: Run = run) -> Measurement:
        given = x, y, y_mask
        x, y, mask, data_range = self._framed(x, y, y_mask, 1)
        usual = self.aggregate == "macro" and self.reduction == "mean" and self._stages.kernel
        error = MeanError(SQUARED, 0.0, data_range) if usual else self._mean_error
        value, count, peaks = run(error, x, y, mask)
        checks, pairs = self._check_units(peaks, data_range, *given)
        if usual:
            return Measurement(value, count, checks, pairs)
        if self.aggregate != "macro":
            parts = as_sum(value / data_range**2, count, x, self.aggregate)
            return Measurement(parts, count, checks, pairs)
        if self.reduction == "sum" and self._stages.kernel:
            errors = as_sum(value, count, x, "macro")
        else:  # A map is wanted, or a subclass may have its own `reduce`.
            errors = self.reduce(error.pointwise(*(blank(t, mask) for t in promote(x, y))), mask)
        scored = mask if self.reduction == "none" else count
        return Measurement(blank(decibels(errors / data_range**2), scored), count, checks, pairs)

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return self.aggregate == "macro" or bool(self.luma)

    def finalize(self, raw: dict[str, Tensor]) -> Tensor:
        return decibels(mean_of_parts(raw))

    def _ranking_error(self) -> MeanError | None:
        plain = self.reduction == "mean" and not self.luma and not self.crop_border
        return self._mean_error if plain and not self.best_min else None
