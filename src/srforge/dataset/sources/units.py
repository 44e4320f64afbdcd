"""The units of a field's files, and the one judgement of whether values have white near 1."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from srforge.data import FieldSpec
from srforge.files import ImageInfo, full_scale
from srforge.files.geo.sentinel2 import product_of
from srforge.metrics.core.units import LARGEST_UNIT_VALUE

_STRAY_SHARE = 0.01
_LARGEST_STORED = 2 * 65535


def is_far_above_one(values: Tensor, valid: Tensor | None = None) -> bool:
    """Whether more than stray values are too large for an image whose white is 1.

    >>> is_far_above_one(torch.tensor([0.5, 1.2])), is_far_above_one(torch.tensor([3.0, 200.0]))
    (False, True)
    """
    return _are_many(values > LARGEST_UNIT_VALUE, valid)


def has_diverged(values: Tensor, valid: Tensor | None = None) -> bool:
    """Whether more than stray values lie where no picture's do, whatever its white."""
    return _are_many((values < -LARGEST_UNIT_VALUE) | (values > _LARGEST_STORED), valid)


def _are_many(flags: Tensor, valid: Tensor | None) -> bool:
    if valid is None:
        return bool(flags.sum() > _STRAY_SHARE * flags.numel())
    valid = valid.expand_as(flags)
    return bool(torch.logical_and(flags, valid).sum() > _STRAY_SHARE * valid.sum())


def settled_units(option: FieldSpec, infos: Sequence[ImageInfo]) -> dict[str, Any]:
    """What a field's spec says of units, once its files have been read as `option` asks."""
    used = {option.units_for(info) for info in infos}
    if not (applied := {units for units in used if units}):
        # A result still needs the tags of files whose stored numbers were learnt.
        tags = next((info.units for info in infos if info.units), None)
        return {"units": tags, "reads_units": option.reads_units and not tags}
    # Results are stored in these, so they should hold the values of all.
    widest = max(applied, key=lambda units: (units.scale, [-each for each in units.offset]))
    units = option.units if option.assumes_units and option.units else widest
    # Bare band files of Sentinel-2 do not tell their baseline, so they are given no offset.
    shared = len(used) == 1 and not product_of(infos[0].path)
    steps = round(1 / abs(units.scale[0]), 6)
    largest = min(full_scale(infos[0].dtype), 2**16)
    white = option.max_value or (steps if largest <= LARGEST_UNIT_VALUE * steps else 1)
    return {"units": units, "assumes_units": option.assumes_units or shared, "max_value": white}


def unlike_units(option: FieldSpec, infos: Sequence[ImageInfo]) -> Iterator[tuple[int, str]]:
    """The position of each file that would not come out in the units of the others, and why."""
    used = list(map(option.units_for, infos))
    first = next((k for k, info in enumerate(infos) if info.units or used[k]), None)
    if first is None or not option.reads_units:
        return
    other = infos[first]
    for position, (info, units) in enumerate(zip(infos, used, strict=True)):
        floats, problem = info.dtype.is_floating_point, ""
        if units and not units.fit(info.channels):
            problem = f"has {info.channels} bands. Give value_scale and value_offset one for each"
        elif info.units and other.units not in (None, info.units) and not (units and used[first]):
            problem = f"has another scale or offset than {other.path}. Leave max_value out"
        elif used[first] and not (units or floats or option.max_value):
            problem = (
                f"does not say what its numbers mean, as {other.path} does. Give the dataset "
                "value_scale and value_offset, or max_value, for such files"
            )
        elif (
            units and not info.units and not other.units and floats != other.dtype.is_floating_point
        ):
            problem = f"is not of the type of {other.path}, so one value_scale cannot suit both"
        if problem:
            yield position, f"{info.path} {problem}."
