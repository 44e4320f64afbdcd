"""Cut one patch from one sample: the definition of a training patch, and the path for samples
that are random or unlike each other."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from srforge.data import Entry
from srforge.dataset.batching.draws import seeded, shape_keeping
from srforge.dataset.sources.alignment import grid_of, image_sizes, sizes_to_cut
from srforge.dataset.staged import Staged, Transform, apply
from srforge.errors import BadValueError, UserError
from srforge.transform import RandomCrop
from srforge.transform.geometry import Grid, crop, flip_rotate, map_pictures


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a tensor to a device without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def patch_cells(
    sizes: Mapping[str, tuple[int, int]], patch_size: int, name: object
) -> tuple[Grid, int]:
    """The grid of a sample, and the side of a patch in its cells."""
    if not sizes:
        raise _misfit(f"{name} holds no image to cut a patch from. Leave patch_size out.")
    grid = grid_of(sizes, name)
    try:
        cells = grid.cells(patch_size)
    except UserError as error:
        raise _misfit(f"Cannot cut a patch from {name}. {error}") from None
    if cells > min(grid.height, grid.width):
        height, width = max(sizes.values())
        raise _misfit(
            f"{name} is {width}×{height}, too small for a patch of {patch_size}. Lower patch_size "
            f"to {min(grid.height, grid.width) * grid.finest} or less, or leave the sample out "
            "with the dataset's exclude option."
        )
    return grid, cells


def _misfit(message: str) -> UserError:
    return BadValueError(message).at(None, "patch_size")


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
        name = staged.entry.get("name") or f"sample {draw['index']}"
        # Cropping first spares converting the whole image.
        while staged.pending and type(staged.pending[0]) is RandomCrop:
            first, rest = staged.pending[:1], staged.pending[1:]
            staged = replace(staged, entry=apply(first, staged.entry, staged.images), pending=rest)
        if self.patch_size is None:
            entry = staged.finished()
            if self.augment and (sizes := sizes_to_cut(entry, staged.images)):
                grid = grid_of(sizes, name)
                entry = crop(entry, grid, 0, 0, grid.height, grid.width)
                oblong = grid.height != grid.width
                return _turned(entry, shape_keeping(draw["code"]) if oblong else draw["code"])
            return entry
        if not staged.pending:
            patch = self._patch(staged.entry, staged.images, draw, name)
            entry = replace(staged, entry=patch).decoded()
        elif window := self._window(staged, self.patch_size, name):
            entry = self._windowed(staged, draw, window, self.patch_size, name)
        else:
            entry = self._patch(staged.finished(), staged.images, draw, name)
        return _turned(entry, draw["code"])

    def _patch(self, entry: Entry, images: Collection[str], draw: np.void, name: object) -> Entry:
        assert self.patch_size is not None
        grid, cells = patch_cells(sizes_to_cut(entry, images), self.patch_size, name)
        top = int(draw["top"] * (grid.height - cells + 1))
        return crop(entry, grid, top, int(draw["left"] * (grid.width - cells + 1)), cells, cells)

    def _windowed(
        self, staged: Staged, draw: np.void, window: _Window, patch_size: int, name: object
    ) -> Entry:
        grid, _ = patch_cells(image_sizes(staged.entry), patch_size, name)
        step, cells = window.cell // grid.finest, patch_size // window.cell
        spans = []
        for share, side in ((draw["top"], grid.height // step), (draw["left"], grid.width // step)):
            start = int(share * (side - cells + 1))
            # Starting on a multiple of 16 keeps JPEG's blocks where the whole image has them.
            low = max(0, start - window.margin) // 16 * 16 if window.margin else start
            spans.append((low, min(side, start + cells + window.margin) - low, start - low))
        (top, height, down), (left, width, across) = spans
        around = crop(staged.entry, grid, top * step, left * step, height * step, width * step)
        entry = replace(staged, entry=around).finished()
        grid = Grid.of(sizes_to_cut(entry, staged.images))
        return crop(entry, grid, down, across, cells, cells)

    def _window(self, staged: Staged, patch_size: int, name: object) -> _Window | None:
        if any(getattr(transform, "reach", None) is None for transform in staged.pending):
            return None
        try:
            grid, cells = patch_cells(sizes_to_cut(staged.entry, staged.images), patch_size, name)
        except UserError:
            return None  # The transforms may change the sizes so that the patch fits.
        key = (*map(id, staged.pending), *grid.ratios.items())
        if key not in self._windows:
            patch = replace(staged, entry=crop(staged.entry, grid, 0, 0, cells, cells)).decoded()
            with seeded(0, 0):
                self._windows[key] = _try(staged.pending, patch, patch_size, grid.finest)
        return self._windows[key]


def _try(
    transforms: tuple[Transform, ...], patch: Entry, patch_size: int, cell: int
) -> _Window | None:
    """Learn from one patch which resolutions the transforms read and leave."""
    reach = 0.0
    try:
        for transform in transforms:
            coarsest = min(height for height, _ in image_sizes(patch).values())
            reach += transform.reach * patch_size / coarsest  # type: ignore[attr-defined]
            patch = apply((transform,), patch)
        sizes = image_sizes(patch)
        grid = Grid.of(sizes)
    except UserError:
        return None  # The whole image decides whether this is an error.
    # A fractional scale can come from rounded sizes, which a larger window would not share.
    exact = grid.height * grid.finest == patch_size == max(sizes.values())[0]
    if not exact or grid.finest % cell or min(grid.ratios.values()) > 1:
        return None
    return _Window(grid.finest, math.ceil(reach / grid.finest))


def _turned(entry: Entry, code: np.ndarray) -> Entry:
    return map_pictures(lambda _, image: flip_rotate(image, int(code)), entry, image_sizes(entry))
