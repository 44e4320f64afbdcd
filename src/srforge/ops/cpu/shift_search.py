"""`ops.shift_search` on a CPU: all shifts are scored while a row is in the cache.

Rows are first cleared of all that a weight of 0 would not silence, so that the inner loop needs no
comparison. It scores one row of `y` against two of `x` at once, which halves its unaligned loads.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu.compiling import inline, kernel, subroutine
from srforge.ops.cpu.elementwise import row_function
from srforge.ops.cpu.error_sums import error_of
from srforge.ops.cpu.rows import (
    ADDRESS,
    Addresses,
    Image,
    address_of,
    buffer,
    call,
    describe,
    fill,
    image_at,
    layouts_of,
    prefetch_row,
    read_row,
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
from srforge.ops.error_sums import CHARBONNIER, SQUARED, MeanError

_TASK_ROWS = 64
_THREAD_ELEMENTS = 1 << 14
_ERRORS, _COUNTS, _DIFFERENCES = range(3)
_EPSILON, _SECOND_ROW, _SECOND_OUT, _OFFSET = range(4)


def means(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    samples, channels, height, width = y.shape
    side = 2 * border + 1
    partials = np.zeros((3, samples * channels, -(-height // _TASK_ROWS), side * side))
    offset_values = np.zeros((samples, side * side))
    if offsets is not None:
        offset_values[:] = offsets.numpy()
    # One offset for all shifts is taken from x as it is read.
    shared = offsets is None or offsets.shape[1] == 1
    options = _pair_function(error.kind, shared), error.epsilon, shared, tuple(y.shape), side
    pitch = (width // LANES + 2) * LANES
    scratch = (2 * side + 3) * pitch + 2 * LANES * (side * side + 1)
    addresses, described = describe(x, y, mask)
    arguments = *options, pitch, addresses, layouts_of(described), offset_values, partials
    launch(_start, y.numel() >= _THREAD_ELEMENTS, scratch, arguments)
    sums = partials.reshape(3, samples, -1, side * side).sum(2)
    errors, counts, differences = sums
    sums[::2] /= np.where(counts > 0, counts, 1)
    return torch.from_numpy(errors), torch.from_numpy(differences), torch.from_numpy(counts)


@inline
def _added(
    kind: int, epsilon: float, sums: tuple[Vector, Vector], difference: Vector, weight: Vector
) -> tuple[Vector, Vector]:
    if kind == SQUARED:
        weighted = weight * difference
        return sums[0] + weighted * difference, sums[1] + weighted
    if kind == CHARBONNIER:  # Its square may overflow.
        difference = where(weight > 0, difference, 0)
    return sums[0] + weight * error_of(kind, epsilon, difference), sums[1]


@inline
def _accumulate(out: Pointer, sums: tuple[Vector, Vector]) -> None:
    store(out, 0, load(out, 0) + sums[0])
    store(out, LANES, load(out, LANES) + sums[1])


@functools.cache
def _pair_function(kind: int, shared: bool) -> int:
    def add(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        """Add to a vector of errors and one of differences, for each of two rows of `x`."""
        epsilon, second = numbers[_EPSILON], advance(x, np.int64(numbers[_SECOND_ROW]))
        offsets = (
            full(0 if shared else numbers[_OFFSET]),
            full(0 if shared else numbers[_OFFSET + 1]),
        )
        upper = lower = full(0), full(0)
        whole = length - length % LANES
        for j in range(0, whole, LANES):
            weight, target = load(mask, j), load(y, j)
            a, b = load(x, j) - target - offsets[0], load(second, j) - target - offsets[1]
            upper = _added(kind, epsilon, upper, a, weight)
            lower = _added(kind, epsilon, lower, b, weight)
        if whole < length:
            weight = load_within(mask, whole, length)
            target = where(weight > 0, load(y, whole), 0)
            a, b = load(x, whole) - target - offsets[0], load(second, whole) - target - offsets[1]
            upper = _added(kind, epsilon, upper, a, weight)
            lower = _added(kind, epsilon, lower, b, weight)
        _accumulate(out, upper)
        _accumulate(advance(out, np.int64(numbers[_SECOND_OUT])), lower)

    return row_function(add, "float32")


@inline
def _clear_x(x: Pointer, length: int, offset: float, cleared: Pointer, flaws: Pointer) -> bool:
    """Split a row into its finite values, and NaN for the others. True if there are such."""
    found = full(0)
    for j in range(0, length, LANES):
        values = load_within(x, j, length) - offset
        flaw = values - values
        store(cleared, j, where(flaw >= 0, values, 0))
        store(flaws, j, flaw)
        found += flaw
    return np.isnan(total(found))


@inline
def _clear_y(y: Pointer, mask: Pointer, length: int, cleared: Pointer) -> None:
    for j in range(0, length, LANES):
        store(cleared, j, where(load_within(mask, j, length) > 0, load_within(y, j, length), 0))


@subroutine
def _read(image: Image, at: tuple[int, int, int], length: int, into: Pointer) -> Pointer:
    prefetch_row(image, address_of(image, at[0], at[1], at[2] + 1, 0), length)
    return read_row(image, address_of(image, at[0], at[1], at[2], 0), length, into)


@inline
def _weighted(values: Pointer, mask: Pointer, length: int) -> float:
    found = full(0)
    for j in range(0, length, LANES):
        found += where(load_within(mask, j, length) > 0, load_within(values, j, length), 0)
    return total(found)


@inline
def _add_counts(mask: Pointer, length: int, side: int, tops: tuple[int, int], out: Any) -> None:
    """Add the weight of a row to each shift that has it. They share all but its ends."""
    middle = advance(mask, side - 1)
    common = _weighted(middle, middle, length - side + 1)
    for left in range(side):
        count = common
        for j in range(left, min(side - 1, left + length)):
            count += mask[j]
        for j in range(max(length, side - 1), left + length):
            count += mask[j]
        for top in range(*tops):
            out[top * side + left] += count


@subroutine
def _walk(
    workspace: Workspace,
    function: int,
    epsilon: float,
    shared: bool,
    shape: tuple[int, int, int, int],
    side: int,
    pitch: int,
    addresses: Addresses,
    layouts: np.ndarray,
    offsets: np.ndarray,
    partials: np.ndarray,
) -> None:
    samples, channels, height, width = shape
    x, y = image_at(addresses, layouts, 0), image_at(addresses, layouts, 1)
    mask = image_at(addresses, layouts, 2)
    tasks, length, shifts = partials.shape[2], width - side + 1, side * side
    raw = own_scratch(workspace)
    targets, mask_buffer, ring = buffer(raw, 1, pitch), buffer(raw, 2, pitch), buffer(raw, 3, pitch)
    flaws, sums = buffer(ring, side, pitch), buffer(ring, 2 * side, pitch)
    flawed, numbers = np.zeros(side, np.bool_), np.full(_OFFSET + 2, epsilon)
    weights = mask_buffer
    fill(weights, width, 1)
    while True:
        task = next_task(workspace)
        if task >= samples * channels * tasks:
            return
        plane, part = divmod(task, tasks)
        sample, channel = divmod(plane, channels)
        errors, counts = partials[_ERRORS, plane, part], partials[_COUNTS, plane, part]
        offset, first_row = offsets[sample], part * _TASK_ROWS
        fill(sums, 2 * LANES * shifts, 0)
        for row in range(max(first_row - side + 1, 0), min(first_row + _TASK_ROWS, height)):
            if row <= height - side:
                xs = _read(x, (sample, channel, row), length, raw)
                into = buffer(ring, row % side, pitch), buffer(flaws, row % side, pitch)
                flawed[row % side] = _clear_x(xs, length, offset[0] if shared else 0, *into)
            if row < first_row:
                continue
            if mask[ADDRESS]:
                weights = _read(mask, (sample, channel, row), width, mask_buffer)
            _clear_y(_read(y, (sample, channel, row), width, raw), weights, width, targets)
            first, end = max(row - height + side, 0), min(row + 1, side)
            _add_counts(weights, length, side, (first, end), counts)
            for top in range(first, end):
                slot, paired = (row - top) % side, top + 1 < end
                numbers[_SECOND_ROW] = ((row - top - paired) % side - slot) * pitch
                for left in range(side):
                    shift = top * side + left
                    moved = advance(targets, left), advance(weights, left), length
                    if flawed[slot]:
                        errors[shift] += _weighted(buffer(flaws, slot, pitch), *moved[1:])
                    if (top - first) % 2 == 0:
                        # A row without a partner is scored twice, once into a spare place.
                        numbers[_SECOND_OUT] = 2 * LANES * (side if paired else shifts - shift)
                        numbers[_OFFSET] = offset[shift]
                        numbers[_OFFSET + 1] = offset[shift + side * paired]
                        given = numbers.ctypes.data, buffer(sums, shift, 2 * LANES)
                        call(function, (buffer(ring, slot, pitch), *moved, *given))
        for shift in range(shifts):
            errors[shift] += total(load(sums, 2 * LANES * shift))
            partials[_DIFFERENCES, plane, part, shift] = total(load(sums, (2 * shift + 1) * LANES))


_walk_on_team = on_team(_walk)


@kernel
def _start(team: int, threads: int, scratch: int, arguments: tuple[Any, ...]) -> None:
    _walk_on_team(team, new_workspace(threads, scratch), arguments)
