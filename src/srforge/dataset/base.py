"""`Dataset`, and the views that select from datasets or join them."""

import bisect
import itertools
import operator
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeGuard

from srforge.data import Entry, FieldSpec
from srforge.dataset.cache import DiskCache
from srforge.dataset.fingerprint import fingerprint
from srforge.dataset.staged import Staged, Transform, apply, as_entry, narrowed
from srforge.errors import BadTypeError, BadValueError, UserError
from srforge.progress import with_progress
from srforge.transform.base import Link
from srforge.transform.lineage import images_after, links_of

Transforms = Transform | Sequence[Transform] | None


class Samples(Protocol):
    """Anything with a length whose items are entries or dicts."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Dataset:
    """A subclass writes `__len__` and `load`; indexing applies the transforms to what it loads.

    Set `random = False` on a subclass whose `load` gives the same entry every time and can run on
    threads: training then loads each sample once. `cache_dir` keeps on disk what comes before the
    first random transform, so it too needs a `load` that repeats. `image_fields` may name small
    images that could be taken for blur kernels.

    >>> class Squares(Dataset):
    ...     def __len__(self):
    ...         return 4
    ...     def load(self, index):
    ...         return {"value": index**2}
    >>> [entry.value for entry in Squares().filter(lambda entry: entry.value > 1)]
    [4, 9]
    """

    random: bool = True
    transforms: tuple[Transform, ...] = ()
    image_fields: Collection[str] = ()
    writes_to: ClassVar[tuple[str, ...]] = ("cache_dir",)  # An untrusted run may not set these.
    _cache: DiskCache | None = None
    # Attributes that do not decide what `load` gives for the files of one sample.
    _not_in_key: ClassVar[frozenset[str]] = frozenset({"transforms", "_cache", "_links"})

    def __init__(self, transforms: Transforms = None, cache_dir: str | Path | None = None) -> None:
        if transforms is not None:
            self.transforms = (*transforms,) if isinstance(transforms, Sequence) else (transforms,)
        for position, transform in enumerate(self.transforms):
            if not callable(transform):
                raise BadTypeError(
                    f"The transforms of {type(self).__name__} must be transforms, such as "
                    f"{{_target: RandomCrop, params: {{size: 48}}}}, not {transform!r}."
                ).at(None, f"params.transforms.{position}")
        self._cache = None if cache_dir is None else DiskCache(cache_dir)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A new `load` inherits neither its parent's shortcut nor the promise that it repeats.
        if "load" in vars(cls) and "_start" not in vars(cls):
            cls._start = Dataset._start  # type: ignore[method-assign]
            cls.random = vars(cls).get("random", True)

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def load(self, index: int) -> Mapping[str, Any]:
        """One sample, before the transforms."""
        raise NotImplementedError(f"{type(self).__name__} must define load(index).")

    def sources(self, index: int) -> Sequence[str | Path]:
        """The files behind a sample. Without them, the cache watches every path in an attribute."""
        return ()

    def __getitem__(self, index: int) -> Entry:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"{type(self).__name__} has {size} samples, so no index {index}.")
        return self.staged(index % size).finished()

    def __iter__(self) -> Iterator[Entry]:
        return (self[index] for index in range(len(self)))

    def staged(self, index: int) -> Staged:
        """A sample as far as it is the same every time, with the transforms that remain."""
        fixed = self._fixed_transforms()
        if self._cache is None:
            staged = self._compute(index, fixed)
        else:
            key = fingerprint(self._recipe, self._identity(index), watch_paths=True)
            staged = self._cache.get(key, lambda: self._compute(index, fixed), not self.random)
        images = images_after(self._links, staged.images.union(_declared_images(self)))
        pending = staged.pending + self.transforms[len(fixed) :]
        return replace(staged, pending=pending).with_images(images)

    @cached_property
    def _links(self) -> list[Link]:
        return links_of(self.transforms)

    def _file_images(self) -> Collection[str]:
        """The fields that are read from image files."""
        return ()

    def _start(self, index: int) -> Staged:
        """What `load` gives. The built-in datasets give it in the stored types."""
        return Staged(as_entry(self.load(index), f"{type(self).__name__}.load"))

    def _fixed_transforms(self) -> tuple[Transform, ...]:
        return tuple(itertools.takewhile(lambda t: not getattr(t, "random", True), self.transforms))

    def _compute(self, index: int, fixed: tuple[Transform, ...]) -> Staged:
        start = self._start(index)
        if not fixed or start.pending:
            return replace(start, pending=start.pending + fixed)
        entry = apply(fixed, start.decoded(), start.images)
        return replace(narrowed(entry) if start.codings else Staged(entry), images=start.images)

    @cached_property
    def _recipe(self) -> str:
        state = {name: value for name, value in vars(self).items() if name not in self._not_in_key}
        unnamed = type(self).sources is Dataset.sources
        loading = fingerprint(type(self), state, watch_paths=unnamed)
        return loading + fingerprint(self._fixed_transforms(), watch_paths=False)

    def _identity(self, index: int) -> object:
        return index, [Path(source) for source in self.sources(index)]

    def clear_cache(self) -> None:
        """Delete the cache's entries, and no other file in its folder."""
        if self._cache is not None:
            self._cache.clear()

    def specs(self) -> dict[str, FieldSpec]:
        """What each field that is read from files holds. One with no-data has a `<field>_mask`."""
        return {}

    def file_notes(self, index: int) -> Mapping[str, Any]:
        """How a sample's files differ from `specs`, as fields for whatever scores it.

        `<field>_grey` is True for a grey file that was repeated to RGB, and `<field>_stored` is
        the `FieldSpec` of a file whose type is not that of most.
        """
        return {}

    def read_as_rgb(self, fields: Collection[str]) -> None:
        """Repeat grey and drop alpha in these fields' photographs, unless `channels` was given."""

    def problems(self) -> list[UserError]:
        """Every unreadable or misfit file that headers reveal."""
        return [problem for index in range(len(self)) for problem in self._problems_at(index)]

    def _problems_at(self, index: int) -> Sequence[UserError]:
        return ()

    def _shorter_side(self, index: int) -> int:
        """That of a sample's finest file, if headers have told it; otherwise 0."""
        return 0

    def take(self, count: int) -> "SubsetDataset":
        """A view of the first `count` samples, or of all if there are fewer."""
        if count < 0:
            raise BadValueError(f"Cannot take {count} samples.")
        return SubsetDataset(self, range(min(count, len(self))))

    def shuffle(self, seed: int = 0) -> "SubsetDataset":
        """A view of all samples in an order that `seed` fixes."""
        return SubsetDataset(self, random.Random(seed).sample(range(len(self)), len(self)))

    def filter(self, predicate: Callable[[Entry], Any]) -> "SubsetDataset":
        """A view of the samples that `predicate` accepts. Each is read once, now."""
        entries = enumerate(with_progress(self, "Filtering", len(self)))
        return SubsetDataset(self, [i for i, entry in entries if predicate(entry)])

    def __add__(self, other: Samples) -> "ConcatDataset":
        return ConcatDataset([self, other])

    def __radd__(self, other: Samples) -> "ConcatDataset":
        return ConcatDataset([other, self])


