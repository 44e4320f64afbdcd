"""What every format tells the reader, and the steps that several formats share."""

import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np

EXIF_ORIENTATION = 274


class Header(NamedTuple):
    """An open file whose pixels are not decoded yet.

    `decode` returns `[H, W]` or `[H, W, C]` as stored: before `orientation`, and as indices if
    there is a `palette` (`[N, 3 or 4]`, uint8). `bits` is set for grey of fewer than eight bits.
    `decode_mask` returns `[H, W]`, zero where there is no data. `verify` raises if the pixels are
    damaged, without holding them all.
    """

    height: int
    width: int
    channels: int
    dtype: np.dtype | type | str
    decode: Callable[[], np.ndarray]
    alpha: bool = False
    photograph: bool = True
    palette: np.ndarray | None = None
    bits: int | None = None
    white_is_zero: bool = False
    orientation: int = 1
    nodata: float | None = None
    lossy: bool = False
    decode_mask: Callable[[], np.ndarray] | None = None
    verify: Callable[[], None] = lambda: None


def exif_orientation(block: bytes) -> int:
    """The orientation in a block of EXIF data."""
    from PIL import Image

    exif = Image.Exif()
    try:
        exif.load(block)
        return exif.get(EXIF_ORIENTATION, 1)
    except (SyntaxError, struct.error):  # Viewers show such a file as it is stored.
        return 1


def require_end(file: BinaryIO, marker: bytes, start: int) -> None:
    """Refuse a file that lacks its closing `marker` after the position `start`."""
    file.seek(max(start, file.seek(0, 2) - 16))
    if marker not in file.read(16):
        # Cameras append data of their own, so a file that ends otherwise is searched whole.
        file.seek(start)
        if marker not in file.read():
            raise EOFError("the end is missing")


@contextmanager
def muted(library: str, false_alarm: str) -> Iterator[list[logging.LogRecord]]:
    """Drop one message that a library logs about sound files. Yields a list of the others."""
    others: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if false_alarm in record.getMessage():
            return False
        others.append(record)
        return True

    logger = logging.getLogger(library)
    logger.addFilter(passes)
    try:
        yield others
    finally:
        logger.removeFilter(passes)
