"""Cut one patch from one sample: the definition of a training patch, and the path for samples
that are random or unlike each other."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from srforge.data import Entry, map_tensors
from srforge.dataset.batching.draws import own_randomness, reseed, seeded
from srforge.dataset.batching.store import Store
from srforge.dataset.staged import Staged, apply
from srforge.errors import BadValueError, UserError
from srforge.transform.geometry import Grid, Sizes, crop, grid_of
from srforge.transform.pictures import picture_sizes, sample_sizes, trimmed, turned


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a tensor to a device without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def laid_out(batch: Tensor, last: bool) -> Tensor:
    """A dense batch: with `last`, channels-last if it holds plain images."""
    last = last and batch.ndim == 4
    return batch.contiguous(memory_format=torch.channels_last) if last else batch.contiguous()


def patch_cells(sizes: Sizes, patch_size: int, name: object) -> tuple[Grid, int]:
    """The grid of a sample, and the side of a patch in its cells."""
    if not sizes:
        message = f"{name} holds no image to cut a patch from. Leave patch_size out."
        raise BadValueError(message).at(None, "patch_size")
    grid = grid_of(sizes, name)
    try:
        return grid, grid.cells((patch_size, patch_size), name, "patch_size")[0]
    except UserError as error:
        raise error.at(None, "patch_size") from None


@dataclass(frozen=True)
class _Window:
    """How to run local transforms on a patch and its surroundings, not on the whole image."""

    cell: int  # The finest field's pixels in a cell of the grid that the transforms leave.
    margin: int  # In those cells.


@dataclass
class Cutter:
    """Makes a batch sample by sample. Indexed by draws, it is the dataset of the workers."""

    read: Callable[[int], Staged]
    store: Store | None
    patch_size: int | None
    augment: bool
    channels_last: bool
    _windows: dict[tuple, _Window | None] = field(default_factory=dict)

    def batch(self, draws: np.ndarray) -> Entry:
        samples = []
        with own_randomness():
            for draw in draws:
                reseed(int(draw["seed"]))
                samples.append(self._sample(self.read(int(draw["index"])), draw))
        if self.store is not None:
            self.store.release()
        return map_tensors(partial(laid_out, last=self.channels_last), Entry.collate(samples))

    def __getitem__(self, draws: np.ndarray) -> Entry | UserError:
        try:
            return self.batch(draws)
        except UserError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.

    def _sample(self, staged: Staged, draw: np.void) -> Entry:
        # Cropping first spares converting the whole image.
        while staged.pending and getattr(staged.pending[0], "only_cuts", False):
            first, rest = staged.pending[:1], staged.pending[1:]
            staged = replace(staged, entry=apply(first, staged.entry, staged.images), pending=rest)
        if self.patch_size is not None:
            entry = self._patch(staged, draw, self.patch_size)
        elif self.augment:
            staged = staged.transformed()
            entry = trimmed(staged.entry, staged.sizes_to_cut())
        else:
            return staged.finished()
        return turned(entry, sample_sizes(entry), int(draw["code"]))

    def _patch(self, staged: Staged, draw: np.void, patch_size: int) -> Entry:
        name = staged.entry.get("name") or f"sample {draw['index']}"
        if staged.pending:
            if (patch := self._from_window(staged, draw, patch_size)) is not None:
                return patch
            staged = staged.transformed()
        grid, cells = patch_cells(staged.sizes_to_cut(), patch_size, name)
        top = int(draw["top"] * (grid.height - cells + 1))
        left = int(draw["left"] * (grid.width - cells + 1))
        return staged.cropped(grid, top, left, cells, cells).decoded()

    def _from_window(self, staged: Staged, draw: np.void, patch_size: int) -> Entry | None:
        """The patch, from transforms that ran on its surroundings alone; None if they cannot."""
        if any(getattr(transform, "reach", None) is None for transform in staged.pending):
            return None
        try:
            grid, cells = patch_cells(staged.sizes_to_cut(), patch_size, "")
        except UserError:
            return None  # The transforms may change the sizes so that the patch fits.
        key = (*map(id, staged.pending), *grid.ratios.items())
        if key not in self._windows:
            first = staged.cropped(grid, 0, 0, cells, cells)
            with seeded(0, 0):
                self._windows[key] = _measure_window(first, patch_size, grid.finest)
        if (window := self._windows[key]) is None:
            return None
        step, cells = window.cell // grid.finest, patch_size // window.cell
        spans = []
        for share, side in ((draw["top"], grid.height // step), (draw["left"], grid.width // step)):
            start = int(share * (side - cells + 1))
            # Starting on a multiple of 16 keeps JPEG's blocks where the whole image has them.
            low = max(0, start - window.margin) // 16 * 16 if window.margin else start
            spans.append((low, min(side, start + cells + window.margin) - low, start - low))
        (top, height, down), (left, width, across) = spans
        around = staged.cropped(grid, top * step, left * step, height * step, width * step)
        done = around.transformed()
        return crop(done.entry, Grid.of(done.sizes_to_cut()), down, across, cells, cells)


def _measure_window(first: Staged, patch_size: int, cell: int) -> _Window | None:
    """Learn from the first patch which resolutions the transforms read and leave."""
    patch, reach = first.decoded(), 0.0
    try:
        for transform in first.pending:
            coarsest = min(picture_sizes(patch).values())[0]
            reach += transform.reach * patch_size / coarsest  # type: ignore[attr-defined]
            patch = apply((transform,), patch)
        grid = Grid.of(picture_sizes(patch))
    except UserError:
        return None  # The whole image decides whether this is an error.
    # A fractional scale can come from rounded sizes, which a larger window would not share.
    exact = grid.height * grid.finest == patch_size and min(grid.ratios.values()) == 1
    if not exact or grid.finest % cell:
        return None
    return _Window(grid.finest, math.ceil(reach / grid.finest))


class OneByOne:
    """The batches of a cutter, from this process or from workers."""

    def __init__(self, cutter: Cutter, device: torch.device, num_workers: int) -> None:
        self.cutter, self.device = cutter, device
        self.jobs: list[np.ndarray] = []
        self.loader: DataLoader | None = None
        if num_workers:
            # Workers persist: forked anew, they would replay a dataset's own generator each epoch.
            self.loader = DataLoader(
                cutter,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self.jobs,
                collate_fn=_unchanged,
                num_workers=num_workers,
                persistent_workers=True,
                # Forked workers share a mapped store, where others would copy it.
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),
            )

    def batches(self, draws: np.ndarray, batch_size: int) -> Iterator[Entry]:
        jobs = [draws[at : at + batch_size] for at in range(0, len(draws), batch_size)]
        self.jobs[:] = jobs
        for batch in map(self.cutter.batch, jobs) if self.loader is None else self.loader:
            if isinstance(batch, UserError):
                raise batch
            yield map_tensors(partial(upload, device=self.device), batch)


def _unchanged(batch: object) -> object:
    return batch
