"""Cut one patch from one sample: the definition of a training patch, and the path for samples
that are random or unlike each other."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from srforge.data import Entry, map_tensors
from srforge.data.entry import upload
from srforge.dataset.batching.batched import Group, Rest, finished, grouped, surroundings
from srforge.dataset.batching.draws import own_randomness, reseed, seeded
from srforge.dataset.batching.store import Store
from srforge.dataset.staged import Staged, apply
from srforge.errors import BadValueError, UserError
from srforge.transform.base import Transform
from srforge.transform.geometry import Grid, Sizes, crop, grid_of
from srforge.transform.lineage import declared
from srforge.transform.pictures import picture_sizes, sample_sizes, trimmed, turned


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
    block: int  # A window that starts on a multiple of it has JPEG's blocks where the image has.


@dataclass
class Cutter:
    """Makes a batch sample by sample, but leaves the last steps for the whole batch if it can.

    Those must be among `batched`.
    """

    read: Callable[[int], Staged]
    store: Store | None
    patch_size: int | None
    augment: bool
    channels_last: bool
    _windows: dict[tuple, _Window | None] = field(default_factory=dict)
    batched: Sequence[Transform] = ()

    def batch(self, draws: np.ndarray) -> Entry:
        """The batch, on the CPU."""
        return self.finish(self.start(draws), draws, torch.device("cpu"))

    def start(self, draws: np.ndarray) -> Entry | list[Group]:
        """The part of the work that a worker can do: the batch, unless steps are left."""
        samples = []
        with own_randomness():
            for draw in draws:
                reseed(int(draw["seed"]))
                samples.append(self._sample(self.read(int(draw["index"])), draw))
        if any(rest.steps for _, rest in samples):
            started: Entry | list[Group] = grouped(samples)
        else:
            started = self._collated([staged.entry for staged, _ in samples])
        if self.store is not None:
            self.store.release()
        return started

    def finish(self, started: Entry | list[Group], draws: np.ndarray, to: torch.device) -> Entry:
        if isinstance(started, Entry):
            return map_tensors(partial(upload, device=to), started)
        return self._collated(finished(started, self.batched, draws["seed"], to))

    def _collated(self, samples: list[Entry]) -> Entry:
        return map_tensors(partial(laid_out, last=self.channels_last), Entry.collate(samples))

    def _sample(self, staged: Staged, draw: np.void) -> tuple[Staged, Rest]:
        # Cropping first spares converting the whole image.
        while staged.pending and getattr(staged.pending[0], "only_cuts", False):
            first, rest = staged.pending[:1], staged.pending[1:]
            staged = replace(staged, entry=apply(first, staged.entry, staged.images), pending=rest)
        if steps := self._last_steps(staged):
            unbounded = (n for n, step in enumerate(staged.pending, 1) if _reach(step) is None)
            staged = _advanced(staged, max(unbounded, default=0))
            if (started := self._started(staged, draw, steps)) is not None:
                return started
        if self.patch_size is not None:
            entry = self._patch(staged, draw, self.patch_size)
        elif self.augment:
            staged = staged.transformed()
            entry = trimmed(staged.entry, staged.sizes_to_cut())
        else:
            return Staged(staged.finished()), Rest()
        return Staged(turned(entry, sample_sizes(entry), int(draw["code"]))), Rest()

    def _last_steps(self, staged: Staged) -> tuple[int, ...]:
        """The places in `batched` of the steps at the end that are there, if any is random."""
        places = {id(step): place for place, step in enumerate(self.batched)}
        last = [*takewhile(places.__contains__, map(id, reversed(staged.pending)))]
        steps = tuple(places[each] for each in reversed(last))
        return steps if any(self.batched[place].random for place in steps) else ()

    def _started(
        self, staged: Staged, draw: np.void, steps: tuple[int, ...]
    ) -> tuple[Staged, Rest] | None:
        """All of the sample that its last `steps` need, before them; None if no window will do."""
        rest = Rest(steps, None, int(draw["code"]) if self.patch_size or self.augment else None)
        if self.patch_size is None:
            if (key := tuple(map(id, staged.pending))) not in self._windows:
                with seeded(0, 0):  # The checks that a GPU skips.
                    staged.finished()
                self._windows[key] = None
        elif (found := self._window(staged, draw, self.patch_size)) is None:
            return None
        else:
            grid, window, corner = found
            cells = self.patch_size // window.cell
            top, left = ((each - window.margin) // window.block * window.block for each in corner)
            side = cells + 2 * window.margin + window.block - 1
            staged = surroundings(staged, grid, top, left, side)
            rest = rest._replace(patch=(corner[0] - top, corner[1] - left, cells, cells))
        return replace(_advanced(staged, len(staged.pending) - len(steps)), pending=()), rest

    def _patch(self, staged: Staged, draw: np.void, patch_size: int) -> Entry:
        name = staged.entry.get("name") or f"sample {draw['index']}"
        if staged.pending:
            if (patch := self._from_window(staged, draw, patch_size)) is not None:
                return patch
            staged = staged.transformed()
        grid, cells = patch_cells(staged.sizes_to_cut(), patch_size, name)
        return staged.cropped(grid, *_corner(draw, grid, cells), cells, cells).decoded()

    def _from_window(self, staged: Staged, draw: np.void, patch_size: int) -> Entry | None:
        """The patch, from transforms that ran on its surroundings alone; None if they cannot."""
        if (found := self._window(staged, draw, patch_size)) is None:
            return None
        grid, window, corner = found
        cells, spans = patch_size // window.cell, []
        for start, side in zip(corner, (grid.height, grid.width), strict=True):
            # Starting on a multiple of 16 keeps JPEG's blocks where the whole image has them.
            aligned = window.margin or window.block > 1
            low = max(0, start - window.margin) // 16 * 16 if aligned else start
            spans.append((low, min(side, start + cells + window.margin) - low, start - low))
        (top, height, down), (left, width, across) = spans
        done = staged.cropped(grid, top, left, height, width).transformed()
        return crop(done.entry, Grid.of(done.sizes_to_cut()), down, across, cells, cells)

    def _window(
        self, staged: Staged, draw: np.void, patch_size: int
    ) -> tuple[Grid, _Window, tuple[int, int]] | None:
        """The sample's grid in the cells that its transforms leave, and the patch's corner."""
        if any(_reach(transform) is None for transform in staged.pending):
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
        step = window.cell // grid.finest
        ratios = {name: ratio * step for name, ratio in grid.ratios.items()}
        grid = Grid(grid.height // step, grid.width // step, ratios)
        return grid, window, _corner(draw, grid, patch_size // window.cell)


def _reach(transform: object) -> int | None:
    return getattr(transform, "reach", None)


def _corner(draw: np.void, grid: Grid, cells: int) -> tuple[int, int]:
    down, across = grid.height - cells + 1, grid.width - cells + 1
    return int(draw["top"] * down), int(draw["left"] * across)


def _advanced(staged: Staged, count: int) -> Staged:
    """The sample after the first `count` of its pending steps."""
    if not count:
        return staged
    done = replace(staged, pending=staged.pending[:count]).transformed()
    return replace(done, pending=staged.pending[count:])


def _measure_window(first: Staged, patch_size: int, cell: int) -> _Window | None:
    """Learn from the first patch which resolutions the transforms read and leave."""
    patch, reach, block = first.decoded(), 0.0, 1
    try:
        for transform in first.pending:
            coarsest = min(picture_sizes(patch).values())[0]
            reach += transform.reach * patch_size / coarsest  # type: ignore[attr-defined]
            if (side := declared(transform).block) > 1:
                block = math.lcm(block, math.ceil(side * patch_size / coarsest))
            patch = apply((transform,), patch)
        grid = Grid.of(picture_sizes(patch))
    except UserError:
        return None  # The whole image decides whether this is an error.
    # A fractional scale can come from rounded sizes, which a larger window would not share.
    exact = grid.height * grid.finest == patch_size and min(grid.ratios.values()) == 1
    if not exact or grid.finest % cell:
        return None
    return _Window(
        grid.finest, math.ceil(reach / grid.finest), block // math.gcd(block, grid.finest)
    )


@dataclass
class _Work:
    """Indexed by draws, it is the dataset of the workers."""

    make: Callable[[np.ndarray], Entry | list[Group]]

    def __getitem__(self, draws: np.ndarray) -> Entry | list[Group] | UserError:
        try:
            return self.make(draws)
        except UserError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


class OneByOne:
    """The batches of a cutter, from this process or from workers."""

    def __init__(self, cutter: Cutter, device: torch.device, num_workers: int) -> None:
        self.cutter, self.device = cutter, device
        self.jobs: list[np.ndarray] = []
        self.loader: DataLoader | None = None
        if num_workers:
            # Workers persist: forked anew, they would replay a dataset's own generator each epoch.
            self.loader = DataLoader(
                _Work(cutter.batch if device.type == "cpu" else cutter.start),  # type: ignore[arg-type]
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
        made = map(self.cutter.start, jobs) if self.loader is None else self.loader
        for started, job in zip(made, jobs, strict=True):
            if isinstance(started, UserError):
                raise started
            yield self.cutter.finish(started, job, self.device)


def _unchanged(batch: object) -> object:
    return batch
