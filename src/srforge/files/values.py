"""Between the values in a file and the values that models and metrics see."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from srforge.errors import BadValueError


class Units(NamedTuple):
    """`value = stored × scale + offset`, with one number for all channels or one for each.

    >>> Units.of(1e-4, -0.1).decode(torch.tensor([[[1000, 3500]]]))
    tensor([[[0.0000, 0.2500]]])
    """

    scale: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def of(cls, scale: float | Sequence[float], offset: float | Sequence[float]) -> "Units":
        lists = [[*each] if isinstance(each, Sequence) else [each] for each in (scale, offset)]
        count = 1 if all(len(set(each)) == 1 for each in lists) else max(map(len, lists))
        return cls(*(tuple(map(float, (each * count)[:count])) for each in lists))

    def fit(self, channels: int) -> bool:
        return len(self.scale) in (1, channels)

    def decode(self, stored: Tensor) -> Tensor:
        """The float32 values of `[..., C, H, W]`."""
        shift, steps = self._terms(stored.device, torch.float32)
        return (stored.float() + shift).div_(steps)

    def encode(self, image: Tensor) -> Tensor:
        """The reverse of `decode`, unrounded."""
        shift, steps = self._terms(image.device, image.dtype)
        return (image * steps).sub_(shift)

    def _terms(self, device: torch.device, dtype: torch.dtype) -> Sequence[Tensor | float]:
        # In this form whole offsets cancel exactly, so equal values are equal in any units.
        terms = [(offset / scale, 1 / scale) for scale, offset in zip(*self, strict=True)]
        if len(terms) == 1:
            return terms[0]
        return (
            torch.tensor(terms, dtype=dtype)
            .to(device, non_blocking=True)
            .T[..., None, None]
            .unbind()
        )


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
