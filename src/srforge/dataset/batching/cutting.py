"""Cut one patch from one sample: the definition of a training patch, and the path for samples
that are random or unlike each other."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from srforge.data import Entry
from srforge.dataset.batching.draws import seeded
from srforge.dataset.staged import Staged, apply
from srforge.errors import BadValueError, UserError
from srforge.transform import RandomCrop
from srforge.transform.geometry import Grid, Sizes, crop, grid_of
from srforge.transform.pictures import sample_sizes, trimmed, turned, without_kernels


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


class Cutter:
    """Finishes a staged sample as a draw says."""

    def __init__(self, patch_size: int | None, augment: bool) -> None:
        self.patch_size, self.augment = patch_size, augment
        self._windows: dict[tuple, _Window | None] = {}

    def __call__(self, staged: Staged, draw: np.void) -> Entry:
        # Cropping first spares converting the whole image.
        while staged.pending and type(staged.pending[0]) is RandomCrop:
            first, rest = staged.pending[:1], staged.pending[1:]
            staged = replace(staged, entry=apply(first, staged.entry, staged.images), pending=rest)
        if self.patch_size is not None:
            entry = self._patch(staged, draw, self.patch_size)
        elif self.augment:
            staged = Staged(staged.finished(), images=staged.images)
            entry = trimmed(staged.entry, staged.sizes_to_cut())
        else:
            return staged.finished()
        return turned(entry, sample_sizes(entry), int(draw["code"]))

    def _patch(self, staged: Staged, draw: np.void, patch_size: int) -> Entry:
        name = staged.entry.get("name") or f"sample {draw['index']}"
        if staged.pending:
            if (patch := self._from_window(staged, draw, patch_size)) is not None:
                return patch
            staged = Staged(staged.finished(), images=staged.images)
        grid, cells = patch_cells(staged.sizes_to_cut(), patch_size, name)
        top = int(draw["top"] * (grid.height - cells + 1))
        left = int(draw["left"] * (grid.width - cells + 1))
        return replace(staged, entry=crop(staged.entry, grid, top, left, cells, cells)).decoded()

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
            first = replace(staged, entry=crop(staged.entry, grid, 0, 0, cells, cells))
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
        around = crop(staged.entry, grid, top * step, left * step, height * step, width * step)
        done = Staged(replace(staged, entry=around).finished(), images=staged.images)
        return crop(done.entry, Grid.of(done.sizes_to_cut()), down, across, cells, cells)


def _measure_window(first: Staged, patch_size: int, cell: int) -> _Window | None:
    """Learn from the first patch which resolutions the transforms read and leave."""
    patch, reach = first.decoded(), 0.0
    try:
        for transform in first.pending:
            coarsest = min(without_kernels(sample_sizes(patch)).values())[0]
            reach += transform.reach * patch_size / coarsest  # type: ignore[attr-defined]
            patch = apply((transform,), patch)
        grid = Grid.of(without_kernels(sample_sizes(patch)))
    except UserError:
        return None  # The whole image decides whether this is an error.
    # A fractional scale can come from rounded sizes, which a larger window would not share.
    exact = grid.height * grid.finest == patch_size and min(grid.ratios.values()) == 1
    if not exact or grid.finest % cell:
        return None
    return _Window(grid.finest, math.ceil(reach / grid.finest))
