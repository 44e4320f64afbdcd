"""NumPy's `.npy`, which does not say which axis holds the channels."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np

from srforge.errors import BadFileError
from srforge.files.formats.base import Format, Header
from srforge.files.raster import ImageInfo


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """0 or 2, if that end of a three-axis shape is plainly too short to be a side of the image."""
    for axis in (0, 2):
        side = min(shape[1], shape[2 - axis])
        if shape[axis] < side and shape[axis] <= max(16, side / 2):
            return axis
    return None


def read_header(file: BinaryIO) -> Header:
    first_version = np.lib.format.read_magic(file) == (1, 0)
    parse = (
        np.lib.format.read_array_header_1_0
        if first_version
        else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = parse(file)
    if dtype.kind not in "buif":
        raise BadFileError(f"it holds {dtype} values. Save an array of real numbers.")
    if file.tell() + math.prod(shape) * dtype.itemsize > file.seek(0, 2):
        raise EOFError("the end is missing")
    axis: int | None = None
    if len(shape) == 2:
        shape, axis = (1, *shape), 0
    elif len(shape) == 4 and shape[0] == 1:
        shape, axis = shape[1:], 0
    elif len(shape) == 3:
        axis = channel_axis(shape)
    if axis is None:
        raise BadFileError(
            f"its shape {list(shape)} does not show which axis holds the channels. "
            "Save it as [H, W], or as [1, C, H, W]."
        )

    def decode() -> np.ndarray:
        file.seek(0)
        return np.moveaxis(np.load(file, allow_pickle=False).reshape(shape), axis, 2)

    height, width = shape[1:] if axis == 0 else shape[:2]
    bits = 1 if dtype.kind == "b" else None
    return Header(height, width, shape[axis], dtype, decode, photograph=False, bits=bits)


def write(path: Path, pixels: np.ndarray, info: ImageInfo, quality: int | None) -> None:
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    with path.open("wb") as file:
        np.save(file, planes if channel_axis(planes.shape) == 0 else planes[None])


NPY = Format("NumPy", (".npy",), rb"\x93NUMPY", read_header, write, bands=True, in_gdal=False)
