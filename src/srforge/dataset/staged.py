"""A sample stopped where it can be kept: in its stored types, before anything random."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.data import Entry
from srforge.errors import BadTypeError
from srforge.files import Units, to_float
from srforge.transform.geometry import Grid, crop, is_batch
from srforge.transform.pictures import picture_sizes, sizes_to_cut, unclear_fields

Transform = Callable[[Entry], Mapping[str, Any]]
Key = tuple[Any, ...]  # (field,) or (field, band)


@dataclass(frozen=True)
class Coding:
    """How stored values become a field's: a cast to `dtype`, a division by `max_value`, or `units`.

    Under an offset, no stored value need mean 0, so `gap` names the one that stands for no-data.
    """

    dtype: torch.dtype
    max_value: float | None = None
    units: Units | None = None
    gap: float | None = None

    def decode(self, stored: Tensor) -> Tensor:
        """The field's values, for a sample or a batch."""
        if self.units:
            values = self.units.decode(stored)
            return (
                values if self.gap is None else values.masked_fill_(stored.float() == self.gap, 0)
            )
        return stored.to(self.dtype) if self.max_value is None else to_float(stored, self.max_value)


@dataclass(frozen=True)
class Staged:
    """An entry, the codings of its stored tensors, and the transforms that have yet to run."""

    entry: Entry
    codings: Mapping[Key, Coding] = field(default_factory=dict)
    pending: tuple[Transform, ...] = ()
    images: frozenset[str] = frozenset()
    """The fields known to be images, those that `pending` will write included."""

    def with_images(self, fields: Iterable[str] = ()) -> "Staged":
        """Note these fields as images, and those that show it now but may not once they are cut."""
        images, sizes = self.images.union(fields), picture_sizes(self.entry)
        clear = sizes.keys() - unclear_fields(self.entry, sizes, images)
        return replace(self, images=images.union(clear))

    def sizes_to_cut(self) -> dict[str, tuple[int, int]]:
        """The height and width of each picture. A field that may be none is refused."""
        return sizes_to_cut(self.entry, self.images)

    def cropped(self, grid: Grid, top: int, left: int, height: int, width: int) -> "Staged":
        """A window of it, in cells of its grid."""
        return replace(self, entry=crop(self.entry, grid, top, left, height, width))

    def decoded(self) -> Entry:
        """The entry in its final types. It shares no tensor with what is kept."""

        def decode(key: Key, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            dense = value.contiguous()
            result = self.codings[key].decode(dense) if key in self.codings else dense
            return value.clone() if result is value else result

        return nested((key, decode(key, value)) for key, value in leaves(self.entry))

    def finished(self) -> Entry:
        """The sample as a dataset yields it."""
        return apply(self.pending, self.decoded(), self.images)

    def transformed(self) -> "Staged":
        """`finished`, for a sample that is yet to be cut."""
        return Staged(self.finished(), images=self.images)


def apply(transforms: Sequence[Transform], entry: Entry, images: Collection[str] = ()) -> Entry:
    """Run transforms in turn. `images` are the fields known to be images."""
    if transforms and entry.get("name") is None and is_batch(entry):
        entry = Entry({**entry, "name": "sample"})  # A name tells a frame stack from a batch.
    for transform in transforms:
        moves = getattr(transform, "moves_pictures", False)
        result = transform(entry, images) if moves else transform(entry)  # type: ignore[call-arg]
        entry = as_entry(result, f"The transform {type(transform).__name__}")
    return entry


def as_entry(sample: Any, source: str = "The dataset") -> Entry:
    """A new entry with the fields of a mapping, and tensors in place of NumPy's numeric arrays."""
    if not isinstance(sample, Mapping):
        raise BadTypeError(
            f"{source} gave a {type(sample).__name__}, not an entry. Return a dict of named "
            "fields, such as {'lr': lr, 'hr': hr}."
        )
    return nested((key, _as_tensor(value)) for key, value in leaves(sample))


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))


def leaves(fields: Mapping[Any, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value of nested dicts, under the keys that lead to it."""
    for name, value in fields.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def nested(items: Iterable[tuple[Key, Any]]) -> Entry:
    """The reverse of `leaves`."""
    entry = Entry()
    for key, value in items:
        holder: dict[Any, Any] = entry
        for name in key[:-1]:
            holder = holder.setdefault(name, {})
        holder[key[-1]] = value
    return entry


def dotted(key: Key) -> str:
    """`field` or `field.band`."""
    return ".".join(map(str, key))


def narrowed(entry: Entry) -> Staged:
    """The entry with each image or label map in 8 or 16 bits, where that loses nothing."""
    values, codings = dict(leaves(entry)), {}
    for key, value in values.items():
        if isinstance(value, Tensor) and value.ndim >= 2 and value.numel():
            for dtype, coding in _NARROW.get(value.dtype, ()):
                # One row turns most candidates down at no cost.
                row = value[..., value.shape[-2] // 2, :]
                if _encoded(row, dtype, coding) is None:
                    continue
                if (stored := _encoded(value, dtype, coding)) is not None:
                    values[key], codings[key] = stored, coding
                    break
    return Staged(nested(values.items()), codings)


_NARROW = {
    torch.float32: (
        (torch.uint8, Coding(torch.float32, 255)),
        (torch.uint16, Coding(torch.float32, 65535)),
    ),
    torch.int64: ((torch.uint8, Coding(torch.int64)),),
}


def _encoded(value: Tensor, dtype: torch.dtype, coding: Coding) -> Tensor | None:
    stored = (value if coding.max_value is None else (value * coding.max_value).round_()).to(dtype)
    return stored if torch.equal(coding.decode(stored), value) else None
