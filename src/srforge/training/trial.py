"""Trying parts and batches before training, so that a mistake costs seconds and not an epoch."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from srforge.data import is_built_in, named_tensors
from srforge.dataset import EvaluationBatches, TrainingBatches
from srforge.distributed import World
from srforge.errors import BadTypeError, BadValueError, MissingFieldError
from srforge.metrics import Criterion
from srforge.models import Model
from srforge.training.context import RunnerContext
from srforge.training.criteria import follow_schedules, switch_epochs
from srforge.training.hooks.hook import overrides
from srforge.training.runners.runner import EpochRunner, Loader
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.step.buffers import buffers_kept
from srforge.training.stop import StopCondition

Batch = Mapping[str, Any]
# Random patches may miss what little is valid, so it is sought among this many, or in 100 epochs.
_PATCHES_SOUGHT = 1024


class Tried(NamedTuple):
    """A batch, and what came of it at the criterion's first stage."""

    batch: Batch
    ctx: RunnerContext
    criterion: Criterion


def check_parts(training: object, validation: object, stop_condition: object) -> None:
    if not isinstance(training, TrainingEpochRunner):
        raise BadTypeError(
            "training_epoch_runner must be a TrainingEpochRunner or a GANTrainingRunner, not a "
            f"{type(training).__name__}."
        ).at(None, "params.training_epoch_runner")
    if not isinstance(validation, EpochRunner) or validation.training:
        raise BadTypeError(
            "validation_epoch_runner must be a ValidationEpochRunner, not a "
            f"{type(validation).__name__}."
        ).at(None, "params.validation_epoch_runner")
    if not isinstance(stop_condition, StopCondition | None):
        raise BadTypeError(
            f"{stop_condition!r} is not a stop condition. Use ValidationLossDidNotImprove, or a "
            "subclass of StopCondition."
        ).at(None, "params.stop_condition")


def try_loader(
    runner: EpochRunner, model: Model, loader: Loader, criterion: Criterion
) -> Tried | None:
    """Try batches until each weighted metric has had something to score, as a rule just one.

    Every process must call this. None if this one had no such batch.
    """
    if isinstance(loader, Iterator):
        raise BadTypeError(
            "A loader must start afresh in every epoch, but this one is an iterator, which runs "
            "out. Give a list, a DataLoader, or an object whose __iter__ makes the batches."
        )
    stage, world = "training" if runner.training else "validation", World.current()
    tried: Tried | None = None
    scored: dict[str, bool] = {}
    any_batch = False
    with closing(_batches(loader)) as batches:
        while not any_batch or not all(scored.values()):
            batch, found = next(batches, None), dict[str, bool]()
            for ctx in () if batch is None else try_stages(runner, model, batch, criterion):
                counted = [(name, e) for name, e in ctx.scores if e.weight] or ctx.scores
                found |= {name: found.get(name) or e.left_out < e.size for name, e in counted}
                if batch is not None and not ctx.epoch and not ctx.scores.is_empty():
                    tried = Tried(batch, ctx, criterion)
            shared = world.gather(None if batch is None else found)
            if all(each is None for each in shared):
                break
            any_batch = True
            for each in filter(None, shared):
                scored |= {name: scored.get(name) or valid for name, valid in each.items()}
    if not any_batch:
        raise BadValueError(f"The {stage} loader gives no batch. Check the {stage} dataset.")
    if lacking := [name for name, valid in scored.items() if not valid]:
        raise BadValueError(
            f"The {stage} set has nothing for {' or '.join(lacking)} to score: every pixel is "
            "masked or no-data, or no valid area is as large as the metric's window. Check the "
            "masks, in which 0 means leave out, and the field that y_mask reads."
        ).at(criterion)
    if isinstance(loader, EvaluationBatches) and tried is not None:
        largest = max(loader, key=_size)
        if _size(largest) > _size(tried.batch):
            list(try_stages(runner, model, largest, criterion))
    return tried


def try_stages(
    runner: EpochRunner, model: Model, batch: Batch, criterion: Criterion
) -> Iterator[RunnerContext]:
    """Try a batch at every stage of the criteria, from the last to that of epoch 0."""
    criteria = runner.criteria(criterion)
    hooks = [*runner.hooks, *runner.trainer_hooks] if runner.training else []
    for epoch in reversed(switch_epochs(criteria)):
        follow_schedules(criteria, epoch)
        try:
            with buffers_kept(runner.prepare(model, criterion)):
                ctx = runner.try_batch(model, batch, criterion)
        except MissingFieldError:
            # Hooks do not run in a trial, and one of them may be what adds the field.
            if not any(overrides(h, "on_pre_step") and not is_built_in(h) for h in hooks):
                raise
        else:
            ctx.epoch = epoch
            yield ctx


def _batches(loader: Loader) -> Generator[Batch, None, None]:
    yield from loader
    if not isinstance(loader, TrainingBatches):
        return
    epoch, samples = loader.epoch, len(loader) * loader.batch_size
    passes = max(min(_PATCHES_SOUGHT // samples, 100), 3 * len(loader.dataset) // samples)
    try:
        for later in range(1, passes):
            loader.set_epoch(epoch + later)
            yield from loader
    finally:
        loader.set_epoch(epoch)


def _size(batch: Batch) -> int:
    return sum(tensor.numel() for _, tensor in named_tensors(batch))
