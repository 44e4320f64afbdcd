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
from srforge.errors import BadFileError, BadTypeError, DivergedError, check_whole, is_out_of_memory
from srforge.metrics import Criterion, MetricScores
from srforge.models import as_model
from srforge.tracking import Record
from srforge.training import criteria
from srforge.training.context import TrainerContext, on_host
from srforge.training.divergence import Fit, divergence, fit_of, mean_fit
from srforge.training.hooks.hook import Hook, Hooks, checked_hooks
from srforge.training.hooks.saver import PyTorchModelSaver
from srforge.training.runners.runner import EpochRunner, Loader
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.schedule import Schedules
from srforge.training.schedule_checks import refuse_idle_schedules
from srforge.training.signals import sigterm_as_exit
from srforge.training.state.best import Bests
from srforge.training.state.checkpoint import storable
from srforge.training.state.ema import MovingAverage
from srforge.training.state.randomness import RandomStreams, seed_everything
from srforge.training.stop import StopCondition
from srforge.training.trial import Tried, try_loader, try_stages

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
        check_schedules: Refuse a new run of several epochs in which a schedule could never act.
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
        check_schedules: bool = True,
    ) -> None:
        _check_parts(training_epoch_runner, validation_epoch_runner, stop_condition)
        self.model = as_model(model)
        self.training_epoch_runner = training = training_epoch_runner
        self.validation_epoch_runner = validation = validation_epoch_runner
        self.training_criterion = criteria.checked_criterion(training_criterion, "The loss")
        self.validation_criterion = criteria.checked_criterion(validation_criterion, "Validation")
        for criterion in training.criteria(training_criterion):
            criteria.refuse_undifferentiable(criterion)
        training.adopt_parameters(self.model, training_criterion)
        self.check_schedules = check_schedules
        self.lr_scheduler, self.stop_condition = lr_scheduler, stop_condition
        self.hooks = checked_hooks(hooks)
        self.epoch, self.stopped = 0, False
        self.history: list[Record] = []
        self._history_lines: list[str] = []
        self._network = self.model.predicting_part()
        self._average = None if ema is None else MovingAverage(self._network, ema)
        self._schedules = Schedules(lr_scheduler, lr_scheduler_interval)
        self._bests, self._epochs_trained = Bests(), 0
        self._tried: Tried | None = None
        self._start: Fit | None = None
        self._divergence: str | None = None
        self._streams = RandomStreams(training.device)
        self._criteria = nn.ModuleList(training.criteria(training_criterion))
        self._hooks = Hooks([*self.hooks, *training.hooks, *validation.hooks])

    def train(self, epochs: int, training_loader: Loader, validation_loader: Loader) -> int:
        """Train until `epochs` have been done in all. Returns how many this call added.

        A run that has diverged raises `DivergedError`, once everything is saved.
        """
        check_whole("Training", "epochs", epochs, 1)
        saver, known = self._connect(training_loader, validation_loader), self._epochs_trained
        try:
            self._train(epochs, training_loader, validation_loader, saver)
            return self._epochs_trained - known
        except Exception as error:
            # Other processes could not be told to go back to the checkpoint.
            retry = saver and World.current().size == 1 and is_out_of_memory(error)
            if not (retry and getattr(training_loader, "keep_on_host", bool)()):
                raise
        log.info("The network needs the GPU's memory, so the images go back to the host.")
        self._train(epochs, training_loader, validation_loader, saver)
        return self._epochs_trained - known

    def _train(
        self,
        epochs: int,
        training_loader: Loader,
        validation_loader: Loader,
        saver: PyTorchModelSaver | None,
    ) -> None:
        world, runner = World.current(), self.training_epoch_runner
        with sigterm_as_exit(), saver.folder if saver else nullcontext(), ExitStack() as cleanup:
            runner.prepare(self.model, self.training_criterion)
            if not (saver and saver.restore(self)) and not self.epoch:
                self._separate_ranks(world)
            first = self.epoch
            if first >= epochs or self.stopped:
                self._refuse_diverged()
                return
            start = self.check(training_loader, validation_loader)
            batches = len(training_loader) if isinstance(training_loader, Sized) else None
            unvalidated = saver.unvalidated(first) if saver else None
            if unvalidated:
                self.load_state_dict(unvalidated)
            elif not first:
                self.check_precision()
                if self.check_schedules and epochs > 1:
                    # A script may well call this again, with more epochs.
                    self.refuse_idle_schedules(epochs, batches, slack=2)
            self._start = self._start or start
            world.broadcast([*self.model.parameters(), *self.model.buffers()])
            self._schedules.plan(epochs, first + bool(unvalidated), self._steps(batches))
            folder = saver.folder.path if saver else None
            given = (runner.optimizer, first, epochs, self.history, world, cleanup, folder)
            ctx = TrainerContext(self, self.model, *given, self._bests.summary)
            try:
                # An unbroken run would not make these hooks' random draws a second time.
                with self._streams.rewound() if first or unvalidated else nullcontext():
                    self._hooks("on_training_began", ctx)
                if saver:
                    storable(self._hooks.state_dict(), "hooks")
                while self.epoch < epochs and not self.stopped:
                    ctx.epoch = self.epoch
                    if unvalidated:
                        record, unvalidated = self._recall_training(ctx, unvalidated), None
                    else:
                        record = self._train_epoch(ctx, training_loader, saver)
                    self._finish_epoch(ctx, validation_loader, record)
                    self._epochs_trained += 1
                self._hooks("on_training_ended", ctx)
            except (KeyboardInterrupt, SystemExit):
                if saver and world.is_main:
                    log.warning("Interrupted. The same command resumes the run in %s.", folder)
                raise
        self._refuse_diverged()

    def check(self, training_loader: Loader, validation_loader: Loader) -> Fit | None:
        """Try batches of each loader at every stage of its criterion. Nothing is changed.

        Returns how well the model does on a training batch.
        """
        self._connect(training_loader, validation_loader)
        runners = self.training_epoch_runner, self.validation_epoch_runner
        with self._streams.rewound():
            tried = try_loader(runners[0], self.model, training_loader, self.training_criterion)
            other = try_loader(runners[1], self.model, validation_loader, self.validation_criterion)
        self._tried = tried if tried and mean_fit([tried.fit]) else None
        # One batch of patches may happen to be black.
        blank = max((each.fit.blank for each in (tried, other) if each), default=0.0)
        start = mean_fit(World.current().gather(tried and tried.fit._replace(blank=blank)))
        for epoch in criteria.switch_epochs(self._criteria):  # type: ignore[arg-type]
            criteria.follow_schedules([self.training_criterion], epoch)
            if criteria.warn_of_free_uncertainty(self.training_criterion):
                break
        criteria.follow_schedules([self.training_criterion], self.epoch)
        return start

    def check_precision(self) -> None:
        """Refuse a precision in which the model does not work."""
        self.training_epoch_runner.check_precision(self.model)
        self.validation_epoch_runner.check_precision(self._network)

    def refuse_idle_schedules(self, epochs: int, batches: int | None, slack: int = 1) -> None:
        """Refuse a schedule that could not act in `slack` times `epochs`, of `batches` each."""
        trained = self.training_epoch_runner.criteria(self.training_criterion)
        every = [*trained, self.validation_criterion]
        refuse_idle_schedules(self._schedules, every, epochs, self._steps(batches), slack)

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

    def _steps(self, batches: int | None) -> int | None:
        accumulated = self.training_epoch_runner.gradient_accumulation_steps
        return batches and math.ceil(batches / accumulated)

    def _train_epoch(
        self, ctx: TrainerContext, training: Loader, saver: PyTorchModelSaver | None
    ) -> Record:
        epoch, started = self.epoch, time.perf_counter()
        ctx.training_scores = self.training_epoch_runner.run_epoch(
            self.model, training, epoch, self.training_criterion
        )
        record: Record = {"epoch": epoch, "lr": float(self._schedules.lr)}
        record["seconds"] = time.perf_counter() - started
        averages = self._average.averages.values() if self._average else ()
        ctx.world.broadcast([*self.model.buffers(), *averages])
        record["training"] = on_host(ctx.training_scores.as_raw_flat_dict())
        if saver:
            trained = {"record": json.dumps(record), "scores": ctx.training_scores.state()}
            saver.save_unvalidated(self.state_dict() | trained)
        return record

    def _recall_training(self, ctx: TrainerContext, state: dict[str, Any]) -> Record:
        """What `_train_epoch` left in an earlier call."""
        if ctx.world.is_main:
            log.info("Epoch %d was trained before, and is now validated.", self.epoch)
        trained = self.training_epoch_runner.criteria(self.training_criterion)
        criteria.follow_schedules(trained, self.epoch)
        finalizers = {name: f for each in trained for name, f in each.finalizers().items()}
        # The code that finishes a hook's own pooled score is not stored.
        scores = state["scores"].items()
        known = {n: s for n, s in scores if n in finalizers or s["aggregate"] == "macro"}
        ctx.training_scores = MetricScores.from_states([known], finalizers)
        return json.loads(state["record"])

    def _finish_epoch(self, ctx: TrainerContext, validation: Loader, record: Record) -> None:
        epoch = self.epoch
        with self._average.applied() if self._average else nullcontext():
            ctx.validation_scores = self.validation_epoch_runner.run_epoch(
                self.model, validation, epoch, self.validation_criterion
            )
        record["validation"] = on_host(ctx.validation_scores.as_raw_flat_dict())
        self.history.append(record)
        total_terms = criteria.total_terms(self.validation_criterion)
        if total_terms and self.validation_epoch_runner.to_file_units:
            total_terms.append(("file units", 1.0))
        verdict = self._bests.update(epoch, ctx.validation_scores, total_terms)
        self._schedules.end_epoch(verdict)
        if self.stop_condition is not None:
            if verdict.restarted:
                self.stop_condition.restart()
            self.stopped = bool(self.stop_condition(epoch, verdict.total))
        self.epoch, ctx.is_best = epoch + 1, verdict.is_best
        last = self.stopped or self.epoch >= ctx.epochs
        self._divergence = self._find_divergence() if last else None
        self._hooks("on_trainer_epoch_finished", ctx)
        if self.stopped:
            log.info("The stop condition ended training after epoch %d.", epoch)

    def _find_divergence(self) -> str | None:
        runner, criterion = self.training_epoch_runner, self.training_criterion
        world, end = World.current(), None
        if self._start is None or not any(world.gather(self._tried is not None)):
            return None
        if self._tried is not None:
            with self._streams.rewound():
                *_, first_stage = try_stages(runner, self.model, self._tried.batch, criterion)
            end = fit_of(first_stage, criterion)
            criteria.follow_schedules(runner.criteria(criterion), self.epoch - 1)
        return divergence(self._start, mean_fit(world.gather(end)))

    def _refuse_diverged(self) -> None:
        best = self._bests.summary["best_epoch"]
        if best is None:
            raise DivergedError(
                "No epoch had a finite validation score, so there is no best model. Either the "
                "run diverged, and needs a lower learning rate, or the validation data holds NaN, "
                "which y_mask can mask. Mend that in a new run."
            )
        if self._divergence:
            raise DivergedError(
                f"The run diverged: {self._divergence}. Its best epoch was {best}, which may be "
                "of no use either. Start a new run with a lower learning rate (training.lr), or "
                "with the hook GradientClip."
            )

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
            "start": self._start and list(self._start),
            "divergence": self._divergence,
            "random": World.current().gather(self._streams.state_dict()),
        } | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            try:
                part.load_state_dict(state[name])
            except (KeyError, ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise BadFileError(
                    f"The checkpoint does not fit this trainer's {name} ({error}). Resume with the "
                    "settings that made it, or train in another folder."
                ) from error
        self.epoch, self.stopped = state["epochs_done"], state["stopped"]
        self._start = Fit(*state["start"]) if state.get("start") else None
        self._divergence = state.get("divergence")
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
