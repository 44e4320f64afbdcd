"""The number formats in which scores are computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from srforge.errors import BadTypeError

_WIDE_INTEGERS = {torch.int32, torch.int64, torch.uint32, torch.uint64}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}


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
    """Keep cuDNN from TF32, whose ten bits would show in a reported score."""
    if not wanted or torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before
