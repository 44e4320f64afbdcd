"""One pass over two images and a mask: sums of errors or of confusion cells, or their gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.ops.confusion import HARD_CELLS
from srforge.ops.cpu import simd
from srforge.ops.cpu.compiling import inline, kernel, subroutine
from srforge.ops.cpu.rows import (
    ADDRESS,
    CHANNEL,
    Image,
    address_of,
    buffer,
    fill,
    image_of,
    prefetch_row,
    read_row,
    write_row,
)
from srforge.ops.cpu.simd import LANES, Pointer, Vector, advance, full, load_within, total, where
from srforge.ops.cpu.threads import Workspace, launch, next_task, on_team, own_scratch
from srforge.ops.error_sums import ABSOLUTE, CHARBONNIER, SIGNED, SQUARED
from srforge.ops.layout import NO_STRIDES, longest_rows, mask_strides

_RESULTS = 6
_SEGMENT = 1024  # Sums leave float32 after this many elements.
_AHEAD = 256  # The processor's own prefetching stops at the end of a page.
_TASK_ELEMENTS = 1 << 15
_THREAD_ELEMENTS = 1 << 16
_NO_SLOPES = np.empty((0, 2))
_NO_RESULTS = np.empty((0, 0, _RESULTS))


def sums(kind: int, option: float, x: Tensor, y: Tensor, mask: Tensor | None) -> np.ndarray:
    """`[B, tasks, results]`, as `error_sums` or `_cell_sums` returns them."""
    shape = tuple(x.shape)
    partials = np.zeros((shape[0], _tasks_per_sample(shape), _RESULTS))
    _launch(kind, option, shape, x, y, mask, None, _NO_SLOPES, partials)
    return partials


def gradient(
    kind: int, option: float, x: Tensor, y: Tensor, mask: Tensor | None, slopes: np.ndarray
) -> Tensor:
    """The gradient of `x`. `slopes` is `[B, 2]`: see `_gradients`."""
    result = torch.empty_like(x, dtype=torch.float32)
    _launch(kind, option, tuple(x.shape), x, y, mask, result, slopes, _NO_RESULTS)
    return result


def _tasks_per_sample(shape: tuple[int, ...]) -> int:
    return -(-shape[1] * shape[2] * shape[3] // _TASK_ELEMENTS)


def _launch(
    kind: int,
    option: float,
    shape: tuple[int, ...],
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    slopes: np.ndarray,
    partials: np.ndarray,
) -> None:
    tasks = _tasks_per_sample(shape)
    out_strides = NO_STRIDES if out is None else out.stride()
    shape, steps = longest_rows(shape, x.stride(), y.stride(), mask_strides(mask), out_strides)
    images = image_of(x, steps[0]), image_of(y, steps[1]), image_of(mask, steps[2], True)
    arguments = kind, option, shape, tasks, *images, image_of(out, steps[3]), slopes, partials
    as_bytes = (
        x.dtype is y.dtype is torch.uint8
        and kind in (ABSOLUTE, SQUARED)
        and mask is out is None
        and steps[0][3] == steps[1][3] == 1
    )
    launch(_start, 4 * _SEGMENT, x.numel() >= _THREAD_ELEMENTS, *arguments, as_bytes)


@inline
def error(kind: int, epsilon: float, difference: Vector) -> Vector:
    if kind == ABSOLUTE:
        return simd.absolute(difference)
    if kind == SQUARED:
        return difference * difference
    if kind == SIGNED:
        return difference
    return simd.sqrt(difference * difference + epsilon * epsilon)


@inline
def _error_sums(
    kind: int, epsilon: float, x: Pointer, y: Pointer, mask: Pointer, length: int
) -> tuple[float, float, float]:
    """The weighted error, the weight and the peak of `y`."""
    errors = count = peak = full(0)
    for j in range(0, length, LANES):
        simd.prefetch(advance(x, j + _AHEAD))
        simd.prefetch(advance(y, j + _AHEAD))
        weight, target = load_within(mask, j, length), load_within(y, j, length)
        difference = load_within(x, j, length) - target
        errors += weight * error(kind, epsilon, where(weight > 0, difference, 0))
        count += weight
        peak = simd.maximum(peak, where(weight > 0, target, 0))
    return total(errors), total(count), simd.largest(peak)


@inline
def _add_byte_sums(kind: int, x_address: int, y_address: int, length: int, out: Pointer) -> None:
    """Errors of two 8-bit rows, which integer instructions sum several times faster."""
    x, y = simd.pointer(x_address, np.uint8), simd.pointer(y_address, np.uint8)
    errors = np.int32(0)
    for j in range(length):
        difference = np.int32(np.int32(x[j]) - np.int32(y[j]))
        errors = np.int32(
            errors + (difference * difference if kind == SQUARED else abs(difference))
        )
    out[0], out[1] = out[0] + errors, out[1] + length


@inline
def _step(values: Vector, threshold: float) -> Vector:
    return where(values >= threshold, 1, where(values < threshold, 0, np.nan))


@inline
def _cell_sums(
    kind: int, threshold: float, x: Pointer, y: Pointer, mask: Pointer, length: int
) -> tuple[float, float, float, float, float, float]:
    """`tp, fp, fn, tn`, and the peaks of `x` and `−x`."""
    tp = fp = fn = tn = high = low = full(0)
    for j in range(0, length, LANES):
        weight = load_within(mask, j, length)
        predicted = where(weight > 0, load_within(x, j, length), 0)
        high, low = simd.maximum(high, predicted), simd.minimum(low, predicted)
        if kind == HARD_CELLS:
            predicted = _step(predicted, threshold)
        positive = weight * _step(where(weight > 0, load_within(y, j, length), 0), 0.5)
        negative = weight - positive
        tp += predicted * positive
        fp += predicted * negative
        fn += (1 - predicted) * positive
        tn += (1 - predicted) * negative
    return total(tp), total(fp), total(fn), total(tn), simd.largest(high), simd.largest(0 - low)


@subroutine
def _add_sums(
    kind: int, option: float, x: Pointer, y: Pointer, mask: Pointer, length: int, out: Pointer
) -> None:
    if kind <= CHARBONNIER:
        # A constant kind takes the choice out of the loop.
        if kind == ABSOLUTE:
            errors, count, peak = _error_sums(ABSOLUTE, option, x, y, mask, length)
        elif kind == SQUARED:
            errors, count, peak = _error_sums(SQUARED, option, x, y, mask, length)
        else:
            errors, count, peak = _error_sums(kind, option, x, y, mask, length)
        out[0], out[1], out[2] = out[0] + errors, out[1] + count, max(out[2], peak)
    else:
        cells = _cell_sums(kind, option, x, y, mask, length)
        for k in range(_RESULTS):
            out[k] = out[k] + cells[k] if k < 4 else max(out[k], cells[k])


@subroutine
def _gradients(
    kind: int,
    epsilon: float,
    rows: tuple[Pointer, Pointer, Pointer],
    length: int,
    slopes: tuple[float, float],
    out: Pointer,
) -> None:
    """An error's slope times `slopes[0]`; for cells, `slopes[0]` where `y` is true, else `[1]`."""
    x, y, mask = rows
    for j in range(0, length, LANES):
        weight, target = load_within(mask, j, length), load_within(y, j, length)
        difference = load_within(x, j, length) - target
        if kind == ABSOLUTE:
            slope = where(difference > 0, 1, where(difference < 0, -1, difference)) * slopes[0]
        elif kind == SQUARED:
            slope = difference * (2 * slopes[0])
        elif kind == CHARBONNIER:
            slope = difference / error(kind, epsilon, difference) * slopes[0]
        elif kind == SIGNED:
            slope = full(slopes[0])
        else:
            slope = where(target >= 0.5, slopes[0], slopes[1])
        simd.store(out, j, where(weight > 0, weight * slope, 0))


