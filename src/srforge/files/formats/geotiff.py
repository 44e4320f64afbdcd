"""Write a GeoTIFF by windows, through GDAL."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge.files.formats.base import WriteWindow, muted
from srforge.files.overwrite import record_result, refuse_overwriting, writing_result
from srforge.files.place import SIDECAR, Place, sidecars, type_name, using_gdal, window_of
from srforge.files.raster import ImageInfo


@contextmanager
def write_placed(
    info: ImageInfo, place: Place, same_bands: bool, overwrite: bool
) -> Iterator[WriteWindow]:
    """`create_image` for a GeoTIFF that covers the ground of `place`, and has its mask band."""
    import rasterio
    from rasterio.enums import MaskFlags
    from rasterio.windows import Window

    source = place.dataset
    profile = _profile(info, source, same_bands) | place.coordinates(info.height, info.width)
    ratio = info.height / source.height
    masked = source.mask_flag_enums[0] == [MaskFlags.per_dataset]

    def write(pixels: Tensor, rows: slice, columns: slice) -> None:
        window = window_of(rows, columns, info)
        file.write(pixels.numpy().astype(profile["dtype"], copy=False), window=window)
        if masked:
            ground = Window.from_slices(*([end / ratio for end in span] for span in window))
            mask = source.read_masks(1, window=ground, out_shape=pixels.shape[1:])
            file.write_mask(mask, window=window)

    with _replacing_dataset(info.path, overwrite) as temporary, using_gdal(info.path, "write"):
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
        "dtype": type_name(info.dtype),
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
