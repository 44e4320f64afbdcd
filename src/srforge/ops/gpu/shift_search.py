"""`ops.shift_search` on a GPU: a piece of `x` stays in registers while all shifts are scored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops.error_sums import MeanError
from srforge.ops.gpu.elementwise import error as error_of
from srforge.ops.gpu.launch import ceil_div, launch
from srforge.ops.gpu.means import Block, as_weight, store_mean
from srforge.ops.layout import mask_strides

_BLOCK = tl.constexpr(256)


def means(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    samples, channels, height, width = x.shape
    side = 2 * border + 1
    programs = ceil_div(channels * height * width, _BLOCK.value)
    partials = x.new_empty((2, samples * side * side, programs), dtype=torch.float32)
    strides = x.stride(), y.stride(), mask_strides(mask)
    scalars = (strides, channels, height, width, side, programs, *error)
    launch(_shifted_sums, samples * programs, (x, y, mask, offsets, partials), scalars, warps=1)
    errors = x.new_empty((samples, side * side), dtype=torch.float32)
    counts = torch.empty_like(errors, dtype=torch.float64)
    launch(_means, errors.numel(), (partials, errors, counts), (programs,), warps=1)
    return errors, counts


@triton.jit(do_not_specialize=["programs"])
def _means(partials: Block, errors: Block, counts: Block, programs: Block) -> None:
    row_length = tl.num_programs(0).to(tl.int64) * programs
    store_mean(partials, row_length, tl.program_id(0).to(tl.int64), programs, errors, counts)


@triton.jit
def _at(strides: Block, sample: Block, channel: Block, row: Block, column: Block) -> Block:
    return sample * strides[0] + channel * strides[1] + row * strides[2] + column * strides[3]


@triton.jit(do_not_specialize=["channels", "height", "width", "side", "programs"])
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
    side: Block,
    programs: Block,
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
    for shift in range(side * side):
        top, left = shift // side, shift % side
        group = sample * side * side + shift
        difference = xs - tl.load(y + (top * strides[1][2] + left * strides[1][3])).to(tl.float32)
        if offsets is not None:
            difference -= tl.load(offsets + group)
        weight = inside.to(tl.float32)
        if mask is not None:
            weight *= as_weight(tl.load(mask + (top * strides[2][2] + left * strides[2][3])))
        errors = weight * error_of(kind, epsilon, tl.where(weight > 0, difference, 0))
        result = partials + group * programs + part
        tl.store(result, tl.sum(errors))
        tl.store(result + tl.num_programs(0).to(tl.int64) * side * side, tl.sum(weight))
