"""`ops.shift_search` on a GPU: a piece of `x` stays in registers while all shifts are scored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops.error_sums import MeanError
from srforge.ops.gpu import terms
from srforge.ops.gpu.launch import ceil_div, launch
from srforge.ops.gpu.means import Block, as_weight, store_mean
from srforge.ops.layout import mask_strides

_BLOCK = tl.constexpr(256)


def means(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    samples, channels, height, width = x.shape
    side = 2 * border + 1
    programs = ceil_div(channels * height * width, _BLOCK.value)
    partials = x.new_empty((3, samples * side * side, programs), dtype=torch.float32)
    offset_strides = (0, 0) if offsets is None else offsets.expand(-1, side * side).stride()
    strides = x.stride(), y.stride(), mask_strides(mask), offset_strides
    scalars = (strides, channels, height, width, programs, side, error.kind, error.epsilon)
    launch(_shifted_sums, samples * programs, (x, y, mask, offsets, partials), scalars, warps=1)
    errors, differences, counts = x.new_empty((3, samples, side * side), dtype=torch.float32)
    launch(_means, errors.numel(), (partials, errors, differences, counts), (programs,), warps=1)
    return errors, differences, counts


@triton.jit(do_not_specialize=["programs"])
def _means(
    partials: Block, errors: Block, differences: Block, counts: Block, programs: Block
) -> None:
    row, group = tl.num_programs(0).to(tl.int64) * programs, tl.program_id(0).to(tl.int64)
    store_mean(partials, 2 * row, group, programs, errors, counts)
    store_mean(partials + row, row, group, programs, differences, None)


@triton.jit
def _at(strides: Block, sample: Block, channel: Block, row: Block, column: Block) -> Block:
    return sample * strides[0] + channel * strides[1] + row * strides[2] + column * strides[3]


@triton.jit(do_not_specialize=["channels", "height", "width", "programs"])
def _shifted_sums(
    x: Block,
    y: Block,
    mask: Block,
    offsets: Block,
    partials: Block,
    strides: Block,
    channels: Block,
    height: Block,
    width: Block,
    programs: Block,
    side: tl.constexpr,
    kind: tl.constexpr,
    epsilon: Block,
) -> None:
    sample = (tl.program_id(0) // programs).to(tl.int64)
    part = (tl.program_id(0) % programs).to(tl.int64)
    index = part * _BLOCK + tl.arange(0, _BLOCK)
    inside = index // width // height < channels
    index = tl.where(inside, index, 0)
    channel, row, column = index // width // height, index // width % height, index % width
    xs = tl.load(x + _at(strides[0], sample, channel, row, column)).to(tl.float32)
    y += _at(strides[1], sample, channel, row, column)
    if mask is not None:
        mask += _at(strides[2], sample, channel, row, column)
    results = partials + sample * side * side * programs + part
    row_length = tl.num_programs(0).to(tl.int64) * side * side
    for top in range(side):
        for left in tl.static_range(side):
            shift = top * side + left
            difference = xs - tl.load(y + left * strides[1][3]).to(tl.float32)
            if offsets is not None:
                difference -= tl.load(offsets + sample * strides[3][0] + shift * strides[3][1])
            weight = tl.where(inside, 1.0, 0.0)
            if mask is not None:
                weight *= as_weight(tl.load(mask + left * strides[2][3]))
            difference = tl.where(weight > 0, difference, 0)
            result = results + shift * programs
            tl.store(result, tl.sum(weight * terms.error(kind, epsilon, difference)))
            tl.store(result + row_length, tl.sum(weight * difference))
            tl.store(result + 2 * row_length, tl.sum(weight))
        y += strides[1][2]
        if mask is not None:
            mask += strides[2][2]