@subroutine
def _walk(
    workspace: Workspace,
    kind: int,
    option: float,
    shape: tuple[int, int, int, int],
    tasks: int,
    x: Image,
    y: Image,
    mask: Image,
    out: Image,
    slopes: np.ndarray,
    partials: np.ndarray,
    as_bytes: bool,
) -> None:
    samples, channels, height, width = shape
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
        results = simd.pointer(np.int64(partials.ctypes.data) + 8 * _RESULTS * task, np.float64)
        for segment in range(segments * part // tasks, segments * (part + 1) // tasks):
            row, column = segment // per_row, segment % per_row * _SEGMENT
            length = min(_SEGMENT, width - column)
            for channel in range(channels):
                at = sample, channel, row, column
                if as_bytes:
                    _add_byte_sums(kind, address_of(x, *at), address_of(y, *at), length, results)
                    continue
                if mask[ADDRESS] and (channel == 0 or mask[CHANNEL]):
                    weights = read_row(mask, address_of(mask, *at), length, mask_buffer)
                    prefetch_row(
                        mask, address_of(mask, sample, channel, row, column + length), length
                    )
                xs = read_row(x, address_of(x, *at), length, x_buffer)
                ys = read_row(y, address_of(y, *at), length, y_buffer)
                if out[ADDRESS]:
                    pair = slopes[sample, 0], slopes[sample, 1]
                    _gradients(kind, option, (xs, ys, weights), length, pair, out_buffer)
                    write_row(out, address_of(out, *at), length, out_buffer)
                else:
                    _add_sums(kind, option, xs, ys, weights, length, results)


_walk_on_team = on_team(_walk)


@kernel
def _start(team: int, workspace: Workspace, arguments: tuple[Any, ...]) -> None:
    _walk_on_team(team, workspace, arguments)
