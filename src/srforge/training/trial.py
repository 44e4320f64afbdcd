"""Trying a batch before training, so that a mistake costs seconds and not an epoch."""

from collections.abc import Iterator

from srforge.errors import BadTypeError, BadValueError, MissingFieldError
from srforge.metrics import Criterion
from srforge.models import Model
from srforge.training.buffers import buffers_kept
from srforge.training.criteria import follow_schedules, switch_epochs
from srforge.training.hooks.hook import overrides
from srforge.training.runners.runner import EpochRunner, Loader


def try_loader(runner: EpochRunner, model: Model, loader: Loader, criterion: Criterion) -> bool:
    """Try the first batch at every stage of the criteria. False if the loader has no batch."""
    if isinstance(loader, Iterator):
        raise BadTypeError(
            "A loader must start afresh in every epoch, but this one is an iterator, which runs "
            "out. Give a list, a DataLoader, or an object whose __iter__ makes the batches."
        )
    batch = next(iter(loader), None)
    if batch is None:
        return False
    criteria = runner.criteria(criterion)
    hooks = [*runner.hooks, *runner.trainer_hooks] if runner.training else []
    for epoch in reversed(switch_epochs(criteria)):
        follow_schedules(criteria, epoch)
        try:
            with buffers_kept(runner.prepare(model, criterion)):
                runner.try_batch(model, batch, criterion)
        except MissingFieldError:
            # Hooks do not run in a trial, and one of them may be what adds the field.
            if not any(overrides(hook, "on_pre_step") for hook in hooks):
                raise
    return True


def refuse_empty(stage: str, any_batches: list[bool]) -> None:
    if not any(any_batches):
        raise BadValueError(f"The {stage} loader gives no batch. Check the {stage} dataset.")
