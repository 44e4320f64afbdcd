"""`ops.ssim` on a CPU.

A task walks down a tile of one plane. Each row's four moments are filtered horizontally into a
ring of the last rows, which is then filtered vertically. The backward pass walks again and sends
three maps of derivatives through a second ring, so nothing the size of an image is kept.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu import simd
from srforge.ops.cpu.launch import (
    aligned,
    inline,
    kernel,
    launch,
    next_task,
    subroutine,
    whole_vectors,
)
from srforge.ops.cpu.means import COUNT, PEAK, SUM, gradient_of_sums, means_of
from srforge.ops.cpu.rows import (
    ADDRESS,
    Image,
    address_of,
    buffer,
    fill,
    image_of,
    mask_image_of,
    read_row,
    readable,
    write_row,
)
from srforge.ops.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    advance,
    full,
    load,
    load_within,
    store,
    total,
    where,
)
from srforge.ops.primitive import Reduced
from srforge.ops.ssim import Similarity, gaussian_taps

Taps = tuple[float, ...]

_TILE_WIDTH, _TILE_HEIGHT = 256, 256
_THREAD_ELEMENTS = 1 << 14
_NO_SLOPES = np.empty(0)
_NO_RESULTS = np.empty((0, 0, 3))

# Row buffers, and the vectors that a ring holds side by side for each group of columns.
_RAW_X, _RAW_Y, _RAW_MASK, _X, _Y, _XY, _DD, _MASK, _MAP_A, _MAP_B, _MAP_C, _OUT, _ROWS = range(13)
_MOMENTS, _MAPS = 5, 3


def forward(
    similarity: Similarity, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    samples, channels, height, width = x.shape
    margin = similarity.window_size - 1
    tiles = -((margin - height) // _TILE_HEIGHT), -((margin - width) // _TILE_WIDTH)
    groups, planes = (samples * channels, 1) if similarity.per_channel else (samples, channels)
    partials = np.zeros((groups, planes * tiles[0] * tiles[1], 3))
    _launch(similarity, x, y, mask, None, tiles, _NO_SLOPES, partials)
    return means_of(partials, mask is not None), None


def backward(
    similarity: Similarity,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: None,
    of_y: bool,
) -> Tensor:
    x, y = (y, x) if of_y else (x, y)
    _, channels, height, width = x.shape
    margin = similarity.window_size - 1
    planes = 1 if similarity.per_channel else channels
    slopes = gradient_of_sums(upstream, count, planes * (height - margin) * (width - margin))
    result = torch.empty_like(x, dtype=torch.float32)
    tiles = -(-height // _TILE_HEIGHT), -(-width // _TILE_WIDTH)
    _launch(similarity, x, y, mask, result, tiles, slopes.repeat(planes), _NO_RESULTS)
    return result


def _launch(
    similarity: Similarity,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    gradient: Tensor | None,
    *rest: Any,
) -> None:
    x, y, mask = readable(x, y, mask)
    size = similarity.window_size
    pitch = (min(x.shape[3], _TILE_WIDTH) + 2 * size) // LANES * LANES + 3 * LANES
    options = (*similarity.constants, float(similarity.structure_only))
    images = image_of(x), image_of(y), mask_image_of(mask), image_of(gradient)
    scratch = pitch * (_ROWS + (_MOMENTS + _MAPS) * size)
    threads = x.numel() // _THREAD_ELEMENTS
    taps = gaussian_taps(size)
    launch(_walk, scratch, threads, tuple(x.shape), *images, taps, options, pitch, *rest)


class _Tile(NamedTuple):
    """What stays the same while a task walks down."""

    rows: Pointer
    pitch: int
    windows: int
    """How many windows lie side by side."""
    masked: bool
    centre_x: float
    centre_y: float


@inline
def _across(row: Pointer, j: int, taps: Taps) -> Vector:
    """The horizontal filter, with its equal taps folded."""
    middle = len(taps) // 2
    result = load(row, j + middle) * taps[middle]
    for k in range(middle):
        result += (load(row, j + k) + load(row, j + 2 * middle - k)) * taps[k]
    return result


@inline
def _slot(newest: int, age: int, size: int, slot_floats: int) -> int:
    """Where, in a ring, the row lies that came `age` rows before the one in slot `newest`."""
    return (newest - age + (size if newest < age else 0)) * slot_floats


@inline
def _down(ring: Pointer, newest: int, slot_floats: int, row: Vector, taps: Taps) -> Vector:
    """Put a row into a ring and return the vertical filter of the ring."""
    size, middle = len(taps), len(taps) // 2
    store(ring, newest * slot_floats, row)
    result = load(ring, _slot(newest, middle, size, slot_floats)) * taps[middle]
    for k in range(1, middle):
        pair = load(ring, _slot(newest, k, size, slot_floats))
        result += (pair + load(ring, _slot(newest, size - 1 - k, size, slot_floats))) * taps[k]
    return result + (row + load(ring, _slot(newest, size - 1, size, slot_floats))) * taps[0]


@inline
def _eroded(
    ring: Pointer, newest: int, slot_floats: int, row: Pointer, j: int, size: int
) -> Vector:
    """The minimum of the mask in each window."""
    result = load(row, j)
    for k in range(1, size):
        result = simd.minimum(result, load(row, j + k))
    store(ring, newest * slot_floats, result)
    for age in range(1, size):
        result = simd.minimum(result, load(ring, _slot(newest, age, size, slot_floats)))
    return result


@inline
def _take_row(tile: _Tile, x: Pointer, y: Pointer, mask: Pointer, size: int) -> float:
    """Fill the row buffers of the moments, and return the peak of `y`."""
    rows, pitch, length = tile.rows, tile.pitch, tile.windows + size - 1
    peak = full(0)
    for j in range(0, whole_vectors(tile.windows) + size - 1, LANES):
        target = load_within(y, j, length)
        a, b = load_within(x, j, length) - tile.centre_x, target - tile.centre_y
        store(buffer(rows, _X, pitch), j, a)
        store(buffer(rows, _Y, pitch), j, b)
        store(buffer(rows, _XY, pitch), j, a * b)
        store(buffer(rows, _DD, pitch), j, (a - b) * (a - b))
        if tile.masked:
            weight = load_within(mask, j, length)
            store(buffer(rows, _MASK, pitch), j, weight)
            target = where(weight > 0, target, 0)
        peak = simd.maximum(peak, target)
    return simd.largest(peak)


@inline
def _score_row(
    tile: _Tile,
    newest: int,
    complete: bool,
    taps: Taps,
    options: tuple[float, float, float],
    maps: Pointer,
    with_maps: bool,
) -> tuple[float, float]:
    """Filter the row buffers. Once windows are `complete`, return their sum and their weight.

    A window that touches a masked pixel is dropped whole, so that pixel may hold anything.
    """
    rows, pitch, (c1, c2, structure_only) = tile.rows, tile.pitch, options
    slot = _MOMENTS * pitch
    scores = count = full(0)
    for j in range(0, tile.windows, LANES):
        ring = advance(buffer(rows, _ROWS, pitch), _MOMENTS * j)
        mean_x = _down(ring, newest, slot, _across(buffer(rows, _X, pitch), j, taps), taps)
        ring = advance(ring, LANES)
        mean_y = _down(ring, newest, slot, _across(buffer(rows, _Y, pitch), j, taps), taps)
        ring = advance(ring, LANES)
        mean_xy = _down(ring, newest, slot, _across(buffer(rows, _XY, pitch), j, taps), taps)
        ring = advance(ring, LANES)
        mean_dd = _down(ring, newest, slot, _across(buffer(rows, _DD, pitch), j, taps), taps)
        if tile.masked:
            mask = buffer(rows, _MASK, pitch)
            weight = _eroded(advance(ring, LANES), newest, slot, mask, j, len(taps))
        else:
            weight = where(simd.lane_numbers() < tile.windows - j, 1, 0)
        if not complete:
            continue

        mean_d = mean_x - mean_y
        covariance = 2 * (mean_xy - mean_x * mean_y) + c2
        contrast = covariance + (mean_dd - mean_d * mean_d)
        structure = covariance / contrast
        level_x, level_y = mean_x + tile.centre_x, mean_y + tile.centre_y
        product = 2 * level_x * level_y + c1
        brightness = product + (level_x - level_y) * (level_x - level_y)
        luminance = full(1) if structure_only else product / brightness
        valid = weight > 0
        scores += weight * where(valid, structure * luminance, 0)
        count += weight
        if with_maps:
            # The gradient of a pixel is the filter of a + b·y + c·(x − y), about the centres.
            scale = 2 * weight * luminance / contrast
            b, c = scale * (1 - structure), 0 - scale * structure
            a = 0 - b * mean_y - c * mean_d
            if not structure_only:
                a += 2 * weight * structure * (level_y - luminance * level_x) / brightness
            store(maps, j, where(valid, a, 0))
            store(maps, j + pitch, where(valid, b, 0))
            store(maps, j + 2 * pitch, where(valid, c, 0))
    return total(scores), total(count)


@subroutine
def _gradient_row(
    tile: _Tile, newest: int, raw: tuple[Pointer, ...], length: int, slope: float, taps: Taps
) -> None:
    """Filter the maps of derivatives into the gradient of one row."""
    rows, pitch, (x, y, mask) = tile.rows, tile.pitch, raw
    slot = _MAPS * pitch
    for j in range(0, length, LANES):
        ring = advance(buffer(rows, _ROWS + _MOMENTS * len(taps), pitch), _MAPS * j)
        a = _down(ring, newest, slot, _across(buffer(rows, _MAP_A, pitch), j, taps), taps)
        ring = advance(ring, LANES)
        b = _down(ring, newest, slot, _across(buffer(rows, _MAP_B, pitch), j, taps), taps)
        ring = advance(ring, LANES)
        c = _down(ring, newest, slot, _across(buffer(rows, _MAP_C, pitch), j, taps), taps)
        target = load_within(y, j, length) - tile.centre_y
        difference = load_within(x, j, length) - tile.centre_x - target
        gradient = (a + b * target + c * difference) * slope
        if tile.masked:
            gradient = where(load_within(mask, j, length) > 0, gradient, 0)
        store(buffer(rows, _OUT, pitch), j, gradient)


@subroutine
def _read(
    images: tuple[Image, Image, Image], at: tuple[int, ...], length: int, rows: Pointer, pitch: int
) -> tuple[Pointer, Pointer, Pointer]:
    (x, y, mask), (sample, channel, row, column) = images, at
    weights = buffer(rows, _RAW_MASK, pitch)
    if mask[ADDRESS]:
        weights = read_row(mask, sample, channel, row, column, length, weights)
    # The rows of a tile are too short for the processor to foresee the next ones.
    for j in range(0, length, LANES):
        simd.prefetch(address_of(x, sample, channel, row + 2, column + j))
        simd.prefetch(address_of(y, sample, channel, row + 2, column + j))
    return (
        read_row(x, sample, channel, row, column, length, buffer(rows, _RAW_X, pitch)),
        read_row(y, sample, channel, row, column, length, buffer(rows, _RAW_Y, pitch)),
        weights,
    )


@subroutine
def _centres(
    images: tuple[Image, Image, Image],
    at: tuple[int, ...],
    extent: tuple[int, int],
    rows: Pointer,
    pitch: int,
) -> tuple[float, float]:
    """The means of a tile's first valid row. Moments about 0 would cancel on a large offset."""
    (sample, channel, top, left), (height, width) = at, extent
    for row in range(top, top + height):
        x, y, mask = _read(images, (sample, channel, row, left), width, rows, pitch)
        sum_x = sum_y = count = 0.0
        for j in range(width):
            if (not images[2][ADDRESS] or mask[j] > 0) and abs(x[j]) + abs(y[j]) < np.inf:
                sum_x, sum_y, count = sum_x + x[j], sum_y + y[j], count + 1
        if count:
            return sum_x / count, sum_y / count
    return 0.0, 0.0


