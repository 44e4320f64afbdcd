"""The options that all folder datasets share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from srforge.data import FieldSpec
from srforge.errors import BadTypeError, BadValueError, check_positive, check_whole, did_you_mean

Patterns = str | Sequence[str] | None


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


def _per_field(option: str, value: float | Mapping | None, fields: list[str]) -> dict:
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
