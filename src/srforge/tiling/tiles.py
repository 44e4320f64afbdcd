"""Which tiles suit a model: exact ones or none, and blended ones only for want of memory."""

import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, named_tensors
from srforge.dataset.staged import leaves, nested
from srforge.errors import BadValueError, is_out_of_memory
from srforge.models import Model
from srforge.tiling.memory import free_memory, keeping_memory
from srforge.tiling.probe import Probe, Reach, inputs_of
from srforge.tiling.stitching import Pictures, Tiling, Window, assembled, stitched
from srforge.transform.geometry import Grid, crop, map_pictures
from srforge.transform.pictures import picture_sizes

log = logging.getLogger(__name__)

SMALL_PIXELS = 512 * 512
WHOLE_BYTES = 256 << 20
"""An input of up to so many pixels, or whose layers need up to so many bytes, is run whole."""
GPU_WHOLE = 8
"""Times as many bytes on a GPU, where tiles gain nothing and finding the reach costs much."""
MOST_MARGINS, FEWEST_MARGINS, TILE_BYTES = 32, 12, 2 << 30
"""A tile's side, in margins. Within this range, it is what so many bytes hold."""
TILE_STEP = 256
"""Sides are multiples of this, as the blocks of a GeoTIFF are."""
GPU_TILE = 768
"""The least side that keeps a GPU busy."""
MEMORY_SHARE = 0.6
"""Of the host's free memory, what the layers' results may take."""
KEEP_PIXELS, KEEP_SHARE = 128 * 128, 0.2
"""Freed memory is kept for the next layer from so many pixels, up to this share of what is free.
It has gaps, which can triple it."""
MAX_REACH = 512
CHEAP_MARGIN = 128
BLENDED_MARGIN, LARGEST_BLENDED_TILE, SMALLEST_TILE = 32, 1024, 32
_FEWEST_PIXELS = (SMALLEST_TILE + 2 * BLENDED_MARGIN) ** 2
_MOST_BYTES_PER_PIXEL = 16 << 10
# An input this much coarser than the finest is no band of the same scene, but a kernel or a code.
_COARSEST_INPUT = 8

Reader = Callable[[Window], Entry]
"""Gives the inputs within a window."""
_warned = weakref.WeakSet[Model]()