@inline
def _share(length: int, parts: int, part: int, multiple: int) -> tuple[int, int]:
    step = -(-length // (parts * multiple)) * multiple
    return min(part * step, length), min((part + 1) * step, length)


@kernel
def _walk(
    counter: np.ndarray,
    scratch: np.ndarray,
    shape: tuple[int, int, int, int],
    x: Image,
    y: Image,
    mask: Image,
    out: Image,
    taps: Taps,
    options: tuple[float, float, float],
    pitch: int,
    tiles: tuple[int, int],
    slopes: np.ndarray,
    partials: np.ndarray,
) -> None:
    samples, channels, height, width = shape
    size, images, rows = len(taps), (x, y, mask), aligned(scratch)
    margin, per_plane = size - 1, tiles[0] * tiles[1]
    is_backward = out[ADDRESS] != 0
    # Forward, tiles divide the windows. Backward they divide the pixels, and share some windows.
    reach = margin if is_backward else 0
    fill(buffer(rows, _ROWS, pitch), _MOMENTS * size * pitch, 0)
    while True:
        task = next_task(counter)
        if task >= samples * channels * per_plane:
            return
        plane, part = divmod(task, per_plane)
        sample, channel = divmod(plane, channels)
        top, bottom = _share(height - margin + reach, tiles[0], part // tiles[1], 1)
        left, right = _share(width - margin + reach, tiles[1], part % tiles[1], LANES)
        first_row, end_row = max(top - reach, 0), min(bottom + margin, height)
        first_column = max(left - reach, 0)
        length = min(right + margin, width) - first_column
        at = (sample, channel, first_row, first_column)
        centre_x, centre_y = _centres(images, at, (end_row - first_row, length), rows, pitch)
        tile = _Tile(rows, pitch, length - margin, mask[ADDRESS] != 0, centre_x, centre_y)
        maps = advance(buffer(rows, _MAP_A, pitch), first_column - left + reach)
        if is_backward:
            fill(buffer(rows, _MAP_A, pitch), _MAPS * pitch, 0)
            fill(buffer(rows, _ROWS + _MOMENTS * size, pitch), _MAPS * size * pitch, 0)

        scores = count = peak = 0.0
        for row in range(first_row, bottom + margin):
            complete = row >= first_row + margin
            if row < end_row:
                xs, ys, weights = _read(
                    images, (sample, channel, row, first_column), length, rows, pitch
                )
                peak = max(peak, _take_row(tile, xs, ys, weights, size))
                sums = _score_row(tile, row % size, complete, taps, options, maps, is_backward)
                scores, count = scores + sums[0], count + sums[1]
            elif row == end_row:
                fill(buffer(rows, _MAP_A, pitch), _MAPS * pitch, 0)
            if is_backward and complete:
                raw = _read(
                    images, (sample, channel, row - margin, left), right - left, rows, pitch
                )
                _gradient_row(tile, row % size, raw, right - left, slopes[plane], taps)
                if row - margin >= top:
                    finished = buffer(rows, _OUT, pitch)
                    write_row(out, sample, channel, row - margin, left, right - left, finished)
        if not is_backward:
            group, index = divmod(task, partials.shape[1])
            partials[group, index, SUM] = scores
            partials[group, index, COUNT] = count
            partials[group, index, PEAK] = peak
