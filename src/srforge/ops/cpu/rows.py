"""Rows of a tensor of any type and layout, as floats.

A kernel gets a tensor as an `Image`: its address, its strides, and the address of a
function that converts its type. So it is compiled once, and never copies more than a row.
"""

import functools
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable
from torch import Tensor

from srforge.ops.cpu.compiling import callback, inline
from srforge.ops.cpu.simd import LANES, Pointer, advance, intrinsic, pointer, prefetch
from srforge.ops.layout import NO_STRIDES, Strides, mask_strides

Image = tuple[int, int, int, int, int, int, int]
ADDRESS, CONVERTER, BYTES, SAMPLE, CHANNEL, ROW, COLUMN = range(7)
Addresses = tuple[int, int, int, int]
"""Of `x`, `y`, the mask and the gradient; 0 for one that is absent."""
Described = tuple[Any, ...]
"""The types of those four, None for one that is absent, and then their strides."""
_ABSENT: tuple[int, torch.dtype | None, Strides] = 0, None, NO_STRIDES


def describe(
    x: Tensor, y: Tensor, mask: Tensor | None, out: Tensor | None = None
) -> tuple[Addresses, Described]:
    mask_at, mask_type, mask_steps = out_at, out_type, out_steps = _ABSENT
    if mask is not None:
        mask_at, mask_type, mask_steps = mask.data_ptr(), mask.dtype, mask_strides(mask)
    if out is not None:
        out_at, out_type, out_steps = out.data_ptr(), out.dtype, out.stride()
    described = x.dtype, y.dtype, mask_type, out_type, x.stride(), y.stride(), mask_steps, out_steps
    return (x.data_ptr(), y.data_ptr(), mask_at, out_at), described


def layouts_of(described: Described, in_place: torch.dtype = torch.float32) -> np.ndarray:
    """All of the four images but their addresses. An array is quicker to hand to a kernel."""
    layouts = np.zeros((4, 6), np.int64)
    for index, (dtype, steps) in enumerate(zip(described[:4], described[4:], strict=True)):
        if dtype is not None:
            as_it_is = dtype is in_place and steps[3] == 1
            converter = 0 if as_it_is else _converter(dtype, is_mask=index == 2)
            layouts[index] = converter, dtype.itemsize, *steps
    return layouts


@inline
def image_at(addresses: Addresses, layouts: np.ndarray, index: int) -> Image:
    converter, size, sample, channel, row, column = layouts[index]
    return addresses[index], converter, size, sample, channel, row, column


@inline
def address_of(image: Image, sample: int, channel: int, row: int, column: int) -> int:
    index = sample * image[SAMPLE] + channel * image[CHANNEL] + row * image[ROW]
    return image[ADDRESS] + (index + column * image[COLUMN]) * image[BYTES]


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the `callback` at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)
        return context.get_dummy_value()

    return types.none(types.intp, arguments), generate


@inline
def read_row(image: Image, address: int, length: int, buffer: Pointer) -> Pointer:
    """`length` floats of a row: in place if they lie side by side, else copied to `buffer`."""
    if not image[CONVERTER]:
        return pointer(address, np.float32)
    call(image[CONVERTER], (address, image[COLUMN], length, buffer))
    return buffer


@inline
def prefetch_row(image: Image, address: int, length: int) -> None:
    """Start to bring a row into the cache. It need not exist."""
    for offset in range(
        0, length * image[COLUMN] * image[BYTES], max(64, image[COLUMN] * image[BYTES])
    ):
        prefetch(pointer(address + offset, np.uint8))


@inline
def write_row(image: Image, address: int, length: int, floats: Pointer) -> None:
    """Copy floats into a row of a float32 image."""
    target, step = pointer(address, np.float32), image[COLUMN]
    if step == 1:
        for j in range(length):
            target[j] = floats[j]
    else:
        for j in range(length):
            target[j * step] = floats[j]


@inline
def fill(floats: Pointer, length: int, value: float) -> None:
    for j in range(length):
        floats[j] = value


@inline
def whole_vectors(length: int) -> int:
    return (length + LANES - 1) // LANES * LANES


@inline
def buffer(scratch: Pointer, number: int, pitch: int) -> Pointer:
    """One of the equally long buffers into which scratch space is cut."""
    return advance(scratch, number * pitch)


@register_jitable
def _number(value: Any) -> Any:
    return value


@register_jitable
def _non_zero(value: Any) -> Any:
    return np.float32(1) if value else np.float32(0)


@register_jitable
def _bfloat16(value: Any) -> Any:
    return np.uint32(value << 16).view(np.float32)


@register_jitable
def _float16(value: Any) -> Any:
    magnitude = np.int32(value & 0x7FFF)
    exponent_shift = np.int32(0x70000000 if magnitude >= 0x7C00 else 0x38000000)
    normal = np.int32((magnitude << 13) + exponent_shift).view(np.float32)
    size = normal if magnitude >= 0x400 else np.float32(magnitude) * np.float32(2.0**-24)
    return -size if value & 0x8000 else size


@functools.cache
def _converter(dtype: torch.dtype, is_mask: bool) -> int:
    if dtype in (torch.float16, torch.bfloat16):
        stored, decode = "uint16", _float16 if dtype == torch.float16 else _bfloat16
    elif dtype == torch.bool:
        stored, decode = "uint8", _non_zero
    else:
        stored = str(dtype).removeprefix("torch.")
        decode = _non_zero if is_mask and not dtype.is_floating_point else _number

    def convert(source: Pointer, step: int, length: int, out: Pointer) -> None:
        # The same loop three times: with a constant step, LLVM turns it into vector code.
        if step == 1:
            for j in range(length):
                out[j] = decode(source[j])
        elif step == 3:
            for j in range(length):
                out[j] = decode(source[3 * j])
        else:
            for j in range(length):
                out[j] = decode(source[step * j])

    source, floats = types.CPointer(getattr(types, stored)), types.CPointer(types.float32)
    convert.__qualname__ += f"_{stored}"
    return callback(convert, types.void(source, types.intp, types.intp, floats))