def specs_of(dataset: Samples) -> dict[str, FieldSpec]:
    """What a dataset says of the fields that it reads from files."""
    return dataset.specs() if isinstance(dataset, Dataset) else {}


def pipelines(dataset: Samples) -> Iterator[tuple[Samples, list[Transform]]]:
    """Each dataset that samples start in, with the transforms that they pass from there."""
    own = dataset.transforms if isinstance(dataset, Dataset) else ()
    if isinstance(dataset, View):
        for start, steps in itertools.chain(*map(pipelines, dataset.datasets)):
            yield start, [*steps, *own]
    else:
        yield dataset, list(own)


def transforms_of(dataset: Samples) -> list[Transform]:
    """The transforms that a sample passes; for joined datasets, a sample of the first."""
    return next(pipelines(dataset))[1]


def is_repeatable(dataset: Samples) -> bool:
    """Whether the dataset promises that `staged` gives the same sample every time."""
    if type(dataset) in (list, tuple):
        return True
    return _stages(dataset) and (not dataset.random or dataset._cache is not None)


def is_fixed(dataset: Samples) -> bool:
    """Whether indexing gives the same sample every time, transforms included."""
    if not is_repeatable(dataset) or not isinstance(dataset, Dataset):
        return is_repeatable(dataset)
    inner = dataset.datasets if isinstance(dataset, View) else ()
    return dataset._fixed_transforms() == dataset.transforms and all(map(is_fixed, inner))


def stage(dataset: Samples, index: int, images: Collection[str] = ()) -> Staged:
    """`Dataset.staged`, for anything that can be indexed. `images` are known to be such."""
    if _stages(dataset):
        staged = dataset.staged(index)
        return replace(staged, images=staged.images.union(images)) if images else staged
    return Staged(as_entry(dataset[index])).with_images([*images, *_declared_images(dataset)])


