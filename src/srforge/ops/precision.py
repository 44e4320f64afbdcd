"""The number formats in which scores are computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from srforge.errors import BadTypeError
from srforge.torch_internals import get_fp32_precision, set_cudnn_allow_tf32, set_fp32_precision

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
"""The type to which autocast narrows a model's layers."""

_WIDE_INTEGERS = {torch.int32, torch.int64, torch.uint32, torch.uint64}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
# A flag that is "none" inherits from the "all" before it.
_TF32_FLAGS = (("generic", "all"), ("cuda", "all"), ("cuda", "conv"), ("cuda", "rnn"))


def exact_dtype(tensor: Tensor) -> torch.dtype:
    """The type for counts and long sums: float64, except on Apple GPUs, which lack it."""
    return torch.float32 if tensor.is_mps else torch.float64


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """float32, or float64 where float32 would lose digits that the inputs hold."""
    dtypes = {tensor.dtype for tensor in tensors}
    if dtypes & _COMPLEX:
        raise BadTypeError(
            "Complex values cannot be scored as they are. Pass torch.view_as_real(tensor) or "
            "tensor.abs(), or write a metric whose pointwise returns (x - y).abs()."
        )
    if torch.float64 in dtypes or dtypes <= _WIDE_INTEGERS:
        return exact_dtype(tensors[0])
    return torch.float32


def promote(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors in their common working type."""
    dtype = working_dtype(*tensors)
    return tuple(tensor.to(dtype) for tensor in tensors)


def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient in the numerator's type. A number over 0 is 0, with a zero gradient."""
    quotient = numerator / torch.where(denominator == 0, torch.inf, denominator)
    return quotient if quotient.dtype is numerator.dtype else quotient.to(numerator.dtype)


@contextmanager
def full_precision(wanted: bool) -> Iterator[None]:
    """Keep cuDNN from TF32, whose ten bits would show in a reported score.

    Reading `cudnn.allow_tf32`, as `cudnn.flags` does, raises unless it agrees with the newer
    `fp32_precision` of convolutions and of RNNs. So all of them are set.
    """
    if not wanted or torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        yield
        return
    read, write = get_fp32_precision, set_fp32_precision
    effective, own = {flag: read(*flag) for flag in _TF32_FLAGS}, {}
    for flag in _TF32_FLAGS:
        own[flag] = read(*flag)
        write(*flag, "none")
    set_cudnn_allow_tf32(False)
    write("cuda", "all", "ieee")
    try:
        yield
    finally:
        set_cudnn_allow_tf32(effective["cuda", "conv"] == "tf32")
        for flag in _TF32_FLAGS:
            write(*flag, own[flag])
            if read(*flag) != effective[flag]:  # A flag that was never set inherits too.
                write(*flag, "none")
