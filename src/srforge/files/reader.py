"""The one reader of image files."""

import os
import re
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import torch

from srforge.errors import BadFileError, BadValueError, one_of
from srforge.files.formats import FORMATS
from srforge.files.formats.base import Format, Header
from srforge.files.place import Place, has_coordinates_beside, open_place
from srforge.files.raster import ImageInfo, Kind, Raster, valid_pixels

MAX_PIXELS = 2**30
"""The most values (height × width × channels) that are decoded at once, unless it is raised."""

_ALL = slice(None)
_SIGNATURES = [(re.compile(each.signature, re.DOTALL), each) for each in FORMATS]


class ImageFile:
    """An open file, of which only the header has been read. `open_image` gives one."""

    def __init__(self, path: Path, kind: Kind, max_pixels: int | None) -> None:
        one_of("The image reader", "kind", kind, ("image", "mask", "labels"))
        self._kind, self._limit = kind, _limit() if max_pixels is None else max_pixels
        self._whole: Raster | None = None
        self._place: Place | None = None
        try:
            # A given size spares asking if it is a terminal.
            self._file = path.open("rb", buffering=4096)
        except OSError as error:
            raise BadFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        try:
            self._format = _format_of(self._file)
            self._header = self._format.read_header(self._file)
            self.info = _describe(path, self._header, kind)
        except Exception as error:
            self._file.close()
            raise _unreadable(path, error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._place:
            self._place.dataset.close()

    @cached_property
    def place(self) -> Place | None:
        """Where it lies on a map, if the file or one beside it says so."""
        inside = self._header.has_coordinates()
        if inside or (self._format.in_gdal and has_coordinates_beside(self.info.path)):
            self._place = open_place(self.info)
        return self._place

    def read(self, rows: slice = _ALL, columns: slice = _ALL) -> Raster:
        """The pixels of a window, or all. They may share memory with those of other calls.

        Windows of a georeferenced image come from the disk, whatever its size. Anything else is
        decoded once, within the pixel limit.
        """
        everything = rows == columns == _ALL
        if self._whole is None:
            if not everything and self._windows:
                return self._windows.read(rows, columns)
            self.check_size()
            try:
                self._whole = _raster(self._header, self.info, self._kind)
            except Exception as error:
                raise _unreadable(self.info.path, error) from error
        return self._whole if everything else self._whole.window(rows, columns)

    def check_size(self) -> None:
        """Refuse a file that is too large to be decoded at once."""
        header = self._header
        if (count := header.height * header.width * header.channels) > self._limit:
            raise BadFileError(
                f"Cannot read {self.info.path}: it claims {header.width}×{header.height} pixels of "
                f"{header.channels} channel(s), more than the limit of {self._limit:,} values. If "
                f"that is right, set the environment variable SRFORGE_MAX_PIXELS={count}."
            )

    @cached_property
    def _windows(self) -> Place | None:
        """What reads windows from the disk, if that gives the same pixels as decoding."""
        if self._kind != "image" or not self.place or not self.place.reads_alike():
            return None
        try:
            self._header.verify()  # GDAL skips checksums, and only logs a damaged JPEG tile.
        except Exception as error:
            raise _unreadable(self.info.path, error) from error
        return self.place


def open_image(
    path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None
) -> ImageFile:
    """Open a file, for a `with` block. Its content tells the format, not its name.

    Pixels come upright and in their stored type. An `"image"` has the colours of its palette, and
    grey of 1, 2 or 4 bits is stretched to 8. A `"mask"` is True where the image is not zero or, in
    a JPEG, is above half its peak. `"labels"` are the integers or palette indices as stored. Masks
    and labels that were saved as RGB or with alpha come back as one channel.
    """
    return ImageFile(path if isinstance(path, Path) else Path(path), kind, max_pixels)


def probe(path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None) -> ImageInfo:
    """Describe what `read_image` would return, from the file's header."""
    with open_image(path, kind, max_pixels=max_pixels) as image:
        image.check_size()
        return image.info


def read_image(path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None) -> Raster:
    """Decode a whole file, as `open_image` describes."""
    with open_image(path, kind, max_pixels=max_pixels) as image:
        return image.read()


def _unreadable(path: Path, error: Exception) -> BadFileError:
    """Each decoder has its own errors for damaged data, and none names the file."""
    if isinstance(error, BadFileError):
        return type(error)(f"Cannot read {path}: {error}")
    if isinstance(error, MemoryError):
        return BadFileError(f"Cannot read {path}: it does not fit in memory.")
    return BadFileError(
        f"Cannot read {path}: it is cut off or damaged ({error}). Replace or remove it."
    )


def _format_of(file: BinaryIO) -> Format:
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


def _limit() -> int:
    text = os.environ.get("SRFORGE_MAX_PIXELS") or str(MAX_PIXELS)
    if not text.isdecimal():
        raise BadValueError(f"SRFORGE_MAX_PIXELS must be a whole number, not {text!r}.")
    return int(text)


@cache
def _types(stored: np.dtype | type | str) -> tuple[np.dtype, torch.dtype]:
    """The type of decoded values, for NumPy and for torch."""
    dtype = np.dtype(stored).newbyteorder("=")
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    return dtype, getattr(torch, dtype.name)


def _describe(path: Path, header: Header, kind: Kind) -> ImageInfo:
    height, width, channels, alpha = header.height, header.width, header.channels, header.alpha
    if min(height, width, channels) <= 0:
        raise BadFileError("it holds no pixels. Replace or remove it.")
    if header.orientation in (5, 6, 7, 8):
        height, width = width, height
    if kind == "labels" and header.lossy:
        raise BadFileError(
            "it is a JPEG, whose noise would count as classes. Save the labels as PNG or, if there "
            "are only two, list the field under masks."
        )
    dtype = torch.bool if kind == "mask" else _types(header.dtype)[1]
    if kind != "image":
        channels, alpha = 1 if header.photograph else channels, False
    elif header.palette is not None:
        channels, dtype = header.palette.shape[1] + alpha, torch.uint8
        alpha = channels == 4
    photograph = header.photograph and kind == "image"
    band = header.decode_mask is not None
    return ImageInfo(path, height, width, channels, dtype, header.nodata, alpha, photograph, band)


def _raster(header: Header, info: ImageInfo, kind: Kind) -> Raster:
    stored = _decode(header)
    pixels = {"image": _colours, "mask": _mask, "labels": _one_channel}[kind](stored, header)
    tensor, band = _planes(pixels), None
    if header.decode_mask is not None:
        band = _planes(_upright(header.decode_mask()[..., None] != 0, header))
        tensor = tensor & band if kind == "mask" else tensor
    same = pixels is stored or kind == "labels"
    return Raster(tensor, info, tensor if same else _planes(stored), band)


def _planes(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def _decode(header: Header) -> np.ndarray:
    """The stored values as upright `[H, W, C]`."""
    pixels = np.atleast_3d(header.decode())
    if pixels.shape != (header.height, header.width, header.channels):
        raise ValueError("its pixels do not match its header")
    return _upright(pixels.astype(_types(header.dtype)[0], casting="safe", copy=False), header)


def _upright(pixels: np.ndarray, header: Header) -> np.ndarray:
    if header.orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if header.orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if header.orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if min(pixels.strides) < 0 or not pixels.flags.writeable:
        pixels = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    return pixels


def _colours(stored: np.ndarray, header: Header) -> np.ndarray:
    if header.palette is not None:
        colours = header.palette.take(stored[..., 0], axis=0)
        if not header.alpha:
            return colours
        opaque = 2 ** (header.bits or 8 * stored.itemsize) - 1
        return np.dstack([colours, np.rint(stored[..., 1] * (255 / opaque)).astype(np.uint8)])
    pixels = stored * np.uint8(255 // (2**header.bits - 1)) if header.bits else stored
    return ~pixels if header.white_is_zero and pixels.dtype.kind == "u" else pixels


def _mask(stored: np.ndarray, header: Header) -> np.ndarray:
    if header.palette is not None:
        shown = header.palette[:, :3].any(1) & header.palette[:, 3:].all(1)
        mask = np.dstack([shown.take(stored[..., 0]), stored[..., 1:] != 0])
    else:
        mask = stored > stored.max() // 2 if header.lossy else stored != 0
    if (valid := valid_pixels(torch.from_numpy(stored), header.nodata)) is not None:
        mask &= valid.numpy()
    if not header.alpha:
        return _one_channel(mask, header)
    colour, opaque = _one_channel(mask, header), mask[..., -1:]
    if not colour.any() and opaque.any() and not opaque.all():
        raise BadFileError("it is black, with a shape in its alpha channel. Save the mask as grey.")
    return colour & opaque


def _one_channel(pixels: np.ndarray, header: Header) -> np.ndarray:
    if not header.photograph or header.channels == 1:
        return pixels
    if header.channels >= 3 and any((pixels[..., c] != pixels[..., 0]).any() for c in (1, 2)):
        raise BadFileError(
            "it is in colour, so its values as a mask or as labels are unclear. Save it as grey "
            "or with a palette, or as separate bands to give each channel its own values."
        )
    return pixels[..., :1].copy()
