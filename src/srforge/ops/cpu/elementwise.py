"""One pass over two images and a mask, for an operation that treats each element on its own.

The operation is a *row function* of `(x, y, weights, length, numbers, out)`, compiled on its own.
It adds to the results at `out`, or writes a row of the gradient there.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from srforge.ops.cpu.compiling import callback, kernel, subroutine
from srforge.ops.cpu.means import NO_CELLS, NO_COUNTS, NO_MEANS, RESULTS, Peaks, finish
from srforge.ops.cpu.rows import (
    ADDRESS,
    BYTES,
    CHANNEL,
    COLUMN,
    Addresses,
    Described,
    address_of,
    buffer,
    call,
    describe,
    fill,
    image_at,
    layouts_of,
    prefetch_row,
    read_row,
    write_row,
)
from srforge.ops.cpu.simd import LANES, pointer
from srforge.ops.cpu.threads import (
    Workspace,
    launch,
    new_workspace,
    next_task,
    on_team,
    own_scratch,
)
from srforge.ops.layout import longest_rows

AHEAD = 256
"""Floats to prefetch. The processor's own prefetching stops at the end of a page."""

_SEGMENT = 2048  # Sums leave float32 after this many elements.
_BYTE_SEGMENT = 8192
_TASK_ELEMENTS = 1 << 15
_THREAD_ELEMENTS = 1 << 15
NO_MOVES = np.empty((0, 2), np.int64)


class Rows(NamedTuple):
    """The address of a row function, and of one for two 8-bit rows without a mask, if any."""

    of_floats: int
    of_bytes: int = 0


def row_function(function: Callable[..., None], out: str, row: str = "float32") -> int:
    """Compile a row function, given the types of what it writes and of its `x` and `y`."""
    rows, weights, numbers, results = (
        types.CPointer(getattr(types, name)) for name in (row, "float32", "float64", out)
    )
    return callback(function, types.void(rows, rows, weights, types.intp, numbers, results))


def walk(
    rows: Rows,
    numbers: np.ndarray,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    means: np.ndarray = NO_MEANS,
    cells: np.ndarray = NO_CELLS,
    decibels_below: float = 0.0,
    moves: np.ndarray = NO_MOVES,
    out: Tensor | None = None,
) -> tuple[Tensor | None, Peaks]:
    """Fill `means`, `cells` or the float32 gradient `out`. Return the counts and the peaks.

    `numbers` has a row for each sample, or one for all. `moves`, `[B, 2]`, is by how many elements
    each sample's `y` and mask lie further on.
    """
    addresses, described = describe(x, y, mask, out)
    threaded, plan, layouts = _plan(rows, x.shape, described)
    counts = NO_COUNTS if mask is None or out is not None else np.empty(x.shape[0])
    peaks = launch(
        _start,
        threaded,
        plan,
        addresses,
        layouts,
        numbers,
        moves,
        decibels_below,
        means,
        cells,
        counts,
    )
    return None if counts is NO_COUNTS else torch.from_numpy(counts), peaks


def gradient(
    rows: Rows,
    numbers: np.ndarray,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    moves: np.ndarray = NO_MOVES,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of `x`, in `out` if that is given."""
    out = torch.empty_like(x, dtype=torch.float32) if out is None else out
    walk(rows, numbers, x, y, mask, moves=moves, out=out)
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    rows: Rows, shape: torch.Size, described: Described
) -> tuple[bool, np.ndarray, np.ndarray]:
    tasks = -(-shape[1:].numel() // _TASK_ELEMENTS)
    dtypes = described[:4]
    walked, strides = longest_rows(tuple(shape), *described[4:])
    side_by_side = strides[0][3] == strides[1][3] == 1
    as_bytes = rows.of_bytes and side_by_side and dtypes == (torch.uint8, torch.uint8, None, None)
    function, longest = (rows.of_bytes, _BYTE_SEGMENT) if as_bytes else (rows.of_floats, _SEGMENT)
    plan = np.array([function, tasks, longest, *walked], np.int64)
    layouts = layouts_of((*dtypes, *strides), torch.uint8 if as_bytes else torch.float32)
    return shape.numel() >= _THREAD_ELEMENTS, plan, layouts


@subroutine
def _walk(
    workspace: Workspace,
    plan: np.ndarray,
    addresses: Addresses,
    layouts: np.ndarray,
    numbers: np.ndarray,
    moves: np.ndarray,
    partials: np.ndarray,
) -> None:
    function, tasks, longest, samples, channels, height, width = plan
    x, y = image_at(addresses, layouts, 0), image_at(addresses, layouts, 1)
    mask, out = image_at(addresses, layouts, 2), image_at(addresses, layouts, 3)
    x_buffer = own_scratch(workspace)
    y_buffer, mask_buffer = buffer(x_buffer, 1, _SEGMENT), buffer(x_buffer, 2, _SEGMENT)
    out_buffer = buffer(x_buffer, 3, _SEGMENT)
    weights = mask_buffer
    fill(weights, min(width, _SEGMENT), 1)
    per_row = -(-width // longest)
    segments = height * per_row
    while True:
        task = next_task(workspace)
        if task >= samples * tasks:
            return
        sample, part = divmod(task, tasks)
        results = pointer(np.int64(partials.ctypes.data) + 8 * RESULTS * task, np.float64)
        own = np.int64(numbers.ctypes.data) + sample % len(numbers) * numbers.strides[0]
        y_move = moves[sample, 0] * y[BYTES] if len(moves) else 0
        mask_move = moves[sample, 1] * mask[BYTES] if len(moves) else 0
        for segment in range(segments * part // tasks, segments * (part + 1) // tasks):
            row, piece = divmod(segment, per_row) if per_row > 1 else (segment, 0)
            column = piece * longest
            length = min(longest, width - column)
            for channel in range(channels):
                at = sample, channel, row, column
                if mask[ADDRESS] and (channel == 0 or mask[CHANNEL]):
                    weights = read_row(mask, address_of(mask, *at) + mask_move, length, mask_buffer)
                    following = address_of(mask, sample, channel, row, column + length)
                    prefetch_row(mask, following + mask_move, length)
                xs = read_row(x, address_of(x, *at), length, x_buffer)
                ys = read_row(y, address_of(y, *at) + y_move, length, y_buffer)
                if not out[ADDRESS]:
                    call(function, (xs, ys, weights, length, own, results))
                elif out[COLUMN] == 1 and length % LANES == 0:  # Whole vectors are written.
                    call(function, (xs, ys, weights, length, own, address_of(out, *at)))
                else:
                    call(function, (xs, ys, weights, length, own, out_buffer))
                    write_row(out, address_of(out, *at), length, out_buffer)


_walk_on_team = on_team(_walk)


@kernel
def _start(
    team: int,
    threads: int,
    plan: np.ndarray,
    addresses: Addresses,
    layouts: np.ndarray,
    numbers: np.ndarray,
    moves: np.ndarray,
    decibels_below: float,
    means: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> Peaks:
    partials = np.zeros((len(means) + len(cells), plan[1], RESULTS))
    arguments = plan, addresses, layouts, numbers, moves, partials
    _walk_on_team(team, new_workspace(threads, 4 * _SEGMENT), arguments)
    return finish(partials, decibels_below, means, cells, counts)
