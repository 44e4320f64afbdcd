"""Which tiles suit a model, and running it in those that do not change its result."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, named_tensors
from srforge.dataset.staged import leaves, nested
from srforge.errors import BadValueError
from srforge.models import Model
from srforge.tiling.stitching import Pictures, Tiling, Window, assembled, stitched
from srforge.transform.geometry import Grid, crop, map_pictures
from srforge.transform.pictures import picture_sizes

BLENDED_MARGIN = 32
MAX_EXACT_REACH = 128
"""Models that see further, or do not say, predict in blended tiles."""
MAX_WHOLE_PIXELS = 512 * 512
"""Inputs of up to this many pixels are small enough for any model."""
# An input this much coarser than the finest is no band of the same scene, but a kernel or a code.
_COARSEST_INPUT = 8
_ROUNDING = 1e-4


def run_in_tiles(model: Model, entry: Entry, call: Callable[[Entry], Entry] | None = None) -> Entry:
    """`model(entry)` for a batch, in the memory of one tile where that gives the same result.

    Small images are run whole, and so is a model that declares no `reach` or does not keep to it.
    The model must be in eval mode. `call` stands in for it, as under autocast.
    """
    call = call or model
    if model.reach is not None:
        with suppress(BadValueError):  # If the model is at fault, it raises again below.
            if (results := _in_exact_tiles(model, entry, call)) is not None:
                return Entry(entry | nested(results.items()))
    return call(entry)


def choose_tiling(
    model: Model, grid: Grid, frames: int, device: torch.device, tile: int | None = None
) -> Tiling:
    """The tiles of a prediction: exact ones where the model's `reach` allows, else blended ones.

    `tile` is their side in pixels of the finest input: None chooses one, and 0 is the whole image.
    """
    exact = model.reach is not None and model.reach <= MAX_EXACT_REACH
    # Blending is approximate, so by default it is kept for large inputs.
    if tile is None and not exact and _is_small(grid, frames):
        tile = 0
    return _tiling(model, grid, frames, device, tile, exact)


def frame_count(batch: Mapping[str, Any]) -> int:
    """The length of the batch's longest stack of frames; 1 if it has none."""
    return max((t.shape[2] for _, t in named_tensors(batch) if t.ndim == 5), default=1)


def _is_small(grid: Grid, frames: int) -> bool:
    return grid.height * grid.width * grid.finest**2 * frames <= MAX_WHOLE_PIXELS


def _tiling(
    model: Model, grid: Grid, frames: int, device: torch.device, tile: int | None, exact: bool
) -> Tiling:
    margin = model.reach if model.reach is not None and exact else BLENDED_MARGIN
    if tile is None:
        # Twenty margins keep the extra work near a fifth. Small tiles stay in a CPU's cache.
        fit = min(3, math.ceil(20 * margin / 256)) if device.type == "cpu" else 3
        tile = max(128, 256 * (max(1, fit) if exact else 1) // math.isqrt(frames))
    step = model.size_multiple // math.gcd(model.size_multiple, grid.finest)

    def cells(length: int) -> int:
        return math.ceil(length / (grid.finest * step)) * step

    # Interpolating the coarsest band reads two of its pixels.
    tile, margin = cells(tile) or max(grid.height, grid.width), cells(max(margin, 2 * grid.finest))
    return Tiling(tile, margin, 0 if exact else min(margin, tile) // 2)


def _in_exact_tiles(model: Model, entry: Entry, call: Callable[[Entry], Entry]) -> Pictures | None:
    inputs = {field: entry[field] for field in model.binding.fields().values() if field in entry}
    grid, frames = Grid.of(picture_sizes(inputs, batch=True)), frame_count(inputs)
    if _is_small(grid, frames) or grid.finest > _COARSEST_INPUT:
        return None
    device = next(named_tensors(inputs))[1].device
    tiling = _tiling(model, grid, frames, device, None, exact=True)
    if not tiling.splits(max(grid.height, grid.width)):
        return None

    def compute(window: Window) -> Pictures:
        # A copy, since a model that works in place would change the overlap of the next tile.
        tile = map_pictures(lambda _, t: t.clone(), crop(entry, grid, *window), grid.ratios)
        made = dict(leaves({field: v for field, v in call(tile).items() if field not in entry}))
        if not all(isinstance(each, Tensor) and each.ndim >= 3 for each in made.values()):
            raise BadValueError("Only pictures can be joined.")
        return made

    size = grid.height, grid.width
    whole = assembled(stitched(compute, *size, tiling), *size, device)
    # A subclass may look further than the reach that it inherits. Then a tile laid across the
    # first seams disagrees with those that meet there.
    tile, margin, _ = tiling
    starts = [max(0, tile - 2 * margin) if tiling.splits(side) else 0 for side in size]
    stops = [min(side, start + 4 * margin) for side, start in zip(size, starts, strict=True)]
    seen = Window(starts[0], starts[1], stops[0] - starts[0], stops[1] - starts[1])
    for key, again in compute(seen).items():
        joined = whole[key][..., *seen.slices(*again.shape[-2:])]
        edge = margin * again.shape[-1] // seen.width
        difference = (joined.float() - again.float())[..., edge:-edge, edge:-edge].abs()
        if (difference > _ROUNDING * again.float().abs().max()).any():
            return None
    return whole