class Tiler:
    """Chooses the tiles for a model in eval mode, and remembers what it has learnt of the model.

    `tile` is their side in pixels of the finest input: None chooses one, and 0 is the whole image.
    """

    def __init__(self, model: Model, device: torch.device, tile: int | None = None) -> None:
        self.model, self.device, self.tile = model, device, tile
        self.probes: dict[object, Probe] = {}
        self._free: float | None = None

    @contextmanager
    def keeping_memory(self) -> Iterator[None]:
        """Keep the layers' memory from one image to the next, and go on counting it as free."""
        if self.device.type != "cpu":
            yield
            return
        self._free = free_memory(self.device)
        try:
            with keeping_memory():
                yield
        finally:
            self._free = None

    def probe(self, read: Reader) -> Probe:
        """That of the model for such inputs."""
        cell = read(Window(0, 0, 1, 1))
        kind = tuple((name, t.shape[1:], t.dtype) for name, t in named_tensors(cell))
        return self.probes.setdefault(kind, Probe(self.model, cell))

    def pieces(
        self,
        compute: Callable[[Window, int], Pictures],
        grid: Grid,
        read: Reader,
        frames: int = 1,
        samples: int = 1,
    ) -> Iterator[tuple[Window, Pictures]]:
        """The finished pieces of `compute(window, count)`, where `count` tiles have that size."""
        most = math.inf
        while True:
            tiling = self.tiling(grid, read, frames, samples, most)
            side = tiling.tile + 2 * tiling.margin
            seen = min(side, grid.height) * min(side, grid.width) * grid.finest**2
            with self._memory_for(read, seen * samples, frames):
                pieces = stitched(compute, grid.height, grid.width, tiling)
                try:
                    first = next(pieces)
                except Exception as error:
                    most = seen / 2
                    if (
                        not is_out_of_memory(error)
                        or self.tile is not None
                        or most < _FEWEST_PIXELS
                    ):
                        raise
                    continue
                if tiling.fade and tiling.splits(max(grid.height, grid.width)):
                    self._warn(tiling.tile * grid.finest)
                yield first
                del first
                yield from pieces
                return

    def tiling(
        self, grid: Grid, read: Reader, frames: int = 1, samples: int = 1, most: float = math.inf
    ) -> Tiling:
        """The tiles for inputs on this grid. `most` limits the pixels that the model is shown."""
        whole, pixels = Tiling(max(grid.height, grid.width), 0), _pixels(grid)
        longest = whole.tile * grid.finest
        if self.tile is not None:
            if not 0 < self.tile < longest:
                return whole
            return self._in_cells(grid, self.tile, self.probe(read).reach(MAX_REACH))
        if pixels <= most and pixels * frames <= SMALL_PIXELS:
            return whole
        probe, on_cpu = self.probe(read), self.device.type == "cpu"
        cost = max(1, probe.bytes_per_pixel * samples)
        # A GPU that runs out can be given less, whereas the host ends the process.
        free = (self._free or free_memory(self.device)) * (MEMORY_SHARE if on_cpu else 1)
        most = min(most, max(free / cost, _FEWEST_PIXELS))
        fits = pixels <= most
        if fits and pixels * cost <= WHOLE_BYTES * (1 if on_cpu else GPU_WHOLE):
            return whole
        if reach := probe.reach(longest // FEWEST_MARGINS if fits else MAX_REACH):
            side = min(MOST_MARGINS * reach.pixels, math.sqrt(TILE_BYTES / cost))
            side = max(side, FEWEST_MARGINS * reach.pixels, 1 if on_cpu else GPU_TILE)
            tile = TILE_STEP * math.ceil(side / TILE_STEP)
            if not fits:
                tile = min(tile, _largest_tile(most, grid, reach))
            if tile:
                return self._in_cells(grid, tile, reach)
        if fits:
            return whole
        # Powers of two, so that the result seldom depends on how much memory happens to be free.
        tile = LARGEST_BLENDED_TILE
        while tile > SMALLEST_TILE and (tile + 2 * _blended_margin(tile)) ** 2 > most:
            tile //= 2
        return self._in_cells(grid, tile, None)

    def _memory_for(self, read: Reader, pixels: int, frames: int) -> AbstractContextManager[None]:
        if self.device.type != "cpu" or pixels * frames <= KEEP_PIXELS:
            return nullcontext()
        room = KEEP_SHARE * (self._free or free_memory(self.device)) / pixels
        ample = room >= _MOST_BYTES_PER_PIXEL * frames or room >= self.probe(read).bytes_per_pixel
        return keeping_memory(ample)

    def _in_cells(self, grid: Grid, tile: int, reach: Reach | None) -> Tiling:
        step = math.lcm(reach.step if reach else self.model.size_multiple, grid.finest)

        def cells(length: int) -> int:
            return math.ceil(length / step) * step // grid.finest

        # Interpolating the coarsest band reads two of its pixels.
        margin = max(_margin(tile, reach) if reach else _blended_margin(tile), 2 * grid.finest)
        fade = 0 if reach else min(cells(margin), cells(tile)) // 2
        return Tiling(cells(tile), cells(margin), fade, cells(step))

    def _warn(self, tile: int) -> None:
        if self.model not in _warned:
            _warned.add(self.model)
            chosen = self.tile is not None
            log.warning(
                "This model looks further than tiles can overlap, so its result in blended tiles "
                "of %d pixels differs from that of the whole image. %s",
                tile,
                "Leave the tile size out for that." if chosen else "That needs more memory.",
            )


def _pixels(grid: Grid) -> int:
    return grid.height * grid.width * grid.finest**2


def _margin(tile: int, reach: Reach) -> int:
    """The reach of a deep network would dwarf a small tile, though its far end has no effect."""
    if reach.pixels <= max(CHEAP_MARGIN, tile // 4):
        return reach.pixels
    return min(reach.pixels, 2 * reach.noticeable + BLENDED_MARGIN)


def _blended_margin(tile: int) -> int:
    return max(BLENDED_MARGIN, tile // 8)


def _largest_tile(most: float, grid: Grid, reach: Reach) -> int:
    """The side of an exact tile of at most so many pixels, or 0 if it would be all margin."""
    shortest = min(grid.height, grid.width) * grid.finest
    seen = int(max(math.sqrt(most), most / shortest))
    for tile in (*range(seen // TILE_STEP * TILE_STEP, 0, -TILE_STEP), 128, 64, SMALLEST_TILE):
        margin = _margin(tile, reach)
        if tile + 2 * (margin + reach.step) <= seen and margin <= 2 * tile:
            return tile
    return 0


def run_in_tiles(model: Model, entry: Entry, call: Callable[[Entry], Entry] | None = None) -> Entry:
    """`model(entry)` for a batch, in the tiles that a prediction would use.

    The model must be in eval mode. `call` stands in for it, as under autocast.
    """
    inputs = inputs_of(model, entry)
    with model.weights_fixed():
        with suppress(BadValueError):  # If the model is at fault, it raises again below.
            grid = Grid.of(picture_sizes(inputs, batch=True))
            if grid.finest <= _COARSEST_INPUT:
                return _on_grid(model, entry, call or model, grid, frame_count(inputs))
        return (call or model)(entry)


def frame_count(batch: Mapping[str, Any]) -> int:
    """The length of the batch's longest stack of frames; 1 if it has none."""
    return max((t.shape[2] for _, t in named_tensors(batch) if t.ndim == 5), default=1)


def _on_grid(
    model: Model, entry: Entry, call: Callable[[Entry], Entry], grid: Grid, frames: int
) -> Entry:
    first = next(t for name, t in named_tensors(entry) if name in grid.ratios)
    result = entry

    def read(window: Window) -> Entry:
        return crop(entry, grid, *window)

    def compute(window: Window, count: int) -> Pictures:
        nonlocal result
        # A copy, since a model that works in place would change the overlap of the next tile.
        tile = call(map_pictures(lambda _, t: t.clone(), read(window), grid.ratios))
        made = dict(leaves({field: v for field, v in tile.items() if field not in entry}))
        joinable = all(isinstance(each, Tensor) and each.ndim >= 3 for each in made.values())
        if window[2:] == (grid.height, grid.width):
            result = tile
        elif not joinable:
            raise BadValueError("Only pictures can be joined.")
        return made if joinable else {}

    pieces = Tiler(model, first.device).pieces(compute, grid, read, frames, len(first))
    joined = assembled(pieces, grid.height, grid.width, first.device)
    return Entry(result | nested(joined.items()))
