"""What a format tells the reader and the writer, and the steps that several formats share."""

import errno
import logging
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import torch

from srforge.errors import BadFileError, is_out_of_memory
from srforge.files.metadata import ORIENTATION, Metadata
from srforge.files.raster import ImageInfo

_FULL_CHROMA_QUALITY = 90


class WriteWindow(Protocol):
    """Takes a `[C, H, W]` window of a result and, if that has a mask band, where it is `valid`."""

    def __call__(
        self, pixels: torch.Tensor, rows: slice, columns: slice, valid: torch.Tensor | None = None
    ) -> None: ...


class Header(NamedTuple):
    """An open file whose pixels are not decoded yet.

    `decode` returns `[H, W]` or `[H, W, C]` as stored: before `orientation`, and as indices if
    there is a `palette` (`[N, 3 or 4]`, uint8). `bits` is set for grey of fewer than eight bits.
    `label_palette` is one that a grey file holds, and that counts only if it is read as labels.
    `decode_mask` returns `[H, W]`, zero where there is no data. `verify` raises if the pixels are
    damaged, without holding them all. `has_coordinates` says whether GDAL may find any inside, and
    two files with one `extent` cover the same ground. `for_gdal` says that the file holds more than
    this of what its values mean.
    """

    height: int
    width: int
    channels: int
    dtype: np.dtype | type | str
    decode: Callable[[], np.ndarray]
    alpha: bool = False
    photograph: bool = True
    palette: np.ndarray | None = None
    label_palette: np.ndarray | None = None
    bits: int | None = None
    white_is_zero: bool = False
    orientation: int = 1
    nodata: float | None = None
    lossy: bool = False
    decode_mask: Callable[[], np.ndarray] | None = None
    verify: Callable[[], None] = lambda: None
    has_coordinates: Callable[[], bool] = lambda: False
    extent: Callable[[], Hashable] = lambda: None
    for_gdal: bool = False
    has_clear_colour: bool = False
    metadata: Callable[[], Metadata] = Metadata


class Format(NamedTuple):
    """All that is known of a file format.

    Args:
        suffixes: Those that are written, in lower case. `read_suffixes` are only listed and read.
        signature: A regular expression for the start of a file, of which it sees 12 bytes.
        write: Saves `(path, pixels, info, quality)`, with pixels `[H, W]` or `[H, W, C]`.
        write_placed: Does what `create_image` does, for an image with a place, units or a mask.
        dtypes: The types that it is written in, and `channels` the counts. None is any.
        shown_channels: Further counts that look right in it, but may read back as another.
        bands: The last of two or four channels can be something other than alpha.
        nodata: It records a no-data value.
        lossy: Writing always changes the pixels, and `has_quality` that a quality says how far.
        profile: It records a colour profile.
        in_gdal: GDAL opens it, so a world file beside it gives it a place.
        windows: GDAL reads a window of it without decoding the rest.
    """

    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    read_header: Callable[[BinaryIO], Header]
    write: Callable[[Path, np.ndarray, ImageInfo, int | None], None] | None = None
    write_placed: Callable[..., AbstractContextManager[WriteWindow]] | None = None
    read_suffixes: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] | None = None
    channels: tuple[int, ...] | None = None
    shown_channels: tuple[int, ...] = ()
    largest_side: int = 2**31
    bands: bool = False
    nodata: bool = False
    lossy: bool = False
    has_quality: bool = False
    profile: bool = False
    in_gdal: bool = True
    windows: bool = False

    def holds(self, info: ImageInfo) -> bool:
        """Whether it is written in that type and number of channels. A mask counts as bytes."""
        dtype = torch.uint8 if info.dtype == torch.bool and info.channels == 1 else info.dtype
        channels = info.channels
        return dtype in (self.dtypes or [dtype]) and channels in (self.channels or [channels])


def write_with_pillow(path: Path, pixels: np.ndarray, info: ImageInfo, quality: int | None) -> None:
    """Save in the format of the suffix; without loss, unless there is a quality."""
    from PIL import Image

    about = info.metadata
    given = {"icc_profile": about.profile, "exif": about.exif_block(), "xmp": about.xmp}
    options: dict[str, Any] = {k: v for k, v in (given | {"dpi": about.dpi}).items() if v}
    if quality and quality >= _FULL_CHROMA_QUALITY:
        options["subsampling"] = 0
    try:
        Image.fromarray(pixels).save(path, lossless=not quality, quality=quality or 50, **options)
    except ValueError as error:  # Such as metadata too long for a JPEG.
        raise BadFileError(f"Cannot write {info.path}: {error}. Use .png.") from error


def unreadable(path: Path, error: Exception) -> BadFileError:
    """Each decoder has its own errors for damaged data, and none names the file."""
    if isinstance(error, BadFileError):
        if error.__cause__ and str(error).startswith(f"Cannot read {path}"):
            return error
        named = type(error)(f"Cannot read {path}: {error}")
    elif isinstance(error, MemoryError):
        return BadFileError(f"Cannot read {path}: it does not fit in memory.")
    # A damaged offset makes a seek invalid. Other numbers come from the disk or the network.
    elif isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return BadFileError(f"Cannot read {path}: {error.strerror}. Check its disk.")
    else:
        named = BadFileError(
            f"Cannot read {path}: it is cut off or damaged ({error}). Replace or remove it."
        )
    named.damaged = None if isinstance(error, ImportError) or is_out_of_memory(error) else path
    return named


def refuse_animation(frames: int) -> None:
    if frames > 1:
        raise BadFileError(
            f"it is an animation of {frames} frames. Save each frame as a file of its own."
        )


def exif_orientation(block: bytes) -> int:
    """The orientation in a block of EXIF data."""
    from PIL import Image

    exif = Image.Exif()
    try:
        exif.load(block)
        return exif.get(ORIENTATION, 1)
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
