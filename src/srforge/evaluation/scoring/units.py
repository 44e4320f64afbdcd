"""The units in which the files of one sample are compared."""

from collections.abc import Mapping
from dataclasses import replace

from srforge.data import FieldSpec
from srforge.errors import BadFileError
from srforge.files import ImageInfo, Units


def units_of(infos: Mapping[str, ImageInfo], spec: FieldSpec) -> dict[str, Units | None]:
    """Each file's scale and offset, given the options in `spec`. None leaves it to `max_value`."""
    # Among integers, floats are taken to be values already.
    mixed = len({info.dtype.is_floating_point for info in infos.values()}) > 1
    as_floats = replace(spec, assumes_units=not mixed and spec.assumes_units)
    found = {
        key: (as_floats if info.dtype.is_floating_point else spec).units_for(info)
        for key, info in infos.items()
    }
    tagged = {info.units: info for info in infos.values() if info.units}
    if len(tagged) > 1:  # Their stored numbers cannot be compared, whatever max_value says.
        found = {key: found[key] or info.units for key, info in infos.items()}
    for key, info in infos.items():
        if (units := found[key]) and not units.fit(info.channels):
            raise BadFileError(f"{info.path} has {info.channels} bands. Give a scale for each.")
        if units or not tagged or spec.max_value or info.dtype.is_floating_point:
            continue
        units, other = next(iter(tagged.items()))
        if info.dtype.itemsize == 1 < other.dtype.itemsize:
            continue
        if len(tagged) > 1 or any(units.offset) or not units.fit(info.channels):
            scale, offset = (" ".join(f"{number:g}" for number in each) for each in units)
            raise BadFileError(
                f"{info.path} does not say what its numbers mean, but {other.path} does. If both "
                f"are stored alike, add --value-scale {scale} --value-offset {offset}. If not, "
                "give its own, or its --max-value."
            )
        found[key] = units
    return found
