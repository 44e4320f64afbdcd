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
from srforge.files import ImageInfo
from srforge.files.formats.header import muted
from srforge.files.overwrite import record_result, refuse_overwriting, writing_result

# Pixel scale, tie points, transformation, key directory and rational polynomials.
_GEO_TAGS = (33550, 33922, 34264, 34735, 50844)
# The start of GeoJP2's UUID, and the label of GMLJP2's box.
_GEO_BOXES = (b"uuid\xb1\x4b\xf8\xbd\x08\x3d\x4b\x43", b"gml.data")

# GDAL keeps here what the format cannot hold, and prefers it to what the file itself says.
_SIDECAR = ".aux.xml"

# GDAL's own limit is a share of the machine's memory.
_CACHE_BYTES = 256 * 2**20


def open_georeferenced(info: ImageInfo, stack: ExitStack) -> Any:
    """The file as a rasterio dataset that `stack` closes, or None if it has no place on a map."""
    path = info.path
    if not _may_be_georeferenced(path):
        return None
    rasterio = require("rasterio", f"Keeping the coordinates of {path}")
    stack.enter_context(rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True))
    with _naming(path, "read"):
        # An absolute path is never taken for a URL or an archive.
        dataset = stack.enter_context(rasterio.open(path.absolute()))
    placed = dataset.crs or not dataset.transform.is_identity or dataset.gcps[0] or dataset.rpcs
    if placed and dataset.shape != info.shape[1:]:
        raise BadFileError(
            f"{path} is {info.width}x{info.height} when upright, but its coordinates are for "
            f"{dataset.width}x{dataset.height}. Save it without an orientation tag."
        )
    return dataset if placed else None


def _may_be_georeferenced(path: Path) -> bool:
    suffix = path.suffix
    if suffix.lower() == ".npy":
        return False
    worlds = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    beside = [suffix + _SIDECAR, *map(str.lower, worlds), *map(str.upper, worlds)]
    if any(path.with_name(path.stem + each).exists() for each in beside):
        return True
    with path.open("rb") as file:
        start = file.read(8)
    if start.endswith(b"jP  "):
        installed = importlib.util.find_spec("rasterio") is not None
        return installed or any(map(path.read_bytes().__contains__, _GEO_BOXES))
    if not start.startswith((b"II", b"MM")):
        return False
    with _tiff(path) as tiff:
        return any(tag in tiff.pages.first.tags for tag in _GEO_TAGS)


@contextmanager
def _tiff(path: Path) -> Iterator[Any]:
    import tifffile

    with muted("tifffile", "GDAL_NODATA"), tifffile.TiffFile(path) as tiff:
        yield tiff


def reads_alike(dataset: Any, info: ImageInfo) -> bool:
    """Whether GDAL gives what `read_image` does, which also joins pages and applies palettes."""
    layout = dataset.tags(ns="IMAGE_STRUCTURE") | dataset.tags(1, ns="IMAGE_STRUCTURE")
    return (
        dataset.driver in ("GTiff", "JP2OpenJPEG")
        and dataset.dtypes == (_type_name(info.dtype),) * info.channels
        and dataset.colorinterp[0].name != "palette"
        and "MINISWHITE" not in layout
        and int(layout.get("NBITS", 8)) >= 8
    )


def read_window(dataset: Any, rows: slice, columns: slice) -> Tensor:
    """The stored values `[C, H, W]` of a window."""
    with _naming(Path(dataset.name), "read"):
        return torch.from_numpy(dataset.read(window=_window(rows, columns)))


def read_mask(dataset: Any, rows: slice, columns: slice) -> Tensor:
    """Where the mask band of a window `[H, W]` is not zero."""
    with _naming(Path(dataset.name), "read"):
        return torch.from_numpy(dataset.read_masks(1, window=_window(rows, columns)) != 0)


@contextmanager
def writing(info: ImageInfo, source: Any, same_bands: bool, overwrite: bool) -> Iterator[Any]:
    """Yield `write(pixels, rows, columns)` for a GeoTIFF that appears only if the block succeeds.

    It covers the ground of the dataset `source`.
    """
    import rasterio
    from rasterio.enums import MaskFlags
    from rasterio.windows import Window

    profile = _profile(info, source, same_bands)
    ratio = info.height / source.height
    masked = source.mask_flag_enums[0] == [MaskFlags.per_dataset]

    def write(pixels: Tensor, rows: slice, columns: slice) -> None:
        window = _window(rows, columns)
        file.write(pixels.numpy().astype(profile["dtype"], copy=False), window=window)
        if masked:
            ground = Window.from_slices(*([end / ratio for end in span] for span in window))
            mask = source.read_masks(1, window=ground, out_shape=pixels.shape[1:])
            file.write_mask(mask, window=window)

    with _replacing_dataset(info.path, overwrite) as temporary, _naming(info.path, "write"):
        with rasterio.open(temporary.absolute(), "w", **profile) as file:
            if same_bands and source.count == info.channels:
                file.descriptions = source.descriptions
                if source.dtypes == file.dtypes:
                    file.units, file.scales = source.units, source.scales
                    file.offsets = source.offsets
            yield write
        _check_complete(temporary)


def _profile(info: ImageInfo, source: Any, same_bands: bool) -> dict[str, Any]:
    colours = same_bands and [c.name for c in source.colorinterp[:3]] == ["red", "green", "blue"]
    rgb = (info.photograph or colours) and info.channels >= 3
    return {
        "driver": "GTiff",
        "height": info.height,
        "width": info.width,
        "count": info.channels,
        "dtype": _type_name(info.dtype),
        "nodata": info.nodata,
        "photometric": "rgb" if rgb else "minisblack",
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 1 if info.dtype.is_floating_point else 2,
        "num_threads": torch.get_num_threads(),
        "bigtiff": "if_safer",
        **({"alpha": "yes"} if info.alpha else {}),
        **({"dtype": "float32", "nbits": 16} if info.dtype == torch.float16 else {}),
        **_placement(source, info.height / source.height, info.width / source.width),
    }


def sidecars(path: Path) -> list[Path]:
    """The files that GDAL would take for the metadata, overviews and mask of `path`."""
    return [Path(f"{path}{ending}") for ending in (_SIDECAR, ".ovr", ".msk")]


@contextmanager
def _replacing_dataset(path: Path, overwrite: bool) -> Iterator[Path]:
    """Replace a file together with its sidecar, and drop the old file's overviews and mask."""
    with ExitStack() as cleanup:
        with writing_result(path, overwrite) as temporary:
            sidecar = Path(f"{temporary}{_SIDECAR}")
            cleanup.callback(sidecar.unlink, missing_ok=True)
            yield temporary
            refuse_overwriting(sidecars(path), overwrite)
        for stale in sidecars(path):
            stale.unlink(missing_ok=True)
        if sidecar.exists():
            record_result(kept := Path(f"{path}{_SIDECAR}"), sidecar)
            sidecar.replace(kept)


def _check_complete(path: Path) -> None:
    """GDAL only logs a failure to flush its last blocks, as on a full disk."""
    try:
        with _tiff(path) as tiff:
            pages = [tiff.pages.first, *tiff.pages[1:]]
            blocks = (b for p in pages for b in zip(p.dataoffsets, p.databytecounts, strict=True))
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


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
