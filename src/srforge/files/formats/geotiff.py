"""Write a GeoTIFF by windows, through GDAL."""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge.files.formats.base import WriteWindow, muted
from srforge.files.metadata import ARTIST, COPYRIGHT, DATE_TAKEN, DATE_TIME, Metadata
from srforge.files.overwrite import record_result, refuse_overwriting, writing_result
from srforge.files.place import SIDECAR, Place, sidecars, type_name, using_gdal, window_of
from srforge.files.raster import ImageInfo, Legend

# GDAL has a single date, for which the later entry wins.
_CREDITS = {DATE_TAKEN: "TIFFTAG_DATETIME", DATE_TIME: "TIFFTAG_DATETIME"}
_CREDITS |= {ARTIST: "TIFFTAG_ARTIST", COPYRIGHT: "TIFFTAG_COPYRIGHT"}


@contextmanager
def write_placed(
    info: ImageInfo, place: Place | None, legend: Legend, cog: bool, overwrite: bool
) -> Iterator[WriteWindow]:
    """`create_image` for a GeoTIFF."""
    import rasterio

    profile = _profile(info, legend) | (place.coordinates(info.height, info.width) if place else {})

    def write(pixels: Tensor, rows: slice, columns: slice, valid: Tensor | None = None) -> None:
        window = window_of(rows, columns, info)
        file.write(pixels.numpy().astype(profile["dtype"], copy=False), window=window)
        if info.mask_band:
            valid = torch.ones(pixels.shape[1:], dtype=torch.bool) if valid is None else valid
            file.write_mask(valid.numpy(), window=window)

    with (
        _replacing_dataset(info.path, overwrite) as temporary,
        using_gdal(info.path, "write"),
        _optimized(temporary, legend.classes) if cog else nullcontext(temporary) as path,
    ):
        with rasterio.open(path.absolute(), "w", **profile) as file:
            _describe(file, info, legend)
            _credit(file, info.metadata)
            if place and place.dataset.tags().get("AREA_OR_POINT") == "Point":
                file.update_tags(AREA_OR_POINT="Point")
            yield write
        _check_complete(path)


def _describe(file: Any, info: ImageInfo, legend: Legend) -> None:
    """Only what is true of the result. An input's other tags, such as its statistics, are not."""
    from rasterio.enums import ColorInterp

    if info.units:
        file.scales, file.offsets = ((each * file.count)[: file.count] for each in info.units)
    for band, name, measure in zip_longest(file.indexes, legend.names, legend.measures):
        if band:
            file.set_band_description(band, name or "")
            file.set_band_unit(band, measure or "")
    roles = list(file.colorinterp)
    for index, role in enumerate(legend.roles[: file.count - info.alpha]):
        roles[index] = ColorInterp.__members__.get(role, ColorInterp.undefined)
    roles[-1] = ColorInterp.alpha if info.alpha else roles[-1]
    if legend.palette and file.dtypes in (("uint8",), ("uint16",)):
        file.write_colormap(1, dict(enumerate(legend.palette)))
    elif tuple(roles) != file.colorinterp:
        file.colorinterp = roles


def _credit(file: Any, about: Metadata) -> None:
    """A photograph's date, credits, print size and colour profile."""
    texts = about.texts()
    for tag, name in _CREDITS.items():
        if text := texts.get(tag):
            try:
                file.update_tags(**{name: text.decode()})
            except UnicodeDecodeError:
                file.update_tags(**{name: text.decode("latin-1")})
    if about.dpi:
        across, down = about.dpi
        file.update_tags(
            TIFFTAG_XRESOLUTION=across, TIFFTAG_YRESOLUTION=down, TIFFTAG_RESOLUTIONUNIT=2
        )
    if about.profile:
        file.update_tags(ns="COLOR_PROFILE", SOURCE_ICC_PROFILE=b64encode(about.profile).decode())


@contextmanager
def _optimized(path: Path, classes: bool) -> Iterator[Path]:
    """Yield a path whose GeoTIFF is then copied to `path`, as a Cloud Optimized one."""
    from rasterio.shutil import copy

    plain = path.with_stem(f"{path.stem}-plain")
    try:
        yield plain
        options = {"compress": "deflate", "level": 1, "predictor": "yes", "bigtiff": "if_safer"}
        resampling = "nearest" if classes else "average"
        copy(plain.absolute(), path.absolute(), driver="COG", resampling=resampling, **options)
        _check_complete(path)
    finally:
        for each in plain, *sidecars(plain):
            each.unlink(missing_ok=True)


def _profile(info: ImageInfo, legend: Legend) -> dict[str, Any]:
    colours = legend.roles[:3] == ("red", "green", "blue") if legend.roles else info.photograph
    return {
        "driver": "GTiff",
        "height": info.height,
        "width": info.width,
        "count": info.channels,
        "dtype": type_name(info.dtype),
        "nodata": info.nodata,
        "photometric": "rgb" if colours and info.channels >= 3 else "minisblack",
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 1 if info.dtype.is_floating_point else 2,
        "num_threads": torch.get_num_threads(),
        "bigtiff": "if_safer",
        **({"dtype": "float32", "nbits": 16} if info.dtype == torch.float16 else {}),
    }


@contextmanager
def _replacing_dataset(path: Path, overwrite: bool) -> Iterator[Path]:
    """Replace a file together with its sidecar, and drop the old file's overviews and mask."""
    with ExitStack() as cleanup:
        with writing_result(path, overwrite) as temporary:
            sidecar = Path(f"{temporary}{SIDECAR}")
            cleanup.callback(sidecar.unlink, missing_ok=True)
            yield temporary
            refuse_overwriting(sidecars(path), overwrite)
        for stale in sidecars(path):
            stale.unlink(missing_ok=True)
        if sidecar.exists():
            record_result(kept := Path(f"{path}{SIDECAR}"), sidecar)
            sidecar.replace(kept)


def _check_complete(path: Path) -> None:
    """GDAL only logs a failure to flush its last blocks, as on a full disk."""
    import tifffile

    try:
        with muted("tifffile", "GDAL_NODATA"), tifffile.TiffFile(path) as tiff:
            pages = [tiff.pages.first, *tiff.pages[1:]]
            blocks = (b for p in pages for b in zip(p.dataoffsets, p.databytecounts, strict=True))
            whole = all(0 < start < start + size <= tiff.filehandle.size for start, size in blocks)
    except (ValueError, IndexError):
        whole = False
    if not whole:
        raise OSError("not all of it reached the disk")
