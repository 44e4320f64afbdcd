"""One pass over two images and a mask: sums of errors, losses or cells, or their gradient."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops.confusion import HARD_CELLS, SOFT_CELLS
from srforge.ops.error_sums import CHARBONNIER, Windows
from srforge.ops.gpu import terms
from srforge.ops.gpu.launch import ceil_div, launch
from srforge.ops.gpu.means import (
    Block,
    add_up,
    arrival_counters,
    arrives_last,
    as_weight,
    gradient_of_sum,
    store_mean,
    store_partial,
)
from srforge.ops.layout import NO_STRIDES, Strides, longest_rows, mask_strides

_LAST_ERROR = tl.constexpr(CHARBONNIER)
_HARD_CELLS, _SOFT_CELLS = tl.constexpr(HARD_CELLS), tl.constexpr(SOFT_CELLS)
_BLOCK = tl.constexpr(1024)
_ENOUGH_PROGRAMS = 4096
_NO_WINDOWS = (None, None), None


def sums(
    kind: int,
    numbers: tuple[float, ...],
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    values: Tensor,
    counts: Tensor | None,
    windows: Windows | None = None,
    decibels_below: float | None = None,
) -> Tensor:
    """Write the means or the cells, and the counts. Return the programs' own results.

    Their rows are the sum, the count and one or two extremes; or four cells and two extremes.
    """
    samples, rows = x.shape[0], 3 if kind <= CHARBONNIER else 6 if kind <= SOFT_CELLS else 4
    programs, scalars = _plan(x.shape, x.stride(), y.stride(), mask_strides(mask), NO_STRIDES)
    partials = x.new_empty((rows, samples * programs), dtype=torch.float64)
    moving, moves = _NO_WINDOWS if windows is None else _moves(windows, y, mask)
    tensors = x, y, mask, *moving, partials, arrival_counters(x, samples), values, counts
    launch(_sums, samples * programs, tensors, (*scalars, moves, kind, numbers, decibels_below))
    return partials


def gradient(
    kind: int,
    numbers: tuple[float, ...],
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    windows: Windows | None = None,
    lift: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of `x`, given that of the means or of the cells. `lift` is shared out evenly."""
    out = torch.empty_like(x, dtype=torch.float32) if out is None else out
    programs, scalars = _plan(x.shape, x.stride(), y.stride(), mask_strides(mask), out.stride())
    strides = upstream.stride(-1), upstream.stride(0)
    moving, moves = _NO_WINDOWS if windows is None else _moves(windows, y, mask)
    tensors = x, y, mask, *moving, out, count, upstream, lift
    launch(_gradient, x.shape[0] * programs, tensors, (*scalars, moves, kind, numbers, *strides))
    return out


def _moves(windows: Windows, y: Tensor, mask: Tensor | None) -> tuple[Any, Any]:
    return (windows.shift, windows.offset), (windows.side, *y.stride()[2:], *mask_strides(mask)[2:])


@functools.lru_cache(maxsize=256)
def _plan(shape: tuple[int, ...], *given: Strides) -> tuple[int, tuple[object, ...]]:
    """The programs for each sample, and the arguments that tell them where to walk."""
    shape, strides = longest_rows(shape, *given)
    samples, channels, height, width = shape
    blocks = ceil_div(height * width, _BLOCK.value)
    rounds = min(ceil_div(samples * blocks, _ENOUGH_PROGRAMS), 256)
    programs = ceil_div(blocks, rounds)
    return programs, (strides, channels, height * width, width, programs, rounds, height == 1)


@triton.jit
def _move(shifts: Block, sample: Block, side: Block, down: Block, right: Block) -> Block:
    shift = tl.load(shifts + sample)
    return shift // side * down + shift % side * right


@triton.jit
def _offsets(
    strides: Block, sample: Block, channel: Block, index: Block, width: Block, flat: tl.constexpr
) -> Block:
    if flat:
        within = index * strides[3]
    else:
        within = index // width * strides[2] + index % width * strides[3]
    return sample * strides[0] + channel * strides[1] + within


@triton.jit
def _read(
    x: Block,
    y: Block,
    mask: Block,
    strides: Block,
    sample: Block,
    channel: Block,
    index: Block,
    length: Block,
    width: Block,
    flat: tl.constexpr,
) -> tl.tuple:
    """`x`, `y` and the weight, all 0 under a zero mask and past the end."""
    inside = index < length
    channel = tl.cast(channel, tl.int64)
    xs = tl.load(x + _offsets(strides[0], sample, channel, index, width, flat), inside, 0)
    ys = tl.load(y + _offsets(strides[1], sample, channel, index, width, flat), inside, 0)
    if mask is None:
        weight = inside.to(tl.float32)
    else:
        at = _offsets(strides[2], sample, channel, index, width, flat)
        weight = as_weight(tl.load(mask + at, inside, 0))
    valid = weight > 0
    return tl.where(valid, xs.to(tl.float32), 0), tl.where(valid, ys.to(tl.float32), 0), weight


@triton.jit
def _difference(xs: Block, ys: Block, offsets: Block, sample: Block) -> Block:
    if offsets is not None:
        xs -= tl.load(offsets + sample)
    return xs - ys


@triton.jit
def _excess(largest: Block, values: Block) -> Block:
    """How far any value has reached beyond [0, 1]."""
    excess = tl.maximum(values - 1, -values)
    return tl.where(excess > largest, excess, largest)


@triton.jit
def _step(values: Block, threshold: Block) -> Block:
    """0 or 1, and NaN for NaN."""
    return tl.where(values >= threshold, 1.0, tl.where(values < threshold, 0.0, values))


