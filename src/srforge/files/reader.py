"""The one reader of image files."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
import torch

from srforge.errors import BadFileError, BadValueError, one_of
from srforge.files.formats import bmp, jpeg, jpeg2000, netpbm, npy, png, tiff, webp
from srforge.files.formats.header import Header
from srforge.files.raster import ImageInfo, Kind, Raster, valid_pixels

Result = TypeVar("Result")

MAX_PIXELS = 2**30
"""The most values (height × width × channels) that a file may claim, unless the limit is raised."""

_SIGNATURES: dict[bytes, Callable[[BinaryIO], Header]] = {
    png.SIGNATURE: png.read_header,
    rb"\xff\xd8\xff": jpeg.read_header,
    rb"II[*+]\0|MM\0[*+]": tiff.read_header,
    rb"BM": bmp.read_header,
    rb"RIFF....WEBP": webp.read_header,
    jpeg2000.BOXED + b"|" + jpeg2000.CODESTREAM: jpeg2000.read_header,
    netpbm.SIGNATURE: netpbm.read_header,
    rb"\x93NUMPY": npy.read_header,
}
_FORMATS = [(re.compile(signature, re.DOTALL), read) for signature, read in _SIGNATURES.items()]


def probe(path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None) -> ImageInfo:
    """Describe what `read_image` would return, from the file's header."""
    return _with_file(path, kind, max_pixels, lambda _, info: info)


def read_image(path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None) -> Raster:
    """Decode a file, upright and in its stored type. Its content tells the format, not its name.

    An `"image"` has the colours of its palette, and grey of 1, 2 or 4 bits is stretched to 8.
    A `"mask"` is True where the image is not zero or, in a JPEG, is above half its peak. `"labels"`
    are the integers or palette indices as stored. Masks and labels that were saved as RGB or with
    alpha come back as one channel.
    """

    def read(header: Header, info: ImageInfo) -> Raster:
        stored = _decode(header)
        pixels = {"image": _colours, "mask": _mask, "labels": _one_channel}[kind](stored, header)
        tensor, band = _planes(pixels), None
        if header.decode_mask is not None:
            band = _planes(_upright(header.decode_mask()[..., None] != 0, header))
            tensor = tensor & band if kind == "mask" else tensor
        same = pixels is stored or kind == "labels"
        return Raster(tensor, info, tensor if same else _planes(stored), band)

    return _with_file(path, kind, max_pixels, read)


def verify_image(path: str | Path) -> None:
    """Refuse a damaged TIFF of any size, before another library reads it by windows."""
    _with_file(path, "image", sys.maxsize, lambda header, _: header.verify())


def _planes(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def _with_file(
    path: str | Path, kind: Kind, max_pixels: int | None, use: Callable[[Header, ImageInfo], Result]
) -> Result:
    """Call `use` on the open file, turning any failure to read it into an error that names it."""
    one_of("The image reader", "kind", kind, ("image", "mask", "labels"))
    limit = _limit() if max_pixels is None else max_pixels
    path = path if isinstance(path, Path) else Path(path)
    try:
        file = path.open("rb", buffering=4096)  # A given size spares asking if it is a terminal.
    except OSError as error:
        raise BadFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        with file:
            header = _header(file)
            _check_size(header, limit)
            return use(header, _describe(path, header, kind))
    except BadFileError as error:
        raise BadFileError(f"Cannot read {path}: {error}") from None
    except MemoryError as error:
        raise BadFileError(f"Cannot read {path}: it does not fit in memory.") from error
    except Exception as error:  # Each decoder has its own errors for damaged data.
        raise BadFileError(
            f"Cannot read {path}: it is cut off or damaged ({error}). Replace or remove it."
        ) from error


def _header(file: BinaryIO) -> Header:
    start = file.read(12)
    file.seek(0)
    for signature, read_header in _FORMATS:
        if signature.match(start):
            return read_header(file)
    if not start:
        raise BadFileError("it is empty. Replace or remove it.")
    raise BadFileError(
        "it is not a PNG, JPEG, TIFF, BMP, WebP, JPEG 2000, PPM, PGM or .npy file. "
        "Convert it to PNG or TIFF, or remove it."
    )


def _limit() -> int:
    text = os.environ.get("SRFORGE_MAX_PIXELS") or str(MAX_PIXELS)
    if not text.isdecimal():
        raise BadValueError(f"SRFORGE_MAX_PIXELS must be a whole number, not {text!r}.")
    return int(text)


def _check_size(header: Header, limit: int) -> None:
    count = header.height * header.width * header.channels
    if min(header.height, header.width, header.channels) <= 0:
        raise BadFileError("it holds no pixels. Replace or remove it.")
    if count > limit:
        raise BadFileError(
            f"it claims {header.width}×{header.height} pixels of {header.channels} channel(s), "
            f"more than the limit of {limit:,} values. If that is right, set the environment "
            f"variable SRFORGE_MAX_PIXELS={count}."
        )


@cache
def _types(stored: np.dtype | type | str) -> tuple[np.dtype, torch.dtype]:
    """The type of decoded values, for NumPy and for torch."""
    dtype = np.dtype(stored).newbyteorder("=")
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    return dtype, getattr(torch, dtype.name)


def _describe(path: Path, header: Header, kind: Kind) -> ImageInfo:
    height, width, channels, alpha = header.height, header.width, header.channels, header.alpha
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
