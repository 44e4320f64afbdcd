"""Cut, flip and turn the patches of many batches with one gather for each field."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.data import Entry
from srforge.data.entry import upload
from srforge.dataset.batching.cutting import laid_out, patch_cells
from srforge.dataset.batching.draws import corners
from srforge.dataset.batching.store import Slot, Store
from srforge.dataset.staged import Key, Staged, dotted, leaves, nested
from srforge.errors import UserError
from srforge.transform.geometry import Grid, flip_rotate, grid_of
from srforge.transform.pictures import listed_images, orientations, sample_sizes, turning

# Values cut at once: few enough for the cache of a CPU, enough to hide the launches on a GPU.
_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 24


@dataclass(frozen=True)
class Layout:
    """The grid that all samples share: pixels per cell, and sizes in cells."""

    ratios: dict[str, int]
    patch: tuple[int, int]
    room: np.ndarray  # [samples, 2]: the number of places for a patch, down and across.


def common_layout(store: Store, patch_size: int | None) -> Layout | int:
    """The layout of a store, or the index of a sample that cannot be cut like the first."""
    first, room = None, []
    known: dict[tuple, tuple[Grid, tuple[int, int]]] = {}
    for index, sample in enumerate(store.samples):
        values = dict(leaves(sample.entry))
        sizes = {dotted(k): (v.height, v.width) for k, v in values.items() if isinstance(v, Slot)}
        if sample.pending or not sizes or any(listed_images(sample.entry)):
            return index
        if (shape := tuple(sizes.items())) not in known:
            if (found := _grid_and_patch(sample, index, sizes, patch_size)) is None:
                return index
            known[shape] = found
        grid, patch = known[shape]
        form = (grid.ratios, patch, {key: _form(value) for key, value in values.items()})
        if form != (first := first or form):
            return index
        room.append((grid.height - patch[0] + 1, grid.width - patch[1] + 1))
    return Layout(dict(grid.ratios), patch, np.array(room))


def _grid_and_patch(
    sample: Staged, index: int, sizes: dict[str, tuple[int, int]], patch_size: int | None
) -> tuple[Grid, tuple[int, int]] | None:
    if patch_size is not None:
        grid, cells = patch_cells(sizes, patch_size, sample.entry.get("name") or f"sample {index}")
        return grid, (cells, cells)
    try:
        grid = grid_of(sizes)
    except UserError:
        return None
    return (grid, (grid.height, grid.width)) if grid.covers(sizes) else None


def _form(value: Any) -> object:
    if isinstance(value, Slot):
        return value.arena.depth, value.arena.coding.dtype
    return (value.shape, value.dtype) if isinstance(value, Tensor) else None


class _Field:
    """One image field or band of every sample."""

    def __init__(self, slots: list[Slot], ratio: int, patch: tuple[int, int]) -> None:
        self.arenas = list(dict.fromkeys(slot.arena for slot in slots))
        self.arena_of = np.array([self.arenas.index(slot.arena) for slot in slots])
        self.starts = np.array([slot.start for slot in slots])
        self.widths = np.array([slot.width for slot in slots])
        self.ratio, self.height, self.width = ratio, patch[0] * ratio, patch[1] * ratio
        self.values = self.height * self.width * math.prod(self.arenas[0].depth)

    def cut(
        self, index: np.ndarray, cell: np.ndarray, turn: np.ndarray, to: torch.device
    ) -> Tensor:
        """Patches from `cell`, `[N, 2]`, oriented as `turn`, `[N, 3, 2]`, says (see `corners`)."""
        # A flipped or turned patch is still a start and two strides in the row-major image.
        strides = np.stack([self.widths[index], np.ones_like(index)], axis=1)
        origin = cell * self.ratio + turn[:, 0] * (self.height - 1, self.width - 1)
        start = self.starts[index] + (origin * strides).sum(1)
        steps = ((turn[:, 1:] - turn[:, :1]) * strides[:, None]).sum(2)
        walks = np.concatenate([start[:, None], steps], axis=1)
        if len(self.arenas) == 1:
            return self._gather(0, walks, to)
        # Files of several bit depths lie in several arenas.
        groups = [np.flatnonzero(self.arena_of[index] == a) for a in range(len(self.arenas))]
        parts = [self._gather(a, walks[group], to) for a, group in enumerate(groups) if group.size]
        order = upload(torch.from_numpy(np.concatenate(groups).argsort()), to)
        return torch.cat(parts).index_select(0, order)

    def _gather(self, which: int, walks: np.ndarray, to: torch.device) -> Tensor:
        arena = self.arenas[which]
        pixels = arena.pixels
        home = pixels.device
        rows, columns = (torch.arange(side, device=home) for side in (self.height, self.width))
        start, down, across = upload(torch.from_numpy(walks), home)[..., None].unbind(1)
        positions = (start + down * rows)[:, :, None] + (across * columns)[:, None, :]
        pixels = pixels if pixels.shape[1] > 1 else pixels[:, 0]
        patches = upload(pixels.index_select(0, positions.view(-1)), to)
        return arena.coding.decode(arena.images(patches, len(walks), self.height, self.width))


class Gatherer:
    """Makes batches from a store whose samples share a layout. It never waits for a GPU."""

    def __init__(
        self, store: Store, layout: Layout, device: torch.device, channels_last: bool
    ) -> None:
        self.store, self.layout, self.device = store, layout, device
        self.channels_last = channels_last
        self.may_move, self._passes = True, 0
        samples = [dict(leaves(sample.entry)) for sample in store.samples]
        self.fields: dict[Key, _Field | Tensor | list[Any]] = {}
        for key, first in samples[0].items():
            values = [sample[key] for sample in samples]
            if isinstance(first, Slot):
                self.fields[key] = _Field(values, layout.ratios[dotted(key)], layout.patch)
            else:
                self.fields[key] = torch.stack(values) if isinstance(first, Tensor) else values
        self._kernels = turning(sample_sizes(store.samples[0].entry))  # Pictures are slots there.
        self._orientations = orientations({**self._kernels, "": layout.patch})
        self._values = sum(each.values for each in self.fields.values() if isinstance(each, _Field))

    def batches(self, draws: np.ndarray, batch_size: int) -> Iterator[Entry]:
        """A batch for every `batch_size` draws."""
        if self._passes and self.may_move:
            # Only a whole epoch, with its validation, shows what the network leaves free.
            self.may_move = False
            self.store.move(self.device)
        values = _GPU_CHUNK if self.store.on_gpu else _CPU_CHUNK
        chunk = max(1, values // self._values // batch_size) * batch_size
        for begin in range(0, len(draws), chunk):
            part = draws[begin : begin + chunk]
            cut = self._cut(part)
            for at in range(0, len(part), batch_size):
                yield nested((key, value[at : at + batch_size]) for key, value in cut)
        self._passes += 1

    def _cut(self, draws: np.ndarray) -> list[tuple[Key, Any]]:
        index, codes = np.ascontiguousarray(draws["index"]), draws["code"] % self._orientations
        shares = np.stack([draws["top"], draws["left"]], axis=1)
        cell = (shares * self.layout.room[index]).astype(np.int64)
        turn = corners()[codes]
        cut: list[tuple[Key, Any]] = []
        for key, source in self.fields.items():
            if isinstance(source, _Field):
                patches = source.cut(index, cell, turn, self.device)
                cut.append((key, laid_out(patches, self.channels_last)))
            elif isinstance(source, Tensor):
                chosen = source[index.tolist()]
                if dotted(key) in self._kernels:
                    chosen = torch.stack(list(map(flip_rotate, chosen, codes.tolist())))
                cut.append((key, upload(chosen, self.device)))
            else:
                cut.append((key, [source[i] for i in index.tolist()]))
        self.store.release()
        return cut
