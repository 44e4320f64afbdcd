"""The private names of PyTorch that SR-Forge relies on. No other file uses one.

`tests/test_torch_internals.py` checks what is assumed of each. Those on the path of every metric
call are bound directly, without a function around them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.optim import Optimizer

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_in_func_transform = torch._C._are_functorch_transforms_active

# The properties of `torch.backends` refuse to be set after `disable_global_flags`. These do not.
get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter
set_cudnn_allow_tf32 = torch._C._set_cudnn_allow_tf32

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
# The two kernels of `torch.amp.GradScaler`.
check_finite_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
update_loss_scale_ = torch._amp_update_scale_

NATIVE_LIBRARY = torch._C.__file__
"""The shared library through which PyTorch's own OpenMP runtime can be found."""


def is_traced() -> bool:
    """Whether PyTorch is recording the operations, for a compiler or for export."""
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def is_tracer_imported() -> bool:
    """Whether `torch.export` can start without the seconds that its imports take."""
    return "torch._dynamo" in sys.modules


def is_traced_or_transformed() -> bool:
    """Whether PyTorch must see every operation: also for forward-mode AD and `torch.func`."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or forward_ad._current_level >= 0
        or is_in_func_transform()
    )


def current_stream(device: int | None) -> int:
    """The handle of a GPU's current stream, without the cost of a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)  # type: ignore[arg-type]


def abort_process_group() -> None:
    """End the default process group without waiting for the other ranks."""
    torch.distributed.distributed_c10d._abort_process_group()


def registered_hooks(owner: Tensor | Optimizer) -> list[Callable[..., Any]]:
    """The hooks on a tensor's gradient, or around an optimizer's step."""
    if isinstance(owner, Tensor):
        return list((owner._backward_hooks or {}).values())
    return [*owner._optimizer_step_pre_hooks.values(), *owner._optimizer_step_post_hooks.values()]


def step_unless(optimizer: Optimizer, flag: Tensor) -> None:
    """Let a fused optimizer step, and its kernel do nothing if `flag` is 1."""
    vars(optimizer)["found_inf"] = flag
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"]


def skip_flag(optimizer: Optimizer) -> Tensor | None:
    """The flag of `step_unless`, during that step."""
    return vars(optimizer).get("found_inf")


def scheduler_members(scheduler: object) -> list[tuple[Any, int]]:
    """The schedulers in a `SequentialLR` or `ChainedScheduler`, each with when it starts."""
    members = getattr(scheduler, "_schedulers", ())
    starts = [0, *getattr(scheduler, "_milestones", [0] * len(members))]
    return list(zip(members, starts, strict=False))


def copy_layer_versions(state: Mapping[str, Any], copy: Any) -> None:
    """Give the copy of a module's `state_dict` the versions of its layers, which loading reads."""
    if hasattr(state, "_metadata"):
        copy._metadata = state._metadata


def gradient_reaches(term: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Whether `term` depends on any of the parameters, or may do so."""
    # Reentrant activation checkpoints refuse autograd.grad, so the graph is walked instead.
    wanted, seen = set(map(id, parameters)), set()
    nodes = [term.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            if id(getattr(node, "variable", None)) in wanted:
                return True
            if type(node).__name__ == "CheckpointFunctionBackward":  # It hides its parameters.
                return True
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return False


@contextmanager
def compiled(module: nn.Module) -> Iterator[None]:
    """`module.compile()`, taken back after the block."""
    before = module._compiled_call_impl
    module.compile()
    try:
        yield
    finally:
        module._compiled_call_impl = before


class TransparentWrapper(nn.Module):
    """A module that has the parameters, buffers and children of another, under the same names."""

    wrapped: nn.Module

    def wrap(self, module: nn.Module) -> None:
        # Registering the module as a child would prefix every name; share its tables instead.
        tables = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(module)[name] for name in tables}, wrapped=module)
        self.training = module.training

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.wrapped.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.wrapped._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.wrapped._apply(fn, recurse)
        return self
