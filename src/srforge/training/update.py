"""One optimizer's way from a loss to new weights."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW, Optimizer

from srforge.distributed import World
from srforge.errors import BadTypeError

# The rule of torch.amp.GradScaler, which keeps its verdict on the gradients to itself.
FIRST_SCALE, GROWTH, BACKOFF, GROWTH_INTERVAL = 65536.0, 2.0, 0.5, 2000
FUSABLE = {"cpu": (Adam, AdamW), "cuda": (Adam, AdamW, SGD)}


class _Objective(nn.Module):
    """Shows DDP the loss itself, so that it knows which parameters each step leaves out."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Update:
    """Scales, averages over processes and checks gradients, and steps only if they are finite.

    Nothing here waits for a GPU once a first step has been taken.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device, scaled: bool) -> None:
        if not isinstance(optimizer, Optimizer):
            raise BadTypeError(f"A runner needs a torch.optim.Optimizer, not {optimizer!r}.")
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise BadTypeError(
                f"{type(optimizer).__name__} evaluates the loss many times in a step, which a "
                "runner does not do. Choose another optimizer, such as torch.optim.AdamW."
            ).at(optimizer, "_target")
        self.optimizer, self.device, self.scaled = optimizer, device, scaled
        self.scale = torch.full((), FIRST_SCALE if scaled else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.parameters: list[Tensor] = []
        self.has_stepped = False
        self._ddp: DistributedDataParallel | None = None

    @property
    def is_fused(self) -> bool:
        """Whether the optimizer's kernel can itself skip a step."""
        known = isinstance(self.optimizer, Adam | SGD)
        return known and all(group.get("fused") for group in self.optimizer.param_groups)

    def prepare(self) -> None:
        """Fuse the optimizer if the user left that open, and catch up with the parameters."""
        groups = self.optimizer.param_groups
        unchosen = all(g.get("fused") is None and g.get("foreach") is None for g in groups)
        dampened = any(g.get("dampening") for g in groups)
        if unchosen and not dampened and type(self.optimizer) in FUSABLE.get(self.device.type, ()):
            for settings in (self.optimizer.defaults, *groups):
                settings["fused"] = True
        self.clear()
        for parameter, state in self.optimizer.state.items():
            for key, value in state.items():
                state[key] = self._beside(parameter, key, value)

    def _beside(self, parameter: Tensor, key: str, value: Any) -> Any:
        # Fused kernels walk memory in order, so state must be laid out as its parameter is.
        if not isinstance(value, Tensor) or (key == "step" and not self.is_fused):
            return value
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            return torch.empty_like(parameter, dtype=value.dtype).copy_(value.detach())
        return value.to(parameter.device)

    def clear(self) -> None:
        """Drop the gradients, and notice parameters that have been frozen or thawed."""
        trained = []
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
                if parameter.requires_grad:
                    trained.append(parameter)
        if list(map(id, trained)) != list(map(id, self.parameters)):
            self.parameters, self._ddp, self.has_stepped = trained, None, False

    def accumulate(self, compute: Callable[[], Tensor], world: World, last: bool) -> None:
        """Add the gradient of the loss that `compute` returns. The last one is shared by all."""
        if world.size > 1 and self._ddp is None:
            objective = _Objective(self.parameters)
            self._ddp = DistributedDataParallel(objective, find_unused_parameters=True)
        with nullcontext() if self._ddp is None or last else self._ddp.no_sync():
            loss = compute() if self._ddp is None else self._ddp(compute)
            # A loss that is not finite makes this NaN, and so every process's gradients.
            seed = torch.add(self.scale, loss.detach(), alpha=0)
            loss.backward(seed.to(loss.dtype))

    def unscale(self) -> Tensor:
        """Undo the loss scale. Returns a flag on the device: 1 if anything is not finite."""
        overflowed = torch.zeros((), device=self.device)
        inverse = self.scale.reciprocal() if self.scaled else self.scale
        if gradients := self._gradients():
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflowed, inverse)
        return overflowed

    def step(self, overflowed: Tensor) -> None:
        optimizer: Any = self.optimizer
        if type(optimizer) is SGD and self.is_fused:
            self._start_momentum()
        # A first step sets up the optimizer's state, which one skipped on the device would not.
        if overflowed.is_cpu or not self.has_stepped:
            if not overflowed.item():
                optimizer.step()
                self.has_stepped = True
        elif self.is_fused:
            optimizer.found_inf = overflowed
            try:
                optimizer.step()
            finally:
                del optimizer.found_inf
        else:
            mask = overflowed.bool()
            for gradient in self._gradients():
                gradient.masked_fill_(mask, 0)
            optimizer.step()
        if self.scaled:
            torch._amp_update_scale_(
                self.scale, self._good_steps, overflowed, GROWTH, BACKOFF, GROWTH_INTERVAL
            )

    def _start_momentum(self) -> None:
        # Fused SGD cannot start some parameters later than others. Zeros come to the same.
        for group in self.optimizer.param_groups:
            for parameter in (
                group["params"] if group["momentum"] and not group["dampening"] else ()
            ):
                if parameter.grad is not None and not self.optimizer.state[parameter]:
                    self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": {"scale": self.scale, "good_steps": self._good_steps} if self.scaled else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scaled and state["scaler"]:
            self.scale.copy_(state["scaler"]["scale"])
            self._good_steps.copy_(state["scaler"]["good_steps"])

    def _gradients(self) -> list[Tensor]:
        found = [p.grad for p in self.parameters if p.grad is not None]
        return [torch.view_as_real(g) if g.is_complex() else g for g in found]


class BufferGuard:
    """Takes back what a forward pass did to running statistics and other saved buffers."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        self._buffers = [
            buffer.view(-1)
            for name, buffer in model.named_buffers()
            if name in saved and buffer.is_floating_point() and buffer.is_contiguous()
        ]
        self._sizes = [len(buffer) for buffer in self._buffers]

    def remember(self) -> None:
        if self._buffers:
            self._before = torch.cat(self._buffers).detach()

    def undo_if(self, flag: Tensor) -> None:
        if self._buffers and (not flag.is_cpu or flag.item()):
            with torch.no_grad():
                kept = torch.where(flag.bool(), self._before, torch.cat(self._buffers))
                torch._foreach_copy_(self._buffers, kept.split(self._sizes))
