"""The type, units, no-data value and legend with which a result is stored."""

from dataclasses import replace

import numpy as np
import torch

from srforge.data import FieldSpec
from srforge.files import ImageFile, ImageInfo, Legend, Units

_HUGE = 1e30
_ROWS = 512
_FLOAT32_EPS = float(np.finfo(np.float32).eps)


def stored_like(source: ImageInfo, read_as: FieldSpec, target: FieldSpec) -> FieldSpec:
    """How the result for a file is encoded. Its `units` are the tags that are true of it."""
    used, white = read_as.units_for(source), read_as.max_value_for(source.dtype)
    own = FieldSpec(
        "image", source.dtype, white, units=used or source.units, reads_units=bool(used)
    )
    if not target.dtype:
        return own
    # An input of another type than in training gives a result of its own type.
    if read_as.dtype not in (None, source.dtype):
        return target if target.units and target.reads_units else own
    if target.units or read_as.units or not source.units:
        return target
    # Training had no tags. This input's hold for the result only if it keeps the stored numbers.
    if used:
        units = Units.of(1 / target.max_value, 0) if target.max_value else None
        return replace(target, units=units, reads_units=True) if target.is_scaled else target
    return own if (target.dtype, target.max_value) == (own.dtype, white) else target


def nodata_for(dtype: torch.dtype, source: ImageInfo) -> float | None:
    """The no-data value of a result of this type, if its source has one."""
    if dtype == source.dtype or source.nodata is None:
        return source.nodata
    return torch.nan if dtype.is_floating_point else torch.iinfo(dtype).min


def has_bare_nan(image: ImageFile) -> bool:
    """Whether it has gaps of NaN, although it names no no-data value."""
    if image.info.nodata is not None or not image.info.dtype.is_floating_point:
        return False
    strips = (slice(top, top + _ROWS) for top in range(0, image.info.height, _ROWS))
    return any(image.read(rows).pixels.isnan().any() for rows in strips)


def avoid(values: np.ndarray, nodata: float) -> None:
    """Move, in place, the values that a GIS would take for no-data just far enough from it."""
    if values.dtype.kind != "f":
        values[values == nodata] = nodata + (-1 if nodata == np.iinfo(values.dtype).max else 1)
    elif _HUGE < abs(nodata) < np.inf:  # GDAL's comparison overflows for all that come near it.
        values[values * np.sign(nodata) > _HUGE] = np.copysign(_HUGE, nodata)
    elif np.isfinite(nodata):  # GDAL takes floats within a few steps of float32 for equal.
        limits = np.finfo(values.dtype)
        share = 8 * max(float(limits.eps), _FLOAT32_EPS)
        step = max(share * abs(nodata), float(limits.tiny), 1 / _HUGE)
        values[np.abs(values - nodata) < step] = nodata + (-step if nodata > 0 else step)


def legend_for(own: Legend, read_as: FieldSpec, target: FieldSpec, colours: int) -> Legend:
    """The target's names and roles or, from a model that keeps its input's bands, the input's."""
    keeps_bands = not target.dtype or read_as.legend == target.legend
    for legend in (own if keeps_bands else None), target.legend:
        if legend and len(legend.roles) - ("alpha" in legend.roles[-1:]) == colours:
            return legend
    return Legend()