def _declared_images(dataset: Samples) -> Collection[str]:
    declared = getattr(dataset, "image_fields", ())
    files = dataset._file_images() if isinstance(dataset, Dataset) else ()
    return [*files, *([declared] if isinstance(declared, str) else declared)]


def _stages(dataset: Samples) -> TypeGuard[Dataset]:
    return isinstance(dataset, Dataset) and type(dataset).__getitem__ is Dataset.__getitem__


def check_samples(owner: str, dataset: Any, option: str = "dataset") -> None:
    """Refuse what is not a dataset."""
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, str | Mapping):
        raise BadTypeError(
            f"{owner} needs a dataset, something with len() and integer indexing, "
            f"not a {type(dataset).__name__}."
        ).at(None, f"params.{option}")


class View(Dataset):
    """Draws its samples from other datasets, and answers for their files."""

    def __init__(self, datasets: Sequence[Samples], transforms: Transforms) -> None:
        super().__init__(transforms)
        self.datasets = list(datasets)
        if type(self)._start is not Dataset._start:
            self.random = not all(map(is_repeatable, self.datasets))

    def _asked(self, method: str, *args: Any) -> list[Any]:
        return [getattr(each, method)(*args) for each in self.datasets if isinstance(each, Dataset)]

    def read_as_rgb(self, fields: Collection[str]) -> None:
        self._asked("read_as_rgb", fields)

    def specs(self) -> dict[str, FieldSpec]:
        every = [item for each in reversed(self._asked("specs")) for item in each.items()]
        gaps = {field for field, spec in every if spec.nodata}
        return {field: replace(spec, nodata=field in gaps) for field, spec in every}

    def file_notes(self, index: int) -> Mapping[str, Any]:
        dataset, index = self._locate(index)
        return dataset.file_notes(index) if isinstance(dataset, Dataset) else {}

    def _locate(self, index: int) -> tuple[Samples, int]:
        """The dataset that a sample comes from, and its index there."""
        raise NotImplementedError

    def load(self, index: int) -> Entry:
        dataset, index = self._locate(index)
        return as_entry(dataset[index])

    def _start(self, index: int) -> Staged:
        return stage(*self._locate(index))

    def _problems_at(self, index: int) -> Sequence[UserError]:
        dataset, index = self._locate(index)
        return dataset._problems_at(index) if isinstance(dataset, Dataset) else ()

    def _shorter_side(self, index: int) -> int:
        dataset, index = self._locate(index)
        return dataset._shorter_side(index) if isinstance(dataset, Dataset) else 0

    def _identity(self, index: int) -> object:
        dataset, index = self._locate(index)
        assert isinstance(dataset, Dataset)
        return [each is dataset for each in self.datasets], dataset._identity(index)

    def clear_cache(self) -> None:
        self._asked("clear_cache")


class SubsetDataset(View):
    """The samples of `dataset` at `indices`, or those from `start` up to `stop`, as in a slice."""

    def __init__(
        self,
        dataset: Samples,
        indices: Sequence[int] | None = None,
        *,
        start: int | None = None,
        stop: int | None = None,
        transforms: Transforms = None,
    ) -> None:
        check_samples("SubsetDataset", dataset)
        super().__init__([dataset], transforms)
        size = len(dataset)
        chosen = range(size) if indices is None else list(indices)
        for index in chosen:
            if not hasattr(index, "__index__") or not -size <= index < size:
                raise BadValueError(
                    f"SubsetDataset has no sample {index!r} to take: its dataset holds {size}, "
                    "counted from 0."
                ).at(None, "params.indices")
        self.indices = [operator.index(index) % size for index in chosen[start:stop]]

    def __len__(self) -> int:
        return len(self.indices)

    def _locate(self, index: int) -> tuple[Samples, int]:
        return self.datasets[0], self.indices[index]


class ConcatDataset(View):
    """The samples of several datasets, one after another."""

    def __init__(self, datasets: Sequence[Samples], transforms: Transforms = None) -> None:
        for position, dataset in enumerate(datasets):
            check_samples("ConcatDataset", dataset, f"datasets.{position}")
        super().__init__(datasets, transforms)
        self._starts = [0, *itertools.accumulate(map(len, self.datasets))]

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[Samples, int]:
        which = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[which], index - self._starts[which]
