"""Refusing schedules that could never act in the run that they are given to."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import lr_scheduler as torch_lr

from srforge.errors import BadValueError
from srforge.metrics import Criterion
from srforge.torch_internals import scheduler_members
from srforge.training.criteria import loss_schedulers
from srforge.training.schedule import Schedules, WarmupCosine

_TRIAL = (
    "For a trial, or a run to be extended later, keep the full length in the config and shorten it "
    "with training.epochs=N; in Python, give the trainer check_schedules=False."
)
# The option in which a gradual scheduler holds its length.
_LENGTHS = {
    torch_lr.CosineAnnealingLR: "T_max",
    torch_lr.CosineAnnealingWarmRestarts: "T_0",
    torch_lr.LinearLR: "total_iters",
    torch_lr.PolynomialLR: "total_iters",
    torch_lr.OneCycleLR: "total_steps",
    torch_lr.CyclicLR: "total_size",
}


def refuse_idle_schedules(
    schedules: Schedules, criteria: Iterable[Criterion], epochs: int, steps: int | None, slack: int
) -> None:
    """Refuse what would not act within `epochs` of `steps` each, nor in `slack` times as many."""
    total = epochs * (steps or 0)
    run = f"the run has {epochs} epochs" + f" of {steps} steps" * bool(steps)
    for scheduler in schedules.per_epoch:
        for at, finding in _out_of_reach(scheduler, slack * epochs, total):
            # Nothing that counts epochs acts in a run of one, which is most likely a trial.
            if epochs > 1 or 1 < at < total:
                raise BadValueError(
                    f"{type(scheduler).__name__} counts epochs, and {run}, so it would {finding} "
                    f"epoch {at}. To count steps, give the trainer lr_scheduler_interval: step "
                    "(trainer: {_target: PyTorchTrainer, params: {lr_scheduler_interval: step}}), "
                    "or halve the rate at the steps in training.lr_milestones. "
                    f"{_TRIAL}"
                ).at(scheduler, "params")
    for scheduler in schedules.per_step if steps and epochs > 1 else ():
        for at, finding in _out_of_reach(scheduler, slack * total, total):
            raise BadValueError(
                f"{type(scheduler).__name__} counts steps, and {run}, so it would {finding} step "
                f"{at}. Fit it to {total} steps, or train for longer. {_TRIAL}"
            ).at(scheduler, "params")
    for part in loss_schedulers(criteria) if epochs > 1 else ():
        # A stage that starts just where the run ends is the second phase, still to come.
        if (at := _first(part.schedule)) > slack * epochs:
            raise BadValueError(
                f"LossScheduler would never switch: its keys count epochs from 0, the second is "
                f"{at}, and {run}. To switch after a number of steps, divide it by the steps of "
                f"an epoch. {_TRIAL}"
            ).at(part, "params.schedule")
    _refuse_overruled(schedules.all)


def _out_of_reach(scheduler: Any, ticks: int, steps: int) -> Iterator[tuple[int, str]]:
    """What the scheduler would not get to in `ticks` calls, in a run of `steps`, and when."""
    first, members = 0, scheduler_members(scheduler)
    if members:
        first = _first(start for _, start in members)
    elif isinstance(scheduler, torch_lr.MultiStepLR):
        first = _first(scheduler.milestones)
    elif isinstance(scheduler, torch_lr.StepLR):
        first = scheduler.step_size
    elif isinstance(scheduler, torch_lr.ConstantLR) and scheduler.factor != 1:
        first = scheduler.total_iters
    if first >= ticks + max(getattr(scheduler, "last_epoch", 0), 0):
        yield first, "never act: its first milestone is"
    for kind, option in _LENGTHS.items():
        length = getattr(scheduler, option) if isinstance(scheduler, kind) else 0
        # A part of a curve may be meant, but not a sliver, nor one that fits the steps instead.
        if length >= 100 * ticks or 5 * ticks <= length <= steps:
            yield round(length), "hardly begin a course that lasts until"
    for member, start in members:
        for at, finding in _out_of_reach(member, ticks - start, steps) if start < ticks else ():
            yield start + at, finding


def _first(milestones: Iterable[int]) -> int:
    return min((milestone for milestone in milestones if milestone > 0), default=0)


def _refuse_overruled(schedulers: list[Any]) -> None:
    for ruling in (each for each in schedulers if isinstance(each, WarmupCosine)):
        for other in schedulers:
            if other is not ruling and getattr(other, "optimizer", None) is ruling.optimizer:
                raise BadValueError(
                    f"WarmupCosine sets the rate anew at every step, which undoes the work of "
                    f"{type(other).__name__} on the same optimizer. Keep one of the two."
                ).at(other, "_target")
