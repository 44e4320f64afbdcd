"""Batches of a set that is not all at hand, while threads fetch the samples of the next ones."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice

import numpy as np
import torch

from srforge.data import Entry
from srforge.dataset.batching.cutting import OneByOne
from srforge.dataset.batching.decoded import Decoded
from srforge.dataset.batching.gather import Gatherer
from srforge.dataset.batching.scratch import Scratch
from srforge.dataset.batching.store import Store, slots
from srforge.dataset.staged import Staged
from srforge.dataset.threads import read_ahead
from srforge.errors import UserError


class Stream:
    """Cuts each batch from a store of its own samples, as `source_of` would from the whole set."""

    def __init__(
        self,
        decoded: Decoded,
        source_of: Callable[[Store], Gatherer | OneByOne],
        patch_size: int | None,
        threads: int,
    ) -> None:
        self.decoded, self.source_of = decoded, source_of
        self.patch_size, self.threads = patch_size, threads

    def batches(self, draws: np.ndarray, batch_size: int) -> Iterator[Entry]:
        """A batch for every `batch_size` draws."""
        with closing(read_ahead(self._fetch, draws, self.threads, 2 * batch_size)) as fetched:
            for at in range(0, len(draws), batch_size):
                part = draws[at : at + batch_size].copy()
                part["index"] = range(len(part))
                store = Store(islice(fetched, len(part)))
                try:
                    yield from self.source_of(store).batches(part, batch_size)
                except UserError as error:
                    if not store.samples[0].entry.get("name"):
                        indices = draws["index"][at : at + batch_size].tolist()
                        error.args = (f"{error}\nThese count within the samples {indices}.",)
                    raise
                del store  # Its images would outlast the wait for the next ones.

    def _fetch(self, draw: np.void) -> Staged:
        """A sample. The rows of its patch are read now, so that cutting waits for no disk."""
        sample = self.decoded.get_or_next(int(draw["index"]))
        tallest = max((slot.height for slot in slots(sample)), default=1)
        share = min((self.patch_size or tallest) / tallest, 1)
        top = draw["top"] * (1 - share)
        for slot in slots(sample):
            if isinstance(slot.arena.block, Scratch):
                rows = slot.rows(int(top * slot.height), int((top + share) * slot.height))
                rows.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].sum()
        return sample
