"""Separable filters that take an image row by row, and blurs by kernels of any shape.

The first filter a row horizontally into a ring of the last rows, and the ring vertically. The
result replaces the row: it belongs to the windows that end with that row and start in each column.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from srforge.ops.cpu import simd
from srforge.ops.cpu.compiling import inline, kernel, subroutine
from srforge.ops.cpu.simd import LANES, Pointer, advance, load, store
from srforge.ops.cpu.threads import (
    Workspace,
    launch,
    new_workspace,
    next_task,
    on_team,
    own_scratch,
)

Taps = tuple[float, ...]

_NEGLIGIBLE = 1e-7
_BAND_ROWS = 128


@inline
def _older(ring: Pointer, pitch: int, newest: int, age: int, size: int) -> Pointer:
    """The row of a ring that came `age` rows before the one in slot `newest`."""
    return advance(ring, (newest - age + (size if newest < age else 0)) * pitch)


@inline
def blur(
    row: Pointer, length: int, ring: Pointer, pitch: int, newest: int, complete: bool, taps: Taps
) -> None:
    """The filter with these symmetric taps. Until windows are `complete`, only the ring is fed."""
    size, middle = len(taps), len(taps) // 2
    for j in range(0, length, LANES):
        across = load(row, j + middle) * taps[middle]
        for k in range(middle):
            across += (load(row, j + k) + load(row, j + size - 1 - k)) * taps[k]
        store(_older(ring, pitch, newest, 0, size), j, across)
        if complete:
            down = load(_older(ring, pitch, newest, middle, size), j) * taps[middle]
            for age in range(1, middle):
                late = load(_older(ring, pitch, newest, age, size), j)
                down += (late + load(_older(ring, pitch, newest, size - 1 - age, size), j)) * taps[
                    age
                ]
            first = load(_older(ring, pitch, newest, size - 1, size), j)
            store(row, j, down + (across + first) * taps[0])


@inline
def erode(
    row: Pointer, length: int, ring: Pointer, pitch: int, newest: int, size: int, binary: bool
) -> None:
    """The minimum of each window. The ring must start at 0."""
    for j in range(0, length, LANES):
        across = load(row, j)
        for k in range(1, size):
            across = simd.minimum(across, load(row, j + k))
        if binary:  # Then it is enough to count the valid rows since the last masked one.
            run = (load(ring, j) + 1) * across
            store(ring, j, run)
            store(row, j, simd.where(run >= size, 1, 0))
            continue
        store(ring, newest * pitch + j, across)
        for slot in range(size):
            across = simd.minimum(across, load(ring, slot * pitch + j))
        store(row, j, across)


def filtered(images: Sequence[Tensor], kernels: Tensor) -> list[Tensor]:
    """The kernel of `ops.degrade.filters.filtered_on_cpu`. A task is a band of one plane."""
    results = [image.new_empty(image.shape) for image in images]
    tasks = []
    for index, (image, result) in enumerate(zip(images, results, strict=True)):
        (planes, height, width), (step, down, across) = image.shape, image.stride()
        for plane, top in product(range(planes), range(0, height, _BAND_ROWS)):
            source = image.data_ptr() + 4 * plane * step
            target = result.data_ptr() + 4 * plane * height * width
            tasks.append((source, down, across, height, width, target, top, index))
    side = kernels.shape[-1]
    pitch = ((max(image.shape[2] for image in images) + side) // LANES + 3) * LANES
    arguments = np.array(tasks, np.int64), kernels.contiguous().numpy(), pitch
    launch(_start, True, (_BAND_ROWS + side) * pitch, arguments)
    return results


@inline
def _source(position: int, length: int, reflect: bool) -> int:
    """The pixel that stands for a position, which may lie beyond either end."""
    inside = min(max(position, 0), length - 1)
    return 2 * inside - position if reflect else inside


@subroutine
def _walk(workspace: Workspace, tasks: np.ndarray, kernels: np.ndarray, pitch: int) -> None:
    sums, side = own_scratch(workspace), kernels.shape[1]
    band, radius = advance(sums, pitch), side // 2
    offsets, weights = np.empty(side * side, np.int64), np.empty(side * side, np.float32)
    while True:
        task = next_task(workspace)
        if task >= len(tasks):
            return
        source, down, across, height, width, result, top, index = tasks[task]
        count = 0
        for tap in range(side * side // 2):  # Each also stands for the one opposite.
            y, x = divmod(tap, side)
            offsets[count], weights[count] = (radius - y) * pitch + radius - x, kernels[index, y, x]
            count += abs(weights[count]) > _NEGLIGIBLE
        rows, reflect = min(_BAND_ROWS, height - top), radius < min(height, width)
        for y in range(rows + 2 * radius):
            start = source + 4 * down * _source(top + y - radius, height, reflect)
            row = simd.pointer(start, np.float32)
            padded = advance(band, y * pitch + radius)
            for x in range(width):
                padded[x] = row[x * across]
            for x in range(1, radius + 1):
                padded[-x] = padded[_source(-x, width, reflect)]
                padded[width - 1 + x] = padded[_source(width - 1 + x, width, reflect)]
            for x in range(width + radius, width + radius + 2 * LANES):
                padded[x] = 0  # Read but not used. Denormal numbers there would be slow.
        for y in range(rows):
            for x in range(0, width, 2 * LANES):
                at = advance(band, (y + radius) * pitch + radius + x)
                weight = kernels[index, radius, radius]
                left, right = load(at, 0) * weight, load(at, LANES) * weight
                for tap in range(count):
                    step, weight = offsets[tap], weights[tap]
                    left += (load(at, step) + load(at, -step)) * weight
                    right += (load(at, LANES + step) + load(at, LANES - step)) * weight
                store(sums, x, left)
                store(sums, x + LANES, right)
            row = simd.pointer(result + 4 * (top + y) * width, np.float32)
            for x in range(width):
                row[x] = sums[x]


_walk_on_team = on_team(_walk)


@kernel
def _start(team: int, threads: int, scratch: int, arguments: tuple[Any, ...]) -> None:
    _walk_on_team(team, new_workspace(threads, scratch), arguments)
