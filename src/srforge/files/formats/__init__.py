"""One module for each file format, and its record in `FORMATS`."""

import re
from typing import BinaryIO

from srforge.errors import BadFileError
from srforge.files.formats import bmp, jpeg, jpeg2000, netpbm, npy, png, tiff, webp
from srforge.files.formats.base import Format

FORMATS = (
    png.PNG,
    jpeg.JPEG,
    tiff.TIFF,
    bmp.BMP,
    webp.WEBP,
    jpeg2000.JPEG2000,
    netpbm.NETPBM,
    npy.NPY,
)

_SIGNATURES = [(re.compile(each.signature, re.DOTALL), each) for each in FORMATS]


def format_of(file: BinaryIO) -> Format:
    """The format that its first bytes show."""
    start = file.read(12)
    file.seek(0)
    for signature, format in _SIGNATURES:
        if signature.match(start):
            return format
    if not start:
        raise BadFileError("it is empty. Replace or remove it.")
    *others, last = (each.name for each in FORMATS)
    raise BadFileError(
        f"it is not a {', '.join(others)} or {last} file. Convert it to PNG or TIFF, or remove it."
    )
