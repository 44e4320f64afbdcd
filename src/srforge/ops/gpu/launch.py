"""Start Triton kernels with little Python, since small batches are bound by that."""

from typing import Any

import torch
from torch import Tensor

from srforge.torch_internals import current_stream

_REMEMBERED = 1024
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Tensor | None, ...],
    scalars: tuple[Any, ...],
    warps: int = 4,
) -> None:
    """Run `kernel(*tensors, *scalars)` on the device of the first tensor.

    Triton works out on every call which compiled variant fits the arguments. That depends only
    on what `key` holds, so the answer is remembered.
    """
    assert tensors[0] is not None
    device = tensors[0].device.index
    if device is not None and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(kernel, programs, tensors, scalars, warps)
        return
    addresses = [None if t is None else t.data_ptr() for t in tensors]
    types = [None if t is None else t.dtype for t in tensors]
    alignments = [address and address % 16 for address in addresses]
    key = (kernel.fn, device, programs, warps, scalars, *types, *alignments)
    if (start := _compiled.get(key)) is not None:
        start(*addresses, *scalars, stream=current_stream(device))
        return
    compiled = kernel[(programs,)](*tensors, *scalars, num_warps=warps, enable_fp_fusion=True)
    if compiled is not None:  # Triton's interpreter compiles nothing.
        if len(_compiled) >= _REMEMBERED:
            _compiled.clear()
        _compiled[key] = compiled[(programs, 1, 1)]


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)
