"""`ops.error_sums` on a CPU."""

import functools

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu import elementwise, simd
from srforge.ops.cpu.compiling import inline
from srforge.ops.cpu.elementwise import AHEAD, NO_MOVES, Rows, row_function
from srforge.ops.cpu.means import COUNT, NO_CELLS, PEAK, SUM, gradient_of_sums
from srforge.ops.cpu.simd import LANES, Pointer, Vector, advance, full, load_within, total, where
from srforge.ops.error_sums import ABSOLUTE, SIGNED, SQUARED, MeanError, Windows
from srforge.ops.layout import mask_strides
from srforge.ops.primitive import Reduced

# The numbers of a sample. Its gradient is `weight · (scale · slope of the error + lift)`.
_EPSILON, _OFFSET, _SCALE, _LIFT = range(4)


def forward(
    error: MeanError,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    keep: bool,
    windows: Windows | None = None,
) -> tuple[Reduced, Tensor | None]:
    if windows is None:
        (rows, numbers), moves = _prepared(error, x.dtype), NO_MOVES
    else:
        rows, numbers = Rows(_float_sums(error.kind)), _numbers(error, len(x), windows)
        moves = _moves(windows, y, mask)
    means = np.empty(x.shape[0], np.float32)
    count, peaks = elementwise.walk(rows, numbers, x, y, mask, means, NO_CELLS, error.peak, moves)
    value = torch.from_numpy(means)
    return Reduced(value, count, peaks), value if error.peak else None


def backward(
    error: MeanError,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: Tensor | None,
    of_y: bool,
    windows: Windows | None = None,
    lift: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    numbers, size = _numbers(error, len(x), windows), x.numel() // len(x)
    numbers[:, _SCALE] = gradient_of_sums(error.gradient_of_mean(upstream, kept), count, size)
    if lift is not None:
        numbers[:, _LIFT] = gradient_of_sums(lift, count, size)
    if of_y:
        x, y = y, x
        numbers[:, _SCALE] *= -1 if error.kind == SIGNED else 1
    moves = NO_MOVES if windows is None else _moves(windows, y, mask)
    return elementwise.gradient(_gradient_rows(error.kind), numbers, x, y, mask, moves, out)


@functools.lru_cache(maxsize=64)
def _prepared(error: MeanError, dtype: torch.dtype) -> tuple[Rows, np.ndarray]:
    has_bytes = dtype is torch.uint8 and error.kind in (ABSOLUTE, SQUARED)
    rows = Rows(_float_sums(error.kind), _byte_sums(error.kind) if has_bytes else 0)
    return rows, _numbers(error, 1, None)


def _numbers(error: MeanError, samples: int, windows: Windows | None) -> np.ndarray:
    numbers = np.zeros((samples, 4))
    numbers[:, _EPSILON] = error.epsilon
    if windows is not None and windows.offset is not None:
        numbers[:, _OFFSET] = windows.offset.numpy()
    return numbers


def _moves(windows: Windows, y: Tensor, mask: Tensor | None) -> np.ndarray:
    corners = np.stack(np.divmod(windows.shift.numpy(), windows.side), 1)
    return corners @ np.array([y.stride()[2:], mask_strides(mask)[2:]]).T


@inline
def error_of(kind: int, epsilon: float, difference: Vector) -> Vector:
    if kind == ABSOLUTE:
        return simd.absolute(difference)
    if kind == SQUARED:
        return difference * difference
    if kind == SIGNED:
        return difference
    return simd.sqrt(difference * difference + epsilon * epsilon)


@functools.cache
def _float_sums(kind: int) -> int:
    def add(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        epsilon, offset = numbers[_EPSILON], numbers[_OFFSET]
        errors = count = peak = trough = peak_x = full(0)
        for j in range(0, length, LANES):
            simd.prefetch(advance(x, j + AHEAD))
            simd.prefetch(advance(y, j + AHEAD))
            weight, target = load_within(mask, j, length), load_within(y, j, length)
            prediction = load_within(x, j, length)
            difference = prediction - offset - target
            errors += weight * error_of(kind, epsilon, where(weight > 0, difference, 0))
            count += weight
            target = where(weight > 0, target, 0)
            peak = simd.maximum(peak, target)
            if kind == SQUARED:
                prediction = where(weight > 0, prediction, 0)
                trough = simd.minimum(trough, simd.minimum(target, prediction))
                peak_x = simd.maximum(peak_x, prediction)
        out[SUM] += total(errors)
        out[COUNT] += total(count)
        out[PEAK] = max(out[PEAK], simd.largest(peak))
        if kind == SQUARED:
            out[PEAK + 2] = max(out[PEAK + 2], simd.largest(0 - trough))
            out[PEAK + 3] = max(out[PEAK + 3], simd.largest(peak_x))

    return row_function(add, "float64")


@functools.cache
def _byte_sums(kind: int) -> int:
    def add(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        """Integer instructions sum these several times faster."""
        errors, whole = full(0), length - length % (4 * LANES)
        for j in range(0, whole, 4 * LANES):
            simd.prefetch(advance(x, j + 4 * AHEAD))
            simd.prefetch(advance(y, j + 4 * AHEAD))
            errors += simd.byte_errors(advance(x, j), advance(y, j), kind == SQUARED)
        out[SUM] += total(errors)
        for j in range(whole, length):
            difference = np.float64(x[j]) - y[j]
            out[SUM] += difference * difference if kind == SQUARED else abs(difference)
        out[COUNT] += length

    return row_function(add, "float64", "uint8")


@functools.cache
def _gradient_rows(kind: int) -> Rows:
    def gradients(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        epsilon, offset = numbers[_EPSILON], numbers[_OFFSET]
        scale, lift = numbers[_SCALE], numbers[_LIFT]
        for j in range(0, length, LANES):
            simd.prefetch(advance(x, j + AHEAD))
            simd.prefetch(advance(y, j + AHEAD))
            weight = load_within(mask, j, length)
            difference = load_within(x, j, length) - offset - load_within(y, j, length)
            if kind == ABSOLUTE:
                slope = where(difference > 0, 1, where(difference < 0, -1, difference))
            elif kind == SQUARED:
                slope = difference + difference
            elif kind == SIGNED:
                slope = full(1)
            else:
                slope = difference / error_of(kind, epsilon, difference)
            simd.store(out, j, where(weight > 0, weight * (slope * scale + lift), 0))

    return Rows(row_function(gradients, "float32"))
