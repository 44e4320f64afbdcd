"""SOAP: Adam in the eigenbasis of each weight's gradients."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from srforge.errors import BadValueError
from srforge.ops.precision import working_dtype
from srforge.torch_internals import foreach_add_, foreach_mul_, skip_flag

# Up to this many inputs and taps are rotated together. More are rotated apart, which is cheaper.
_LARGEST_JOINED = 320
# The rate is for a 3×3 convolution of 64 channels. Layers with fewer inputs have larger weights.
_USUAL_INPUTS, _FEWEST_INPUTS = 576, 32
_DAMPING = 1e-6
_TINY = 1e-30

Share = Callable[[list[Tensor]], None]


class SOAP(Optimizer):
    """Adam on gradients that are rotated, along each axis, to the eigenvectors of their covariance.

    This is SOAP (Vyas et al. 2024). Each axis's covariance is taken after whitening the others, as
    in KL-Shampoo (Lin et al. 2025), and the momentum is Nesterov's. After `n` steps, the
    eigenvectors are renewed every `√n`. A rotated weight of `k` inputs moves at
    `lr × √(576 / max(k, 32))`, so that one rate suits wide and narrow layers.

    Args:
        betas: The decay of the gradients' mean, and that of their squares and covariances.
        weight_decay: As in AdamW.
        largest_axis: Longer axes are not rotated. With 0 this is AdamW.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        weight_decay: float = 0.01,
        largest_axis: int = 1024,
    ) -> None:
        if not (min(lr, weight_decay) >= 0 and eps > 0 and all(0 <= beta < 1 for beta in betas)):
            raise BadValueError(
                "SOAP needs lr and weight_decay of at least 0, eps above 0 and betas from 0 to "
                f"below 1, not {lr}, {weight_decay}, {eps} and {betas}."
            ).at(None, "params")
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"largest_axis": largest_axis})
        self.steps = 0
        self.share: Share | None = None
        """Gives every process the eigenvectors of one, since processors may find different ones."""
        self._stacks: dict[int, tuple[list[Any], list[_Stack]]] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for index, group in enumerate(self.param_groups):
            for stack in self._stacks_of(index, group):
                stack.step(group, skip_flag(self))
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self.end_step()
        return loss

    @torch.no_grad()
    def end_step(self) -> None:
        """The part of a step that a CUDA graph cannot hold."""
        self.steps += 1
        if math.isqrt(4 * self.steps) > math.isqrt(4 * (self.steps - 1)):
            stacks = [stack for _, each in self._stacks.values() for stack in each]
            covariances = [each for stack in stacks for each in stack.covariances.values()]
            turns = iter(_eigenvectors(covariances, self.share))
            for stack in stacks:
                stack.turn_bases({axis: next(turns) for axis in stack.covariances})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of an AdamW, and then goes on as one."""
        super().load_state_dict(state_dict)
        self.steps = state_dict.get("steps", 0)
        for group in self.param_groups:
            group.setdefault("largest_axis", 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"share": getattr(self, "share", None), "_stacks": {}} | state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"steps": self.steps}

    def _stacks_of(self, index: int, group: dict[str, Any]) -> list["_Stack"]:
        """The weights that have a gradient, by shape. They are stacked anew if any has moved."""
        weights = [weight for weight in group["params"] if weight.grad is not None]
        averages, stacks = self._stacks.get(index, ([], []))
        now = [self.state[weight].get("exp_avg") for weight in weights]
        if list(map(id, now)) != list(map(id, averages)):
            alike = defaultdict(list)
            for weight in weights:
                alike[weight.shape, weight.dtype, weight.device].append(weight)
            stacks = [_Stack(each, self.state, group["largest_axis"]) for each in alike.values()]
            self._stacks[index] = [self.state[weight]["exp_avg"] for weight in weights], stacks
        return stacks


class _Stack:
    """Weights of one shape, which take their step together. Their states are views of its own.

    Averages and covariances are kept in the rotated basis, so a step rotates once each way.
    """

    def __init__(self, weights: list[Tensor], states: Any, largest_axis: int) -> None:
        self.weights = weights
        first = _real(weights[0])
        self.sides = _sides(first.shape)

        def stacked(key: str, start: Tensor) -> Tensor:
            rows = [_real(states[weight].get(key, start)).to(start) for weight in weights]
            whole = torch.stack(rows).contiguous()
            for weight, row in zip(weights, whole, strict=True):
                states[weight][key] = row
            return whole

        self.count = stacked("step", first.new_zeros((), dtype=torch.float32))
        self.mean, self.square = (
            stacked(key, torch.zeros_like(first)).view(-1, *self.sides)
            for key in ("exp_avg", "exp_avg_sq")
        )
        self.bases, self.covariances = {}, {}
        for axis, side in enumerate(self.sides, 1):
            if len(self.sides) > 1 and side <= largest_axis:
                self.bases[axis] = stacked(f"basis_{axis}", torch.eye(side).to(first))
                self.covariances[axis] = stacked(f"covariance_{axis}", first.new_zeros(side, side))
        inputs = max(math.prod(first.shape[1:]), _FEWEST_INPUTS)
        self.gain = math.sqrt(_USUAL_INPUTS / inputs) if self.bases else 1

    def step(self, group: dict[str, Any], skip: Tensor | None) -> None:
        """A step, which changes nothing if `skip` is 1."""
        gradient = torch.stack([_real(w.grad) for w in self.weights]).reshape(self.mean.shape)  # type: ignore[arg-type]
        taken: Any = 1
        if skip is not None:
            gradient, taken = gradient.nan_to_num(0, 0, 0) * (1 - skip), (1 - skip).to(gradient)
        gradient = _rotated(gradient, self.bases)
        beta1, beta2 = group["betas"]
        self._follow_covariances(gradient, taken * (1 - beta2))
        self.mean.lerp_(gradient, taken * (1 - beta1))
        self.square.lerp_(gradient.square(), taken * (1 - beta2))
        count = self.count.add_(taken).clamp(min=1).view(-1, *[1] * len(self.sides))
        rate = group["lr"] * taken
        spread = (self.square / (1 - beta2**count)).sqrt_().add_(group["eps"])
        ahead = self.mean.lerp(gradient, 1 - beta1) if self.bases else self.mean
        change = (ahead / spread).mul_(self.gain * rate / (beta1**count - 1)).to(gradient.dtype)
        change = _rotated(change, {axis: basis.mT for axis, basis in self.bases.items()})
        weights = list(map(_real, self.weights))
        if group["weight_decay"]:
            foreach_mul_(weights, 1 - rate * group["weight_decay"])
        foreach_add_(weights, change.reshape(-1, *weights[0].shape).unbind())

    def turn_bases(self, turns: dict[int, Tensor]) -> None:
        """Turn the basis of each axis, and all that is kept in it."""
        for axis, turn in turns.items():
            basis, covariance = self.bases[axis], self.covariances[axis]
            # In float64 it stays orthogonal, also under TF32.
            basis.copy_(basis.to(turn.device).double() @ turn.double())
            turns[axis] = turn.to(covariance)
            covariance.copy_(turns[axis].mT @ covariance @ turns[axis])
        self.mean.copy_(_rotated(self.mean, turns))
        self.square.copy_(_rotated(self.square, {axis: t.square() for axis, t in turns.items()}))

    def _follow_covariances(self, gradient: Tensor, weight: Any) -> None:
        whitened, scales = gradient, {}
        for axis, covariance in self.covariances.items():
            variances = covariance.diagonal(dim1=1, dim2=2).clamp(min=_TINY)
            scales[axis] = (variances / variances.mean(1, keepdim=True)).add_(_DAMPING).sqrt_()
            others = [side if each == axis else 1 for each, side in enumerate(self.sides, 1)]
            whitened = whitened / scales[axis].view(-1, *others)
        for axis, covariance in self.covariances.items():
            rows = whitened.movedim(axis, 1).flatten(2) * scales[axis][..., None]
            covariance.lerp_(rows @ rows.mT, weight)


def _sides(shape: torch.Size) -> list[int]:
    """A weight as `[out, in × taps]` or `[out, in, taps]`, without the sides of length 1."""
    inner = math.prod(shape[1:])
    parts = [inner] if inner <= _LARGEST_JOINED else [shape[1], math.prod(shape[2:])]
    return [side for side in (*shape[:1], *parts) if side != 1] or [1]


def _rotated(stack: Tensor, bases: Mapping[int, Tensor]) -> Tensor:
    """Each tensor of a stack, with some axes expressed in the columns of their bases."""
    shape = stack.shape
    # Each turn moves the first axis to the end, so it is one product and needs no copy.
    for axis in range(1, len(shape)) if bases else ():
        stack = stack.reshape(shape[0], shape[axis], -1).mT
        stack = stack @ bases[axis] if axis in bases else stack
    return stack.reshape(shape)


def _eigenvectors(covariances: list[Tensor], share: Share | None) -> list[Tensor]:
    """Those of each stack of matrices. Matrices of one size take one call."""
    alike = defaultdict(list)
    for each in covariances:
        alike[each.shape[-1]].append(each if each.is_cuda else each.cpu())
    found = {}
    for side, stacks in alike.items():
        matrices = torch.cat([each.to(stacks[0].device) for each in stacks])
        matrices = matrices.to(working_dtype(matrices))
        size = matrices.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
        # Where they cannot be found, the identity keeps the basis as it is.
        vectors = torch.eye(side).to(matrices).repeat(len(matrices), 1, 1)
        damped = (matrices / size).nan_to_num(0, 0, 0) + _DAMPING * vectors
        with suppress(torch.linalg.LinAlgError):
            vectors = torch.linalg.eigh(damped).eigenvectors
        found[side] = list(vectors.split([len(each) for each in stacks]))
    turns = [found[each.shape[-1]].pop(0) for each in covariances]
    if share:
        share(turns)
    return turns


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
