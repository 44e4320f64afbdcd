"""The batches that validation and tests read."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import torch

from srforge.data import Entry, FieldSpec, map_tensors, named_tensors
from srforge.data.entry import upload
from srforge.dataset.base import (
    Dataset,
    Samples,
    check_samples,
    is_repeatable,
    stage,
)
from srforge.dataset.batching.decoded import Decoded, checked_budgets, may_keep
from srforge.dataset.batching.draws import seeded
from srforge.dataset.batching.machine import local_ranks
from srforge.dataset.batching.store import viewed
from srforge.dataset.staged import Staged, leaves
from srforge.dataset.threads import read_ahead
from srforge.errors import check_whole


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
        scratch_budget: float | None = None,
    ) -> None:
        check_samples("EvaluationBatches", dataset)
        check_whole("Batching", "batch_size", batch_size, 1)
        check_whole("Batching", "world_size", world_size, 1)
        check_whole("Batching", "rank", rank, 0, world_size - 1)
        self.dataset, self.batch_size, self.seed = dataset, batch_size, seed
        self.device, self.keep = torch.device(device), keep
        self.indices = range(rank, len(dataset), world_size)
        shares = 8 * local_ranks(world_size)
        self._budgets = checked_budgets(memory_budget, scratch_budget, spill_dir, shares)
        self._decoded: Decoded | None = None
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
        read = partial(stage, self.dataset)
        if self.keep and self._decoded is None and may_keep(self.dataset) and self.indices:
            decoded = Decoded(self.dataset, read, self.indices, self._budgets)
            decoded.fill()
            self._decoded = decoded
        staged: Iterator[Staged]
        if self._decoded is not None:
            fetching = map if self._decoded.is_whole else read_ahead
            staged = map(viewed, fetching(self._decoded.get, self.indices))
        else:
            staged = (read_ahead if is_repeatable(self.dataset) else map)(read, self.indices)
        for index in self.indices:
            with seeded(self.seed, index):
                entry = next(staged).finished()
            if self._decoded is not None:
                self._decoded.release()
            if isinstance(self.dataset, Dataset):
                entry.update(self.dataset.file_notes(index))
            yield entry


def _shapes(entry: Entry) -> object:
    tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in named_tensors(entry)}
    return tensors, {key: v if isinstance(v, FieldSpec) else None for key, v in leaves(entry)}
