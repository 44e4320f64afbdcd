"""The options that all folder datasets share."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from srforge.data import FieldSpec
from srforge.data.colours import Classes, Ignored, class_table
from srforge.errors import BadTypeError, BadValueError, check_positive, check_whole, did_you_mean
from srforge.files import Units

Patterns = str | Sequence[str] | None
Numbers = float | Sequence[float] | None
NumbersByField = Numbers | Mapping[str, Numbers]

_LOWEST_OFFSET = -200  # Decibels stay above it, and Sentinel-2's metadata says -1000.


def selected(names: Iterable[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The names that match a pattern of `include`, if there is one, and none of `exclude`."""
    names = chosen = list(names)
    known = set(names)
    for option, given in (("include", include), ("exclude", exclude)):
        if given is None:
            continue
        patterns = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        matched = set()
        for pattern in map(str, patterns):
            hits = [pattern] if pattern in known else [n for n in names if fnmatchcase(n, pattern)]
            # A pattern that matches nothing is a typo that would leak validation into training.
            if not hits:
                raise BadValueError(
                    f"The {option} pattern {pattern!r} matches no sample. Names look like "
                    f"{', '.join(names[:3])}; * stands for any text."
                ).at(None, f"params.{option}")
            matched.update(hits)
        chosen = [name for name in chosen if (name in matched) == (option == "include")]
        if not chosen:
            raise BadValueError(f"No sample is left after {option}: {given}.").at(
                None, f"params.{option}"
            )
    return chosen


def field_specs(
    fields: Collection[str],
    masks: Sequence[str] | str,
    labels: Sequence[str] | str,
    label_map: Mapping[int, int] | None,
    max_value: float | Mapping[str, float] | None,
    channels: int | Mapping[str, int] | None,
    always_mask: Sequence[str] | str,
) -> dict[str, FieldSpec]:
    """What the options ask of each field. The files decide the rest."""
    masks, labels = _named("masks", masks, fields), _named("labels", labels, fields)
    always_mask = _named("always_mask", always_mask, [f for f in fields if f not in masks])
    if both := set(masks) & set(labels):
        raise BadValueError(f"The field {both.pop()!r} cannot be in both masks and labels.").at(
            None, "params.labels"
        )
    if label_map is not None:
        if not labels:
            raise BadValueError(
                "label_map applies to the fields named in labels, but there are none. "
                "Add labels: [<field>]."
            ).at(None, "params.label_map")
        label_map = _integer_map(label_map)
    images = [field for field in fields if field not in masks and field not in labels]
    peaks = _per_field("max_value", max_value, images)
    counts = _per_field("channels", channels, images)
    for peak in peaks.values():
        check_positive("A dataset", "max_value", peak)
    for count in counts.values():
        check_whole("A dataset", "channels", count, 1)
    specs = {field: FieldSpec("mask") for field in masks}
    specs |= {field: FieldSpec("labels", label_map=label_map or {}) for field in labels}
    specs |= {f: FieldSpec(max_value=peaks.get(f), channels=counts.get(f)) for f in images}
    return specs | {field: replace(specs[field], nodata=True) for field in always_mask}


def with_classes(
    specs: Mapping[str, FieldSpec], classes: Classes, ignore_colours: Ignored
) -> dict[str, FieldSpec]:
    """With the names and the colours of the labels' classes."""
    names, table = class_table(classes, ignore_colours)
    labels = {field: spec for field, spec in specs.items() if spec.kind == "labels"}
    if names and not labels:
        raise BadValueError(
            "classes applies to the fields named in labels, but there are none. "
            "Add labels: [<field>]."
        ).at(None, "params.classes")
    if table and any(spec.label_map for spec in labels.values()):
        raise BadValueError(
            "The colours of the classes and label_map both say what a label is. Keep one."
        ).at(None, "params.label_map")
    named = {f: replace(s, classes=names or None, colours=table) for f, s in labels.items()}
    return {**specs, **named}


