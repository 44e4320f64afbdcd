"""Walk over a dataset and read its fields as NumPy arrays."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

from srforge.dataset.base import Samples, is_fixed, specs_of
from srforge.dataset.batching.draws import seeded
from srforge.dataset.threads import read_ahead
from srforge.errors import BadTypeError, BadValueError, MissingFieldError, check_whole, did_you_mean
from srforge.progress import with_progress


@dataclass(frozen=True)
class Sample:
    """An entry and its place in the dataset. As text, it names itself for an error."""

    index: int
    entry: Mapping[str, Any]
    masked: Collection[str]  # The fields whose no-data reads as 0, and has a `<field>_mask`.

    def __str__(self) -> str:
        name = self.entry.get("name")
        return f"entry {self.index}" + (f" ({name})" if name else "")

    def get(self, field: str, option: str = "field") -> Any:
        """The value of a field, which the caller's parameter `option` named."""
        if field not in self.entry:
            raise MissingFieldError(
                f"There is no field {field!r} in {self}; it holds "
                f"{', '.join(map(str, self.entry))}.{did_you_mean(field, self.entry)}"
            ).at(None, f"params.{option}")
        return self.entry[field]

    def array(self, field: str, option: str = "field") -> np.ndarray:
        """A field that must hold numbers."""
        value = self.get(field, option)
        if isinstance(value, Mapping):
            raise BadTypeError(
                f"The field {field!r} is a dict of bands ({', '.join(map(str, value))}), not one "
                "tensor. Join the bands with the StackBands transform first."
            ).at(None, f"params.{option}")
        array = as_array(value)
        if array.dtype.kind not in "biuf":
            raise BadTypeError(
                f"The field {field!r} of {self} holds {type(value).__name__}, not real numbers."
            ).at(None, f"params.{option}")
        return array

    def valid(
        self, field: str, mask_field: str | None, shape: tuple[int, ...], channel_dim: int = 0
    ) -> np.ndarray | None:
        """Where a field has data and `mask_field` is not zero; None stands for everywhere."""
        masks = set() if mask_field is None else {mask_field}
        if field in self.masked and f"{field}_mask" in self.entry:
            masks.add(f"{field}_mask")
        spread = [self._spread(mask, shape, channel_dim) for mask in sorted(masks)]
        return reduce(np.logical_and, spread) if spread else None

    def _spread(self, mask_field: str, shape: tuple[int, ...], channel_dim: int) -> np.ndarray:
        """Where a mask is not zero, spread over the channels and frames of a field of `shape`."""
        mask = self.array(mask_field, "mask_field")
        given = mask.shape
        if mask.ndim == len(shape) + 1 and 1 in (given[0], given[-1]):
            mask = mask[0] if given[0] == 1 else mask[..., 0]
        elif mask.ndim == len(shape) - 1:
            mask = np.expand_dims(mask, channel_dim)
        elif mask.ndim == 2:
            mask = mask[(None,) * (len(shape) - 2)]
        spatial = [axis for axis in range(len(shape)) if len(shape) <= 2 or axis != channel_dim]
        if mask.ndim != len(shape) or any(
            have != want and (have != 1 or axis in spatial[-2:])
            for axis, (have, want) in enumerate(zip(mask.shape, shape, strict=True))
        ):
            raise BadValueError(
                f"The mask {mask_field!r} of {self} has shape {list(given)}, which does not fit "
                f"the field's {list(shape)}. It needs the same size, with one channel or as many: "
                "crop or select it as you do the field."
            ).at(None, "params.mask_field")
        return np.broadcast_to(nonzero(mask), shape)


def as_array(value: Any) -> np.ndarray:
    """A tensor or anything array-like, without a copy where NumPy is fast in its type."""
    if isinstance(value, torch.Tensor):
        half = value.dtype in (torch.bfloat16, torch.float16)
        return (value.float() if half else value).numpy(force=True)
    return np.asarray(value)


def flat(array: np.ndarray) -> np.ndarray:
    """The elements in row order, in a type that numba takes."""
    half = array.dtype.kind == "f" and array.itemsize == 2
    return np.ravel(array.astype(np.float32 if half else array.dtype.newbyteorder("="), copy=False))


def nonzero(mask: np.ndarray) -> np.ndarray:
    """A mask as booleans, which NumPy counts many times faster than other types."""
    return mask if mask.dtype == bool else mask != 0


def choose(dataset: Samples, max_samples: int | None, seed: int) -> Sequence[int]:
    """Every index, or a random subset of them that `seed` fixes."""
    if max_samples is not None:
        check_whole("A statistic", "max_samples", max_samples, 1)
    if max_samples is None or max_samples >= len(dataset):
        return range(len(dataset))
    return sorted(np.random.default_rng(seed).choice(len(dataset), max_samples, False).tolist())


def walk(dataset: Samples, indices: Sequence[int] | None = None) -> Iterator[Sample]:
    """Read each entry once, in order. Anything random is seeded, so every run gets one result."""
    masked = [field for field, spec in specs_of(dataset).items() if spec.nodata]

    def read(index: int) -> Sample:
        entry = dataset[index]
        if not isinstance(entry, Mapping):
            raise BadTypeError(
                f"Item {index} of the dataset is a {type(entry).__name__}, not an entry or a dict."
            )
        return Sample(index, entry, masked)

    def read_seeded(index: int) -> Sample:
        with seeded(0, index):
            return read(index)

    indices = range(len(dataset)) if indices is None else indices
    if is_fixed(dataset):
        samples = (map if isinstance(dataset, Sequence) else read_ahead)(read, indices)
    else:
        samples = map(read_seeded, indices)
    return with_progress(samples, "Working out statistics", len(indices))
