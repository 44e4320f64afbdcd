"""`ops.shift_search` on a CPU: all shifts are scored while a row is in the cache."""

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu.elementwise import error as error_of
from srforge.ops.cpu.launch import aligned, inline, kernel, launch, next_task, whole_vectors
from srforge.ops.cpu.rows import (
    ADDRESS,
    Image,
    buffer,
    fill,
    image_of,
    mask_image_of,
    read_row,
    readable,
)
from srforge.ops.cpu.simd import LANES, Pointer, advance, full, load_within, total, where
from srforge.ops.error_sums import ABSOLUTE, SIGNED, SQUARED, MeanError

_TASK_ROWS = 32
_THREAD_ELEMENTS = 1 << 13


def means(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    x, y, mask = readable(x, y, mask)
    samples, _, height, width = y.shape
    side = 2 * border + 1
    partials = np.zeros((2, samples, -(-height // _TASK_ROWS), side * side))
    offset_values = np.zeros((samples, side * side)) if offsets is None else offsets.numpy()
    images = image_of(x), image_of(y), mask_image_of(mask)
    threads = y.numel() // _THREAD_ELEMENTS
    options = error.kind, error.epsilon, tuple(y.shape), side
    launch(_walk, 3 * (width + LANES), threads, *options, *images, offset_values, partials)
    sums, counts = partials.sum(2)
    return torch.from_numpy(sums / np.where(counts > 0, counts, 1)), torch.from_numpy(counts)


@inline
def _row_sum(
    kind: int, epsilon: float, offset: float, x: Pointer, y: Pointer, mask: Pointer, length: int
) -> float:
    errors = full(0)
    for j in range(0, length, LANES):
        weight = load_within(mask, j, length)
        difference = load_within(x, j, length) - load_within(y, j, length)
        difference = difference if kind == SIGNED else difference - offset
        errors += weight * error_of(kind, epsilon, where(weight > 0, difference, 0))
    return total(errors)


@inline
def _weight(mask: Pointer, length: int) -> float:
    count = full(0)
    for j in range(0, length, LANES):
        count += load_within(mask, j, length)
    return total(count)


@kernel
def _walk(
    counter: np.ndarray,
    scratch: np.ndarray,
    kind: int,
    epsilon: float,
    shape: tuple[int, int, int, int],
    side: int,
    x: Image,
    y: Image,
    mask: Image,
    offsets: np.ndarray,
    partials: np.ndarray,
) -> None:
    samples, channels, height, width = shape
    tasks, length, pitch = partials.shape[2], width - side + 1, whole_vectors(width)
    x_buffer = aligned(scratch)
    y_buffer, mask_buffer = buffer(x_buffer, 1, pitch), buffer(x_buffer, 2, pitch)
    weights = mask_buffer
    fill(weights, width, 1)
    while True:
        task = next_task(counter)
        if task >= samples * tasks:
            return
        sample, part = divmod(task, tasks)
        for channel in range(channels):
            for row in range(part * _TASK_ROWS, min((part + 1) * _TASK_ROWS, height)):
                ys = read_row(y, sample, channel, row, 0, width, y_buffer)
                if mask[ADDRESS]:
                    weights = read_row(mask, sample, channel, row, 0, width, mask_buffer)
                tops = range(max(row - height + side, 0), min(row + 1, side))
                for left in range(side):
                    count = _weight(advance(weights, left), length)
                    for top in tops:
                        partials[1, sample, part, top * side + left] += count
                for top in tops:
                    xs = read_row(x, sample, channel, row - top, 0, length, x_buffer)
                    for left in range(side):
                        shift = top * side + left
                        offset = offsets[sample, shift]
                        moved, valid = advance(ys, left), advance(weights, left)
                        # A constant kind takes the choice out of the loop.
                        if kind == SIGNED:
                            errors = _row_sum(SIGNED, epsilon, offset, xs, moved, valid, length)
                        elif kind == SQUARED:
                            errors = _row_sum(SQUARED, epsilon, offset, xs, moved, valid, length)
                        elif kind == ABSOLUTE:
                            errors = _row_sum(ABSOLUTE, epsilon, offset, xs, moved, valid, length)
                        else:
                            errors = _row_sum(kind, epsilon, offset, xs, moved, valid, length)
                        partials[0, sample, part, shift] += errors
