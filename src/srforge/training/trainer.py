"""`PyTorchTrainer`: epochs of training and validation, which can be resumed."""

import json
import logging
import math
import time
from collections.abc import Sequence, Sized
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from srforge.distributed import World
from srforge.errors import BadFileError, BadTypeError, check_whole
from srforge.metrics import Criterion
from srforge.models import GANModel, as_model
from srforge.tracking import Record
from srforge.training import criteria
from srforge.training.best import Bests
from srforge.training.checkpoint import storable
from srforge.training.context import TrainerContext, on_host
from srforge.training.ema import MovingAverage
from srforge.training.hooks.hook import Hook, Hooks, checked_hooks
from srforge.training.hooks.saver import PyTorchModelSaver
from srforge.training.randomness import RandomStreams, seed_everything
from srforge.training.runners.runner import EpochRunner, Loader
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.schedule import Schedules
from srforge.training.signals import sigterm_as_exit
from srforge.training.stop import StopCondition
from srforge.training.trial import refuse_empty, try_loader

log = logging.getLogger(__name__)


class PyTorchTrainer:
    """Trains a model. With a `PyTorchModelSaver` among its hooks, it resumes from that folder.

    Args:
        training_criterion: What is backpropagated.
        validation_criterion: Its weighted total picks the best epoch, and is given to plateau
            schedulers and to the stop condition.
        lr_scheduler: One learning-rate scheduler, or a list of them.
        hooks: They are called at the trainer's points and at those of both runners.
        ema: The decay of a moving average of the weights, which is then what is validated and
            what model files hold.
        lr_scheduler_interval: `step` or `epoch`. Unset, `OneCycleLR` and `CyclicLR` move at every
            step, and PyTorch's other schedulers after every epoch.
    """

    def __init__(
        self,
        model: nn.Module,
        training_epoch_runner: TrainingEpochRunner,
        validation_epoch_runner: EpochRunner,
        training_criterion: Criterion,
        validation_criterion: Criterion,
        lr_scheduler: Any = None,
        stop_condition: StopCondition | None = None,
        hooks: Hook | Sequence[Hook] | None = None,
        ema: float | None = None,
        lr_scheduler_interval: str | None = None,
    ) -> None:
        _check_parts(training_epoch_runner, validation_epoch_runner, stop_condition)
        self.model = as_model(model)
        self.training_epoch_runner = training = training_epoch_runner
        self.validation_epoch_runner = validation = validation_epoch_runner
        self.training_criterion = criteria.checked_criterion(training_criterion, "The loss")
        self.validation_criterion = criteria.checked_criterion(validation_criterion, "Validation")
        for criterion in training.criteria(training_criterion):
            criteria.refuse_undifferentiable(criterion)
        self.lr_scheduler, self.stop_condition = lr_scheduler, stop_condition
        self.hooks = checked_hooks(hooks)
        self.epoch, self.stopped = 0, False
        self.history: list[Record] = []
        self._history_lines: list[str] = []
        self._network = model.generator if isinstance(model, GANModel) else self.model
        self._average = None if ema is None else MovingAverage(self._network, ema)
        self._schedules = Schedules(lr_scheduler, lr_scheduler_interval)
        self._bests = Bests()
        self._streams = RandomStreams(training.device)
        self._criteria = nn.ModuleList(training.criteria(training_criterion))
        self._hooks = Hooks([*self.hooks, *training.hooks, *validation.hooks])

    def train(self, epochs: int, training_loader: Loader, validation_loader: Loader) -> int:
        """Train until `epochs` have been done in all. Returns how many this call added."""
        check_whole("Training", "epochs", epochs, 1)
        world, runner = World.current(), self.training_epoch_runner
        saver = self._connect(training_loader, validation_loader)
        with sigterm_as_exit(), saver.folder if saver else nullcontext(), ExitStack() as cleanup:
            runner.prepare(self.model, self.training_criterion)
            if not (saver and saver.restore(self)) and not self.epoch:
                self._separate_ranks(world)
            first = self.epoch
            if first >= epochs or self.stopped:
                return 0
            self.check(training_loader, validation_loader)
            world.broadcast([*self.model.parameters(), *self.model.buffers()])
            batches = len(training_loader) if isinstance(training_loader, Sized) else None
            steps = batches and math.ceil(batches / runner.gradient_accumulation_steps)
            self._schedules.plan(epochs, first, steps)
            folder = saver.folder.path if saver else None
            given = (runner.optimizer, first, epochs, self.history, world, cleanup, folder)
            ctx = TrainerContext(self, self.model, *given, self._bests.summary)
            try:
                # An unbroken run would not make these hooks' random draws a second time.
                with self._streams.rewound() if first else nullcontext():
                    self._hooks("on_training_began", ctx)
                if saver:
                    storable(self._hooks.state_dict(), "hooks")
                while self.epoch < epochs and not self.stopped:
                    self._run_epoch(ctx, training_loader, validation_loader)
                self._hooks("on_training_ended", ctx)
            except (KeyboardInterrupt, SystemExit):
                if saver and world.is_main:
                    log.warning("Interrupted. The same command resumes the run in %s.", folder)
                raise
        return self.epoch - first

    def check(self, training_loader: Loader, validation_loader: Loader) -> None:
        """Try a batch of each loader at every stage of its criterion. Nothing is changed."""
        self._connect(training_loader, validation_loader)
        stages = {
            "training": (self.training_epoch_runner, training_loader, self.training_criterion),
            "validation": (
                self.validation_epoch_runner,
                validation_loader,
                self.validation_criterion,
            ),
        }
        with self._streams.rewound():
            for stage, (runner, loader, criterion) in stages.items():
                found = try_loader(runner, self.model, loader, criterion)
                refuse_empty(stage, World.current().gather(found))
        for epoch in criteria.switch_epochs(self._criteria):  # type: ignore[arg-type]
            criteria.follow_schedules([self.training_criterion], epoch)
            if criteria.warn_of_free_uncertainty(self.training_criterion):
                break
        criteria.follow_schedules([self.training_criterion], self.epoch)

    def kept_weights(self) -> dict[str, Tensor]:
        """What a model file holds: the generator's weights, averaged if there is an `ema`."""
        return self._network.state_dict() | (self._average.averages if self._average else {})

    def _connect(self, *loaders: Loader) -> PyTorchModelSaver | None:
        """Hand the hooks to the runners, and find the saver."""
        training, validation = self.training_epoch_runner, self.validation_epoch_runner
        own = [self._schedules] if self._average is None else [self._schedules, self._average]
        training.trainer_hooks, validation.trainer_hooks = [*self.hooks, *own], self.hooks
        hooks = [*self.hooks, *training.hooks, *validation.hooks]
        savers = [hook for hook in hooks if isinstance(hook, PyTorchModelSaver)]
        # Saving comes last, when nothing more can change the epoch's state.
        self._hooks = Hooks([*(hook for hook in hooks if hook not in savers), *savers])
        self._streams = RandomStreams(training.device, loaders)
        return savers[0] if savers else None

    def _separate_ranks(self, world: World) -> None:
        """Processes that were seeded alike must not draw the same dropout and noise."""
        if not world.is_main:
            seed_everything(hash((torch.initial_seed(), world.rank, self.epoch)) % 2**63)

    def _run_epoch(self, ctx: TrainerContext, training: Loader, validation: Loader) -> None:
        ctx.epoch = epoch = self.epoch
        started = time.perf_counter()
        ctx.training_scores = self.training_epoch_runner.run_epoch(
            self.model, training, epoch, self.training_criterion
        )
        record: Record = {"epoch": epoch, "lr": float(self._schedules.lr)}
        record["seconds"] = time.perf_counter() - started
        averages = self._average.averages.values() if self._average else ()
        ctx.world.broadcast([*self.model.buffers(), *averages])
        with self._average.applied() if self._average else nullcontext():
            ctx.validation_scores = self.validation_epoch_runner.run_epoch(
                self.model, validation, epoch, self.validation_criterion
            )
        record["training"] = on_host(ctx.training_scores.as_raw_flat_dict())
        record["validation"] = on_host(ctx.validation_scores.as_raw_flat_dict())
        self.history.append(record)
        yardstick = criteria.yardstick(self.validation_criterion)
        verdict = self._bests.update(epoch, ctx.validation_scores, yardstick)
        self._schedules.end_epoch(verdict)
        if self.stop_condition is not None:
            if verdict.restarted:
                self.stop_condition.restart()
            self.stopped = bool(self.stop_condition(epoch, verdict.total))
        self.epoch, ctx.is_best = epoch + 1, verdict.is_best
        self._hooks("on_trainer_epoch_finished", ctx)
        if self.stopped:
            log.info("The stop condition ended training after epoch %d.", epoch)

    def _parts(self) -> dict[str, Any]:
        parts = {
            "model": self.model,
            "criteria": self._criteria,
            "runner": self.training_epoch_runner,
            "schedules": self._schedules,
            "ema": self._average,
            "stop_condition": self.stop_condition,
            "bests": self._bests,
            "hooks": self._hooks,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        """Everything that the next epoch depends on. Every process must call this."""
        # As text, each record is encoded once, and not walked again by every later checkpoint.
        self._history_lines += map(json.dumps, self.history[len(self._history_lines) :])
        return {
            "epochs_done": self.epoch,
            "stopped": self.stopped,
            "history": "\n".join(self._history_lines),
            "random": World.current().gather(self._streams.state_dict()),
        } | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            try:
                part.load_state_dict(state[name])
            except (KeyError, ValueError, RuntimeError) as error:
                raise BadFileError(
                    f"The checkpoint does not fit this trainer's {name} ({error}). Resume with the "
                    "settings that made it, or train in another folder."
                ) from error
        self.epoch, self.stopped = state["epochs_done"], state["stopped"]
        self._history_lines = state["history"].splitlines()
        self.history = list(map(json.loads, self._history_lines))
        world, streams = World.current(), state["random"]
        if world.rank < len(streams):
            self._streams.load_state_dict(streams[world.rank])
        else:
            self._separate_ranks(world)


def _check_parts(training: object, validation: object, stop_condition: object) -> None:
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
