"""The batches that the trainer reads."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import torch

from srforge.data import Entry, FieldSpec, map_tensors, named_tensors
from srforge.dataset.base import Dataset, Samples, check_samples, is_repeatable, stage
from srforge.dataset.batching.cutting import Cutter, OneByOne, upload
from srforge.dataset.batching.draws import draw_epoch, first_draws, seeded
from srforge.dataset.batching.gather import Gatherer, Layout, common_layout
from srforge.dataset.batching.store import Store, machine_memory
from srforge.dataset.staged import Staged, leaves
from srforge.dataset.threads import read_ahead
from srforge.errors import BadValueError, check_whole


class TrainingBatches:
    """Shuffled batches of aligned random patches, on `device`.

    What an epoch yields depends only on the seed, the epoch, the rank and the world size. Samples
    that are the same every time are decoded once, at the first iteration; the rest are loaded
    for each use, with the global generators seeded.

    Args:
        batch_size: Samples per batch, on each rank.
        steps_per_epoch: The number of batches, all full. By default an epoch is one pass over the
            samples, and its last batch may be short.
        patch_size: The side of a patch on the finest field; by default, whole samples.
        augment: Flips and quarter turns; by default, on for patches. Oblong samples only flip.
        num_workers: Processes for random datasets and transforms. Other batches need none.
        memory_budget: Bytes of decoded images to hold in memory; by default half of the machine's,
            shared by the ranks. A larger set goes to a temporary file in `spill_dir`.
        image_fields: Fields to be cut as images, though they could be taken for blur kernels.
    """

    def __init__(
        self,
        dataset: Samples,
        batch_size: int,
        *,
        steps_per_epoch: int | None = None,
        patch_size: int | None = None,
        augment: bool | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        device: str | torch.device = "cpu",
        num_workers: int = 0,
        channels_last: bool = True,
        memory_budget: float | None = None,
        spill_dir: str | Path | None = None,
        image_fields: Collection[str] = (),
    ) -> None:
        check_samples("TrainingBatches", dataset)
        _check_counts(1, batch_size=batch_size, world_size=world_size)
        _check_counts(1, steps_per_epoch=steps_per_epoch, patch_size=patch_size)
        _check_counts(0, num_workers=num_workers)
        check_whole("Batching", "rank", rank, 0, world_size - 1)
        if not len(dataset):
            raise BadValueError("The training dataset is empty.").at(dataset)
        self.dataset, self.batch_size, self.patch_size = dataset, batch_size, patch_size
        self.augment = patch_size is not None if augment is None else augment
        self.seed, self.epoch, self.rank, self.world_size = seed, 0, rank, world_size
        self.device, self.num_workers = torch.device(device), num_workers
        self.channels_last = channels_last
        # Every rank takes as many steps, so one pass may repeat a few samples.
        one_pass = math.ceil(len(dataset) / world_size)
        self._count = one_pass if steps_per_epoch is None else steps_per_epoch * batch_size
        budget = machine_memory() / 2 / world_size if memory_budget is None else memory_budget
        self._read = partial(stage, dataset, images=image_fields)
        indices = range(len(dataset))
        self._make_store = partial(_store, dataset, self._read, indices, budget, spill_dir)
        self._source: Gatherer | OneByOne | None = None

    def __len__(self) -> int:
        return math.ceil(self._count / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterating yields."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Entry]:
        return self.starting_at(0)

    def starting_at(self, batch: int) -> Iterator[Entry]:
        """The epoch's batches from number `batch` on. The earlier ones are not read."""
        self.prepare()
        assert self._source is not None
        total = self._count * self.world_size
        draws = draw_epoch(len(self.dataset), total, self.seed, self.epoch, self.augment)
        own = draws[self.rank :: self.world_size]
        return self._source.batches(own[batch * self.batch_size :], self.batch_size)

    def prepare(self) -> None:
        """Decode the dataset now, and refuse samples that cannot be cut or batched."""
        if self._source is not None:
            return
        store = self._make_store()
        read = self._read if store is None else store.staged
        cutter = Cutter(read, store, self.patch_size, self.augment, self.channels_last)
        if store is not None:
            if (self.patch_size or self.augment) and not (first := store.staged(0)).pending:
                first.sizes_to_cut()
            layout = common_layout(store, self.patch_size)
            if isinstance(layout, Layout):
                self._source = Gatherer(store, layout, self.device, self.channels_last)
                return
            # Meet now the errors that some later batch would raise.
            if self.batch_size > 1:
                cutter.batch(first_draws([0, layout]))
            if self.patch_size is not None:
                cutter.batch(first_draws([min(range(len(store.samples)), key=store.shortest_side)]))
        self._source = OneByOne(cutter, self.device, self.num_workers)

    def keep_on_host(self) -> bool:
        """Cut the same patches on the host from now on. True if that frees memory on a GPU."""
        if not isinstance(self._source, Gatherer):
            return False
        self._source.may_move = False
        return self._source.store.move_to_host()


