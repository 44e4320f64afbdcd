"""Scores of an image's gradients: their error against a target, and their size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.errors import check_not_negative
from srforge.metrics.core.inputs import check_size
from srforge.metrics.core.masks import across_channels
from srforge.metrics.core.metric import KernelScore
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import mixed_types
from srforge.metrics.roots import root
from srforge.ops.error_sums import ABSOLUTE, SQUARED, MeanError
from srforge.ops.masking import blank, erode_mask, masked_mean, weights
from srforge.ops.precision import divide_or_zero, promote
from srforge.ops.primitive import as_planes, run
from srforge.ops.variation import mean_step

_HEAD, _TAIL = slice(None, -1), slice(1, None)


class MGE(KernelScore):
    """Mean gradient error: the mean of `(G(x) − G(y))²`.

    `G = sqrt(gx² + gy² + eps)`, from unnormalised 3×3 Sobel kernels on the reflected image. With
    `square_diff=False` the absolute difference is averaged, and with `per_channel=False` the
    channels are averaged first. A pixel counts only if its 3×3 window is valid.
    """

    best_min = True
    _unit_pairs = staticmethod(mixed_types)

    def __init__(
        self, per_channel: bool = True, square_diff: bool = True, eps: float = 1e-6, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_not_negative("MGE", "eps", eps)
        self.per_channel, self.square_diff, self.eps = per_channel, square_diff, eps

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return not self.per_channel or inputs.get(MASK) is not None

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        check_size(self.name, x, 2)
        pairs = self._unit_pairs({"x": x, "y": y, MASK: y_mask})
        x, y, mask = as_planes(x, y, y_mask)
        x, y = (blank(image, mask) for image in promote(x, y))
        if not self.per_channel:
            x, y = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
            mask = None if mask is None else across_channels(mask)
        mask = None if mask is None else erode_mask(mask, 3)
        error = MeanError(SQUARED if self.square_diff else ABSOLUTE)
        value, count, _ = run(error, self._edges(x), self._edges(y), mask)
        return Measurement(value * (2 if self.square_diff else math.sqrt(2)), count, (), pairs)

    def _edges(self, image: Tensor) -> Tensor:
        """`G / √2`. Sobel's two responses are `u + v` and `u − v`, of the 2×2 sums' diagonals."""
        padded = F.pad(image, (1, 1, 1, 1), mode="reflect")
        rows = padded[..., _HEAD, :] + padded[..., _TAIL, :]
        sums = rows[..., _HEAD] + rows[..., _TAIL]
        u = sums[..., _TAIL, _TAIL] - sums[..., _HEAD, _HEAD]
        v = sums[..., _HEAD, _TAIL] - sums[..., _TAIL, _HEAD]
        squares = _squared_length(u, v)
        return squares.add_(self.eps / 2).sqrt_() if self.eps else root(squares)


class TotalVariation(KernelScore, kernel=True):
    """The mean size of the forward differences `dx` and `dy` of `x`. It does not use `y`.

    The isotropic form is the mean of `sqrt(dx² + dy²) + eps`, and the anisotropic form the mean
    of all `|dx|` and `|dy|`. A difference weighs the product of the mask at its two ends.

    >>> TotalVariation(anisotropic=True)(x=torch.tensor([[[0.0, 1.0, 4.0]]])).mean_raw()
    {'TotalVariation': tensor(2.)}
    """

    best_min = True

    def __init__(self, anisotropic: bool = False, eps: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_not_negative("TotalVariation", "eps", eps)
        self.anisotropic, self.eps = anisotropic, eps

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return inputs.get(MASK) is not None

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return super()._fit_inputs(inputs | {"y": None} if self._stages.kernel else inputs)

    def calculate_score(
        self, x: Tensor, y: Tensor | None = None, y_mask: Tensor | None = None
    ) -> Tensor:
        return super().calculate_score(x, y, y_mask)

    def _measure(self, x: Tensor, y: Tensor | None, y_mask: Tensor | None) -> Measurement:
        if not (self.anisotropic and x.ndim > 2 and max(x.shape[-2:]) > 1):
            check_size(self.name, x, 2)
        (x,) = promote(x)
        mask = y_mask
        if mask is not None:
            mask = weights(mask, x.dtype if mask.is_floating_point() else torch.bool)
        return Measurement(*(self._anisotropic if self.anisotropic else self._isotropic)(x, mask))

    def _anisotropic(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        means: list[Tensor] = []
        counts: list[Any] = []
        x, _, mask = as_planes(x, x, mask)
        for axis in -1, -2:
            if (length := x.shape[axis]) > 1:
                mean, count, _ = mean_step(x, mask, axis)
                means.append(mean)
                counts.append(x.numel() // length * (length - 1) if count is None else count)
        count = sum(counts[1:], counts[0])
        if mask is None:
            return means[0].lerp(means[-1], counts[-1] / count), None
        return means[0].lerp(means[-1], divide_or_zero(counts[-1], count).to(x.dtype)), count

    def _isotropic(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        corner, right, below = (..., _HEAD, _HEAD), (..., _HEAD, _TAIL), (..., _TAIL, _HEAD)
        x = blank(x, mask)
        origin = x[corner]
        sizes = root(_squared_length(x[right] - origin, x[below] - origin))
        weight = None if mask is None else mask[corner] * mask[corner] * mask[right] * mask[below]
        mean, count = masked_mean(sizes, weight)
        return blank(mean + self.eps, count), count


def _squared_length(u: Tensor, v: Tensor) -> Tensor:
    return (u * u).addcmul_(v, v)
