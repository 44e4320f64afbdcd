"""The default optimizer and learning-rate schedule, and when any schedule is stepped."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from srforge.errors import BadTypeError, BadValueError, one_of
from srforge.models.model import suitable_rate
from srforge.training.context import RunnerContext
from srforge.training.hooks.hook import Hook
from srforge.training.state.best import Verdict
from srforge.training.step.soap import SOAP

log = logging.getLogger(__name__)


def default_optimizer(
    params: Iterable[Any], lr: float | None = None, kind: str = "soap"
) -> Optimizer:
    """`SOAP`, or with the kind `adamw` AdamW, as they suit restoration networks.

    A model's `learning_rate` is a good `lr`. Without one, it follows from the number of weights.
    """
    one_of("default_optimizer", "kind", kind, ("soap", "adamw"))
    if kind == "adamw":
        return AdamW(params, lr=2e-4 if lr is None else lr, betas=(0.9, 0.999), weight_decay=0.01)
    optimizer = SOAP(params, lr=lr or 0)
    if lr is None:
        groups = optimizer.param_groups
        rate = suitable_rate(weight for group in groups for weight in group["params"])
        for settings in (optimizer.defaults, *groups):
            settings["lr"] = settings["lr"] or rate
    return optimizer


class WarmupCosine:
    """A linear rise to the optimizer's rate, then half a cosine down. It moves at every step.

    The trainer tells it the length of the run.

    Args:
        warmup: The share of all steps that the rise takes.
        floor: The rate at the end, as a share of the peak.
    """

    def __init__(self, optimizer: Optimizer, warmup: float = 0.05, floor: float = 0.0) -> None:
        if not 0 <= warmup < 1 or not 0 <= floor <= 1:
            raise BadValueError(
                f"warmup and floor are shares, from 0 to 1, not {warmup} and {floor}."
            ).at(None, "params")
        self.optimizer, self.warmup, self.floor = optimizer, warmup, floor
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.total_steps = self.steps = 0

    def plan(self, total_steps: int, steps_taken: int = 0) -> None:
        """Lay the curve over `total_steps`, and go to the place after `steps_taken`."""
        self.total_steps, self.steps = total_steps, steps_taken - 1
        self.step()

    def step(self) -> None:
        self.steps += 1
        factor = self.factor(self.steps)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=False):
            group["lr"] = peak * factor

    def factor(self, step: int) -> float:
        """The share of the peak rate that a step uses, counting from 0."""
        rise = int(self.warmup * self.total_steps)
        if step < rise:
            return (step + 1) / rise
        progress = min((step - rise) / max(self.total_steps - rise, 1), 1)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

    def state_dict(self) -> dict[str, Any]:
        return {"peaks": self.peaks, "total_steps": self.total_steps, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.peaks, self.total_steps = state["peaks"], state["total_steps"]
        self.steps = state["steps"]


class Schedules(Hook):
    """Steps each of a trainer's schedulers at its own interval.

    Attributes:
        lr: The rate of the latest step.
        steps: The steps of the run so far.
    """

    def __init__(self, schedulers: Any, interval: str | None) -> None:
        one_of("PyTorchTrainer", "lr_scheduler_interval", interval, (None, "step", "epoch"))
        several = isinstance(schedulers, Sequence)
        self.all = [s for s in (schedulers if several else [schedulers]) if s is not None]
        self._plateaus = [s for s in self.all if isinstance(s, ReduceLROnPlateau)]
        self.per_step: list[Any] = []
        self.per_epoch: list[Any] = []
        for scheduler in self.all:
            if not (hasattr(scheduler, "step") and hasattr(scheduler, "state_dict")):
                raise BadTypeError(
                    f"{scheduler!r} is not a learning-rate scheduler. Use WarmupCosine, or one "
                    "from torch.optim.lr_scheduler."
                ).at(None, "params.lr_scheduler")
            if not isinstance(scheduler, ReduceLROnPlateau):
                usual = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
                per_step = isinstance(scheduler, WarmupCosine) or (interval or usual) == "step"
                (self.per_step if per_step else self.per_epoch).append(scheduler)
            elif scheduler.mode != "min":
                raise BadValueError(
                    "ReduceLROnPlateau is given the validation total, in which lower is always "
                    "better (PSNR enters it negated). Use mode: min."
                ).at(scheduler, "params.mode")
        self.lr: Any = math.nan
        self.steps = 0

    def plan(self, epochs: int, steps_done: int, steps_per_epoch: int | None) -> None:
        """Fit the schedules that span the whole run to its length."""
        self.steps = self.steps or steps_done  # Checkpoints before format 3 hold no count.
        for scheduler in self.per_step:
            if isinstance(scheduler, OneCycleLR):
                needed = scheduler.last_epoch + epochs * (steps_per_epoch or 0) - steps_done
                if needed > scheduler.total_steps:
                    raise BadValueError(
                        f"OneCycleLR was laid out for {scheduler.total_steps} steps, but {epochs} "
                        f"epochs take {needed}. Start a new run with that many total_steps."
                    ).at(scheduler, "params")
        spanning = [s for s in self.per_step if isinstance(s, WarmupCosine)]
        if not spanning:
            return
        if steps_per_epoch is None:
            raise BadValueError("WarmupCosine needs a training loader that has a len().")
        before, total = spanning[0].total_steps, epochs * steps_per_epoch
        for scheduler in spanning:
            scheduler.plan(total, steps_done)
        if steps_done and before != total:
            log.info(
                "The learning-rate schedule is recomputed for %d steps instead of %d; the rate "
                "is now %.3g.",
                *(total, before, spanning[0].optimizer.param_groups[0]["lr"]),
            )

    def on_post_step(self, ctx: RunnerContext) -> None:
        assert ctx.optimizer is not None
        self.lr, self.steps = ctx.optimizer.param_groups[0]["lr"], self.steps + 1
        for scheduler in self.per_step:
            scheduler.step()

    def end_epoch(self) -> None:
        for scheduler in self.per_epoch:
            scheduler.step()

    def step_plateaus(self, verdict: Verdict) -> None:
        for plateau in self._plateaus:
            if verdict.restarted:
                plateau.best, plateau.num_bad_epochs, plateau.cooldown_counter = math.inf, 0, 0
            # PyTorch asks for less than best * (1 - threshold). Below zero, as with a negated PSNR,
            # a total that stands still would pass that for ever.
            threshold = plateau.threshold
            if plateau.threshold_mode == "rel" and plateau.best < 0:
                plateau.threshold = -threshold
            plateau.step(verdict.total)
            plateau.threshold = threshold

    def state_dict(self) -> dict[str, Any]:
        schedulers = [scheduler.state_dict() for scheduler in self.all]
        return {"schedulers": schedulers, "steps": self.steps, "lr": float(self.lr)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.lr = state.get("steps", 0), state.get("lr", math.nan)
        for scheduler, saved in zip(self.all, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
