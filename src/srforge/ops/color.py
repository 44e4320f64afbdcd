"""Luma, and rounding to the levels of an image file."""

import torch
from torch import Tensor

from srforge.errors import BadValueError
from srforge.ops.precision import working_dtype
from srforge.torch_internals import is_traced

_BT601_RED, _BT601_GREEN, _BT601_BLUE, _BT601_BLACK = 65.481, 128.553, 24.966, 16.0
_BAND_VALUES = 1 << 20


def luma(image: Tensor, data_range: float = 1.0, rounded: bool = False, axis: int = -3) -> Tensor:
    """BT.601 limited-range luma of an RGB image, on the image's own scale, in one channel.

    `rounded` rounds it to 8-bit levels, as MATLAB's `rgb2ycbcr` does, and passes the gradient
    straight through. A one-channel image is returned as it is.

    >>> red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(3, 1, 1)
    >>> luma(red, 255, rounded=True)
    tensor([[[81.]]])
    """
    if image.shape[axis] == 1:
        return image
    if image.shape[axis] != 3:
        raise BadValueError(
            f"Luma is defined for 1 or 3 (RGB) channels, but the image has {image.shape[axis]}. "
            "Select the RGB channels first, or score without luma."
        )
    has_rows = axis % image.ndim < image.ndim - 2
    if image.is_cpu and not is_traced() and has_rows and image.numel() > _BAND_VALUES:
        # In bands, the temporaries stay in the cache and need no fresh memory.
        bands = image.split(max(1, _BAND_VALUES * image.shape[-2] // image.numel()), -2)
        return torch.cat([_luma(band, data_range, rounded, axis) for band in bands], -2)
    return _luma(image, data_range, rounded, axis)


def _luma(image: Tensor, data_range: float, rounded: bool, axis: int) -> Tensor:
    dtype = working_dtype(image)
    red, green, blue = image.split(1, axis)
    levels = red.to(dtype) * (_BT601_RED / data_range)
    levels.add_(green.to(dtype), alpha=_BT601_GREEN / data_range)
    levels.add_(blue.to(dtype), alpha=_BT601_BLUE / data_range).add_(_BT601_BLACK)
    if rounded:
        levels = round_half_up(levels)
    return levels if data_range == 255 else levels.mul_(data_range / 255)


def quantize(image: Tensor, levels: float = 255) -> Tensor:
    """Clamp to [0, 1] and round to `levels` steps, as saving does, with a straight gradient.

    >>> quantize(torch.tensor([-0.1, 0.3, 1.2]), levels=4)
    tensor([0.0000, 0.2500, 1.0000])
    """
    return round_half_up(image.to(working_dtype(image)).clamp(0, 1) * levels).div_(levels)


def round_half_up(values: Tensor, most: int | None = None) -> Tensor:
    """Round a temporary, in place if no gradient is wanted, and clip it to `[0, most]`."""
    if values.requires_grad:
        return round_half_up(values.detach().clone(), most) + (values - values.detach())
    values.add_(0.5).floor_()
    return values if most is None else values.clamp_(0, most)
