"""`PyTorchTrainer`: epochs of training and validation, which can be resumed."""

import json
import logging
import math
import time
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn

from srforge.dataset import TrainingBatches
from srforge.distributed import World
from srforge.errors import check_whole, is_out_of_memory
from srforge.metrics import Criterion, MetricScores
from srforge.models import as_model
from srforge.tracking import Record
from srforge.training import criteria
from srforge.training.context import TrainerContext
from srforge.training.divergence import DivergenceCheck
from srforge.training.hooks.hook import Hook, Hooks, checked_hooks
from srforge.training.hooks.saver import PyTorchModelSaver
from srforge.training.preemption import Supervisor
from srforge.training.runners.runner import EpochRunner, Loader
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.schedule import Schedules
from srforge.training.schedule_checks import refuse_idle_schedules
from srforge.training.signals import sigterm_as_exit
from srforge.training.state.best import Bests, Verdict, on_host
from srforge.training.state.ema import AveragedResults, MovingAverage, with_weights
from srforge.training.state.progress import EpochProgress, resumed_batch
from srforge.training.state.randomness import RandomStreams, separate_ranks
from srforge.training.state.run_state import RunState
from srforge.training.step.epoch_scores import EpochScores
from srforge.training.stop import StopCondition
from srforge.training.trial import check_parts, try_loader

log = logging.getLogger(__name__)


