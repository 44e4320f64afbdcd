"""WebP. Pillow reads a whole file to tell its size, so the container is read here."""

import struct
from typing import BinaryIO

import numpy as np
import torch

from srforge.files.formats.base import (
    Format,
    Header,
    exif_orientation,
    refuse_animation,
    write_with_pillow,
)
from srforge.files.metadata import from_exif

_METADATA = b"EXIF", b"ICCP", b"XMP "


def read_header(file: BinaryIO) -> Header:
    start = file.read(30)
    end = 8 + int.from_bytes(start[4:8], "little")
    if file.seek(0, 2) < end:
        raise EOFError("the end is missing")
    chunks = {}
    if start[12:16] == b"VP8X":
        width, height = (1 + int.from_bytes(start[i : i + 3], "little") for i in (24, 27))
        alpha = bool(start[20] & 0x10)
        chunks = _chunks(file, end)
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

    exif, profile, xmp = (chunks.get(name) for name in _METADATA)
    return Header(
        *(height, width, 3 + alpha, np.uint8, decode, alpha),
        orientation=exif_orientation(exif) if exif else 1,
        metadata=lambda: from_exif(exif, profile=profile, xmp=xmp),
    )


def _chunks(file: BinaryIO, end: int) -> dict[bytes, bytes]:
    chunks, position, frames = {}, 12, 0
    while position + 8 <= end:
        file.seek(position)
        name, length = struct.unpack("<4sI", file.read(8))
        if name in _METADATA:
            chunks[name] = file.read(min(length, end))
        frames += name == b"ANMF"
        position += 8 + length + length % 2
    refuse_animation(frames)
    return chunks


WEBP = Format(
    "WebP",
    (".webp",),
    b"RIFF....WEBP",
    read_header,
    write_with_pillow,
    dtypes=(torch.uint8,),
    channels=(3,),
    shown_channels=(1, 2, 4),  # It stores grey as RGB, and drops alpha that is opaque.
    largest_side=16383,
    has_quality=True,
    profile=True,
)
