"""One pass over two images and a mask: sums of errors or of confusion cells, or their gradient."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops import error_sums
from srforge.ops.confusion import HARD_CELLS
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

_SIGNED = tl.constexpr(error_sums.SIGNED)
_ABSOLUTE = tl.constexpr(error_sums.ABSOLUTE)
_SQUARED = tl.constexpr(error_sums.SQUARED)
_CHARBONNIER = tl.constexpr(error_sums.CHARBONNIER)
_HARD_CELLS = tl.constexpr(HARD_CELLS)
_BLOCK = tl.constexpr(1024)
_ENOUGH_PROGRAMS = 4096


def sums(
    kind: int,
    option: float,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    values: Tensor,
    counts: Tensor | None,
) -> Tensor:
    """Write the mean errors or the cells, and the counts. Return the extremes."""
    samples, is_error = x.shape[0], kind <= error_sums.CHARBONNIER
    programs, scalars = _plan(x.shape, x.stride(), y.stride(), mask_strides(mask), NO_STRIDES)
    partials = x.new_empty((3 if is_error else 6, samples * programs), dtype=torch.float64)
    tensors = x, y, mask, partials, arrival_counters(x, samples), values, counts
    launch(_sums, samples * programs, tensors, (*scalars, kind, option))
    return partials[2] if is_error else partials[4:]


def gradient(
    kind: int,
    option: float,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
) -> Tensor:
    """The gradient of `x`, given that of the mean errors or of the cells."""
    result = torch.empty_like(x, dtype=torch.float32)
    programs, scalars = _plan(x.shape, x.stride(), y.stride(), mask_strides(mask), result.stride())
    strides = upstream.stride(0), upstream.stride(-1)
    tensors = x, y, mask, result, count, upstream
    launch(_gradient, x.shape[0] * programs, tensors, (*scalars, kind, option, *strides))
    return result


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
def error(kind: tl.constexpr, epsilon: Block, difference: Block) -> Block:
    if kind == _SIGNED:
        result = difference
    elif kind == _ABSOLUTE:
        result = tl.abs(difference)
    elif kind == _SQUARED:
        result = difference * difference
    else:
        result = tl.sqrt_rn(difference * difference + epsilon * epsilon)
    return result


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
def _step(values: Block, threshold: Block) -> Block:
    """0 or 1, and NaN for NaN."""
    return tl.where(values >= threshold, 1.0, tl.where(values < threshold, 0.0, values))


@triton.jit(do_not_specialize=["channels", "programs", "rounds"])
def _sums(
    x: Block,
    y: Block,
    mask: Block,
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
    kind: tl.constexpr,
    option: Block,
) -> None:
    sample = (tl.program_id(0) // programs).to(tl.int64)
    first = (tl.program_id(0) % programs).to(tl.int64) * rounds
    zeros = tl.zeros([_BLOCK], tl.float32)
    errors, count, tp, fp, fn, tn, high, low = (
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
    )
    for block in range(rounds):
        index = (first + block) * _BLOCK + tl.arange(0, _BLOCK)
        for channel in range(channels):
            xs, ys, weight = _read(x, y, mask, strides, sample, channel, index, length, width, flat)
            if kind <= _CHARBONNIER:
                errors += weight * error(kind, option, xs - ys)
                count += weight
                high = tl.where(ys > high, ys, high)
            else:
                high, low = tl.where(xs > high, xs, high), tl.where(xs < low, xs, low)
                if kind == _HARD_CELLS:
                    xs = _step(xs, option)
                positive = weight * _step(ys, 0.5)
                tp += xs * positive
                fp += xs * (weight - positive)
                fn += (1 - xs) * positive
                tn += (1 - xs) * (weight - positive)
    if kind <= _CHARBONNIER:
        store_partial(partials, 0, tl.sum(errors))
        store_partial(partials, 1, tl.sum(count.to(tl.float64)))
        store_partial(partials, 2, tl.max(high))
        if arrives_last(counters, sample, programs):
            store_mean(partials, tl.num_programs(0), sample, programs, values, counts)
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
                tl.store(values + cell * (tl.num_programs(0) // programs) + sample, value)
                total += value
            if counts is not None:
                tl.store(counts + sample, tl.where(total >= 0, total, 1))  # NaN is not empty.


@triton.jit(do_not_specialize=["channels", "programs", "rounds", "cell_stride", "sample_stride"])
def _gradient(
    x: Block,
    y: Block,
    mask: Block,
    out: Block,
    counts: Block,
    upstream: Block,
    strides: Block,
    channels: Block,
    length: Block,
    width: Block,
    programs: Block,
    rounds: Block,
    flat: tl.constexpr,
    kind: tl.constexpr,
    option: Block,
    cell_stride: Block,
    sample_stride: Block,
) -> None:
    sample = (tl.program_id(0) // programs).to(tl.int64)
    first = (tl.program_id(0) % programs).to(tl.int64) * rounds
    if kind <= _CHARBONNIER:
        size = channels.to(tl.int64) * length
        scale = gradient_of_sum(upstream, sample_stride, counts, size, sample)
    else:
        cells = upstream + sample * sample_stride
        if_true = (tl.load(cells) - tl.load(cells + 2 * cell_stride)).to(tl.float32)
        if_false = (tl.load(cells + cell_stride) - tl.load(cells + 3 * cell_stride)).to(tl.float32)
    for block in range(rounds):
        index = (first + block) * _BLOCK + tl.arange(0, _BLOCK)
        for channel in range(channels):
            xs, ys, weight = _read(x, y, mask, strides, sample, channel, index, length, width, flat)
            difference = xs - ys
            if kind == _SIGNED:
                slope = scale
            elif kind == _ABSOLUTE:
                sign = tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, difference))
                slope = scale * sign
            elif kind == _SQUARED:
                slope = 2 * scale * difference
            elif kind == _CHARBONNIER:
                slope = scale * difference / error(kind, option, difference)
            else:
                slope = tl.where(ys >= 0.5, if_true, if_false)
            at = _offsets(strides[3], sample, tl.cast(channel, tl.int64), index, width, flat)
            tl.store(out + at, tl.where(weight > 0, weight * slope, 0), index < length)
