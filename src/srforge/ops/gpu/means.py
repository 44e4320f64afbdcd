"""What the kernels share: reading a mask, and the step from programs' sums to masked means.

Every program writes its own partial results. The last of a group to arrive adds them up in a
fixed order, so one launch gives a repeatable result.
"""

import functools
import math
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops.error_sums import MOST_DECIBELS
from srforge.torch_internals import current_stream

Block: TypeAlias = tl.tensor  # noqa: UP040 (Triton refuses a `type` statement)
_BLOCK = tl.constexpr(256)
_DECIBELS_PER_NEPER = tl.constexpr(-10 / math.log(10))
_MOST_DECIBELS = tl.constexpr(MOST_DECIBELS)
_USUAL_GROUPS = 4096


def arrival_counters(like: Tensor, groups: int) -> Tensor:
    """A zero for each group. Kernels leave them at zero, so a stream can use the same again."""
    if groups > _USUAL_GROUPS or like.is_cpu or torch.cuda.is_current_stream_capturing():
        return like.new_zeros(groups, dtype=torch.int32)
    return _counters(like.get_device(), current_stream(like.get_device()))


@functools.cache
def _counters(device: int, stream: int) -> Tensor:
    return torch.zeros(_USUAL_GROUPS, dtype=torch.int32, device=torch.device("cuda", device))


def empty_means(like: Tensor, groups: int, masked: bool) -> tuple[Tensor, Tensor | None]:
    counts = like.new_empty(groups, dtype=torch.float64) if masked else None
    return like.new_empty(groups, dtype=torch.float32), counts


@triton.jit
def store_partial(partials: Block, row: tl.constexpr, value: Block) -> None:
    """Write one of this program's results."""
    tl.store(partials + row * tl.num_programs(0) + tl.program_id(0), value.to(tl.float64))


@triton.jit
def arrives_last(counters: Block, group: Block, programs: Block) -> Block:
    tl.debug_barrier()
    last = tl.atomic_add(counters + group, 1, sem="acq_rel") == programs - 1
    tl.store(counters + group, 0, last)
    return last


@triton.jit
def add_up(partials: Block, programs: Block) -> Block:
    sums = tl.zeros([_BLOCK], tl.float64)
    for start in range(0, programs, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        # Past this processor's cache, which does not see what the others wrote.
        sums += tl.load(partials + index, index < programs, 0, cache_modifier=".cg")
    return tl.sum(sums)


@triton.jit
def store_mean(
    partials: Block,
    row_length: Block,
    group: Block,
    programs: Block,
    means: Block,
    counts: Block,
    decibels_below: Block = None,
) -> None:
    """Finish one group of `[(sum, count, ...), groups, programs]`."""
    total = add_up(partials + group * programs, programs)
    count = add_up(partials + row_length + group * programs, programs)
    mean = total / tl.where(count > 0, count, 1)
    if decibels_below is not None:
        mean = tl.log(mean / decibels_below / decibels_below) * _DECIBELS_PER_NEPER
        mean = tl.where(count > 0, tl.where(mean > _MOST_DECIBELS, _MOST_DECIBELS, mean), 0)
    tl.store(means + group, mean.to(tl.float32))
    if counts is not None:
        tl.store(counts + group, count)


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
        weight = tl.where(mask_values != 0, 1.0, 0.0)
    return weight
