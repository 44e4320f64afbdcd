"""Each sample is decoded at its first use, and kept as far as the budgets allow."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.dataset.base import Dataset, Samples, is_repeatable
from srforge.dataset.batching import reuse
from srforge.dataset.batching.machine import machine_memory
from srforge.dataset.batching.scratch import KEPT, TEMPORARY, Scratch, scratch_folder, tidy
from srforge.dataset.batching.store import Block, Packing, Store, packed, viewed
from srforge.dataset.patched import PatchedDataset
from srforge.dataset.staged import Staged
from srforge.dataset.threads import read_ahead
from srforge.errors import BadFileError, check_not_negative
from srforge.progress import with_progress

log = logging.getLogger(__name__)

SMALL_COUNT, SMALL_BYTES = 1000, 256 << 20
_FIRST_BLOCK = 4 << 30
_RETRY_SECONDS = 60
_DAMAGED_COUNT, _DAMAGED_SHARE = 10, 0.05  # More than both is no accident.


def is_small(count: int, bytes_each: float) -> bool:
    """Whether all of a set can be read without a wait worth sparing."""
    return count <= SMALL_COUNT and count * bytes_each <= SMALL_BYTES


class Budgets(NamedTuple):
    """Bytes for this process's memory and for the machine's scratch files, and where those lie."""

    memory: float
    scratch: float | None
    folder: str | Path | None


def may_keep(dataset: Samples) -> bool:
    """Whether samples are the same at each reading. What their headers reveal is raised."""
    for problem in dataset.problems() if isinstance(dataset, Dataset) else ():
        raise problem
    return is_repeatable(dataset)


def checked_budgets(
    memory: float | None, scratch: float | None, folder: str | Path | None, shares: int
) -> Budgets:
    for option, value in ("memory_budget", memory), ("scratch_budget", scratch):
        if value not in (None, math.inf):
            check_not_negative("Batching", option, value)
    return Budgets(machine_memory() / shares if memory is None else memory, scratch, folder)


class Decoded:
    """The samples at `indices`: in memory, in a scratch file, or else decoded for each use.

    What other processes can use too goes to scratch first. `probes` are the first, the middle and
    the last sample, which are decoded at once. A set that `is_lazy` is too large to wait for.

    Args:
        for_ranks, for_workers, for_later_runs: Who else may use the samples.
    """

    def __init__(
        self,
        dataset: Samples,
        read: Callable[[int], Staged],
        indices: Sequence[int],
        budgets: Budgets,
        *,
        for_ranks: bool = False,
        for_workers: bool = False,
        for_later_runs: bool = False,
        on_damage: Callable[[BadFileError], object] | None = None,
    ) -> None:
        self.dataset, self.indices, self._read, self._budgets = dataset, indices, read, budgets
        self.on_damage = on_damage
        self.damaged: dict[int, BadFileError] = {}
        self._kept: dict[int, Staged] = {}
        self._blocks: list[Block] = []
        self._scratch: Scratch | None = None
        self._owner, self._turn = os.getpid(), threading.RLock()
        self._retry_at = math.inf if budgets.scratch == 0 else 0.0
        self._steps = reuse.steps_of(dataset)

        self.probes = sorted({indices[0], indices[len(indices) // 2], indices[-1]})
        probed = list(read_ahead(lambda index: packed(read(index)), self.probes))
        each = sum(packing.size for packing, _ in probed) / len(probed)
        self._expected, large = each * len(indices), not is_small(len(indices), each)
        # Tiles are cheap only in their order, and a list is decoded already.
        in_order = any(isinstance(n, PatchedDataset | list | tuple) for n in reuse.nodes(dataset))
        self.is_lazy = large and not in_order

        wanted = for_later_runs and (large or for_ranks)
        name = reuse.lasting_name(dataset, *probed[0]) if wanted else None
        self._stamped = name is not None
        self._name = name or reuse.passing_name(dataset, [p for _, p in probed], for_ranks)
        self._name += KEPT if name and large else TEMPORARY
        self._scratch_first = self._stamped or for_ranks or (for_workers and self.is_lazy)
        tidy(budgets.folder)
        for index, probe in zip(self.probes, probed, strict=True):
            self._fetch(index, probe)

    def __getstate__(self) -> dict[str, Any]:
        # For workers that are spawned rather than forked.
        return vars(self) | {"_turn": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock())

    def get(self, index: int) -> Staged:
        """A sample, with a `Slot` for each image. Threads may call this."""
        return self._kept.get(index) or self._fetch(index)

    def get_or_next(self, index: int) -> Staged:
        """`get`, where the next sound sample stands in for one whose file is damaged."""
        while True:
            if index not in self.damaged:
                try:
                    return self.get(index)
                except BadFileError as error:
                    if not error.damaged:
                        raise
                    self._note_damage(index, error)
            if self.on_damage is not None:
                with self._turn:
                    self.on_damage(self.damaged[index])
            index = (index + 1) % len(self.indices)

    def staged(self, index: int) -> Staged:
        """`get_or_next`, with views of the images."""
        self.release()
        return viewed(self.get_or_next(index))

    def release(self) -> None:
        if self._scratch is not None:
            self._scratch.release()

    def discard_scratch(self) -> None:
        if self._scratch is not None:
            self._scratch.remove_at_end()

    def fill(self, start: int = 0) -> None:
        """Read every sample, from position `start` on and round."""
        order = [*self.indices[start:], *self.indices[:start]]
        for _ in with_progress(read_ahead(self.get, order), "Decoding images", len(order)):
            self.release()

    @property
    def is_whole(self) -> bool:
        return len(self._kept) + len(self.damaged) >= len(self.indices)

    def whole(self) -> Store | None:
        """All samples, once all are kept."""
        return Store(map(self.get_or_next, self.indices)) if self.is_whole else None

    def _note_damage(self, index: int, error: BadFileError) -> None:
        with self._turn:
            if index in self.damaged:
                return
            if (count := len(self.damaged)) >= max(
                _DAMAGED_COUNT, _DAMAGED_SHARE * len(self.indices)
            ):
                raise BadFileError(
                    f"{error}\nSo are {count} other samples, too many to train without. "
                    "`srforge check` lists them."
                ) from error
            # A copy has no traceback, which holds what was decoded so far.
            self.damaged[index] = copy(error)
            self.damaged[index].damaged = error.damaged
            log.warning(
                "%s\nTraining goes on with the next sample in its place. Do not remove the "
                "file before the run has finished.",
                error,
            )

    def _fetch(self, index: int, decoded: tuple[Packing, Tensor] | None = None) -> Staged:
        # The stamp comes first, so that a file which changes meanwhile is not believed later.
        stamp = reuse.stamp_of(self.dataset, index) if self._stamped else b"\1" * 16
        if (kept := self._from_scratch(index, stamp)) is None:
            packing, pixels = decoded or packed(self._read(index))
            kept = None if self._scratch_first else self._in_memory(packing, pixels)
            kept = kept or self._in_scratch(index, stamp, packing, pixels)
            if (kept := kept or self._in_memory(packing, pixels)) is None:
                return packing.at(Block(pixels), 0)
        return self._kept.setdefault(index, kept)

    def _in_memory(self, packing: Packing, pixels: Tensor) -> Staged | None:
        with self._turn:
            need, held = packing.alignment + packing.size, sum(b.used for b in self._blocks)
            # Each worker would hold a copy of its own.
            if held + need > self._budgets.memory or os.getpid() != self._owner:
                return None
            if not self._blocks or self._blocks[-1].used + need > len(self._blocks[-1].on_host):
                # Pages cost nothing until they are written, and one block is the fastest to cut.
                size = max(min(4 * self._expected, _FIRST_BLOCK), held)
                size = min(size, self._budgets.memory - held)
                self._blocks.append(Block(torch.empty(max(need, int(size)), dtype=torch.uint8)))
            block = self._blocks[-1]
            start = block.used + -block.used % packing.alignment
            block.used = start + packing.size
            if self._scratch is not None:
                self._scratch.resident = 0
        block.on_host[start : start + packing.size] = pixels
        return packing.at(block, start)

    def _from_scratch(self, index: int, stamp: bytes) -> Staged | None:
        scratch = self._opened() if self._scratch_first else self._scratch
        if scratch is None or (found := scratch.read(index, stamp)) is None:
            return None
        kept = found[0].at(scratch, found[1])
        steps = (self._steps[each] if isinstance(each, int) else each for each in kept.pending)
        return replace(kept, pending=tuple(steps))

    def _in_scratch(
        self, index: int, stamp: bytes, packing: Packing, pixels: Tensor
    ) -> Staged | None:
        if time.monotonic() < self._retry_at or (scratch := self._opened()) is None:
            return None
        # A record has the places of its pending transforms, whose options are free to change.
        places = {id(step): place for place, step in enumerate(self._steps)}
        pending: Any = tuple(places.get(id(step), step) for step in packing.sample.pending)
        record = packing._replace(sample=replace(packing.sample, pending=pending))
        try:
            return packing.at(scratch, scratch.write(index, stamp, record, pixels))
        except OSError as error:
            self._do_without_scratch(error)
            return None

    def _opened(self) -> Scratch | None:
        with self._turn:
            if self._scratch is None and time.monotonic() >= self._retry_at:
                memory, budget, folder = self._budgets
                try:
                    self._scratch = Scratch(folder, self._name, len(self.dataset), budget)
                    self._scratch.resident = 0 if self._blocks else memory
                except OSError as error:
                    self._do_without_scratch(error)
            return self._scratch

    def _do_without_scratch(self, error: OSError) -> None:
        with self._turn:
            if not self._retry_at:
                log.warning(
                    "Not all decoded images can be kept in %s: %s. The results are the same, but "
                    "may come more slowly. TMPDIR chooses another folder.",
                    scratch_folder(self._budgets.folder),
                    error.strerror,
                )
            self._retry_at = time.monotonic() + _RETRY_SECONDS