class EvaluationBatches:
    """The samples `range(rank, len(dataset), world_size)`, whole, in order and once each.

    A batch ends where the shapes change. Anything random is seeded by the sample's index, so that
    every epoch and every world size scores the same images. With `keep`, samples are decoded once,
    as for `TrainingBatches`; turn it off for a single pass.

    Samples with `Dataset.file_notes` get those fields, and batches of their own, so that a protocol
    can score them as the files that they are.
    """

    def __init__(
        self,
        dataset: Samples,
        batch_size: int = 1,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        device: str | torch.device = "cpu",
        keep: bool = True,
        memory_budget: float | None = None,
        spill_dir: str | Path | None = None,
    ) -> None:
        check_samples("EvaluationBatches", dataset)
        _check_counts(1, batch_size=batch_size, world_size=world_size)
        check_whole("Batching", "rank", rank, 0, world_size - 1)
        self.dataset, self.batch_size, self.seed = dataset, batch_size, seed
        self.device, self.keep = torch.device(device), keep
        self.indices = range(rank, len(dataset), world_size)
        budget = machine_memory() / 8 / world_size if memory_budget is None else memory_budget
        self._make_store = partial(
            _store, dataset, partial(stage, dataset), self.indices, budget, spill_dir
        )
        self._store: Store | None = None
        self._length = len(self.indices) if batch_size == 1 else None

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(1 for _ in self._groups())
        return self._length

    def __iter__(self) -> Iterator[Entry]:
        for group in self._groups():
            yield map_tensors(partial(upload, device=self.device), Entry.collate(group))

    def _groups(self) -> Iterator[list[Entry]]:
        shapes = _shapes if self.batch_size > 1 else lambda _: None
        for _, alike in groupby(self._entries(), shapes):
            while group := list(islice(alike, self.batch_size)):
                yield group

    def _entries(self) -> Iterator[Entry]:
        if self.keep and self._store is None:
            self._store = self._make_store()
        read = partial(stage, self.dataset)
        staged: Iterator[Staged]
        if self._store is not None:
            staged = map(self._store.staged, range(len(self.indices)))
        else:
            staged = (read_ahead if is_repeatable(self.dataset) else map)(read, self.indices)
        for index in self.indices:
            with seeded(self.seed, index):
                entry = next(staged).finished()
            if self._store is not None:
                self._store.release()
            if isinstance(self.dataset, Dataset):
                entry.update(self.dataset.file_notes(index))
            yield entry


def _shapes(entry: Entry) -> object:
    tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in named_tensors(entry)}
    return tensors, {key: v if isinstance(v, FieldSpec) else None for key, v in leaves(entry)}


def _store(
    dataset: Samples,
    read: Callable[[int], Staged],
    indices: Sequence[int],
    budget: float,
    spill_dir: str | Path | None,
) -> Store | None:
    """The decoded samples, or None if they may differ from one reading to the next."""
    for problem in dataset.problems() if isinstance(dataset, Dataset) else ():
        raise problem
    if not is_repeatable(dataset):
        return None
    return Store(read_ahead(read, indices), budget, spill_dir)


def _check_counts(least: int, **options: int | None) -> None:
    for option, value in options.items():
        if value is not None:
            check_whole("Batching", option, value, least)
