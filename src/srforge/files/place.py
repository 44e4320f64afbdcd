"""Where a file lies on a map, as GDAL reads it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from srforge.errors import BadFileError, require
from srforge.files.raster import ImageInfo, Raster

SIDECAR = ".aux.xml"
"""GDAL keeps here what the format cannot hold, and prefers it to what the file itself says."""

# GDAL's own limit is a share of the machine's memory.
_CACHE_BYTES = 256 * 2**20


class Place:
    """The coordinates of an open image. `dataset` is the file as rasterio has opened it."""

    def __init__(self, dataset: Any, info: ImageInfo) -> None:
        self.dataset, self.info = dataset, info

    def coordinates(self, height: int, width: int) -> dict[str, Any]:
        """rasterio's profile entries for an image of this size that covers the same ground."""
        from rasterio import Affine
        from rasterio.control import GroundControlPoint
        from rasterio.rpc import RPC

        source = self.dataset
        down, across = height / source.height, width / source.width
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

    def reads_alike(self) -> bool:
        """Whether GDAL gives what `read_image` does, which joins pages and applies palettes."""
        dataset = self.dataset
        layout = dataset.tags(ns="IMAGE_STRUCTURE") | dataset.tags(1, ns="IMAGE_STRUCTURE")
        return (
            dataset.driver in ("GTiff", "JP2OpenJPEG")
            and dataset.dtypes == (type_name(self.info.dtype),) * self.info.channels
            and dataset.colorinterp[0].name != "palette"
            and "MINISWHITE" not in layout
            and int(layout.get("NBITS", 8)) >= 8
        )

    def read(self, rows: slice, columns: slice) -> Raster:
        """A window of the stored values, read from the disk."""
        window, band = window_of(rows, columns, self.info), None
        with using_gdal(self.info.path, "read"):
            pixels = torch.from_numpy(self.dataset.read(window=window))
            if self.info.mask_band:
                band = torch.from_numpy(self.dataset.read_masks([1], window=window) != 0)
        return Raster(pixels, self.info, pixels, band)


def open_place(info: ImageInfo) -> Place | None:
    """The file's place, whose dataset the caller closes, or None if GDAL finds none."""
    rasterio = require("rasterio", f"Keeping the coordinates of {info.path}")
    with using_gdal(info.path, "read"):
        # An absolute path is never taken for a URL or an archive.
        dataset = rasterio.open(info.path.absolute())
        placed = dataset.crs or not dataset.transform.is_identity or dataset.gcps[0] or dataset.rpcs
    if placed and dataset.shape == info.shape[1:]:
        return Place(dataset, info)
    dataset.close()
    if placed:
        raise BadFileError(
            f"{info.path} is {info.width}x{info.height} when upright, but its coordinates are for "
            f"{dataset.width}x{dataset.height}. Save it without an orientation tag."
        )
    return None


def has_coordinates_beside(path: Path) -> bool:
    """Whether a sidecar or a world file lies beside it. This spares most images GDAL's import."""
    suffix = path.suffix
    worlds = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    beside = [suffix + SIDECAR, *map(str.lower, worlds), *map(str.upper, worlds)]
    return any(path.with_name(path.stem + each).exists() for each in beside)


def sidecars(path: Path) -> list[Path]:
    """The files that GDAL would take for the metadata, overviews and mask of `path`."""
    return [Path(f"{path}{ending}") for ending in (SIDECAR, ".ovr", ".msk")]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def window_of(rows: slice, columns: slice, info: ImageInfo) -> tuple[tuple[int, int], ...]:
    """rasterio's form of two slices."""
    return rows.indices(info.height)[:2], columns.indices(info.width)[:2]


@contextmanager
def using_gdal(path: Path, verb: str) -> Iterator[None]:
    """Give GDAL our settings, and turn its failures into errors that name the file."""
    import rasterio
    from rasterio.errors import NotGeoreferencedWarning, RasterioError

    try:
        with (
            rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True),
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        ):
            yield
    except (RasterioError, OSError) as error:
        remedy = "Replace or remove it" if verb == "read" else "Check the folder and its free space"
        raise BadFileError(
            f"Cannot {verb} {path}: {error.__cause__ or error}. {remedy}."
        ) from error
