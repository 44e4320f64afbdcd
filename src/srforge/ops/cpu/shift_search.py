"""`ops.shift_search` on a CPU: all shifts are scored while a row is in the cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu.compiling import inline, kernel, subroutine
from srforge.ops.cpu.elementwise import error as error_of
from srforge.ops.cpu.rows import (
    ADDRESS,
    Image,
    address_of,
    buffer,
    fill,
    image_of,
    read_row,
    whole_vectors,
)
from srforge.ops.cpu.simd import LANES, Pointer, advance, full, load, load_within, total, where
from srforge.ops.cpu.threads import Workspace, launch, next_task, on_team, own_scratch
from srforge.ops.error_sums import ABSOLUTE, SIGNED, SQUARED, MeanError

_TASK_ROWS = 32
_THREAD_ELEMENTS = 1 << 14


def means(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    samples, _, height, width = y.shape
    side = 2 * border + 1
    partials = np.zeros((3, samples, -(-height // _TASK_ROWS), side * side))
    offset_values = np.zeros((samples, side * side))
    if offsets is not None:
        offset_values[:] = offsets.numpy()
    images = image_of(x), image_of(y), image_of(mask, is_mask=True)
    threaded = y.numel() >= _THREAD_ELEMENTS
    options = error.kind, error.epsilon, tuple(y.shape), side
    launch(_start, 3 * (width + LANES), threaded, *options, *images, offset_values, partials)
    sums = partials.sum(2)
    errors, counts, differences = sums
    sums[::2] /= np.where(counts > 0, counts, 1)
    return torch.from_numpy(errors), torch.from_numpy(differences), torch.from_numpy(counts)


@inline
def _row_sums(
    kind: int, epsilon: float, offset: float, x: Pointer, y: Pointer, mask: Pointer, length: int
) -> tuple[float, float]:
    """The weighted error and difference."""
    last = (length - 1) // LANES * LANES
    weight = load_within(mask, last, length)
    difference = load_within(x, last, length) - load_within(y, last, length)
    difference = where(weight > 0, difference - offset, 0)
    errors, differences = weight * error_of(kind, epsilon, difference), weight * difference
    for j in range(0, last, LANES):
        weight = load(mask, j)
        difference = load(x, j) - load(y, j)
        difference = where(weight > 0, difference if kind == SIGNED else difference - offset, 0)
        errors += weight * error_of(kind, epsilon, difference)
        differences += weight * difference
    return total(errors), total(differences)


@inline
def _weight(mask: Pointer, length: int) -> float:
    count = full(0)
    for j in range(0, length, LANES):
        count += load_within(mask, j, length)
    return total(count)


@subroutine
def _walk(
    workspace: Workspace,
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
    x_buffer = own_scratch(workspace)
    y_buffer, mask_buffer = buffer(x_buffer, 1, pitch), buffer(x_buffer, 2, pitch)
    weights = mask_buffer
    fill(weights, width, 1)
    while True:
        task = next_task(workspace)
        if task >= samples * tasks:
            return
        sample, part = divmod(task, tasks)
        for channel in range(channels):
            for row in range(part * _TASK_ROWS, min((part + 1) * _TASK_ROWS, height)):
                ys = read_row(y, address_of(y, sample, channel, row, 0), width, y_buffer)
                if mask[ADDRESS]:
                    weights = read_row(
                        mask, address_of(mask, sample, channel, row, 0), width, mask_buffer
                    )
                tops = range(max(row - height + side, 0), min(row + 1, side))
                for left in range(side):
                    count = _weight(advance(weights, left), length)
                    for top in tops:
                        partials[1, sample, part, top * side + left] += count
                for top in tops:
                    xs = read_row(x, address_of(x, sample, channel, row - top, 0), length, x_buffer)
                    for left in range(side):
                        shift = top * side + left
                        offset = offsets[sample, shift]
                        moved, valid = advance(ys, left), advance(weights, left)
                        given = epsilon, offset, xs, moved, valid, length
                        # A constant kind takes the choice out of the loop.
                        if kind == SIGNED:
                            sums = _row_sums(SIGNED, *given)
                        elif kind == SQUARED:
                            sums = _row_sums(SQUARED, *given)
                        elif kind == ABSOLUTE:
                            sums = _row_sums(ABSOLUTE, *given)
                        else:
                            sums = _row_sums(kind, *given)
                        partials[0, sample, part, shift] += sums[0]
                        partials[2, sample, part, shift] += sums[1]


_walk_on_team = on_team(_walk)


@kernel
def _start(team: int, workspace: Workspace, arguments: tuple[Any, ...]) -> None:
    _walk_on_team(team, workspace, arguments)
