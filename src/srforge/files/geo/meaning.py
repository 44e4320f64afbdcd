"""What GDAL makes of a file and its sidecars: units, no-data, masks and alpha."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srforge.errors import BadFileError
from srforge.files.place import SIDECAR
from srforge.files.raster import ImageInfo, storable
from srforge.files.values import Units

_LOOKED_AT = 32


def meaning_in_gdal(dataset: Any, info: ImageInfo, placed: bool) -> dict[str, Any]:
    """The fields of `info` that change by what the open `dataset` says."""
    found: dict[str, Any] = {"mask_band": info.mask_band or _has_mask(dataset)}
    if not found["mask_band"] and Path(f"{info.path}.msk").exists():
        raise BadFileError(f"its mask {info.path.name}.msk is damaged. Replace or remove it.")
    if _is_cut_off(sidecar := Path(f"{info.path}{SIDECAR}")):
        raise BadFileError(f"{sidecar.name} is cut off or is not UTF-8. Replace or remove it.")
    if dataset.nodata is not None:
        dtype = np.dtype(dataset.dtypes[0])
        found["nodata"] = None if _is_nodata_a_mask(dataset) else storable(dataset.nodata, dtype)
    if dataset.count != info.channels:  # A palette, or pages that are bands.
        return found
    if (placed or not info.photograph) and (info.alpha or dataset.colorinterp[-1].name == "alpha"):
        alpha = dataset.count > 1 and _has_opacity(info.path, info.path.stat().st_mtime_ns)
        found |= with_alpha(alpha, info.photograph)
    numbers = (*dataset.scales, *dataset.offsets)
    if not all(map(math.isfinite, numbers)) or 0 in dataset.scales:
        raise BadFileError("its scale or offset is not a usable number. Correct it with gdal_edit.")
    if {*dataset.scales} != {1} or any(dataset.offsets):
        found["units"] = Units.of(dataset.scales, dataset.offsets)
    return found


def _is_cut_off(sidecar: Path) -> bool:
    """GDAL passes over such a file without a word, and with it the units or the place."""
    text = sidecar.read_bytes() if sidecar.is_file() else b""
    return text.count(b"<") > 2 and b"</pamdataset" not in text.lower()


def _has_mask(dataset: Any) -> bool:
    """Whether GDAL's mask says more than one no-data value or an alpha band does."""
    flags = [{flag.name for flag in each} for each in dataset.mask_flag_enums]
    plain = [{"all_valid"}, {"nodata"}, {"per_dataset", "alpha"}]
    return _is_nodata_a_mask(dataset) or any(each not in plain for each in flags)


def _is_nodata_a_mask(dataset: Any) -> bool:
    """Whether the bands have values of their own, or one colour of all together marks a gap."""
    jointly = {flag.name for flag in dataset.mask_flag_enums[0]} == {"per_dataset", "nodata"}
    return jointly or len(set(map(str, dataset.nodatavals))) > 1


def with_alpha(alpha: bool, photograph: bool) -> dict[str, Any]:
    """The fields of an `ImageInfo` whose last band is judged to be alpha, or not to be."""
    judged = {"alpha": alpha, "alpha_masks": alpha, "alpha_judged": True}
    return judged | {"photograph": photograph and alpha}


def mostly_alpha(judgements: Sequence[bool]) -> bool | None:
    """What holds for all files of a set. Snow or water can make near-infrared look like alpha."""
    return 2 * sum(judgements) > len(judgements) if judgements else None


def is_opacity(alpha: np.ndarray) -> bool:
    """Whether what shows of a channel is mostly opaque. GDAL calls any fourth 8-bit band alpha."""
    opaque = np.isin(alpha, (1 if alpha.dtype.kind == "f" else 255, 255, 2**15 - 1, 2**16 - 1))
    return bool(2 * np.count_nonzero(opaque) >= np.count_nonzero(alpha))


@functools.lru_cache(maxsize=256)
def _has_opacity(path: Path, changed: int) -> bool:
    import rasterio

    with rasterio.open(path.absolute()) as dataset:
        size = tuple(min(side, _LOOKED_AT) for side in dataset.shape)
        return is_opacity(dataset.read(dataset.count, out_shape=size))