def with_meaning(
    specs: Mapping[str, FieldSpec],
    value_scale: NumbersByField,
    value_offset: NumbersByField,
    nodata: float | Mapping[str, float] | None,
) -> dict[str, FieldSpec]:
    """With the units and the no-data value of files that give none."""
    images = [field for field, spec in specs.items() if spec.kind == "image"]
    scales = _per_field("value_scale", value_scale, images)
    offsets = _per_field("value_offset", value_offset, images)
    gaps = _per_field("nodata", nodata, [*specs] if isinstance(nodata, Mapping) else images)
    return {
        field: assuming(spec, scales.get(field), offsets.get(field), gaps.get(field))
        for field, spec in specs.items()
    }


def assuming(spec: FieldSpec, scale: Numbers, offset: Numbers, nodata: float | None) -> FieldSpec:
    """`with_meaning` for one field. An offset alone goes with the scale that the field has."""
    if nodata is not None:
        if not isinstance(nodata, Real):
            raise BadValueError(f"nodata must be a number, not {nodata!r}.").at(
                None, "params.nodata"
            )
        spec = replace(spec, nodata_value=nodata)
    if scale is None and offset is None:
        return spec
    if scale is not None and spec.max_value and not spec.dtype:
        raise BadValueError(
            "value_scale and max_value both say what stands for 1. Give only one."
        ).at(None, "params.value_scale")
    if scale is None:
        scale = spec.units.scale if spec.units else 1 / (spec.max_value or 1)
    scales, offsets = _numbers("value_scale", scale), _numbers("value_offset", offset or 0)
    if 0 in scales or len({len(scales), len(offsets)} - {1}) > 1:
        raise BadValueError(
            "value_scale must not be 0, and lists of scales and offsets must be equally long."
        ).at(None, "params.value_scale")
    units = Units.of(scales, offsets)
    for step, start in zip(*units, strict=True):
        if start < _LOWEST_OFFSET and start + 65535 * step < 0 < step:
            raise BadValueError(
                f"value_offset is the value of a stored 0, so {start:g} would make every value "
                f"negative. For an offset of {start:g} stored steps, give {start * step:g}."
            ).at(None, "params.value_offset")
    spec = replace(spec, units=units, band_units=None, assumes_units=True, reads_units=True)
    return replace(spec, given_units=True) if spec.dtype else spec


def _numbers(option: str, given: Any) -> list[float]:
    numbers = list(given) if isinstance(given, Sequence) else [given]
    if not numbers or not all(isinstance(n, Real) and math.isfinite(n) for n in numbers):
        raise BadValueError(
            f"{option} must be a number, or a list with one for each channel, not {given!r}."
        ).at(None, f"params.{option}")
    return numbers


def _named(option: str, given: Collection[str] | None, fields: Collection[str]) -> list[str]:
    """The fields that an option lists, which must be among `fields`."""
    names = [given] if isinstance(given, str) else list(given or ())
    for name in names:
        if name not in fields:
            raise BadValueError(
                f"{option} names the field {name!r}, but it can apply only to "
                f"{', '.join(fields)}.{did_you_mean(name, fields)}"
            ).at(None, f"params.{option}")
    return names


def _per_field(option: str, value: Any, fields: list[str]) -> dict:
    given = value if isinstance(value, Mapping) else dict.fromkeys(fields, value)
    _named(option, given, fields)
    return {field: number for field, number in given.items() if number is not None}


def _integer_map(label_map: Mapping[int, int]) -> dict[int, int]:
    try:
        # Keys are text after a round trip through JSON.
        return {int(str(stored)): int(str(label)) for stored, label in label_map.items()}
    except (AttributeError, ValueError):
        raise BadTypeError(
            f"label_map must map integers to integers, as {{255: 1}} does, not {label_map!r}."
        ).at(None, "params.label_map") from None
