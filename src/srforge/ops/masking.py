"""Masked sums and erosion. A mask here has the axes of its tensor, each of equal size or 1."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.ops.precision import divide_or_zero, exact_dtype


def flags_or_weights(mask: Tensor) -> Tensor:
    """A float mask as it is, and any other as booleans, in which non-zero is true."""
    return mask if mask.is_floating_point() else mask.bool()


def weights(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as numbers in [0, 1]. In a boolean or integer mask, non-zero is 1."""
    return flags_or_weights(mask).to(dtype)


def blank(values: Tensor, mask: Tensor | None, fill: float = 0) -> Tensor:
    """Replace what lies under a zero mask, so that it reaches neither a value nor a gradient."""
    return values if mask is None else torch.where(mask.bool(), values, fill)


def plane_sum(pictures: Tensor) -> Tensor:
    """The sum over height and width, which stay as axes of size 1."""
    return pictures.sum((-2, -1), keepdim=True)


def per_sample(values: Tensor) -> Tensor:
    """A `[B, N]` view or copy of `[B, ...]`."""
    return values.reshape(len(values), math.prod(values.shape[1:]))


def sample_sums(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The sum over every axis but the first, without copying a strided input."""
    if values.ndim == 1:
        return values.to(dtype or values.dtype)
    return values.sum(tuple(range(1, values.ndim)), dtype=dtype)


def weigh(values: Tensor, mask: Tensor | None) -> Tensor:
    """`mask · values`, and exactly 0 under a zero mask."""
    if mask is not None and mask.is_floating_point():
        return blank(values, mask) * mask.to(values.dtype)
    return blank(values, mask)


def valid_count(values: Tensor, mask: Tensor | None) -> Tensor:
    """Per sample, the sum of the mask once it is expanded to the shape of `values`."""
    size = math.prod(values.shape[1:])
    if mask is None:
        return values.new_full((len(values),), size, dtype=exact_dtype(values))
    counted = sample_sums(flags_or_weights(mask), exact_dtype(values))
    return counted * (size // math.prod(mask.shape[1:]))


def masked_mean(values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Per sample, the weighted mean, or 0 if nothing is valid; and, with a mask, its weight."""
    if mask is None:
        return sample_sums(values) / math.prod(values.shape[1:]), None
    count = valid_count(values, mask)
    return divide_or_zero(sample_sums(weigh(values, mask)), count), count


def erode(mask: Tensor, window_size: int) -> Tensor:
    """The minimum over each window that lies wholly inside the last two axes."""
    for axis in (-2, -1):
        covered = 1
        while covered < window_size:  # Each pass doubles the reach of the minimum.
            step = min(covered, window_size - covered)
            length = mask.shape[axis] - step
            mask = torch.minimum(mask.narrow(axis, 0, length), mask.narrow(axis, step, length))
            covered += step
    return mask


def erode_mask(mask: Tensor, window_size: int) -> Tensor:
    """A minimum filter over the last two axes that keeps the size. The image's edge erodes nothing.

    >>> erode_mask(torch.tensor([[1.0, 1.0, 1.0, 0.5]]), 3)
    tensor([[1.0000, 1.0000, 0.5000, 0.5000]])
    """
    mask = flags_or_weights(mask)
    margins = (window_size // 2, (window_size - 1) // 2) * 2
    return erode(F.pad(mask, margins, value=1), window_size)
