"""Separable filters for a thread that walks down a few neighbouring columns.

A thread's columns are the items of a tuple, so that each is a register of its own: a horizontal
filter needs no exchange between threads, and a vertical one is a pipeline of partial sums.
"""

import functools
from typing import TypeAlias

import torch
import triton
import triton.language as tl

from srforge.ops.gpu.means import Block
from srforge.ops.ssim import gaussian_taps

Columns: TypeAlias = tl.tuple  # noqa: UP040 (Triton refuses a `type` statement)
_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)


@functools.cache
def half_taps(size: int) -> tuple[tuple[float, float], ...]:
    """The horizontal and vertical taps of the Gaussian, up to its middle, as `blur` takes them.

    They are scaled so that the middle horizontal one is 1, which saves a multiplication.
    """
    taps = gaussian_taps(size)[: size // 2 + 1]
    return tuple((tap / taps[-1], tap * taps[-1]) for tap in taps)


@triton.jit
def prefetch(pointer: Block) -> None:
    """Start to bring an address into the cache. It need not be valid."""
    if _HAS_PTX:
        code: tl.constexpr = "prefetch.global.L1 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [pointer.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def _load(pointer: Block, inside: Block) -> Block:
    return tl.load(pointer) if inside is None else tl.load(pointer, inside, 0)


@triton.jit
def load_columns(
    pointer: Block, step: Block, count: tl.constexpr, paired: tl.constexpr, inside: Columns
) -> Columns:
    """`count` neighbours, as stored. `paired` floats are aligned, and read two at a time."""
    values = ()
    for k in tl.static_range(0, count, 2 if paired else 1):
        wanted = None if inside is None else inside[k]
        if paired:
            pair = _load((pointer + k).to(tl.pointer_type(tl.int64)), wanted)
            first = pair.to(tl.int32).to(tl.float32, bitcast=True)
            values += (first, (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True))
        else:
            values += (_load(pointer + k * step, wanted),)
    return values


@triton.jit
def store_columns(
    pointer: Block, step: Block, values: Columns, paired: tl.constexpr, inside: Columns
) -> None:
    for k in tl.static_range(0, len(values), 2 if paired else 1):
        if paired:
            first = values[k].to(tl.uint32, bitcast=True).to(tl.uint64)
            pair = first | (values[k + 1].to(tl.uint32, bitcast=True).to(tl.uint64) << 32)
            tl.store((pointer + k).to(tl.pointer_type(tl.uint64)), pair, inside[k])
        else:
            tl.store(pointer + k * step, values[k], inside[k])


@triton.jit
def repeated(value: Block, count: tl.constexpr) -> Columns:
    values = ()
    for _ in tl.static_range(count):
        values += (value,)
    return values


@triton.jit
def blur(row: Columns, pipelines: Columns, taps: Block) -> tl.tuple:
    """Take in a row. Return the Gaussian of each window that it completes, and the pipelines."""
    middle: tl.constexpr = len(taps) - 1
    results, advanced = (), ()
    for column in tl.static_range(len(pipelines)):
        across = row[column + middle]
        for k in tl.static_range(middle):
            across += row[column + k] * taps[k][0]
            across += row[column + 2 * middle - k] * taps[k][0]
        results += (pipelines[column][0] + across * taps[0][1],)
        stages = ()
        for k in tl.static_range(1, 2 * middle):
            stages += (pipelines[column][k] + across * taps[min(k, 2 * middle - k)][1],)
        advanced += (stages + (across * taps[0][1],),)  # noqa: RUF005 - Triton cannot unpack.
    return results, advanced


@triton.jit
def erode_weights(row: Columns, pipelines: Columns, size: tl.constexpr) -> tl.tuple:
    """As `blur`, with the minimum of each window."""
    results, advanced = (), ()
    for column in tl.static_range(len(pipelines)):
        across = _smallest(row, column, len(pipelines), size)
        results += (tl.minimum(pipelines[column][0], across),)
        stages = ()
        for k in tl.static_range(1, size - 1):
            stages += (tl.minimum(pipelines[column][k], across),)
        advanced += (stages + (across,),)  # noqa: RUF005
    return results, advanced


@triton.jit
def erode_flags(row: Columns, runs: Columns, size: tl.constexpr) -> tl.tuple:
    """The same for a mask of zero and non-zero, which needs only a count of valid rows."""
    results, advanced = (), ()
    for column in tl.static_range(len(runs)):
        run = tl.where(_smallest(row, column, len(runs), size) != 0, runs[column] + 1, 0)
        results += ((run >= size).to(tl.float32),)
        advanced += (run,)
    return results, advanced


@triton.jit
def _smallest(
    row: Columns, column: tl.constexpr, columns: tl.constexpr, size: tl.constexpr
) -> Block:
    # What all the thread's windows share comes first, so that the compiler computes it once.
    result = row[columns - 1]
    for k in tl.static_range(columns, size):
        result = tl.minimum(result, row[k])
    for k in tl.static_range(column, column + size):
        if k < columns - 1 or k >= size:
            result = tl.minimum(result, row[k])
    return result
