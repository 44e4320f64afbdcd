"""Errors of multispectral images that are defined across bands."""

from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadTypeError, BadValueError, check_positive, one_of
from srforge.metrics.core.masks import across_channels, fit_mask
from srforge.metrics.core.metric import KernelScore, Metric
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import LOWEST_UNIT_VALUE, Pair, like_peaks, one_pair
from srforge.metrics.roots import root
from srforge.ops.error_sums import SQUARED, MeanError
from srforge.ops.masking import sample_sums, weigh, weights
from srforge.ops.precision import divide_or_zero, working_dtype
from srforge.ops.primitive import as_planes, run


class SAM(Metric):
    """Spectral angle (Kruse et al. 1993): the angle between the channel vectors at each pixel.

    It is the `atan2` of the parts of `x` across and along `y`, which stays exact near 0 and π. One
    zero vector gives π/2 and two give 0, without a gradient. Dicts of bands are joined.

    >>> x, y = torch.tensor([[1.0, 0.0]]), torch.tensor([[3.0, 3.0]])
    >>> SAM(unit="degrees")(x=x, y=y)["SAM"].raw
    tensor([45.])
    """

    best_min = True

    def __init__(self, unit: str = "radians", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        one_of("SAM", "unit", unit, ("radians", "degrees"))
        self.unit = unit

    def _instance_traits(self) -> dict[str, Any]:
        return {"unit": self.unit}

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return getattr(inputs["x"], "ndim", 3) == 3  # `[B, C]` is a batch of spectra.

    def pointwise(self, x: Tensor | dict[str, Tensor], y: Tensor | dict[str, Tensor]) -> Tensor:
        if isinstance(x, dict) or isinstance(y, dict):
            x, y = self._stack_bands({"x": x, "y": y}).values()
        assert isinstance(x, Tensor) and isinstance(y, Tensor)
        if x.ndim < 2:
            raise BadValueError(
                f"{self.name} needs spectra along the channels, [B, C, ...], but x has shape "
                f"{list(x.shape)}."
            ).at(self, "io")
        (x, has_x), (y, has_y) = _rescaled(x), _rescaled(y)
        along, y_squared = _dot(x, y), torch.where(has_y, _dot(y, y), 1)
        rejection = torch.addcmul(x, y, along / y_squared, value=-1)
        across = root(_dot(rejection, rejection) * y_squared)
        # Products, unlike `where`, let a NaN through.
        both = has_x & has_y
        angle = torch.atan2(across * both + (has_x ^ has_y), along * both + ~(has_x | has_y))
        return angle if self.unit == "radians" else angle.rad2deg()

    def _stack_bands(self, inputs: dict[str, Any]) -> dict[str, Any]:
        x, y, mask = inputs["x"], inputs["y"], inputs.get(MASK)
        _check_both_dicts(self, x, y)
        names = [band for band in x if band in y]
        stacks = [[_with_channels(bands[name]) for name in names] for bands in (x, y)]
        sizes = [
            {name: list(band.shape[2:]) for name, band in zip(names, stack, strict=True)}
            for stack in stacks
        ]
        if len({tuple(size) for each in sizes for size in each.values()}) > 1:
            raise BadValueError(
                f"{self.name} needs bands of one size, but x has {sizes[0]} and y has {sizes[1]}. "
                "Resize the bands, or select those of one resolution."
            ).at(self, "io")
        dtype = working_dtype(*stacks[0], *stacks[1])
        x, y = (torch.cat([band.to(dtype) for band in stack], 1) for stack in stacks)
        if isinstance(mask, dict):
            fitted = [
                fit_mask(mask[name], band.shape, self.name)
                for name, band in zip(names, stacks[1], strict=True)
            ]
            soft = any(each.is_floating_point() for each in fitted)
            mask = torch.cat([weights(each, dtype if soft else torch.bool) for each in fitted], 1)
            mask = across_channels(mask)
        return inputs | {"x": x, "y": y} | ({MASK: mask} if MASK in inputs else {})


class ERGAS(KernelScore, kernel=True):
    """Relative global error (Wald 2000): `100/scale · sqrt(mean_c(MSE_c / mean(y_c)²))`.

    Bands may differ in size. A band with no valid pixel is left out, and so is one whose target
    has a mean of 0, for which a relative error is undefined.
    """

    best_min = True
    _unit_pairs = staticmethod(one_pair)

    def __init__(self, scale: float = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive("ERGAS", "scale", scale)
        self.scale = scale

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def calculate_score(
        self,
        x: Tensor | dict[str, Tensor],
        y: Tensor | dict[str, Tensor],
        y_mask: Tensor | dict[str, Tensor] | None = None,
    ) -> Tensor:
        return super().calculate_score(x, y, y_mask)

    def _measure(self, x: Any, y: Any, y_mask: Any) -> Measurement:
        if any(isinstance(each, dict) for each in (x, y, y_mask)):
            _check_both_dicts(self, x, y)
            masks = y_mask if isinstance(y_mask, dict) else dict.fromkeys(x, y_mask)
            moments = [_band_moments(x[band], y[band], masks[band]) for band in x]
            errors, means = (torch.cat([each[k] for each in moments], 1) for k in (0, 1))
            pairs = tuple(pair for each in moments for pair in each[2])
        else:
            errors, means, pairs = _band_moments(x, y, y_mask)
        count = (means != 0).sum(1)
        relative = divide_or_zero(divide_or_zero(errors, means.square()).sum(1), count)
        return Measurement(root(relative) * (100 / self.scale), count, (), pairs)


def _band_moments(x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    """Each band's mean squared error and mean target, both `[B, C]`; and the pairs to check."""
    given = x, y, mask
    x, y, mask = as_planes(x, y, mask)
    batch, bands, *grid = x.shape
    if mask is not None:
        mask = mask.expand(x.shape).reshape(-1, 1, *grid)
    x, y = x.reshape(-1, 1, *grid), y.reshape(-1, 1, *grid)
    errors, count, peaks = run(MeanError(SQUARED), x, y, mask)
    if count is None:
        means = y.mean((1, 2, 3), dtype=errors.dtype)
    else:
        means = divide_or_zero(sample_sums(weigh(y.to(errors.dtype), mask)), count)
    pairs = () if like_peaks(peaks) and peaks[2] >= LOWEST_UNIT_VALUE else (Pair(*given),)
    return errors.view(batch, bands), means.view(batch, bands), pairs


def _check_both_dicts(metric: Metric, x: Any, y: Any) -> None:
    if not (isinstance(x, dict) and isinstance(y, dict)):
        raise BadTypeError(
            f"{metric.name} needs x and y both as dicts of bands or, like the mask, both as "
            f"tensors, but x is a {type(x).__name__} and y a {type(y).__name__}."
        ).at(metric, "io")


def _with_channels(band: Tensor) -> Tensor:
    return band[:, None] if band.ndim == 3 else band


def _rescaled(spectra: Tensor) -> tuple[Tensor, Tensor]:
    """Vectors whose largest component is ±1, so that squares stay in range; and which are not 0."""
    plain = spectra.detach()
    largest = torch.maximum(plain.amax(1, keepdim=True), -plain.amin(1, keepdim=True))
    exists = largest != 0
    return spectra / torch.where(exists, largest, 1), exists


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
