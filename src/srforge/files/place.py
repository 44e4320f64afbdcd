"""Where a file lies on a map, as GDAL reads it."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from srforge.errors import BadFileError, require
from srforge.files.raster import ImageInfo, Legend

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

        source, (top, left, *_) = self.dataset, self.info.window or (0, 0)
        down, across = height / self.info.height, width / self.info.width
        points, points_crs = source.gcps
        placement = {"crs": source.crs or points_crs}
        if points:
            placement["gcps"] = [
                GroundControlPoint((p.row - top) * down, (p.col - left) * across, p.x, p.y, p.z)
                for p in points
            ]
        elif not source.transform.is_identity:
            a, b, c, d, e, f = (source.transform @ Affine.translation(left, top))[:6]
            placement["transform"] = Affine(a / across, b / down, c, d / across, e / down, f)
        if source.rpcs:
            terms = source.rpcs.to_dict()
            for axis, start, factor in ("line", top, down), ("samp", left, across):
                # These count from the centre of the first pixel, not from its corner.
                terms[f"{axis}_off"] = (terms[f"{axis}_off"] - start + 0.5) * factor - 0.5
                terms[f"{axis}_scale"] *= factor
            placement["rpcs"] = RPC(**terms)
        return placement

    def legend(self) -> Legend:
        dataset = self.dataset
        roles = tuple(role.name for role in dataset.colorinterp)
        if self.info.indexed or dataset.count != self.info.channels:
            return Legend()
        if roles == ("palette",):
            colours = tuple(dataset.colormap(1).values())[:256]
            return Legend(dataset.descriptions, ("gray",), dataset.units, colours)
        if not self.info.alpha:
            roles = tuple("undefined" if role == "alpha" else role for role in roles)
        return Legend(dataset.descriptions, roles, dataset.units)


def open_dataset(path: Path) -> Any:
    """The file in rasterio, for the caller to close."""
    rasterio = require("rasterio", f"Reading the coordinates and units of {path}")
    with using_gdal(path, "read"):
        return rasterio.open(path.absolute())  # So that it is never taken for a URL or an archive.


def is_placed(dataset: Any) -> bool:
    return bool(dataset.crs or not dataset.transform.is_identity or dataset.gcps[0] or dataset.rpcs)


def has_sidecar(path: Path) -> bool:
    """Whether GDAL has metadata or a mask beside it. This spares most images GDAL's import."""
    name = str(path)
    return os.access(name + SIDECAR, os.F_OK) or os.access(name + ".msk", os.F_OK)


def are_alone(paths: Iterable[Path]) -> bool:
    """Whether none has a sidecar or a world file. Listing folders beats asking for each name."""
    for folder in {"".join(str(path).rpartition(os.sep)[:2]) for path in paths}:
        try:
            names = "/".join([*os.listdir(folder or "."), ""]).lower()  # noqa: PTH208
        except OSError:
            return False
        if any(f"{ending}/" in names for ending in (SIDECAR, ".msk", ".wld", "w")):
            return False
    return True


def has_world_file(path: Path) -> bool:
    return any(os.access(each, os.F_OK) for each in world_files(path))


def world_files(path: Path) -> list[str]:
    """The names under which GDAL looks for the world file of `path`."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122 (every file of a pair is asked)
    endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    return [stem + case(ending) for case in (str.lower, str.upper) for ending in endings]


def sidecars(path: Path) -> list[Path]:
    """The files that GDAL would take for the metadata, overviews and mask of `path`."""
    return [Path(f"{path}{ending}") for ending in (SIDECAR, ".ovr", ".msk")]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def window_of(rows: slice, columns: slice, info: ImageInfo) -> tuple[tuple[int, int], ...]:
    """rasterio's form of two slices, in the whole file."""
    spans = rows.indices(info.height)[:2], columns.indices(info.width)[:2]
    return tuple(
        (at + low, at + high) for at, (low, high) in zip(info.window or (0, 0), spans, strict=False)
    )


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
