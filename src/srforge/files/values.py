"""Between the values in a file and the values that models and metrics see."""

from collections.abc import Mapping

import torch
from torch import Tensor

from srforge.errors import BadValueError


def full_scale(dtype: torch.dtype, max_value: float | None = None) -> float:
    """The stored value that stands for 1.

    For integers it is `max_value`, or else the largest value of an 8 or 16-bit type. Floats, and
    wider integers without a `max_value`, are not scaled.
    """
    if max_value is not None and not max_value > 0:
        raise BadValueError(f"max_value must be positive, not {max_value}.").at(
            None, "params.max_value"
        )
    if dtype.is_floating_point or dtype == torch.bool:
        return 1
    return max_value or (torch.iinfo(dtype).max if dtype.itemsize <= 2 else 1)


def to_float(pixels: Tensor, max_value: float | None = None) -> Tensor:
    """Stored values as a float32 image.

    >>> to_float(torch.tensor([0, 2500], dtype=torch.uint16), max_value=10000)
    tensor([0.0000, 0.2500])
    """
    scale = full_scale(pixels.dtype, max_value)
    return pixels.float() if scale == 1 else pixels.float().div_(scale)


def to_stored(
    image: Tensor, dtype: torch.dtype, max_value: float | None = None, nodata: float | None = None
) -> Tensor:
    """The reverse of `to_float`: integers are rounded half up and clipped. NaN becomes `nodata`."""
    image = image.detach()
    if dtype.is_floating_point:
        image = image.to(dtype)
        return image if nodata is None else image.masked_fill(image.isnan(), nodata)
    exact = torch.float64 if dtype.itemsize > 2 else torch.promote_types(image.dtype, torch.float32)
    limits = torch.iinfo(dtype)
    values = (image.to(exact) * full_scale(dtype, max_value)).add_(0.5).floor_()
    values.clamp_(limits.min, limits.max)
    if nodata is not None:
        values.nan_to_num_(nodata)
    elif values.sum().isnan():
        raise BadValueError(
            f"The image holds NaN, which {dtype} cannot store. "
            "Save it as floating point, or give a no-data value."
        )
    return values.to(dtype)


def to_labels(pixels: Tensor, label_map: Mapping[int, int] | None = None) -> Tensor:
    """Stored values as int64 classes. Values that `label_map` does not name stay as they are.

    >>> to_labels(torch.tensor([0, 255, 7], dtype=torch.uint8), {255: 1})
    tensor([0, 1, 7])
    """
    if pixels.is_floating_point() and (pixels.frac() != 0).any():
        raise BadValueError("Labels must be whole numbers. Read this field as an image instead.")
    stored = labels = pixels.long()
    for value, label in (label_map or {}).items():
        labels = labels.masked_fill(stored == int(value), label)
    return labels
