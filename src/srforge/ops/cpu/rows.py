"""Rows of a tensor of any type and layout, as floats.

A kernel gets a tensor as an `Image`: its address, a code for its type and its four strides. So it
is compiled once, and never copies more than a row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu.launch import inline, subroutine
from srforge.ops.cpu.simd import Pointer, advance, pointer
from srforge.ops.layout import Strides, mask_strides

Image = tuple[int, int, int, int, int, int]
ADDRESS, TYPE, SAMPLE, CHANNEL, ROW, COLUMN = range(6)
ABSENT: Image = (0, 0, 0, 0, 0, 0)

_FLOAT32, _FLOAT16, _BFLOAT16, _UINT8, _UINT16, _INT16, _INT64, _NON_ZERO = range(8)
_TYPES = {
    torch.float32: _FLOAT32,
    torch.float16: _FLOAT16,
    torch.bfloat16: _BFLOAT16,
    torch.uint8: _UINT8,
    torch.bool: _NON_ZERO,
    torch.uint16: _UINT16,
    torch.int16: _INT16,
    torch.int64: _INT64,
}
_BYTES = (4, 2, 2, 1, 2, 2, 8, 1)


def readable(x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tensors, with those of a rare type converted. Keep them while their images are in use."""
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8, torch.float32):
        mask = mask.float() if mask.is_floating_point() else mask.bool()
    return x if x.dtype in _TYPES else x.float(), y if y.dtype in _TYPES else y.float(), mask


def image_of(tensor: Tensor | None, strides: Strides | None = None) -> Any:
    if tensor is None:
        return ABSENT
    return tensor.data_ptr(), _TYPES[tensor.dtype], *(strides or tensor.stride())


def mask_image_of(mask: Tensor | None, strides: Strides | None = None) -> Any:
    if mask is None:
        return ABSENT
    code = _FLOAT32 if mask.dtype == torch.float32 else _NON_ZERO
    return mask.data_ptr(), code, *(strides or mask_strides(mask))


@inline
def address_of(image: Image, sample: int, channel: int, row: int, column: int) -> int:
    index = sample * image[SAMPLE] + channel * image[CHANNEL] + row * image[ROW]
    return image[ADDRESS] + (index + column * image[COLUMN]) * _BYTES[image[TYPE]]


@inline
def read_row(
    image: Image, sample: int, channel: int, row: int, column: int, length: int, buffer: Pointer
) -> Pointer:
    """`length` floats of a row: in place if they lie side by side, else copied to `buffer`."""
    address = address_of(image, sample, channel, row, column)
    if image[TYPE] == _FLOAT32 and image[COLUMN] == 1:
        return pointer(address, np.float32)
    _convert(address, image[TYPE], image[COLUMN], length, buffer)
    return buffer


@inline
def write_row(
    image: Image, sample: int, channel: int, row: int, column: int, length: int, floats: Pointer
) -> None:
    """Copy floats into a row of a float32 image."""
    target, step = (
        pointer(address_of(image, sample, channel, row, column), np.float32),
        image[COLUMN],
    )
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
def buffer(scratch: Pointer, number: int, pitch: int) -> Pointer:
    """One of the equally long buffers into which scratch space is cut."""
    return advance(scratch, number * pitch)


def _converter(dtype: type, decode: Callable[[Any], Any]) -> Any:
    decode = inline(decode)

    @inline
    def convert(address: int, step: int, length: int, out: Pointer) -> None:
        source = pointer(address, dtype)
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

    return convert


def _decode_float16(bits: Any) -> Any:
    magnitude = np.int32(bits & 0x7FFF)
    exponent_shift = np.int32(0x70000000 if magnitude >= 0x7C00 else 0x38000000)
    normal = np.int32((magnitude << 13) + exponent_shift).view(np.float32)
    value = normal if magnitude >= 0x400 else np.float32(magnitude) * np.float32(2.0**-24)
    return -value if bits & 0x8000 else value


_from_float32 = _converter(np.float32, lambda value: value)
_from_float16 = _converter(np.uint16, _decode_float16)
_from_bfloat16 = _converter(np.uint16, lambda bits: np.uint32(bits << 16).view(np.float32))
_from_uint8 = _converter(np.uint8, lambda value: value)
_from_uint16 = _converter(np.uint16, lambda value: value)
_from_int16 = _converter(np.int16, lambda value: value)
_from_int64 = _converter(np.int64, lambda value: value)
_from_non_zero = _converter(np.uint8, lambda value: np.uint8(value != 0))


@subroutine
def _convert(address: int, code: int, step: int, length: int, out: Pointer) -> None:
    if code == _NON_ZERO:
        _from_non_zero(address, step, length, out)
    elif code == _FLOAT32:
        _from_float32(address, step, length, out)
    elif code == _UINT8:
        _from_uint8(address, step, length, out)
    elif code == _FLOAT16:
        _from_float16(address, step, length, out)
    elif code == _BFLOAT16:
        _from_bfloat16(address, step, length, out)
    elif code == _UINT16:
        _from_uint16(address, step, length, out)
    elif code == _INT16:
        _from_int16(address, step, length, out)
    else:
        _from_int64(address, step, length, out)
