"""The batches that the trainer reads."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from srforge.data import Entry
from srforge.dataset.base import (
    Dataset,
    Samples,
    check_samples,
    is_fixed,
    pipelines,
    stage,
)
from srforge.dataset.batching.cutting import Cutter, OneByOne
from srforge.dataset.batching.decoded import Decoded, checked_budgets, may_keep
from srforge.dataset.batching.draws import draw_epoch, first_draws
from srforge.dataset.batching.gather import Gatherer, Layout, common_layout
from srforge.dataset.batching.machine import cores, local_ranks
from srforge.dataset.batching.rare import ClassPlaces
from srforge.dataset.batching.store import Store
from srforge.dataset.batching.stream import Stream
from srforge.dataset.staged import Staged
from srforge.errors import BadFileError, BadValueError, check_whole
from srforge.transform.lineage import declared


class TrainingBatches:
    """Shuffled batches of aligned random patches, on `device`.

    What an epoch yields depends only on the seed, the epoch, the rank and the world size. Samples
    that are the same every time are decoded once: a small set at the first iteration, a large one
    as it is used. The rest are loaded for each use, with the global generators seeded.

    Args:
        batch_size: Samples per batch, on each rank.
        steps_per_epoch: The number of batches, all full. By default an epoch is one pass over the
            samples, and its last batch may be short.
        patch_size: The side of a patch on the finest field; by default, whole samples.
        augment: Flips and quarter turns; by default, on for patches. Oblong samples only flip.
        favour_rare: A field of labels. Half of the patches are aimed at each of its classes alike.
        num_workers: Processes for random datasets and transforms. Other batches need none.
        memory_budget: Bytes of decoded images to hold in memory; by default half of the machine's,
            shared by the ranks.
        scratch_budget: Bytes for all of this user's files of decoded images, which lie under
            `spill_dir`; by default half of the free space. What fits in neither is decoded anew.
        image_fields: Fields to be cut as images, though they could be taken for blur kernels.
        on_damage: Called whenever the next sample stands in for a damaged one of a large set.
        batched_transforms: Run the last transforms on whole batches, on `device`, where they allow.
    """

    def __init__(
        self,
        dataset: Samples,
        batch_size: int,
        *,
        steps_per_epoch: int | None = None,
        patch_size: int | None = None,
        augment: bool | None = None,
        favour_rare: str | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        device: str | torch.device = "cpu",
        num_workers: int = 0,
        channels_last: bool = True,
        memory_budget: float | None = None,
        spill_dir: str | Path | None = None,
        scratch_budget: float | None = None,
        image_fields: Collection[str] = (),
        on_damage: Callable[[BadFileError], object] | None = None,
        batched_transforms: bool = True,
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
        shares = 2 * local_ranks(world_size)
        self._budgets = checked_budgets(memory_budget, scratch_budget, spill_dir, shares)
        self._read = partial(stage, dataset, images=image_fields)
        self._on_damage, self.favour_rare = on_damage, favour_rare
        self._places: ClassPlaces | None = None
        self._decoded: Decoded | None = None
        self._source: Gatherer | OneByOne | Stream | None = None
        self._windows: dict[tuple, Any] = {}
        self._may_move = True
        steps = (declared(step) for _, steps in pipelines(dataset) for step in steps)
        local = [step for step in steps if step.batched and step.reach is not None]
        self._batched = local if batched_transforms else []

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
        if self._places:
            self._places.aim(draws, self.seed, self.epoch)
        own = draws[self.rank :: self.world_size]
        return self._source.batches(own[batch * self.batch_size :], self.batch_size)

    def prepare(self) -> None:
        """Decode a small dataset now, and refuse samples that cannot be cut or batched."""
        if self._source is None:
            self._source = self._first_source()
        elif isinstance(self._source, Stream) and (store := self._source.decoded.whole()):
            self._source = self._source_of(store, self.num_workers)

    def keep_on_host(self) -> bool:
        """Cut the same patches on the host from now on. True if that frees memory on a GPU."""
        self._may_move = False
        if not isinstance(self._source, Gatherer):
            return False
        self._source.may_move = False
        return self._source.store.move_to_host()

    def discard_scratch(self) -> None:
        """Leave no decoded images on disk for a resume. The trainer calls this when it is done."""
        if self._decoded is not None:
            self._decoded.discard_scratch()

    def _first_source(self) -> Gatherer | OneByOne | Stream:
        if not may_keep(self.dataset):
            if self.favour_rare:
                raise BadValueError(
                    "favour_rare needs samples that are the same at each reading. If they are, "
                    "set random = False on the dataset's class."
                ).at(None, "favour_rare")
            return self._one_by_one(self._read, None, self.num_workers)
        indices, ranks = range(len(self.dataset)), local_ranks(self.world_size)
        self._decoded = decoded = Decoded(
            self.dataset,
            self._read,
            indices,
            self._budgets,
            for_ranks=ranks > 1,
            for_workers=self.num_workers > 0,
            for_later_runs=True,
            on_damage=self._on_damage,
        )
        first = self.rank % ranks * len(indices) // ranks
        if not decoded.is_lazy:
            decoded.fill(first)
        if self.favour_rare:
            self._places = ClassPlaces(decoded, self.favour_rare, self.patch_size, first)
        if (store := decoded.whole()) is not None:
            return self._tried_source(store, self.num_workers)
        # If any sample is too small, or of another size than the rest, one of these will be.
        side = self.dataset._shorter_side if isinstance(self.dataset, Dataset) else int
        tried = dict.fromkeys([*decoded.probes, min(indices, key=side), max(indices, key=side)])
        source = self._tried_source(Store(map(decoded.get, tried)), 0)
        if isinstance(source, OneByOne) and self.num_workers:
            return self._one_by_one(decoded.staged, None, self.num_workers)
        # A batch goes the way that the whole set would, since a GPU rounds otherwise than the host.
        gathers = isinstance(source, Gatherer) and is_fixed(self.dataset)
        source_of = self._source_of if gathers else lambda s: self._one_by_one(s.staged, s, 0)
        return Stream(decoded, source_of, self.patch_size, max(1, cores() // ranks))

    def _tried_source(self, store: Store, workers: int) -> Gatherer | OneByOne:
        if (self.patch_size or self.augment) and not (first := store.staged(0)).pending:
            first.sizes_to_cut()
        if isinstance(source := self._source_of(store, workers), OneByOne):
            # Meet now the errors that some later batch would raise.
            odd = common_layout(store, self.patch_size)
            if self.batch_size > 1 and isinstance(odd, int):
                source.cutter.batch(first_draws([0, odd]))
            if self.patch_size is not None:
                smallest = min(range(len(store.samples)), key=store.shortest_side)
                source.cutter.batch(first_draws([smallest]))
        return source

    def _source_of(self, store: Store, workers: int = 0) -> Gatherer | OneByOne:
        """What cuts batches from a store, of the whole set or of the samples of one batch."""
        if not isinstance(layout := common_layout(store, self.patch_size), Layout):
            return self._one_by_one(store.staged, store, workers)
        source = Gatherer(store, layout, self.device, self.channels_last)
        source.may_move = self._may_move
        return source

    def _one_by_one(
        self, read: Callable[[int], Staged], store: Store | None, workers: int
    ) -> OneByOne:
        cutter = Cutter(
            read,
            store,
            self.patch_size,
            self.augment,
            self.channels_last,
            self._windows,
            self._batched,
        )
        return OneByOne(cutter, self.device, workers)


def _check_counts(least: int, **options: int | None) -> None:
    for option, value in options.items():
        if value is not None:
            check_whole("Batching", option, value, least)
