"""`ops.ssim` on a CPU.

A task walks down a tile of one plane. Each row's four moments are filtered horizontally into a
ring of the last rows, which is then filtered vertically. The backward pass walks again and sends
three maps of derivatives through a second ring, so nothing the size of an image is kept.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu import simd
from srforge.ops.cpu.compiling import inline, kernel, subroutine
from srforge.ops.cpu.filters import Taps, blur, erode
from srforge.ops.cpu.means import (
    COUNT,
    NO_COUNTS,
    NO_MEANS,
    PEAK,
    RESULTS,
    SUM,
    Peaks,
    finish,
    gradient_of_sums,
)
from srforge.ops.cpu.rows import (
    ADDRESS,
    Addresses,
    Described,
    Image,
    address_of,
    buffer,
    describe,
    fill,
    image_at,
    layouts_of,
    prefetch_row,
    read_row,
    whole_vectors,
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
from srforge.ops.cpu.threads import (
    Workspace,
    launch,
    new_workspace,
    next_task,
    on_team,
    own_scratch,
)
from srforge.ops.primitive import Reduced
from srforge.ops.ssim import Similarity, gaussian_taps

_TILE_WIDTH, _TILE_HEIGHT = 192, 256
_THREAD_ELEMENTS = 1 << 15
_NO_SLOPES = np.empty(0)

# Row buffers. Those from _X to _MAP_C have a ring each, after the rows.
_RAW_X, _RAW_Y, _RAW_MASK, _X, _Y, _XY, _DD, _MASK, _MAP_A, _MAP_B, _MAP_C, _OUT, _ROWS = range(13)


def forward(
    similarity: Similarity, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    addresses, described = describe(x, y, mask)
    groups, threaded, plan, layouts, numbers = _plan(similarity, x.shape, described)
    means, counts = np.empty(groups, np.float32), NO_COUNTS if mask is None else np.empty(groups)
    peaks = launch(_start, threaded, plan, layouts, numbers, addresses, _NO_SLOPES, means, counts)
    count = None if mask is None else torch.from_numpy(counts)
    return Reduced(torch.from_numpy(means), count, peaks), None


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
    addresses, described = describe(x, y, mask, result)
    _, threaded, *constants = _plan(similarity, x.shape, described)
    launch(_start, threaded, *constants, addresses, slopes.repeat(planes), NO_MEANS, NO_COUNTS)
    return result


@functools.lru_cache(maxsize=256)
def _plan(
    similarity: Similarity, shape: torch.Size, described: Described
) -> tuple[int, bool, np.ndarray, np.ndarray, tuple[float, ...]]:
    """The number of results, whether threads pay, and the arguments that stay the same."""
    samples, channels, height, width = shape
    size, (mask_type, gradient_type) = similarity.window_size, described[2:4]
    margin = 0 if gradient_type else size - 1
    tiles = -((margin - height) // _TILE_HEIGHT), -((margin - width) // _TILE_WIDTH)
    groups, planes = (samples * channels, 1) if similarity.per_channel else (samples, channels)
    pitch = (min(width, _TILE_WIDTH) + 2 * size) // LANES * LANES + 3 * LANES
    binary = mask_type is None or not mask_type.is_floating_point
    plan = np.array([planes * tiles[0] * tiles[1], pitch, *shape, *tiles, binary], np.int64)
    numbers = (*similarity.constants(), float(similarity.structure_only), *gaussian_taps(size))
    return groups, shape.numel() >= _THREAD_ELEMENTS, plan, layouts_of(described), numbers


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
def _filter(
    tile: _Tile, first: int, last: int, length: int, row: int, complete: bool, taps: Taps
) -> None:
    """Blur a run of row buffers, each with its own ring."""
    size, pitch = len(taps), tile.pitch
    for number in range(first, last + 1):
        ring = buffer(tile.rows, _ROWS + (number - _X) * size, pitch)
        blur(buffer(tile.rows, number, pitch), length, ring, pitch, row % size, complete, taps)


@inline
def _take_row(
    tile: _Tile, x: Pointer, y: Pointer, mask: Pointer, size: int, extremes: tuple[Vector, ...]
) -> tuple[Vector, ...]:
    """Fill the row buffers of the moments. Return the tile's extremes with those of this row."""
    rows, pitch, length = tile.rows, tile.pitch, tile.windows + size - 1
    peak, spread, trough, peak_x = extremes
    for j in range(0, whole_vectors(tile.windows) + size - 1, LANES):
        prediction, target = load_within(x, j, length), load_within(y, j, length)
        a, b = prediction - tile.centre_x, target - tile.centre_y
        store(buffer(rows, _X, pitch), j, a)
        store(buffer(rows, _Y, pitch), j, b)
        store(buffer(rows, _XY, pitch), j, a * b)
        store(buffer(rows, _DD, pitch), j, (a - b) * (a - b))
        weight = load_within(mask, j, length)
        if tile.masked:
            store(buffer(rows, _MASK, pitch), j, weight)
        prediction, target = where(weight > 0, prediction, 0), where(weight > 0, target, 0)
        peak, peak_x = simd.maximum(peak, target), simd.maximum(peak_x, prediction)
        trough = simd.minimum(trough, simd.minimum(target, prediction))
        spread = simd.maximum(spread, where(weight > 0, a * a + b * b, 0))
    return peak, spread, trough, peak_x