@triton.jit(do_not_specialize=["channels", "programs", "rounds"])
def _sums(
    x: Block,
    y: Block,
    mask: Block,
    shifts: Block,
    offsets: Block,
    partials: Block,
    counters: Block,
    values: Block,
    counts: Block,
    strides: Block,
    channels: Block,
    length: Block,
    width: Block,
    programs: Block,
    rounds: Block,
    flat: tl.constexpr,
    moves: Block,
    kind: tl.constexpr,
    numbers: Block,
    decibels_below: Block,
) -> None:
    sample = (tl.program_id(0) // programs).to(tl.int64)
    first = (tl.program_id(0) % programs).to(tl.int64) * rounds
    if shifts is not None:
        y += _move(shifts, sample, moves[0], moves[1], moves[2])
        if mask is not None:
            mask += _move(shifts, sample, moves[0], moves[3], moves[4])
    zeros = tl.zeros([_BLOCK], tl.float32)
    errors, count, high, low = zeros, zeros, zeros, zeros
    tp, fp, fn, tn = zeros, zeros, zeros, zeros
    for block in range(rounds):
        index = (first + block) * _BLOCK + tl.arange(0, _BLOCK)
        for channel in range(channels):
            xs, ys, weight = _read(x, y, mask, strides, sample, channel, index, length, width, flat)
            if kind <= _LAST_ERROR:
                difference = _difference(xs, ys, offsets, sample)
                errors += weight * terms.error(kind, numbers[0], difference)
                count += weight
                high = tl.where(ys > high, ys, high)
            elif kind > _SOFT_CELLS:
                errors += weight * terms.loss(kind, numbers, xs, ys)
                count += weight
                high, low = _excess(high, xs), _excess(low, ys)
            else:
                high, low = tl.where(xs > high, xs, high), tl.where(xs < low, xs, low)
                if kind == _HARD_CELLS:
                    xs = _step(xs, numbers[0])
                positive = weight * _step(ys, 0.5)
                tp += xs * positive
                fp += xs * (weight - positive)
                fn += (1 - xs) * positive
                tn += (1 - xs) * (weight - positive)
    if kind <= _LAST_ERROR or kind > _SOFT_CELLS:
        store_partial(partials, 0, tl.sum(errors))
        store_partial(partials, 1, tl.sum(count.to(tl.float64)))
        if kind > _SOFT_CELLS:
            store_partial(partials, 2, -tl.max(high))
            store_partial(partials, 3, -tl.max(low))
        else:
            store_partial(partials, 2, tl.max(high))
        if arrives_last(counters, sample, programs):
            row = tl.num_programs(0)
            store_mean(partials, row, sample, programs, values, counts, decibels_below)
    else:
        store_partial(partials, 0, tl.sum(tp.to(tl.float64)))
        store_partial(partials, 1, tl.sum(fp.to(tl.float64)))
        store_partial(partials, 2, tl.sum(fn.to(tl.float64)))
        store_partial(partials, 3, tl.sum(tn.to(tl.float64)))
        store_partial(partials, 4, tl.max(high))
        store_partial(partials, 5, tl.min(low))
        if arrives_last(counters, sample, programs):
            total = tl.zeros([], tl.float64)
            for cell in tl.static_range(4):
                value = add_up(partials + cell * tl.num_programs(0) + sample * programs, programs)
                tl.store(values + 4 * sample + cell, value)
                total += value
            if counts is not None:
                tl.store(counts + sample, tl.where(total >= 0, total, 1))  # NaN is not empty.


@triton.jit(do_not_specialize=["channels", "programs", "rounds", "cell_stride", "sample_stride"])
def _gradient(
    x: Block,
    y: Block,
    mask: Block,
    shifts: Block,
    offsets: Block,
    out: Block,
    counts: Block,
    upstream: Block,
    lifts: Block,
    strides: Block,
    channels: Block,
    length: Block,
    width: Block,
    programs: Block,
    rounds: Block,
    flat: tl.constexpr,
    moves: Block,
    kind: tl.constexpr,
    numbers: Block,
    cell_stride: Block,
    sample_stride: Block,
) -> None:
    sample = (tl.program_id(0) // programs).to(tl.int64)
    first = (tl.program_id(0) % programs).to(tl.int64) * rounds
    if shifts is not None:
        y += _move(shifts, sample, moves[0], moves[1], moves[2])
        if mask is not None:
            mask += _move(shifts, sample, moves[0], moves[3], moves[4])
    if kind <= _LAST_ERROR or kind > _SOFT_CELLS:
        size = channels.to(tl.int64) * length
        scale = gradient_of_sum(upstream, sample_stride, counts, size, sample)
        if lifts is not None:
            lift = gradient_of_sum(lifts, 1, counts, size, sample)
    else:
        cells = upstream + sample * sample_stride
        if_true = (tl.load(cells) - tl.load(cells + 2 * cell_stride)).to(tl.float32)
        if_false = (tl.load(cells + cell_stride) - tl.load(cells + 3 * cell_stride)).to(tl.float32)
    for block in range(rounds):
        index = (first + block) * _BLOCK + tl.arange(0, _BLOCK)
        for channel in range(channels):
            xs, ys, weight = _read(x, y, mask, strides, sample, channel, index, length, width, flat)
            if kind <= _LAST_ERROR:
                difference = _difference(xs, ys, offsets, sample)
                slope = scale * terms.error_slope(kind, numbers[0], difference)
                if lifts is not None:
                    slope += lift
            elif kind > _SOFT_CELLS:
                slope = scale * terms.loss_slope(kind, numbers, xs, ys)
            else:
                slope = tl.where(ys >= 0.5, if_true, if_false)
            at = _offsets(strides[3], sample, tl.cast(channel, tl.int64), index, width, flat)
            tl.store(out + at, tl.where(weight > 0, weight * slope, 0), index < length)
