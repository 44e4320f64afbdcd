"""The one writer of image files. What a format cannot keep, it refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from srforge.errors import BadValueError
from srforge.files.atomic import creating
from srforge.files.folders import SUFFIXES
from srforge.files.formats.base import Format, WriteWindow
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.files.place import Place, sidecars
from srforge.files.raster import ImageInfo, Legend


@contextmanager
def create_image(
    info: ImageInfo,
    place: Place | None = None,
    *,
    legend: Legend | None = None,
    cog: bool = False,
    quality: int | None = None,
    overwrite: bool = False,
) -> Iterator[WriteWindow]:
    """Yield `write(pixels, rows, columns)`, which takes the `[C, H, W]` windows of a result.

    The file that `info` describes appears, in the format of its suffix, if the block succeeds.

    Args:
        place: That of an open image, whose ground the result covers at its own size.
        legend: The names and roles of a GeoTIFF's bands, and its palette or that of a PNG.
        cog: Write a Cloud Optimized GeoTIFF.
        quality: From 1 to 100, for a format that has one. JPEG's is 95 unless given.
        overwrite: Replace even a file that SR-Forge did not write, or that has changed since.
    """
    refuse_overwriting(replaced_paths(info, place, cog), overwrite)
    format = _checked_format(info, place, exact=False)
    if cog and not format.write_placed:
        raise BadValueError(f"Cannot write {info.path}: a Cloud Optimized GeoTIFF is named .tif.")
    if format.write_placed and _is_geotiff(info, place, cog):
        whole_file, legend = replace(info, window=None), legend or Legend()
        with format.write_placed(whole_file, place, legend, cog, overwrite) as write_window:
            yield write_window
        return
    colours = legend.palette if legend else ()
    info = replace(info, palette=bytes(value for colour in colours for value in colour[:3]))
    whole = torch.empty(info.height, info.width, info.channels, dtype=info.dtype).permute(2, 0, 1)

    def gather(pixels: Tensor, rows: slice, columns: slice, valid: Tensor | None = None) -> None:
        whole[:, rows, columns] = pixels

    yield gather
    with writing_result(info.path, overwrite) as temporary:
        _encode(temporary, whole, info, format, quality or (95 if format.lossy else None))


def write_image(
    path: str | Path,
    pixels: Tensor,
    *,
    nodata: float | None = None,
    alpha: bool | None = None,
    quality: int | None = None,
) -> None:
    """Save `[C, H, W]` or `[H, W]` pixels as they are, in the format that the suffix names.

    The file appears whole or not at all, over any earlier one, and missing folders are made. A
    boolean mask is stored as 0 and 255. `alpha` says whether the last of two or four channels is
    opacity; by default it is, except in TIFF. Only TIFF records `nodata`. JPEG changes pixels, so
    it needs a `quality`.
    """
    path = Path(path)
    if pixels.ndim not in (2, 3) or not pixels.numel() or pixels.is_complex():
        raise BadValueError(
            f"Cannot write {path}: an image is real [C, H, W], not {pixels.dtype} "
            f"{list(pixels.shape)}."
        )
    pixels = pixels.detach().cpu().reshape(-1, *pixels.shape[-2:])
    channels, height, width = pixels.shape
    if alpha is None and (named := SUFFIXES.get(path.suffix.lower())):
        alpha = channels in (2, 4) and not named.bands
    info = ImageInfo(path, height, width, channels, pixels.dtype, nodata, bool(alpha))
    format = _checked_format(info)
    if format.lossy and (quality is None or not 1 <= quality <= 100):
        raise BadValueError(
            f"Cannot write {path}: {format.name} changes the pixels. "
            "Use .png, or accept that with a quality from 1 to 100."
        )
    if not format.lossy and quality is not None:
        raise BadValueError(
            f"Cannot write {path}: {format.name} is written without loss, so it takes no quality."
        )
    with creating(path) as temporary:
        _encode(temporary, pixels, info, format, quality)


def replaced_paths(info: ImageInfo, place: Place | None = None, cog: bool = False) -> list[Path]:
    """What `create_image` would write or delete."""
    return [info.path, *(sidecars(info.path) if _is_geotiff(info, place, cog) else ())]


def _is_geotiff(info: ImageInfo, place: Place | None, cog: bool) -> bool:
    return bool(place or cog or info.units or info.mask_band or info.alpha_masks)


def fitting_suffix(info: ImageInfo, place: Place | None = None) -> str:
    """The suffix of `info.path` if its format keeps all of this; otherwise `.png` or `.tif`."""
    for suffix in (info.path.suffix, ".png"):
        format = SUFFIXES.get(suffix.lower())
        if format and not format.lossy and not _problem(format, info, place):
            return suffix
    return ".tif"


def lossless_suffix(suffix: str, dtype: torch.dtype, channels: int) -> str:
    """`suffix` if its format holds such pixels exactly; otherwise `.png` or `.tif`."""
    return fitting_suffix(
        ImageInfo(Path(f"image{suffix}"), 1, 1, channels, dtype, alpha=channels in (2, 4))
    )


def _checked_format(info: ImageInfo, place: Place | None = None, exact: bool = True) -> Format:
    format = SUFFIXES.get(info.path.suffix.lower())
    if format is None:
        raise BadValueError(
            f"Cannot write {info.path}: its suffix names no format. "
            f"Use one of {', '.join(SUFFIXES)}."
        )
    grey_profile = info.metadata.profile and info.channels < 3  # It would not suit RGB.
    if not exact and format.channels and not grey_profile:
        format = format._replace(channels=format.channels + format.shown_channels)
    if problem := _problem(format, info, place):
        raise BadValueError(f"Cannot write {info.path}: {problem}")
    return format


def _problem(format: Format, info: ImageInfo, place: Place | None) -> str | None:
    """Why the format cannot keep such an image, and what to do."""
    name, channels = format.name, info.channels
    if place and not format.write_placed:
        return f"{name} cannot keep the coordinates of {place.info.path}. Name a .tif file."
    if (info.units or info.mask_band) and not format.write_placed:
        return f"{name} cannot record a scale, an offset or a mask. Use .tif."
    if not format.holds(info):
        other = ".png" if SUFFIXES[".png"].holds(info) else ".tif"
        return (
            f"{name} cannot hold {channels} channel(s) of {info.dtype}. "
            f"Use {other}, or convert with files.to_stored."
        )
    if info.alpha and channels not in (2, 4) and not (info.alpha_masks and format.bands):
        return f"an image with alpha has 2 or 4 channels, not {channels}."
    if not info.alpha and channels in (2, 4) and not format.bands:
        return f"{name} would make the last band an alpha channel. Use .tif."
    if info.nodata is not None and not format.nodata:
        return f"{name} cannot record a no-data value. Use .tif."
    if info.metadata.profile and not format.profile:
        return f"{name} cannot keep its colour profile. Use .png."
    if max(info.height, info.width) > format.largest_side:
        return f"{name} holds at most {format.largest_side} pixels a side. Use .png."
    return None


def _encode(
    path: Path, pixels: Tensor, info: ImageInfo, format: Format, quality: int | None
) -> None:
    if pixels.dtype == torch.bool:
        pixels = pixels.to(torch.uint8) * 255
    elif pixels.dtype == torch.bfloat16:
        pixels = pixels.float()
    assert format.write
    format.write(path, pixels.permute(1, 2, 0).squeeze(2).numpy(), info, quality)
