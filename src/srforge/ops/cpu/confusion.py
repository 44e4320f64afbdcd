"""`ops.confusion` on a CPU."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.ops.confusion import IGNORED, STRAY, UNKNOWN, Cells
from srforge.ops.cpu import elementwise, simd
from srforge.ops.cpu.compiling import inline, kernel, subroutine
from srforge.ops.cpu.elementwise import AHEAD, Rows, row_function
from srforge.ops.cpu.means import NO_MEANS, PEAK
from srforge.ops.cpu.simd import LANES, Pointer, Vector, advance, full, load_within, total, where
from srforge.ops.cpu.threads import Workspace, launch, new_workspace, next_task, on_team
from srforge.ops.primitive import Reduced

_BLOCK = 1024
# Neighbours mostly fall in one cell, and each would wait for the other's sum.
_COPIES = 4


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


def count_pairs(x: Tensor, y: Tensor, mask: Tensor | None, classes: int, ignore: int) -> Tensor:
    batch, length = y.shape
    cells = (classes + 3) ** 2
    piece = _BLOCK * max(64, cells // 16)  # Far more pixels than a task has cells to clear.
    weighted = mask is not None and mask.is_floating_point()
    shape = batch, -(-length // piece), cells * _COPIES
    tables = np.zeros(shape, np.float64 if weighted else np.int32)
    arrays = (None if each is None else _array(each) for each in (x, y, mask))
    launch(_start_pairs, y.numel() > 2 * piece, *arrays, classes, ignore, piece, tables)
    return torch.from_numpy(tables.sum(1, np.float64).reshape(batch, cells, _COPIES).sum(2))


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8).numpy()
    narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if narrow else tensor).numpy(force=True)


@inline
def _slot(label: Any, classes: int, ignore: int) -> Any:
    whole = np.int64(label) if (label >= 0) & (label < classes) else 0
    other = classes + (STRAY if label == label else UNKNOWN)
    return classes + IGNORED if label == ignore else whole if whole == label else other


@subroutine
def _predict(x: Any, start: int, classes: int, ignore: int, scratch: Any, columns: Any) -> None:
    """The slots of a block of predictions, which are indices or a score for each class."""
    scores, best, unknown = scratch[0], scratch[1], np.int32(classes + UNKNOWN)
    for k in range(len(x)):
        given = x[k, start : start + _BLOCK]
        if len(x) == 1:
            for j in range(len(given)):
                columns[j] = _slot(given[j], classes, ignore)
            return
        for j in range(len(given)):  # Whatever their layout, the next loop then runs on vectors.
            scores[j] = given[j]
        column = np.int32(_slot(k, classes, ignore))
        for j in range(len(given)):
            score, top, held = scores[j], best[j], columns[j]
            wins = (k == 0) | (score > top) | (score != score)
            best[j] = score if wins else top
            columns[j] = unknown if score != score else column if wins else held


@subroutine
def _walk_pairs(
    workspace: Workspace,
    x: Any,
    y: Any,
    mask: Any,
    classes: int,
    ignore: int,
    piece: int,
    tables: Any,
) -> None:
    scratch, cells = np.zeros((2, _BLOCK), x.dtype), np.zeros(_BLOCK, np.int32)
    pieces, task = tables.shape[1], next_task(workspace)
    while task < len(y) * pieces:
        sample, part = task // pieces, task % pieces
        table = tables[sample, part]
        for start in range(part * piece, min((part + 1) * piece, y.shape[1]), _BLOCK):
            _predict(x[sample], start, classes, ignore, scratch, cells)
            labels = y[sample, start : start + _BLOCK]
            for j in range(len(labels)):
                cells[j] += np.int32(_slot(labels[j], classes, ignore) * (classes + 3))
            if mask is None:
                for j in range(len(labels)):
                    table[np.uint32(cells[j] * _COPIES + j % _COPIES)] += 1
            else:
                weights = mask[sample, start : start + _BLOCK]
                for j in range(len(labels)):
                    table[np.uint32(cells[j] * _COPIES + j % _COPIES)] += weights[j]
        task = next_task(workspace)


_walk_pairs_on_team = on_team(_walk_pairs)


@kernel
def _start_pairs(team: int, threads: int, *arguments: Any) -> None:
    _walk_pairs_on_team(team, new_workspace(threads, 0), arguments)
