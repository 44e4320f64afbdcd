"""WebP. Pillow reads a whole file to tell its size, so the container is read here."""

import struct
from typing import BinaryIO

import numpy as np
import torch

from srforge.files.formats.base import Format, Header, exif_orientation, write_with_pillow


def read_header(file: BinaryIO) -> Header:
    start = file.read(30)
    end = 8 + int.from_bytes(start[4:8], "little")
    if file.seek(0, 2) < end:
        raise EOFError("the end is missing")
    orientation = 1
    if start[12:16] == b"VP8X":
        width, height = (1 + int.from_bytes(start[i : i + 3], "little") for i in (24, 27))
        alpha = bool(start[20] & 0x10)
        orientation = _orientation(file, end)
    elif start[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", start, 21)
        width, height, alpha = 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF), bool(bits >> 28 & 1)
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", start, 26))
        alpha = False

    def decode() -> np.ndarray:
        import imagecodecs

        file.seek(0)
        return imagecodecs.webp_decode(file.read(), hasalpha=alpha)

    return Header(height, width, 3 + alpha, np.uint8, decode, alpha, orientation=orientation)


def _orientation(file: BinaryIO, end: int) -> int:
    position = 12
    while position < end:
        file.seek(position)
        name, length = struct.unpack("<4sI", file.read(8))
        if name == b"EXIF":
            return exif_orientation(file.read(min(length, end)))
        position += 8 + length + length % 2
    return 1


WEBP = Format(
    "WebP",
    (".webp",),
    b"RIFF....WEBP",
    read_header,
    write_with_pillow,
    dtypes=(torch.uint8,),
    channels=(3,),  # It has alpha, but drops it when it is opaque.
    largest_side=16383,
)
