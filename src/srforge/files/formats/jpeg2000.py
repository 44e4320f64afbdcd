"""JPEG 2000, boxed or as a bare codestream. Pillow does not tell the depth of colour files."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from srforge.files.formats.base import Format, Header, require_end
from srforge.files.metadata import Metadata
from srforge.files.raster import ImageInfo

_BOXED, _CODESTREAM = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"


def read_header(file: BinaryIO) -> Header:
    position, boxes, profile = 0, set(), None
    while (start := file.read(43))[:4] != _CODESTREAM:
        length, name, long_length = struct.unpack_from(">I4sQ", start)
        boxes.add(name)
        if name == b"jp2h":
            file.seek(position)
            profile = _profile(file.read(length))
        if name == b"jp2c":
            position += 16 if length == 1 else 8
        else:
            position += max(8, long_length if length == 1 else length)
        file.seek(position)
    right, bottom, left, top, channels, depth = struct.unpack(">8x4I16xHB", start)
    require_end(file, b"\xff\xd9", position)
    size = 1 if depth & 0x7F < 8 else 2 if depth & 0x7F < 16 else 4
    # Encoders seldom mark alpha. A deep file's second or fourth channel is far more often a band.
    alpha = channels in (2, 4) and size == 1

    def decode() -> np.ndarray:
        import imagecodecs

        file.seek(0)
        return imagecodecs.jpeg2k_decode(
            file.read(), planar=False, numthreads=torch.get_num_threads()
        )

    return Header(
        bottom - top,
        right - left,
        channels,
        f"{'i' if depth & 0x80 else 'u'}{size}",
        decode,
        alpha=alpha,
        photograph=channels - alpha in (1, 3),
        bits={0: 1, 1: 2, 3: 4}.get(depth),
        has_coordinates=lambda: not boxes.isdisjoint((b"uuid", b"asoc")),
        for_gdal=b"xml " in boxes,
        metadata=lambda: Metadata(profile),
    )


def _profile(header: bytes) -> bytes | None:
    """The ICC profile in a colour box, after its method and two more bytes."""
    if (at := header.find(b"colr\x02")) < 4:
        return None
    return header[at + 7 : at - 4 + int.from_bytes(header[at - 4 : at])]


def write(path: Path, pixels: np.ndarray, info: ImageInfo, quality: int | None) -> None:
    import imagecodecs

    pixels = pixels.ravel().reshape(pixels.shape)
    container = path.suffix.lower()[1:]
    path.write_bytes(
        imagecodecs.jpeg2k_encode(pixels, codecformat=container, reversible=True, planar=False)
    )


JPEG2000 = Format(
    "JPEG 2000",
    (".jp2", ".j2k"),
    _BOXED + b"|" + _CODESTREAM,
    read_header,
    write,
    read_suffixes=(".jpf", ".jpx"),
    dtypes=(torch.uint8, torch.uint16),
    channels=(1, 2, 3, 4),
    windows=True,
)
