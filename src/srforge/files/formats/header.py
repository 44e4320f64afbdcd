"""What every format tells the reader."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

EXIF_ORIENTATION = 274


@dataclass(frozen=True)
class Header:
    """An open file whose pixels are not decoded yet.

    `decode` returns `[H, W]` or `[H, W, C]` as stored: before `orientation`, and as indices if
    there is a `palette` (`[N, 3 or 4]`, uint8). `bits` is set for grey of fewer than eight bits.
    """

    height: int
    width: int
    channels: int
    dtype: DTypeLike
    decode: Callable[[], np.ndarray]
    alpha: bool = False
    photograph: bool = True
    palette: np.ndarray | None = None
    bits: int | None = None
    white_is_zero: bool = False
    orientation: int = 1
    nodata: float | None = None


def exif_orientation(block: bytes) -> int:
    """The orientation in a block of EXIF data."""
    from PIL import Image

    exif = Image.Exif()
    exif.load(block)
    return exif.get(EXIF_ORIENTATION, 1)
