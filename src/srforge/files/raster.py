"""What the reader returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.files.metadata import Metadata
from srforge.files.values import Units

Kind = Literal["image", "mask", "labels"]
"""The ways in which a file can be read."""

Box = tuple[int, int, int, int]
"""The top, left, height and width of a window."""

Classify = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""From `[H, W, 1 or 3]` pixels, and where they hold data, to the class of each as a byte."""

RGB = "red", "green", "blue"
_NEAR_FLOAT32_MAX = 3.4028e38


class Legend(NamedTuple):
    """What a GIS shows of a file's bands: names, colour roles, units of measure, class colours."""

    names: tuple[str | None, ...] = ()
    roles: tuple[str, ...] = ()
    measures: tuple[str | None, ...] = ()
    palette: tuple[tuple[int, ...], ...] = ()
    classes: bool = False


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes a tenth of the time of a header.
class ImageInfo:
    """The upright size and the type of a file's pixels.

    `alpha` says that the last channel is opacity, and `photograph` that the others are grey or RGB
    rather than bands. `mask_band` says that a mask in or beside the file marks no-data, and
    `alpha_masks` that alpha does. With `alpha_judged`, the last band is tagged as alpha, and its
    values have decided if it is. `indexed` pixels are colours from a palette. Pixels at `saturated`
    hold no data. `units` are the file's own scale and offset. If only a `window` of the file
    counts, the size is that window's.
    """

    path: Path
    height: int
    width: int
    channels: int
    dtype: torch.dtype
    nodata: float | None = None
    alpha: bool = False
    photograph: bool = False
    mask_band: bool = False
    alpha_masks: bool = False
    alpha_judged: bool = False
    indexed: bool = False
    saturated: int | None = None
    units: Units | None = None
    window: Box | None = None
    palette: bytes = field(default=b"", compare=False, repr=False)
    """The red, green and blue of each number, if the file has a palette."""
    metadata: Metadata = field(default=Metadata(), compare=False, repr=False)
    """What a file is to be written with. That of an open file is `ImageFile.metadata`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


@dataclass(frozen=True)
class Raster:
    """A decoded file or a window of it. `info` describes the whole file.

    `pixels` is `[C, H, W]`, unscaled, and often a view of interleaved values.
    """

    pixels: Tensor
    info: ImageInfo
    stored: Tensor = field(repr=False)
    """The values that `nodata` refers to: those before a palette or a mask's test is applied."""
    mask_band: Tensor | None = field(default=None, repr=False)

    @property
    def nodata(self) -> float | None:
        return self.info.nodata

    def window(self, rows: slice, columns: slice) -> "Raster":
        band = None if self.mask_band is None else self.mask_band[:, rows, columns]
        return Raster(self.pixels[:, rows, columns], self.info, self.stored[:, rows, columns], band)

    def valid(self) -> Tensor | None:
        """False at NaN and no-data; None if the file has no NaN, no-data value or mask band."""
        valid = valid_pixels(self.stored, self.nodata, self.mask_band)
        if valid is not None and self.info.saturated is not None:
            valid &= self.stored != self.info.saturated
        declared = self.nodata is not None or self.info.mask_band
        return valid if valid is None or declared or not valid.all() else None


def storable(nodata: float | None, dtype: np.dtype) -> float | None:
    """A no-data value, if pixels of this type can hold it."""
    if nodata is None or dtype.kind == "f":
        return nodata
    limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
    return (
        int(nodata) if float(nodata).is_integer() and limits.min <= nodata <= limits.max else None
    )


def valid_pixels(pixels: Tensor, nodata: float | None, band: Tensor | None = None) -> Tensor | None:
    """False at NaN, at `nodata` and outside a mask `band`; None for integers with neither."""
    if band is not None:
        valid = valid_pixels(pixels, nodata)
        return band.expand_as(pixels) & (True if valid is None else valid)
    if pixels.is_floating_point():
        valid = ~pixels.isnan()
        if nodata is not None and abs(nodata) > _NEAR_FLOAT32_MAX:
            # GIS tools fill with the type's extreme, but may record it rounded, as -3.402823e38.
            return valid & ((pixels if nodata > 0 else -pixels) < _NEAR_FLOAT32_MAX)
        return valid if nodata is None else valid & (pixels != nodata)
    return None if nodata is None else pixels != int(nodata)