@inline
def _score_row(
    tile: _Tile, options: tuple[float, float, float], maps: Pointer, with_maps: bool
) -> tuple[float, float]:
    """The sum and the weight of a row of windows, from the filtered row buffers.

    A window that touches a masked pixel is dropped whole, so that pixel may hold anything.
    """
    rows, pitch, (c1, c2, structure_only) = tile.rows, tile.pitch, options
    scores = count = full(0)
    for j in range(0, tile.windows, LANES):
        mean_x, mean_y = load(rows, _X * pitch + j), load(rows, _Y * pitch + j)
        mean_xy, mean_dd = load(rows, _XY * pitch + j), load(rows, _DD * pitch + j)
        weight = load(rows, _MASK * pitch + j)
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


@inline
def _gradient_row(tile: _Tile, raw: tuple[Pointer, ...], length: int, slope: float) -> None:
    """The gradient of one row, from the filtered maps of derivatives."""
    rows, pitch, (x, y, mask) = tile.rows, tile.pitch, raw
    for j in range(0, length, LANES):
        a, b = load(rows, _MAP_A * pitch + j), load(rows, _MAP_B * pitch + j)
        c = load(rows, _MAP_C * pitch + j)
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
        weights = read_row(mask, address_of(mask, sample, channel, row, column), length, weights)
    # The rows of a tile are too short for the processor to foresee the next ones.
    for image in images:
        prefetch_row(image, address_of(image, sample, channel, row + 2, column), length)
    return (
        read_row(
            x, address_of(x, sample, channel, row, column), length, buffer(rows, _RAW_X, pitch)
        ),
        read_row(
            y, address_of(y, sample, channel, row, column), length, buffer(rows, _RAW_Y, pitch)
        ),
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


@subroutine
def _walk(
    workspace: Workspace,
    plan: np.ndarray,
    addresses: Addresses,
    layouts: np.ndarray,
    taps: Taps,
    options: tuple[float, float, float],
    slopes: np.ndarray,
    partials: np.ndarray,
) -> None:
    _, pitch, samples, channels, height, width, down, across, binary = plan
    x, y = image_at(addresses, layouts, 0), image_at(addresses, layouts, 1)
    mask, out = image_at(addresses, layouts, 2), image_at(addresses, layouts, 3)
    size, images, rows = len(taps), (x, y, mask), own_scratch(workspace)
    margin, per_plane = size - 1, down * across
    is_backward = out[ADDRESS] != 0
    fill(buffer(rows, _RAW_MASK, pitch), pitch, 1)
    # Forward, tiles divide the windows. Backward they divide the pixels, and share some windows.
    reach = margin if is_backward else 0
    while True:
        task = next_task(workspace)
        if task >= samples * channels * per_plane:
            return
        plane, part = divmod(task, per_plane)
        sample, channel = divmod(plane, channels)
        top, bottom = _share(height - margin + reach, down, part // across, 1)
        left, right = _share(width - margin + reach, across, part % across, LANES)
        first_row, end_row = max(top - reach, 0), min(bottom + margin, height)
        first_column = max(left - reach, 0)
        length = min(right + margin, width) - first_column
        at = (sample, channel, first_row, first_column)
        centre_x, centre_y = _centres(images, at, (end_row - first_row, length), rows, pitch)
        tile = _Tile(rows, pitch, length - margin, mask[ADDRESS] != 0, centre_x, centre_y)
        maps = advance(buffer(rows, _MAP_A, pitch), first_column - left + reach)
        weights = buffer(rows, _MASK, pitch)
        fill(weights, pitch, 0)
        fill(weights, tile.windows, 1)
        mask_ring = buffer(rows, _ROWS + (_MASK - _X) * size, pitch)
        fill(mask_ring, size * pitch if tile.masked else 0, 0)
        if is_backward:
            fill(buffer(rows, _ROWS + (_MAP_A - _X) * size, pitch), 3 * size * pitch, 0)

        scores = count = 0.0
        extremes: tuple[Vector, ...] = (full(0), full(0), full(0), full(0))
        for row in range(first_row, bottom + margin):
            complete = row >= first_row + margin
            if is_backward:
                fill(buffer(rows, _MAP_A, pitch), 3 * pitch, 0)
            if row < end_row:
                raw = _read(images, (sample, channel, row, first_column), length, rows, pitch)
                extremes = _take_row(tile, raw[0], raw[1], raw[2], size, extremes)
                _filter(tile, _X, _DD, tile.windows, row, complete, taps)
                if tile.masked:
                    erode(weights, tile.windows, mask_ring, pitch, row % size, size, binary > 0)
                if complete:
                    sums = _score_row(tile, options, maps, is_backward)
                    scores, count = scores + sums[0], count + sums[1]
            if is_backward and complete:
                _filter(tile, _MAP_A, _MAP_C, right - left, row, row - margin >= top, taps)
                if row - margin >= top:
                    at = (sample, channel, row - margin, left)
                    raw = _read(images, at, right - left, rows, pitch)
                    _gradient_row(tile, raw, right - left, slopes[plane])
                    write_row(out, address_of(out, *at), right - left, buffer(rows, _OUT, pitch))
        if not is_backward:
            group, index = divmod(task, partials.shape[1])
            partials[group, index, SUM] = scores
            partials[group, index, COUNT] = count
            partials[group, index, PEAK] = simd.largest(extremes[0])
            partials[group, index, PEAK + 1] = simd.largest(extremes[1])
            partials[group, index, PEAK + 2] = simd.largest(0 - extremes[2])
            partials[group, index, PEAK + 3] = simd.largest(extremes[3])


_walk_on_team = on_team(_walk)


@kernel
def _start(
    team: int,
    threads: int,
    plan: np.ndarray,
    layouts: np.ndarray,
    numbers: tuple[float, ...],
    addresses: Addresses,
    slopes: np.ndarray,
    means: np.ndarray,
    counts: np.ndarray,
) -> Peaks:
    options, taps = numbers[:3], numbers[3:]
    partials = np.zeros((len(means), plan[0], RESULTS))
    workspace = new_workspace(threads, plan[1] * (_ROWS + (_OUT - _X) * len(taps)))
    _walk_on_team(team, workspace, (plan, addresses, layouts, taps, options, slopes, partials))
    peak, spread, trough, minus_peak_x = finish(partials, 0.0, means, np.empty((0, 4)), counts)
    return peak, -np.sqrt(spread), trough, minus_peak_x
