"""What the fused operations share, and the one choice between a kernel and its definition."""

import functools
import importlib
import math
import os
import warnings
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from srforge.ops.precision import promote, working_dtype
from srforge.torch_internals import is_traced_or_transformed

# Noted here, since the kernels are imported later, and perhaps only in a forked process.
IMPORTING_PROCESS = os.getpid()

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_OLDEST_GPU = (7, 0)  # Earlier ones lack the ordered atomics with which kernels add up.

CPU = -1
"""What `Tensor.get_device` gives for it. GPUs count from 0."""

_failed: set[tuple[str, int]] = set()


class Reduced(NamedTuple):
    """Per-sample results of a primitive."""

    value: Tensor
    count: Tensor | None  # type: ignore[assignment]
    """The weight of the valid elements; None without a mask."""
    extremes: Tensor | tuple[float, ...]
    """Numbers that include the extremes of the valid values, for a check of their range."""


class Primitive(Protocol):
    """The options of an operation on `[B, C, H, W]` images and a `[B, 1 or C, H, W]` mask."""

    @property
    def kernel(self) -> str:
        """The module, in `ops.cpu` and in `ops.gpu`, with its `forward` and `backward`."""

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        """The operation in plain PyTorch, for floating-point images of one type."""


def run(primitive: Primitive, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
    """Apply a primitive to tensors of any type, layout and number of axes."""
    if x.ndim != 4:
        x, y, mask = as_planes(x, y, mask)
    kernel = kernel_for(primitive.kernel, x, y, mask)
    if kernel is not None:
        try:
            if not (x.requires_grad or y.requires_grad) or not torch.is_grad_enabled():
                return kernel.forward(primitive, x, y, mask, False)[0]
            result, kept = kernel.forward(primitive, x, y, mask, x.requires_grad)
            return with_gradient(result, kept, kernel, primitive, x, y, mask)
        except Exception as error:
            disable_kernel(primitive.kernel, x.get_device(), error)
    x, y = promote(x, y)
    return primitive.definition(x, y, mask)


def with_gradient(
    result: Reduced,
    kept: Tensor | None,
    kernel: Any,
    primitive: Any,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
) -> Reduced:
    """Give what a kernel has computed its place in the autograd graph."""
    value = _KernelGradient.apply(x, y, (primitive, kernel, mask, result, kept))
    return Reduced(value, result.count, result.extremes)


def as_planes(x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Reshape to `[B, C, H, W]`, with the axes between the batch and the last two as channels."""
    if x.ndim == 4:
        return x, y, mask

    def planes(tensor: Tensor) -> Tensor:
        grid = (1, 1, *tensor.shape[1:])[-2:]
        return tensor.reshape(len(tensor), math.prod(tensor.shape[1:-2]), *grid)

    if mask is not None and (x.ndim < 4 or math.prod(mask.shape[1:-2]) > 1):
        mask = mask.expand(x.shape)
    return planes(x), planes(y), None if mask is None else planes(mask)


def kernel_for(
    name: str, x: Tensor, y: Tensor, mask: Tensor | None, any_type: bool = False
) -> ModuleType | None:
    """The kernel for these tensors, or None where only the PyTorch definition will do.

    That is for float64, a mask that wants a gradient, a device without kernels, a kernel that has
    failed, and wherever PyTorch traces or transforms the computation, since it cannot see into one.
    A kernel of `any_type` also takes float64 and wide integers.
    """
    if (
        is_traced_or_transformed()
        or type(x) not in _PLAIN_TENSORS
        or type(y) not in _PLAIN_TENSORS
        or (mask is not None and (type(mask) is not Tensor or mask.requires_grad))
        or (
            not (any_type or (x.dtype in _NARROW_FLOATS and y.dtype in _NARROW_FLOATS))
            and working_dtype(x, y) != torch.float32
        )
        or x.numel() == 0
        or x.is_neg()
        or y.is_neg()
    ):
        return None
    if x.is_cpu and y.is_cpu and (mask is None or mask.is_cpu):
        return load_kernel(name, CPU)
    if x.is_cuda and x.device == y.device and (mask is None or mask.device == x.device):
        return load_kernel(name, x.get_device())
    return None


@functools.cache
def load_kernel(name: str, device: int) -> ModuleType | None:
    """The module `name` for the CPU or a GPU, or None if it cannot run there."""
    if (name, device) in _failed or (device != CPU and not _triton_works(device)):
        return None
    try:
        return importlib.import_module(f"srforge.ops.{'cpu' if device == CPU else 'gpu'}.{name}")
    except Exception as error:
        disable_kernel(name, device, error)
        return None


def disable_kernel(name: str, device: int, error: Exception) -> None:
    """Leave a kernel's work to its definition from now on, since it raised `error`.

    Kernels compile on first use, and the compilers raise errors of many types.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        raise error  # The definition needs more, and the kernel may do for the next call.
    _failed.add((name, device))
    load_kernel.cache_clear()
    warnings.warn(
        f"The kernel {name} cannot run here, so slower code gives the same results. "
        f"{type(error).__name__}: {error}",
        stacklevel=2,
    )


@functools.cache
def _triton_works(device: int) -> bool:
    try:
        if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            raise RuntimeError("the GPU is older than compute capability 7.0")
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # Triton is absent on Windows, and builds its launcher with cc.
        warnings.warn(
            f"Triton cannot run here ({error}), so metrics on the GPU use slower PyTorch code.",
            stacklevel=2,
        )
        return False
    return True


class _KernelGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, call: tuple[Any, ...]) -> Tensor:
        ctx.primitive, ctx.kernel, mask, result, kept = call
        # A teacher's output may come from inference mode, whose tensors cannot be saved.
        inputs = (t.clone() if t is not None and t.is_inference() else t for t in (x, y, mask))
        ctx.save_for_backward(*inputs, result.count, kept)
        return result.value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y, mask, count, kept = ctx.saved_tensors
        wants_x, wants_y, _ = ctx.needs_input_grad
        name, device = ctx.primitive.kernel, x.get_device()
        again = torch.is_grad_enabled()  # The gradient will itself be differentiated.
        if not again and (name, device) not in _failed:
            backward = ctx.kernel.backward
            given = ctx.primitive, x, y, mask, count, upstream, kept
            try:
                of_x = backward(*given, False) if wants_x else None
                return of_x, backward(*given, True) if wants_y else None, None
            except Exception as error:
                disable_kernel(name, device, error)
        with torch.enable_grad():
            x, y = x.view_as(x), y.view_as(y)  # Keeps the two apart if one derives from the other.
            value = ctx.primitive.definition(*promote(x, y), mask).value
        wanted = [x] * wants_x + [y] * wants_y
        found = torch.autograd.grad(value, wanted, upstream, create_graph=again, allow_unused=True)
        return found[0] if wants_x else None, found[-1] if wants_y else None, None
