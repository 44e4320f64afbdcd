"""`Entry`: the named fields of one sample, or of a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, MissingFieldError, did_you_mean


class Entry(dict[str, Any]):
    """A dict of fields with attribute access.

    Images are `[C, H, W]`, frame stacks `[C, T, H, W]` and multi-band fields `{band: tensor}`.
    A batch has a leading axis on every tensor, and lists in place of other values.

    >>> entry = Entry("baby", lr=torch.zeros(3, 8, 8))
    >>> entry.lr is entry["lr"]
    True
    >>> batch = Entry.collate([entry, entry])
    >>> batch.name, batch.lr.shape
    (['baby', 'baby'], torch.Size([2, 3, 8, 8]))
    """

    __slots__ = ()

    def __init__(self, name: Any = None, **fields: Any) -> None:
        if isinstance(name, Mapping):
            super().__init__(name, **fields)
        elif name is None:
            super().__init__(fields)
        else:
            super().__init__(name=name, **fields)

    def __getattr__(self, field: str) -> Any:
        if field in self or field == "name":
            return self.get(field)
        raise AttributeError(self._absent(field))

    def __setattr__(self, field: str, value: Any) -> None:
        self[field] = value

    def __delattr__(self, field: str) -> None:
        del self[field]

    def __missing__(self, field: str) -> Any:
        raise MissingFieldError(self._absent(field))

    def _absent(self, field: str) -> str:
        held = ", ".join(map(str, self)) or "nothing"
        return f"The entry has no field {field!r}; it holds {held}.{did_you_mean(field, self)}"

    def __repr__(self) -> str:
        shown = map_tensors(lambda t: f"{str(t.dtype)[6:]}{list(t.shape)}", dict(self))
        return f"Entry({shown})"

    def copy(self) -> "Entry":
        """A new entry with the same values."""
        return Entry(self)

    def to(self, *args: Any, **kwargs: Any) -> "Entry":
        """A new entry with `Tensor.to` applied to every tensor, however deeply nested."""
        return map_tensors(lambda tensor: tensor.to(*args, **kwargs), self)

    @staticmethod
    def collate(entries: Sequence[Mapping[str, Any]]) -> "Entry":
        """Make a batch: tensors are stacked, dicts collated per key and the rest listed."""
        if not entries:
            raise BadValueError("Cannot make a batch of no entries.")
        names = [entry.get("name") or f"sample {i}" for i, entry in enumerate(entries)]
        return Entry(_collate(entries, "", names))

    @property
    def batch_size(self) -> int:
        """The number of samples in a batch."""
        return batch_size_of(self)

    def unbatch(self) -> list["Entry"]:
        """The samples of a batch: the reverse of `collate`."""
        return [Entry(_sample(self, index)) for index in range(self.batch_size)]


def as_batch(fields: Mapping[str, Any]) -> Entry:
    """A batch with a list of names, blank if it had none, by which it is told from a sample."""
    return Entry({"name": [""] * batch_size_of(fields)} | dict(fields))


def batch_size_of(fields: Mapping[str, Any]) -> int:
    """The number of samples in the fields of a batch."""
    for _, tensor in named_tensors(fields):
        if tensor.ndim:
            return tensor.shape[0]
    return next((len(value) for value in fields.values() if isinstance(value, list)), 0)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild nested dicts, lists and tuples with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        mapped = {key: map_tensors(function, item) for key, item in value.items()}
        return Entry(mapped) if isinstance(value, Entry) else mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a tensor to a device without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor that `map_tensors` would reach."""
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def named_tensors(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor of nested dicts, under its name: `field` or `field.band`."""
    for key, value in fields.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from named_tensors(value, f"{prefix}{key}.")


def _layout(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"has shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"holds {', '.join(sorted(map(str, value)))}"
    return "is not a tensor"


def _collate(values: Sequence[Any], field: str, names: Sequence[str]) -> Any:
    first = values[0]
    expected = _layout(first)
    for name, value in zip(names, values, strict=True):
        if _layout(value) != expected:
            subject = f"The field {field!r}" if field else "The entry"
            raise BadValueError(
                f"{subject} {expected} in {names[0]} but {_layout(value)} in {name}, so they "
                "cannot share a batch. Give all samples the same fields and sizes: set "
                "training.patch_size, crop them, or use a batch size of 1."
            )
    if isinstance(first, Tensor):
        return torch.stack(list(values))
    if isinstance(first, Mapping):
        prefix = f"{field}." if field else ""
        return {key: _collate([v[key] for v in values], f"{prefix}{key}", names) for key in first}
    return list(values)


def _sample(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _sample(item, index) for key, item in value.items()}
    if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim):
        return value[index]
    return value
