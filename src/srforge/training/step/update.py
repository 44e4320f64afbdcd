"""One optimizer's way from a loss to new weights."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW, Optimizer

from srforge.distributed import World
from srforge.errors import BadTypeError
from srforge.torch_internals import check_finite_and_unscale_, step_unless, update_loss_scale_
from srforge.training.step.soap import SOAP

log = logging.getLogger(__name__)

# The rule of torch.amp.GradScaler, which keeps its verdict on the gradients to itself.
FIRST_SCALE, GROWTH, BACKOFF, GROWTH_INTERVAL = 65536.0, 2.0, 0.5, 2000
# That rule alone would take the scale down to 0, and unscaling would then put NaN in the weights.
LEAST_SCALE = 1.0
FUSABLE = {"cpu": (Adam, AdamW), "cuda": (Adam, AdamW, SGD)}
# What became of a step. One that overflowed while the scale could still fall is no fault.
TAKEN, RESCALED, FAILED = 0.0, 0.5, 1.0


class _Objective(nn.Module):
    """Shows DDP the loss itself, so that it knows which parameters each step leaves out."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Update:
    """Scales, averages over processes and checks gradients, and steps only if they are finite.

    With a fused optimizer, nothing here waits for a GPU once a first step has been taken.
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
        self.adopted: list[Tensor] = []
        self.has_stepped = False
        self._ddp: DistributedDataParallel | None = None

    @property
    def is_fused(self) -> bool:
        """Whether the optimizer's kernel can itself skip a step."""
        known = isinstance(self.optimizer, Adam | SGD)
        fused = known and all(group.get("fused") for group in self.optimizer.param_groups)
        return fused or isinstance(self.optimizer, SOAP)

    def end_replayed_step(self) -> None:
        """Do what a CUDA graph of the step has left out."""
        if isinstance(self.optimizer, SOAP):
            self.optimizer.end_step()

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Train these too. They join the first group, since schedulers have counted the groups."""
        group = self.optimizer.param_groups[0]
        group["params"] = [*group["params"], *parameters.values()]
        if "param_names" in group:
            group["param_names"] = [*group["param_names"], *parameters]
        self.adopted += parameters.values()

    @property
    def network_parameters(self) -> list[Tensor]:
        """The trained parameters that the optimizer was built with."""
        adopted = set(self.adopted)
        return [parameter for parameter in self.parameters if parameter not in adopted]

    def prepare(self) -> None:
        """Fuse the optimizer if the user left that open, and catch up with the parameters."""
        groups = self.optimizer.param_groups
        unchosen = all(g.get("fused") is None and g.get("foreach") is None for g in groups)
        dampened = any(g.get("dampening") for g in groups)
        real = all(parameter.is_floating_point() for g in groups for parameter in g["params"])
        fusable = type(self.optimizer) in FUSABLE.get(self.device.type, ())
        if unchosen and fusable and real and not dampened:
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
            if isinstance(self.optimizer, SOAP):
                self.optimizer.share = world.broadcast
        with nullcontext() if self._ddp is None or last else self._ddp.no_sync():
            loss = compute() if self._ddp is None else self._ddp(compute)
            # A loss that is not finite makes this NaN, and so every process's gradients.
            seed = torch.add(self.scale, loss.detach(), alpha=0)
            loss.backward(seed.to(loss.dtype))

    def release_ddp(self) -> None:
        """DDP would keep the process group, and so gloo's threads, alive after `join`."""
        self._ddp = None

    def unscale(self) -> Tensor:
        """Undo the loss scale. Returns a flag on the device: 1 if anything is not finite."""
        overflowed = torch.zeros((), device=self.device)
        inverse = self.scale.reciprocal() if self.scaled else self.scale
        if gradients := self._gradients():
            check_finite_and_unscale_(gradients, overflowed, inverse)
        return overflowed

    def step(self, overflowed: Tensor) -> Tensor:
        """Step unless `overflowed`. Returns `TAKEN`, `RESCALED` or `FAILED`, on the device."""
        optimizer = self.optimizer
        if type(optimizer) is SGD and self.is_fused:
            self._start_momentum()
        # A first step sets up the optimizer's state, which one skipped on the device would not.
        if not overflowed.is_cpu and self.is_fused and self.has_stepped:
            step_unless(optimizer, overflowed)
        elif not overflowed.item():
            optimizer.step()
            self.has_stepped = True
        if not self.scaled:
            return overflowed
        verdict = overflowed * torch.where(self.scale > LEAST_SCALE, RESCALED, FAILED)
        update_loss_scale_(
            self.scale, self._good_steps, overflowed, GROWTH, BACKOFF, GROWTH_INTERVAL
        )
        self.scale.clamp_(min=LEAST_SCALE)
        return verdict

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
        group, stored = self.optimizer.param_groups[0], state["optimizer"]["param_groups"][0]
        if self.adopted and len(stored["params"]) + len(self.adopted) == len(group["params"]):
            log.warning("This run began without training its loss's parameters, and goes on so.")
            for key in group.keys() & {"params", "param_names"}:
                group[key] = group[key][: len(stored["params"])]
            self.adopted = []
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scaled and state["scaler"]:
            self.scale.copy_(state["scaler"]["scale"])
            self._good_steps.copy_(state["scaler"]["good_steps"])

    def _gradients(self) -> list[Tensor]:
        found = [p.grad for p in self.parameters if p.grad is not None]
        return [torch.view_as_real(g) if g.is_complex() else g for g in found]
