"""Scores of an image's gradients: their error against a target, and their size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.metrics.masks import across_channels
from srforge.metrics.metric import Measurement, Metric
from srforge.metrics.options import check_not_negative, check_size
from srforge.metrics.roots import root
from srforge.ops.error_sums import ABSOLUTE, SQUARED, MeanError
from srforge.ops.masking import blank, erode_mask, sample_sums, valid_count, weigh, weights
from srforge.ops.precision import divide_or_zero, promote
from srforge.ops.primitive import as_planes, run

_ALL, _HEAD, _TAIL = slice(None), slice(None, -1), slice(1, None)


class MGE(Metric):
    """Mean gradient error: the mean of `(G(x) − G(y))²`.

    `G = sqrt(gx² + gy² + eps)`, from unnormalised 3×3 Sobel kernels on the reflected image. With
    `square_diff=False` the absolute difference is averaged, and with `per_channel=False` the
    channels are averaged first. A pixel counts only if its 3×3 window is valid.
    """

    best_min = True

    def __init__(
        self, per_channel: bool = True, square_diff: bool = True, eps: float = 1e-6, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_not_negative("MGE", "eps", eps)
        self.per_channel, self.square_diff, self.eps = per_channel, square_diff, eps

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Tensor:
        return self.measure(x, y, y_mask).raw

    def measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        check_size(self.name, x, 2)
        x, y, mask = as_planes(x, y, y_mask)
        x, y = (blank(image, mask) for image in promote(x, y))
        if not self.per_channel:
            x, y = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
            mask = None if mask is None else across_channels(mask)
        mask = None if mask is None else erode_mask(mask, 3)
        error = MeanError(SQUARED if self.square_diff else ABSOLUTE)
        value, count, _ = run(error, self._edges(x), self._edges(y), mask)
        return Measurement(value * (2 if self.square_diff else math.sqrt(2)), count)

    def _edges(self, image: Tensor) -> Tensor:
        """`G / √2`. Sobel's two responses are `u + v` and `u − v`, of the 2×2 sums' diagonals."""
        padded = F.pad(image, (1, 1, 1, 1), mode="reflect")
        rows = padded[..., _HEAD, :] + padded[..., _TAIL, :]
        sums = rows[..., _HEAD] + rows[..., _TAIL]
        u = sums[..., _TAIL, _TAIL] - sums[..., _HEAD, _HEAD]
        v = sums[..., _HEAD, _TAIL] - sums[..., _TAIL, _HEAD]
        squares = _squared_length(u, v)
        return squares.add_(self.eps / 2).sqrt_() if self.eps else root(squares)


class TotalVariation(Metric):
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

    def settle(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return super().settle(inputs | {"y": None} if self.traits.measure else inputs)

    def calculate_score(
        self, x: Tensor, y: Tensor | None = None, y_mask: Tensor | None = None
    ) -> Tensor:
        return self.measure(x, y, y_mask).raw

    def measure(self, x: Tensor, y: Tensor | None, y_mask: Tensor | None) -> Measurement:
        if not (self.anisotropic and x.ndim > 2 and max(x.shape[-2:]) > 1):
            check_size(self.name, x, 2)
        (x,) = promote(x)
        x = blank(x, y_mask)
        across = _ALL if self.anisotropic else _HEAD
        ends = [
            ((..., across, _HEAD), (..., across, _TAIL)),
            ((..., _HEAD, across), (..., _TAIL, across)),
        ]
        dx, dy = (x[end] - x[start] for start, end in ends)
        mx = my = None
        if y_mask is not None:
            mask = weights(y_mask, x.dtype if y_mask.is_floating_point() else torch.bool)
            mx, my = (mask[start] * mask[end] for start, end in ends)

        if self.anisotropic:
            terms = [(dx.abs(), mx), (dy.abs(), my)]
        else:
            terms = [(root(_squared_length(dx, dy)), None if mx is None or my is None else mx * my)]
        totals = [sample_sums(weigh(sizes, weight)) for sizes, weight in terms]
        counts = [valid_count(sizes, weight) for sizes, weight in terms if sizes.numel()]
        count = sum(counts[1:], counts[0])
        mean = divide_or_zero(sum(totals[1:], totals[0]), count)
        mean = mean if self.anisotropic else blank(mean + self.eps, count)
        return Measurement(mean, None if y_mask is None else count)


def _squared_length(u: Tensor, v: Tensor) -> Tensor:
    return (u * u).addcmul_(v, v)
