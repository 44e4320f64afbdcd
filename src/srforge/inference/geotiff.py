"""Georeferenced files, read and written by windows through rasterio."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadFileError, require
from srforge.files import SUFFIXES, ImageInfo
from srforge.files.atomic import replacing

# Pixel scale, tie points, transformation, key directory and rational polynomials.
_GEO_TAGS = (33550, 33922, 34264, 34735, 50844)

# GDAL's own limit is a share of the machine's memory.
_CACHE_BYTES = 256 * 2**20


def open_georeferenced(path: Path, stack: ExitStack) -> Any:
    """The file as a rasterio dataset that `stack` closes, or None if it has no place on a map."""
    if not _may_be_georeferenced(path):
        return None
    rasterio = require("rasterio", f"Keeping the coordinates of {path}")
    stack.enter_context(rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES))
    with _naming(path, "read"):
        # An absolute path is never taken for a URL or an archive.
        dataset = stack.enter_context(rasterio.open(path.absolute()))
    placed = dataset.crs or not dataset.transform.is_identity or dataset.gcps[0] or dataset.rpcs
    return dataset if placed else None


def _may_be_georeferenced(path: Path) -> bool:
    kind = SUFFIXES.get(path.suffix.lower())
    with path.open("rb") as file:
        if kind == "JPEG 2000":
            return importlib.util.find_spec("rasterio") is not None
        if file.read(2) not in (b"II", b"MM"):
            return False
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        return any(tag in tiff.pages.first.tags for tag in _GEO_TAGS)


def read_window(dataset: Any, rows: slice, columns: slice) -> Tensor:
    """The stored values `[C, H, W]` of a window."""
    with _naming(Path(dataset.name), "read"):
        return torch.from_numpy(dataset.read(window=_window(rows, columns)))


@contextmanager
def writing(info: ImageInfo, source: Any, same_bands: bool) -> Iterator[Any]:
    """Yield `write(pixels, rows, columns)` for a GeoTIFF that appears only if the block succeeds.

    It covers the ground of the dataset `source`.
    """
    import rasterio

    profile = {
        "driver": "GTiff",
        "height": info.height,
        "width": info.width,
        "count": info.channels,
        "dtype": str(info.dtype).removeprefix("torch."),
        "nodata": info.nodata,
        "photometric": "rgb" if info.photograph and info.channels >= 3 else "minisblack",
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 1 if info.dtype.is_floating_point else 2,
        "num_threads": torch.get_num_threads(),
        "bigtiff": "if_safer",
        **({"alpha": "yes"} if info.alpha else {}),
        **_placement(source, info.height / source.height, info.width / source.width),
    }
    with _naming(info.path, "write"):
        info.path.parent.mkdir(parents=True, exist_ok=True)
    with _naming(info.path, "write"), replacing(info.path) as temporary:
        with rasterio.open(temporary.absolute(), "w", **profile) as file:
            if same_bands:
                file.descriptions, file.units = source.descriptions, source.units
                file.scales, file.offsets = source.scales, source.offsets
            yield lambda pixels, *at: file.write(pixels.numpy(), window=_window(*at))
        _check_complete(temporary)


def _check_complete(path: Path) -> None:
    """GDAL only logs a failure to flush its last blocks, as on a full disk."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            blocks = zip(tiff.pages.first.dataoffsets, tiff.pages.first.databytecounts, strict=True)
            whole = all(0 < start < start + size <= tiff.filehandle.size for start, size in blocks)
    except (ValueError, IndexError):
        whole = False
    if not whole:
        raise OSError("not all of it reached the disk")


def _placement(source: Any, down: float, across: float) -> dict[str, Any]:
    """The source's coordinates, for pixels that are `down` and `across` times as dense."""
    from rasterio import Affine
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC

    points, points_crs = source.gcps
    placement = {"crs": source.crs or points_crs}
    if points:
        placement["gcps"] = [
            GroundControlPoint(p.row * down, p.col * across, p.x, p.y, p.z) for p in points
        ]
    elif not source.transform.is_identity:
        a, b, c, d, e, f = source.transform[:6]
        placement["transform"] = Affine(a / across, b / down, c, d / across, e / down, f)
    if source.rpcs:
        terms = source.rpcs.to_dict()
        for axis, factor in ("line", down), ("samp", across):
            # These count from the centre of the first pixel, not from its corner.
            terms[f"{axis}_off"] = (terms[f"{axis}_off"] + 0.5) * factor - 0.5
            terms[f"{axis}_scale"] *= factor
        placement["rpcs"] = RPC(**terms)
    return placement


def _window(rows: slice, columns: slice) -> tuple[tuple[int, int], tuple[int, int]]:
    return (rows.start, rows.stop), (columns.start, columns.stop)


@contextmanager
def _naming(path: Path, verb: str) -> Iterator[None]:
    from rasterio.errors import NotGeoreferencedWarning, RasterioError

    try:
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            yield
    except (RasterioError, OSError) as error:
        remedy = "Replace or remove it" if verb == "read" else "Check the folder and its free space"
        raise BadFileError(
            f"Cannot {verb} {path}: {error.__cause__ or error}. {remedy}."
        ) from error
