"""What happens between two steps: snapshots, timed checkpoints, and stopping without a loss."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice, pairwise
from typing import Any, NamedTuple, Self

from srforge.distributed import World
from srforge.distributed.world import host_group
from srforge.errors import BadFileError
from srforge.training.context import RunnerContext
from srforge.training.hooks.hook import Hook
from srforge.training.hooks.saver import PyTorchModelSaver
from srforge.training.runners.runner import EpochRunner, Loader, unsupervised
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.signals import Signals, leave
from srforge.training.state.progress import EpochProgress, can_seek
from srforge.training.state.run_state import RunState

log = logging.getLogger(__name__)


class _Reading(NamedTuple):
    """The batches of a step, or why there are none, and the generators before they were read.

    `vote` waits for what any process has to report: a signal, a failure, a checkpoint that is due.
    """

    place: int
    batches: list[Mapping[str, Any]]
    failure: Exception | None
    random: dict[str, Any] | None
    vote: Callable[[], list[int]]


class Supervisor(Hook):
    """Hands a trainer's runners their batches, and has the run saved between steps."""

    def __init__(
        self, trainer: RunState, saver: PyTorchModelSaver, progress: EpochProgress
    ) -> None:
        self.trainer, self.saver, self.progress = trainer, saver, progress
        self._streams, self._signals = progress.streams, Signals()

    @contextmanager
    def watching(self, training: TrainingEpochRunner) -> Iterator[Self]:
        """Inside the block, a signal takes effect where all processes can stop together."""
        self._per_step = training.gradient_accumulation_steps
        with host_group(), self._signals.held():
            training.supervise = self._training
            training.trainer_hooks.append(self)  # After the moving average, which it may save.
            try:
                yield self
            finally:
                training.supervise = unsupervised
                training.trainer_hooks = [h for h in training.trainer_hooks if h is not self]
            self._stop_if_asked()

    @contextmanager
    def validating(self, validation: EpochRunner) -> Iterator[None]:
        """Only here may a signal end that runner at once: a hook may call it with work unsaved."""
        validation.supervise = self._validation
        try:
            yield
        finally:
            validation.supervise = unsupervised

    def on_post_step(self, ctx: RunnerContext) -> None:
        self.saver.snapshot_if_due(self.trainer)

    @contextmanager
    def _training(
        self, ctx: RunnerContext, loader: Loader, start: Callable[[], None]
    ) -> Iterator[Loader]:
        with self._interruptible():  # Finding the place again may take long.
            batches = self.progress.open(ctx, loader, start)
        yield self._with_pauses(ctx, batches, can_seek(loader))

    @contextmanager
    def _validation(
        self, _: RunnerContext, loader: Loader, start: Callable[[], None]
    ) -> Iterator[Loader]:
        start()
        with self._interruptible():  # The saver holds the state from before it.
            yield loader

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """A signal ends the block at once, and the other processes learn of it at their end."""
        self._stop_if_asked()
        try:
            with self._signals.reading(interruptible=True):
                yield
        except (KeyboardInterrupt, SystemExit):
            if not self._signals.received:
                raise
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if number := max(World.current().gather(self._signals.received)):
            leave(number)

    def _with_pauses(self, ctx: RunnerContext, batches: Iterator[Any], seeks: bool) -> Loader:
        first, readings = ctx.batch_index, self._readings(ctx, batches, seeks)
        if seeks and ctx.world.size > 1:
            # Cast a step ahead, the votes have arrived when they are needed, and nobody waits.
            readings = (reading for reading, _ in pairwise(readings))
        for reading in readings:
            signal, failed, due = reading.vote()
            if reading.place == ctx.batches and not failed:
                signal = due = 0  # The epoch is trained, and validation sees to those.
            if (signal or failed or due) and reading.place > first:
                self._save(ctx, reading)
                if (signal or failed) and ctx.world.is_main:
                    log.warning("The run is saved after step %d.", self.trainer.steps)
            if signal:
                leave(signal)
            if failed:
                told = ctx.world.gather(reading.failure and str(reading.failure))
                rank = next(rank for rank, text in enumerate(told) if text is not None)
                raise reading.failure or BadFileError(f"Process {rank} got no batch: {told[rank]}")
            yield from reading.batches
            if len(reading.batches) < self._per_step:
                return

    def _readings(
        self, ctx: RunnerContext, batches: Iterator[Any], seeks: bool
    ) -> Iterator[_Reading]:
        """They never end, so that every process casts as many votes, whatever befalls it."""
        failure, clock = None, time.monotonic()
        for place in count(ctx.batch_index, self._per_step):
            group, random = [], None if seeks else self._streams.state_dict()
            if not failure and (not self._signals.received or place == ctx.batches):
                try:
                    with self._signals.reading():
                        group = list(islice(batches, self._per_step))
                except Exception as error:
                    failure = error
            now = time.monotonic()
            if due := ctx.world.is_main and now - clock >= self.saver.checkpoint_seconds:
                clock = now
            vote = ctx.world.start_max([self._signals.received, failure is not None, due])
            yield _Reading(place, group, failure, random, vote)

    def _save(self, ctx: RunnerContext, reading: _Reading) -> None:
        with self._streams.rewound():
            if reading.random:
                self._streams.load_state_dict(reading.random)
            state = self.trainer.state_dict()
        self.saver.save(state | {"progress": self.progress.state(ctx, reading.place)})
