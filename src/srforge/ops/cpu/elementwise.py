"""One pass over two images and a mask, for an operation that treats each element on its own.

The operation is a *row function* of `(x, y, weights, length, numbers, out)`, compiled on its own.
It adds to the results at `out`, or writes a row of the gradient there.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from srforge.ops.cpu.compiling import callback, kernel, subroutine
from srforge.ops.cpu.rows import (
    ADDRESS,
    BYTES,
    CHANNEL,
    Addresses,
    address_of,
    buffer,
    call,
    fill,
    image_at,
    layouts_of,
    prefetch_row,
    read_row,
    write_row,
)
from srforge.ops.cpu.simd import pointer
from srforge.ops.cpu.threads import Workspace, launch, next_task, on_team, own_scratch
from srforge.ops.layout import NO_STRIDES, Strides, longest_rows, mask_strides

AHEAD = 256
"""Floats to prefetch. The processor's own prefetching stops at the end of a page."""

_RESULTS = 6
_SEGMENT = 1024  # Sums leave float32 after this many elements.
_TASK_ELEMENTS = 1 << 15
_THREAD_ELEMENTS = 1 << 16
_NO_RESULTS = np.empty((0, 0, _RESULTS))
_NO_MOVES = np.empty((0, 2), np.int64)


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


def sums(
    rows: Rows,
    numbers: np.ndarray,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    moves: np.ndarray = _NO_MOVES,
) -> np.ndarray:
    """The results, `[B, tasks, 6]`. `numbers` has a row for each sample, or one for all.

    `moves`, `[B, 2]`, is by how many elements each sample's `y` and mask lie further on.
    """
    masking = (None, NO_STRIDES) if mask is None else (mask.dtype, mask_strides(mask))
    described = x.dtype, x.stride(), y.dtype, y.stride(), *masking
    results, threaded, plan, layouts = _plan(rows, x.shape, *described, None, NO_STRIDES)
    partials = np.zeros(results)
    addresses = x.data_ptr(), y.data_ptr(), 0 if mask is None else mask.data_ptr(), 0
    launch(_start, 4 * _SEGMENT, threaded, plan, addresses, layouts, numbers, moves, partials)
    return partials


def gradient(
    rows: Rows,
    numbers: np.ndarray,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    moves: np.ndarray = _NO_MOVES,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of `x`, in float32. The arguments are those of `sums`."""
    out = torch.empty_like(x, dtype=torch.float32) if out is None else out
    masking = (None, NO_STRIDES) if mask is None else (mask.dtype, mask_strides(mask))
    described = x.dtype, x.stride(), y.dtype, y.stride(), *masking
    _, threaded, plan, layouts = _plan(rows, x.shape, *described, out.dtype, out.stride())
    addresses = x.data_ptr(), y.data_ptr(), 0 if mask is None else mask.data_ptr(), out.data_ptr()
    launch(_start, 4 * _SEGMENT, threaded, plan, addresses, layouts, numbers, moves, _NO_RESULTS)
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    rows: Rows, shape: torch.Size, *described: Any
) -> tuple[tuple[int, int, int], bool, np.ndarray, np.ndarray]:
    """How to walk `x`, `y`, the mask and the gradient, given the type and strides of each."""
    tasks = -(-shape[1:].numel() // _TASK_ELEMENTS)
    dtypes: tuple[Any, ...] = described[::2]
    strides: tuple[Strides, ...]
    walked, strides = longest_rows(tuple(shape), *described[1::2])
    side_by_side = strides[0][3] == strides[1][3] == 1
    as_bytes = rows.of_bytes and side_by_side and dtypes == (torch.uint8, torch.uint8, None, None)
    plan = np.array([rows.of_bytes if as_bytes else rows.of_floats, tasks, *walked], np.int64)
    layouts = layouts_of(dtypes, strides, torch.uint8 if as_bytes else torch.float32)
    return (shape[0], tasks, _RESULTS), shape.numel() >= _THREAD_ELEMENTS, plan, layouts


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
    function, tasks, samples, channels, height, width = plan
    x, y = image_at(addresses, layouts, 0), image_at(addresses, layouts, 1)
    mask, out = image_at(addresses, layouts, 2), image_at(addresses, layouts, 3)
    x_buffer = own_scratch(workspace)
    y_buffer, mask_buffer = buffer(x_buffer, 1, _SEGMENT), buffer(x_buffer, 2, _SEGMENT)
    out_buffer = buffer(x_buffer, 3, _SEGMENT)
    weights = mask_buffer
    fill(weights, min(width, _SEGMENT), 1)
    per_row = -(-width // _SEGMENT)
    segments = height * per_row
    while True:
        task = next_task(workspace)
        if task >= samples * tasks:
            return
        sample, part = divmod(task, tasks)
        results = pointer(np.int64(partials.ctypes.data) + 8 * _RESULTS * task, np.float64)
        own = np.int64(numbers.ctypes.data) + sample % len(numbers) * numbers.strides[0]
        y_move = moves[sample, 0] * y[BYTES] if len(moves) else 0
        mask_move = moves[sample, 1] * mask[BYTES] if len(moves) else 0
        for segment in range(segments * part // tasks, segments * (part + 1) // tasks):
            row, column = segment // per_row, segment % per_row * _SEGMENT
            length = min(_SEGMENT, width - column)
            for channel in range(channels):
                at = sample, channel, row, column
                if mask[ADDRESS] and (channel == 0 or mask[CHANNEL]):
                    weights = read_row(mask, address_of(mask, *at) + mask_move, length, mask_buffer)
                    following = address_of(mask, sample, channel, row, column + length)
                    prefetch_row(mask, following + mask_move, length)
                xs = read_row(x, address_of(x, *at), length, x_buffer)
                ys = read_row(y, address_of(y, *at) + y_move, length, y_buffer)
                if out[ADDRESS]:
                    call(function, (xs, ys, weights, length, own, out_buffer))
                    write_row(out, address_of(out, *at), length, out_buffer)
                else:
                    call(function, (xs, ys, weights, length, own, results))


_walk_on_team = on_team(_walk)


@kernel
def _start(team: int, workspace: Workspace, arguments: tuple[Any, ...]) -> None:
    _walk_on_team(team, workspace, arguments)