class PyTorchTrainer(RunState):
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
        check_parts(training_epoch_runner, validation_epoch_runner, stop_condition)
        super().__init__(training_epoch_runner.device)
        self.model = as_model(model)
        self.training_epoch_runner = training = training_epoch_runner
        self.validation_epoch_runner = validation_epoch_runner
        self.training_criterion = criteria.checked_criterion(training_criterion, "The loss")
        self.validation_criterion = criteria.checked_criterion(validation_criterion, "Validation")
        self._trained = training.criteria(training_criterion)
        for criterion in self._trained:
            criteria.refuse_undifferentiable(criterion)
        training.adopt_parameters(self.model, training_criterion)
        self.check_schedules = check_schedules
        self.lr_scheduler, self.stop_condition = lr_scheduler, stop_condition
        self.hooks = checked_hooks(hooks)
        self._network = self.model.predicting_part()
        self._average = None if ema is None else MovingAverage(self._network, ema)
        self._schedules = Schedules(lr_scheduler, lr_scheduler_interval)
        self._bests, self._divergence, self._epochs_trained = Bests(), DivergenceCheck(), 0
        self._connect()

    def train(self, epochs: int, training_loader: Loader, validation_loader: Loader) -> int:
        """Train until `epochs` have been done in all. Returns how many this call added.

        A run that has diverged raises `DivergedError`, once everything is saved.
        """
        check_whole("Training", "epochs", epochs, 1)
        self._connect(training_loader, validation_loader)
        self._epochs_trained = 0
        try:
            return self._train(epochs, training_loader, validation_loader)
        except Exception as error:
            # Other processes could not be told to go back to the checkpoint.
            retry = self._saver and World.current().size == 1 and is_out_of_memory(error)
            if not (retry and getattr(training_loader, "keep_on_host", bool)()):
                raise
        log.info("The network needs the GPU's memory, so the images go back to the host.")
        return self._train(epochs, training_loader, validation_loader)

    def check(self, training_loader: Loader, validation_loader: Loader) -> None:
        """Try batches of each loader at every stage of its criterion. Nothing is changed."""
        self._connect(training_loader, validation_loader)
        runners = self.training_epoch_runner, self.validation_epoch_runner
        with self._streams.rewound():
            tried = try_loader(runners[0], self.model, training_loader, self.training_criterion)
            other = try_loader(runners[1], self.model, validation_loader, self.validation_criterion)
        self._divergence.note_trial(tried, other)
        criteria.warn_of_free_uncertainty(self.training_criterion)
        criteria.follow_schedules([self.training_criterion], self.epoch)

    def check_new_run(self) -> None:
        """Refuse a precision in which the model fails, and a loss that may train its own judge."""
        self.training_epoch_runner.check_new_run(self.model, self.training_criterion)
        self.validation_epoch_runner.check_precision(self._network)

    def refuse_idle_schedules(self, epochs: int, batches: int | None, slack: int = 1) -> None:
        """Refuse a schedule that could not act in `slack` times `epochs`, of `batches` each."""
        every = [*self._trained, self.validation_criterion]
        refuse_idle_schedules(self._schedules, every, epochs, self._steps(batches), slack)

    @property
    def steps(self) -> int:
        return self._schedules.steps

    def kept_weights(self) -> dict[str, Tensor]:
        """What a model file holds: the generator's weights, averaged if there is an `ema`."""
        return self._network.state_dict() | self._averages()

    def _train(self, epochs: int, training: Loader, validation: Loader) -> int:
        world, runner, saver = World.current(), self.training_epoch_runner, self._saver
        with sigterm_as_exit(), saver.folder if saver else nullcontext(), ExitStack() as cleanup:
            runner.prepare(self.model, self.training_criterion)
            stored = saver.restore(self) if saver else {}
            if not (self.epoch or stored):
                separate_ranks(world.rank, 0)
            if self.epoch < epochs and not self.stopped:
                self.check(training, validation)
                if saver and stored.get("format_version") == 1:
                    self._rescore_best(saver.best_weights(), validation)
                self._plan(epochs, stored, training)
                world.broadcast([*self.model.parameters(), *self.model.buffers()])
                folder = saver.folder.path if saver else None
                given = (runner.optimizer, self.epoch, epochs, self.history, world, cleanup, folder)
                ctx = TrainerContext(self, self.model, *given, self._bests.summary)
                self._run_epochs(ctx, training, validation, stored)
                if isinstance(training, TrainingBatches):
                    training.discard_scratch()
        self._divergence.raise_if_diverged(self._bests.summary["best_epoch"])
        return self._epochs_trained

    def _plan(self, epochs: int, stored: dict[str, Any], training: Loader) -> None:
        batches = len(training) if isinstance(training, Sized) else None
        if not (self.epoch or stored):
            self.check_new_run()
            if self.check_schedules and epochs > 1:
                # A script may well call this again, with more epochs.
                self.refuse_idle_schedules(epochs, batches, slack=2)
        done = (self.epoch + ("record" in stored)) * (self._steps(batches) or 0)
        if batches and "progress" in stored:
            per_step = self.training_epoch_runner.gradient_accumulation_steps
            done += math.ceil(resumed_batch(stored["progress"], batches, per_step) / per_step)
        self._schedules.plan(epochs, done, self._steps(batches))

    def _run_epochs(
        self, ctx: TrainerContext, training: Loader, validation: Loader, stored: dict[str, Any]
    ) -> None:
        self._divergence.begin()
        # An unbroken run would not make these hooks' random draws a second time.
        with self._streams.rewound() if self.epoch or stored else nullcontext():
            self._hooks("on_training_began", ctx)
        with self._supervised(stored) as supervisor:
            while self.epoch < ctx.epochs and not self.stopped:
                ctx.epoch = self.epoch
                with ExitStack() as guard:
                    if "record" in stored:
                        record = self._recall_training(ctx, stored)
                    else:
                        record = self._train_epoch(ctx, training, stored.get("progress"), guard)
                    if supervisor:
                        guard.enter_context(supervisor.validating(self.validation_epoch_runner))
                    with with_weights(self._network, self._averages()):
                        ctx.validation_scores = self.validation_epoch_runner.run_epoch(
                            self.model, validation, self.epoch, self.validation_criterion
                        )
                self._finish_epoch(ctx, record)
                self._epochs_trained, stored = self._epochs_trained + 1, {}
            self._hooks("on_training_ended", ctx)

    def _supervised(self, stored: dict[str, Any]) -> AbstractContextManager[Supervisor | None]:
        if self._saver is None:
            return nullcontext()
        progress = EpochProgress(self._parts(), self._streams, stored)
        return Supervisor(self, self._saver, progress).watching(self.training_epoch_runner)

    def _train_epoch(
        self, ctx: TrainerContext, training: Loader, progress: Any, guard: ExitStack
    ) -> Record:
        """Train, and have the result saved if `guard` is left by an error."""
        started = time.perf_counter() - (progress["seconds"] if progress else 0)
        ctx.training_scores = self.training_epoch_runner.run_epoch(
            self.model, training, self.epoch, self.training_criterion
        )
        record: Record = {"epoch": self.epoch, "lr": float(self._schedules.lr)}
        record["seconds"] = time.perf_counter() - started
        ctx.world.broadcast([*self.model.buffers(), *self._averages().values()])
        record["training"] = on_host(ctx.training_scores.as_raw_flat_dict())
        if self._saver:
            trained = {"record": json.dumps(record), "scores": ctx.training_scores.state()}
            state = self.state_dict() | trained
            guard.enter_context(self._saver.validating(state, record["seconds"]))
        return record

    def _recall_training(self, ctx: TrainerContext, state: dict[str, Any]) -> Record:
        """What `_train_epoch` left in an earlier call."""
        if ctx.world.is_main:
            log.info("Epoch %d was trained before, and is now validated.", self.epoch)
        criteria.follow_schedules(self._trained, self.epoch)
        finalizers, device = criteria.finalizers(self._trained), self.training_epoch_runner.device
        ctx.training_scores = EpochScores(self.epoch).recall([state["scores"]], finalizers, device)
        return json.loads(state["record"])

    def _finish_epoch(self, ctx: TrainerContext, record: Record) -> None:
        record["validation"] = on_host(ctx.validation_scores.as_raw_flat_dict())
        self.history.append(record)
        self._schedules.end_epoch()
        ctx.is_best = self._judge(ctx.epoch, ctx.validation_scores).is_best
        self.epoch, self._divergence.finding = ctx.epoch + 1, None
        if self.stopped or self.epoch >= ctx.epochs:
            with self._streams.rewound():
                self._divergence.end(self.training_epoch_runner, self.model, self._trained[0])
            criteria.follow_schedules(self._trained, ctx.epoch)
        self._hooks("on_trainer_epoch_finished", ctx)
        if self.stopped:
            log.info("The stop condition ended training after epoch %d.", ctx.epoch)

    def _judge(self, epoch: int, scores: MetricScores) -> Verdict:
        """Show validation scores to all that follow them: the best, plateaus and stopping."""
        verdict = self._bests.update(epoch, scores, criteria.total_terms(self.validation_criterion))
        self._schedules.step_plateaus(verdict)
        if self.stop_condition is not None:
            if verdict.restarted:
                self.stop_condition.restart()
            self.stopped = bool(self.stop_condition(epoch, verdict.total))
        return verdict

    def _rescore_best(self, weights: dict[str, Tensor] | None, validation: Loader) -> None:
        """The scores of format 1 may be in other units, so its best model is validated again."""
        epoch, scores = self._bests.summary["best_epoch"], None
        if weights and epoch is not None:
            with self._streams.rewound(), with_weights(self._network, weights):
                scores = self.validation_epoch_runner.run_epoch(
                    self.model, validation, epoch, self.validation_criterion, hooks=False
                )
        if scores is None:
            self._bests.forget()
        elif not self._bests.is_same_as_best(scores):
            log.info("Validation is now in other units, so epoch %d was scored again.", epoch)
            self._bests.forget()
            self._judge(epoch, scores)

    def _connect(self, *loaders: Loader) -> None:
        """Share hooks with the runners, and find the saver and the loaders' generators."""
        training, validation = self.training_epoch_runner, self.validation_epoch_runner
        own: list[Hook] = [self._schedules]
        if average := self._average:
            own += [average, AveragedResults(average, training.predict, self._trained)]
        training.trainer_hooks, validation.trainer_hooks = [*self.hooks, *own], self.hooks
        hooks = [*self.hooks, *training.hooks, *validation.hooks]
        savers = [hook for hook in hooks if isinstance(hook, PyTorchModelSaver)]
        # Saving comes last, when nothing more can change the epoch's state.
        self._hooks = Hooks([*(hook for hook in hooks if hook not in savers), *savers])
        self._saver = savers[0] if savers else None
        self._streams = RandomStreams(training.device, loaders)

    def _steps(self, batches: int | None) -> int | None:
        accumulated = self.training_epoch_runner.gradient_accumulation_steps
        return batches and math.ceil(batches / accumulated)

    def _averages(self) -> dict[str, Tensor]:
        return self._average.averages if self._average else {}

    def _parts(self) -> dict[str, Any]:
        parts = {
            "model": self.model,
            "criteria": nn.ModuleList(self._trained),
            "runner": self.training_epoch_runner,
            "schedules": self._schedules,
            "ema": self._average,
            "stop_condition": self.stop_condition,
            "bests": self._bests,
            "divergence": self._divergence,
            "hooks": self._hooks,
        }
        return {name: part for name, part in parts.items() if part is not None}
