"""`ops.confusion` on a CPU."""

import functools

import numpy as np
import torch
from torch import Tensor

from srforge.ops.confusion import Cells
from srforge.ops.cpu import elementwise, simd
from srforge.ops.cpu.compiling import inline
from srforge.ops.cpu.elementwise import AHEAD, Rows, row_function
from srforge.ops.cpu.means import NO_MEANS, PEAK
from srforge.ops.cpu.simd import LANES, Pointer, Vector, advance, full, load_within, total, where
from srforge.ops.primitive import Reduced


def forward(
    cells: Cells, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    (rows, numbers), sums = _prepared(cells), np.empty((x.shape[0], 4))
    count, (high, low, _, _) = elementwise.walk(rows, numbers, x, y, mask, NO_MEANS, sums)
    return Reduced(torch.from_numpy(sums), count, (-low, high)), None


def backward(
    cells: Cells,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: None,
    of_y: bool,
) -> Tensor | None:
    if of_y or cells.threshold is not None:
        return None
    tp, fp, fn, tn = upstream.numpy(force=True).T
    return elementwise.gradient(_gradient_rows(), np.stack([tp - fn, fp - tn], 1), x, y, mask)


@functools.lru_cache(maxsize=64)
def _prepared(cells: Cells) -> tuple[Rows, np.ndarray]:
    return _sum_rows(cells.threshold is not None), np.array([[cells.threshold or 0]], np.float64)


@inline
def _step(values: Vector, threshold: float) -> Vector:
    return where(values >= threshold, 1, where(values < threshold, 0, np.nan))


@functools.cache
def _sum_rows(hard: bool) -> Rows:
    def add(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        """`tp, fp, fn, tn`, and the peaks of `x` and `−x`."""
        threshold = numbers[0]
        tp = fp = fn = tn = high = low = full(0)
        for j in range(0, length, LANES):
            simd.prefetch(advance(x, j + AHEAD))
            simd.prefetch(advance(y, j + AHEAD))
            weight = load_within(mask, j, length)
            predicted = where(weight > 0, load_within(x, j, length), 0)
            high, low = simd.maximum(high, predicted), simd.minimum(low, predicted)
            if hard:
                predicted = _step(predicted, threshold)
            positive = weight * _step(where(weight > 0, load_within(y, j, length), 0), 0.5)
            negative = weight - positive
            tp += predicted * positive
            fp += predicted * negative
            fn += (1 - predicted) * positive
            tn += (1 - predicted) * negative
        for cell, value in enumerate((total(tp), total(fp), total(fn), total(tn))):
            out[cell] += value
        out[PEAK] = max(out[PEAK], simd.largest(high))
        out[PEAK + 1] = max(out[PEAK + 1], simd.largest(0 - low))

    return Rows(row_function(add, "float64"))


@functools.cache
def _gradient_rows() -> Rows:
    def gradients(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        if_true, if_false = numbers[0], numbers[1]
        for j in range(0, length, LANES):
            slope = where(load_within(y, j, length) >= 0.5, if_true, if_false)
            weight = load_within(mask, j, length)
            simd.store(out, j, where(weight > 0, weight * slope, 0))

    return Rows(row_function(gradients, "float32"))
