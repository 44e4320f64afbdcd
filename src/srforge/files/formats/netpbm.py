"""PBM, PGM and PPM. Pillow would rescale their values, and cut 16-bit colour to 8 bits."""

import re
from typing import BinaryIO

import numpy as np

from srforge.files.formats.base import Format, Header

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++([0-9]++)" % _COMMENT
_LONGEST_HEADER = 1 << 16


def read_header(file: BinaryIO) -> Header:
    start = file.read(_LONGEST_HEADER)
    bilevel, text = start[1] in b"14", start[1] in b"123"
    channels = 3 if start[1] in b"36" else 1
    found = re.match(rb"P.%b(?:%b)?\s" % (_NUMBER * (2 if bilevel else 3), _COMMENT), start)
    if found is None:
        raise ValueError("its header is incomplete")
    width, height, peak = [*map(int, found.groups()), 1][:3]
    dtype = np.dtype("u1" if peak < 256 else ">u2")
    row = -(-width // 8) if bilevel else width * channels
    if not text and found.end() + height * row * dtype.itemsize > file.seek(0, 2):
        raise EOFError("the end is missing")

    def decode() -> np.ndarray:
        file.seek(found.end())
        if text:
            body = re.sub(_COMMENT, b"", file.read())
            values = np.array(re.findall(rb"\S" if bilevel else rb"\S+", body)).astype(dtype)
        else:
            values = np.fromfile(file, dtype, height * row).reshape(height, row)
            values = np.unpackbits(values, 1, width) if bilevel else values
        # In a PBM, 1 is black.
        return (values ^ 1 if bilevel else values).reshape(height, width, channels)

    return Header(height, width, channels, dtype, decode, bits={1: 1, 3: 2, 15: 4}.get(peak))


NETPBM = Format(
    "Netpbm", (), rb"P[1-6][\s#]", read_header, read_suffixes=(".ppm", ".pgm", ".pbm", ".pnm")
)
