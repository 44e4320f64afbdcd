"""The one writer of image files. What it writes reads back unchanged, or it refuses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.errors import BadFileError, BadValueError
from srforge.files.atomic import replacing
from srforge.files.folders import SUFFIXES
from srforge.files.formats.npy import channel_axis
from srforge.files.formats.tiff import GDAL_NODATA


class _Capacity(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    channels: tuple[int, ...]


# TIFF and .npy hold anything. WebP has alpha, but drops it when it is opaque.
_CAPACITIES = {
    "PNG": _Capacity((torch.uint8, torch.uint16), (1, 2, 3, 4)),
    "JPEG 2000": _Capacity((torch.uint8, torch.uint16), (1, 2, 3, 4)),
    "BMP": _Capacity((torch.uint8,), (1, 3)),
    "JPEG": _Capacity((torch.uint8,), (1, 3)),
    "WebP": _Capacity((torch.uint8,), (3,)),
}


def lossless_suffix(suffix: str, dtype: torch.dtype, channels: int) -> str:
    """`suffix` if its format holds such pixels exactly; otherwise `.png` or `.tif`."""
    for candidate in (suffix, ".png"):
        name = SUFFIXES.get(candidate.lower())
        if name not in (None, "JPEG") and _holds(name, dtype, channels):
            return candidate
    return ".tif"


def write_image(
    path: str | Path,
    pixels: Tensor,
    *,
    nodata: float | None = None,
    alpha: bool | None = None,
    quality: int | None = None,
    writing: Callable[[Path], AbstractContextManager[Path]] = replacing,
) -> None:
    """Save `[C, H, W]` or `[H, W]` pixels as they are, in the format that the suffix names.

    The file appears whole or not at all, and missing folders are made. A boolean mask is stored as
    0 and 255. `alpha` says whether the last of two or four channels is opacity; by default it is,
    except in TIFF. Only TIFF records `nodata`. JPEG changes pixels, so it needs a `quality`.
    `writing` gives the temporary file and puts it in place, by default over any earlier one.
    """
    path = Path(path)
    if pixels.ndim not in (2, 3) or not pixels.numel() or pixels.is_complex():
        raise BadValueError(
            f"Cannot write {path}: an image is real [C, H, W], not {pixels.dtype} "
            f"{list(pixels.shape)}."
        )
    pixels = pixels.detach().cpu().reshape(-1, *pixels.shape[-2:])
    name = SUFFIXES.get(path.suffix.lower(), "")
    if problem := _problem(name, pixels, nodata, alpha, quality):
        raise BadValueError(f"Cannot write {path}: {problem}")
    if mask := pixels.dtype == torch.bool:
        pixels = pixels.to(torch.uint8) * 255
    elif pixels.dtype == torch.bfloat16:
        pixels = pixels.float()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as temporary:
            if name == "TIFF":
                rgb = len(pixels) - bool(alpha) == 3 and not mask
                _write_tiff(temporary, pixels.numpy(), nodata, rgb, bool(alpha))
            elif name == "NumPy":
                _write_npy(temporary, pixels.numpy())
            else:
                _write_photograph(temporary, name, pixels.numpy(), quality)
    except OSError as error:
        raise BadFileError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder and its free space."
        ) from error


def _holds(name: str | None, dtype: torch.dtype, channels: int) -> bool:
    if dtype == torch.bool and channels == 1:
        dtype = torch.uint8
    capacity = _CAPACITIES.get(name or "")
    return capacity is None or (dtype in capacity.dtypes and channels in capacity.channels)


def _problem(
    name: str, pixels: Tensor, nodata: float | None, alpha: bool | None, quality: int | None
) -> str | None:
    channels = len(pixels)
    if not name:
        return f"its suffix names no format. Use one of {', '.join(SUFFIXES)}."
    if not _holds(name, pixels.dtype, channels):
        return (
            f"{name} cannot hold {channels} channel(s) of {pixels.dtype}. Use "
            f"{lossless_suffix('', pixels.dtype, channels)}, or convert with files.to_stored."
        )
    if alpha and channels not in (2, 4):
        return f"an image with alpha has 2 or 4 channels, not {channels}."
    if alpha is False and channels in (2, 4) and name in _CAPACITIES:
        return f"{name} would make the last band an alpha channel. Use .tif."
    if nodata is not None and name != "TIFF":
        return f"{name} cannot record a no-data value. Use .tif."
    if name == "JPEG" and (quality is None or not 1 <= quality <= 100):
        return "JPEG changes the pixels. Use .png, or accept that with a quality from 1 to 100."
    if name != "JPEG" and quality is not None:
        return f"{name} is written without loss, so it takes no quality."
    if max(pixels.shape) > (side := {"WebP": 16383, "JPEG": 65500}.get(name, 2**31)):
        return f"{name} holds at most {side} pixels a side. Use .png."
    return None


def _write_photograph(path: Path, name: str, planes: np.ndarray, quality: int | None) -> None:
    import imagecodecs
    from PIL import Image

    pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
    # Unlike `ascontiguousarray`, this resets the strides of axes of length 1, as libpng needs.
    pixels = pixels.ravel().reshape(pixels.shape)
    if name == "PNG":
        # Run-length matching packs filtered photographs about as well as a full search.
        path.write_bytes(imagecodecs.png_encode(pixels, strategy=imagecodecs.PNG.STRATEGY.RLE))
    elif name == "JPEG 2000":
        container = "jp2" if path.suffix.lower() == ".jp2" else "j2k"
        path.write_bytes(
            imagecodecs.jpeg2k_encode(pixels, codecformat=container, reversible=True, planar=False)
        )
    else:
        Image.fromarray(pixels).save(path, name, lossless=True, quality=quality or 50)


def _write_tiff(
    path: Path, planes: np.ndarray, nodata: float | None, rgb: bool, alpha: bool
) -> None:
    import tifffile

    tifffile.imwrite(
        path,
        planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0),
        photometric="rgb" if rgb else "minisblack",
        planarconfig=None if len(planes) == 1 else "contig",
        extrasamples=["unassalpha" if alpha else "unspecified"] * (len(planes) - (3 if rgb else 1)),
        compression="zlib",
        compressionargs={"level": 1},
        predictor=planes.dtype.kind in "ui" and planes.itemsize <= 4,
        bigtiff=planes.nbytes > 2**32 - 2**26,
        metadata=None,
        extratags=[] if nodata is None else [(GDAL_NODATA, "s", 0, str(nodata), True)],
    )


def _write_npy(path: Path, planes: np.ndarray) -> None:
    with path.open("wb") as file:
        np.save(file, planes if channel_axis(planes.shape) == 0 else planes[None])
