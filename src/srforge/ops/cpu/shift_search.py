"""`ops.shift_search` on a CPU: all shifts are scored while a row is in the cache.

Rows are first cleared of all that a weight of 0 would not silence, so that the inner loop needs no
comparison. It scores one row of `y` against four of `x` at once, to share its unaligned loads.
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
_GROUP = 4
_OFFSETS = 4  # Before them, the numbers are epsilon, side, pitch, and how many rows are wanted.

Sums = tuple[Vector, Vector]
"""Of errors and of differences."""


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
    options = _group_function(error.kind, shared), error.epsilon, shared, tuple(y.shape), side
    pitch = (width // LANES + 2) * LANES
    scratch = (3 * side + 3) * pitch + 2 * LANES * side * side
    addresses, described = describe(x, y, mask)
    arguments = *options, pitch, addresses, layouts_of(described), offset_values, partials
    launch(_start, y.numel() >= _THREAD_ELEMENTS, scratch, arguments)
    sums = partials.reshape(3, samples, -1, side * side).sum(2)
    errors, counts, differences = sums
    sums[::2] /= np.where(counts > 0, counts, 1)
    return torch.from_numpy(errors), torch.from_numpy(differences), torch.from_numpy(counts)


@inline
def _added(
    kind: int, epsilon: float, sums: Sums, x: Vector, target: Vector, weight: Vector
) -> Sums:
    difference = x - target
    if kind == SQUARED:
        weighted = weight * difference
        return sums[0] + weighted * difference, sums[1] + weighted
    if kind == CHARBONNIER:  # Its square may overflow.
        difference = where(weight > 0, difference, 0)
    return sums[0] + weight * error_of(kind, epsilon, difference), sums[1]


@inline
def _step(
    kind: int,
    epsilon: float,
    sums: tuple[Sums, ...],
    rows: tuple[Pointer, ...],
    offsets: tuple[float, ...],
    j: int,
    target: Vector,
    weight: Vector,
) -> tuple[Sums, ...]:
    return (
        _added(kind, epsilon, sums[0], load(rows[0], j) - offsets[0], target, weight),
        _added(kind, epsilon, sums[1], load(rows[1], j) - offsets[1], target, weight),
        _added(kind, epsilon, sums[2], load(rows[2], j) - offsets[2], target, weight),
        _added(kind, epsilon, sums[3], load(rows[3], j) - offsets[3], target, weight),
    )


@functools.cache
def _group_function(kind: int, shared: bool) -> int:
    def add(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        """Score four rows of `x`, each above the last, at every `left` of one row of `y`."""
        epsilon, side, pitch = numbers[0], np.int64(numbers[1]), np.int64(numbers[2])
        rows = x, advance(x, -pitch), advance(x, -2 * pitch), advance(x, -3 * pitch)
        wanted, whole = np.int64(numbers[3]), length - length % LANES
        for left in range(side):
            targets, weights = advance(y, left), advance(mask, left)
            own = advance(numbers, _OFFSETS + left)
            offsets = (
                (0.0, 0.0, 0.0, 0.0)
                if shared
                else (own[0], own[side], own[2 * side], own[3 * side])
            )
            zeros = full(0), full(0)
            sums = zeros, zeros, zeros, zeros
            for j in range(0, whole, LANES):
                sums = _step(
                    kind, epsilon, sums, rows, offsets, j, load(targets, j), load(weights, j)
                )
            if whole < length:
                weight = load_within(weights, whole, length)
                target = where(weight > 0, load(targets, whole), 0)
                sums = _step(kind, epsilon, sums, rows, offsets, whole, target, weight)
            for k in range(_GROUP):
                if k < wanted:
                    into = buffer(out, k * side + left, 2 * LANES)
                    store(into, 0, load(into, 0) + sums[k][0])
                    if kind == SQUARED:
                        store(into, LANES, load(into, LANES) + sums[k][1])

    return row_function(add, "float32")


@inline
def _clear_x(
    x: Pointer, length: int, offset: float, cleared: Pointer, again: int, flaws: Pointer
) -> bool:
    """Split a row into its finite values, and NaN for the others. True if there are such."""
    found = full(0)
    for j in range(0, length, LANES):
        values = load_within(x, j, length) - offset
        flaw = values - values
        store(cleared, j, where(flaw >= 0, values, 0))
        store(cleared, j + again, load(cleared, j))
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
    targets, mask_buffer = buffer(raw, 1, pitch), buffer(raw, 2, pitch)
    # The ring holds each row twice, so that the last `side` rows always lie one above another.
    ring, flaws = buffer(raw, 3, pitch), buffer(raw, 3 + 2 * side, pitch)
    sums = buffer(flaws, side, pitch)
    flawed, numbers = np.zeros(side, np.bool_), np.zeros(_OFFSETS + _GROUP * side)
    numbers[0], numbers[1], numbers[2] = epsilon, side, pitch
    fill(raw, (3 + 2 * side) * pitch, 0)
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
            slot = row % side
            if row <= height - side:
                xs = _read(x, (sample, channel, row), length, raw)
                into = buffer(ring, slot, pitch), side * pitch, buffer(flaws, slot, pitch)
                flawed[slot] = _clear_x(xs, length, offset[0] if shared else 0, *into)
            if row < first_row:
                continue
            if mask[ADDRESS]:
                weights = _read(mask, (sample, channel, row), width, mask_buffer)
            _clear_y(_read(y, (sample, channel, row), width, raw), weights, width, targets)
            first, end = max(row - height + side, 0), min(row + 1, side)
            _add_counts(weights, length, side, (first, end), counts)
            for top in range(first, end):
                if flawed[slot - top]:
                    poison = buffer(flaws, (slot - top) % side, pitch)
                    for left in range(side):
                        errors[top * side + left] += _weighted(
                            poison, advance(weights, left), length
                        )
            for top in range(first, end, _GROUP):
                numbers[3] = wanted = min(end - top, _GROUP)
                for k in range(0 if shared else wanted * side):
                    numbers[_OFFSETS + k] = offset[top * side + k]
                given = numbers.ctypes.data, buffer(sums, top * side, 2 * LANES)
                rows = buffer(ring, side + slot - top, pitch)
                call(function, (rows, targets, weights, length, *given))
        for shift in range(shifts):
            errors[shift] += total(load(sums, 2 * LANES * shift))
            partials[_DIFFERENCES, plane, part, shift] = total(load(sums, (2 * shift + 1) * LANES))


_walk_on_team = on_team(_walk)


@kernel
def _start(team: int, threads: int, scratch: int, arguments: tuple[Any, ...]) -> None:
    _walk_on_team(team, new_workspace(threads, scratch), arguments)
