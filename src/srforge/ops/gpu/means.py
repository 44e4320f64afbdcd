"""What the kernels share: reading a mask, and the step from programs' sums to masked means."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops.gpu.launch import launch

Block = tl.tensor
_BLOCK = tl.constexpr(256)


def means_of(partials: Tensor, masked: bool) -> tuple[Tensor, Tensor | None]:
    """Finish `[(sum, count, ...), groups, programs]`, in a fixed order and so repeatably."""
    _, groups, programs = partials.shape
    means = partials.new_empty(groups, dtype=torch.float32)
    counts = partials.new_empty(groups) if masked else None
    launch(_finish, groups, (partials, means, counts), (groups, programs), warps=1)
    return means, counts


@triton.jit(do_not_specialize=["groups", "programs"])
def _finish(partials: Block, means: Block, counts: Block, groups: Block, programs: Block) -> None:
    group = tl.program_id(0).to(tl.int64)
    sums = tl.zeros([_BLOCK], tl.float64)
    weights = tl.zeros([_BLOCK], tl.float64)
    for start in range(0, programs, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        sums += tl.load(partials + group * programs + index, index < programs, 0)
        weights += tl.load(partials + (groups + group) * programs + index, index < programs, 0)
    count = tl.sum(weights)
    tl.store(means + group, (tl.sum(sums) / tl.where(count > 0, count, 1)).to(tl.float32))
    if counts is not None:
        tl.store(counts + group, count)


@triton.jit
def store_partial(partials: Block, row: tl.constexpr, value: Block) -> None:
    """Write one of this program's results."""
    tl.store(partials + row * tl.num_programs(0) + tl.program_id(0), value.to(tl.float64))


@triton.jit
def gradient_of_sum(
    upstream: Block, stride: Block, counts: Block, size: Block, group: Block
) -> Block:
    """The gradient of a sum, given that of its mean over its count, or else `size`, elements."""
    slope = tl.load(upstream + group * stride).to(tl.float64)
    if counts is None:
        slope /= size
    else:
        count = tl.load(counts + group)
        slope /= tl.where(count > 0, count, 1)
    return slope.to(tl.float32)


@triton.jit
def as_weight(mask_values: Block) -> Block:
    if mask_values.dtype.is_floating():
        weight = mask_values.to(tl.float32)
    else:
        weight = (mask_values != 0).to(tl.float32)
    return weight
