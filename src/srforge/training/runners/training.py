"""The training loop."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from srforge.data import Entry
from srforge.errors import BadValueError, check_whole
from srforge.metrics import Criterion, MetricScores
from srforge.models import Model
from srforge.torch_internals import compiled
from srforge.training.context import RunnerContext
from srforge.training.criteria import (
    current_terms,
    own_parameters,
    refuse_disconnected,
    refuse_unclear_networks,
)
from srforge.training.hooks.hook import Hook, Hooks
from srforge.training.runners.runner import EpochRunner, Loader, Postprocessor, map_fields
from srforge.training.step.accumulation import Accumulation
from srforge.training.step.buffers import BufferGuard, buffers_kept
from srforge.training.step.cuda_graph import Outcome, Step, StepGraphs
from srforge.training.step.epoch_scores import Scored
from srforge.training.step.replayable import obstacle, unknown_code
from srforge.training.step.update import Update

Forward = Callable[[RunnerContext, Criterion], None]
"""Takes `ctx.entry` through a network, and sets `ctx.scores`."""


class TrainingEpochRunner(EpochRunner):
    """Trains a model for one epoch. A step that is not finite is skipped, with a warning.

    Args:
        gradient_accumulation_steps: Batches that make one step, as if they were joined.
        compile: Run the model through `torch.compile` while it trains.
        cuda_graph: Replay steps as a CUDA graph. Unset, that is done on a GPU when all the code
            in a step is known to do the same each time; True declares that of the rest.

    The other arguments are those of `EpochRunner`.
    """

    training = True
    adversarial = False

    def __init__(
        self,
        optimizer: Optimizer,
        device: str | torch.device | None = "auto",
        precision: str = "fp32",
        postprocessor: Postprocessor = None,
        hooks: Hook | Sequence[Hook] | None = None,
        gradient_accumulation_steps: int = 1,
        compile: bool = False,
        cuda_graph: bool | None = None,
    ) -> None:
        super().__init__(device, precision, postprocessor, hooks)
        check_whole(
            type(self).__name__, "gradient_accumulation_steps", gradient_accumulation_steps, 1
        )
        self.gradient_accumulation_steps = gradient_accumulation_steps
        self.compile, self.cuda_graph = compile, cuda_graph
        self.updates = [Update(optimizer, self.device, precision == "fp16")]
        self._adopted: set[Criterion] = set()
        self.graphs = StepGraphs(self.device)

    @property
    def optimizer(self) -> Optimizer:
        return self.updates[0].optimizer

    @property
    def optimizers(self) -> list[Optimizer]:
        return [update.optimizer for update in self.updates]

    def prepare(self, model: nn.Module, criterion: Criterion) -> Model:
        model = super().prepare(model, criterion)
        # Other people's code may call `view`, which channels-last tensors can refuse.
        if self.device.type == "cuda" and not unknown_code([model]):
            for module in model.modules():
                if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                    module.to(memory_format=torch.channels_last)
        self.adopt_parameters(model, criterion)
        for update in self.updates:
            update.prepare()
        return model

    def adopt_parameters(self, model: nn.Module, criterion: Criterion) -> None:
        """Give the criteria's own parameters to the optimizers that minimise those criteria."""
        for each in self.criteria(criterion):
            if each not in self._adopted:
                self._adopted.add(each)
                held = self._held(model)
                learnt = own_parameters(each, networks=False)
                names = {parameter: name for name, parameter in learnt if parameter not in held}
                self._update_of(each).adopt({name: p for p, name in names.items()})

    def check_new_run(self, model: nn.Module, criterion: Criterion) -> None:
        """Refuse what a run that is under way may keep."""
        self.check_precision(model)
        for each in self.criteria(criterion):
            refuse_unclear_networks(each, self._held(model))

    def _held(self, model: nn.Module) -> set[Tensor]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        return {*model.parameters(), *(p for group in groups for p in group["params"])}

    def _update_of(self, criterion: Criterion) -> Update:
        return self.updates[0]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": [update.state_dict() for update in self.updates]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for update, saved in zip(self.updates, state["updates"], strict=True):
            update.load_state_dict(saved)

    def _run(self, ctx: RunnerContext, loader: Loader, criterion: Criterion) -> None:
        if not ctx.epoch:
            self.check_new_run(ctx.model, criterion)
        if len(lengths := set(ctx.world.gather(ctx.batches))) > 1:
            raise BadValueError(
                f"The processes have {' and '.join(map(str, lengths))} training batches, so one "
                "would wait for ever. Give each the same number, as TrainingBatches does."
            )
        for update in self.updates:
            ctx.cleanup.callback(update.release_ddp)
        step = self._fastest_step(ctx, criterion)
        numbered = enumerate(loader, ctx.batch_index)
        while group := list(islice(numbered, self.gradient_accumulation_steps)):
            batches, self._first_batch, ctx.optimizer = [], group[0][0], self.optimizer
            for ctx.batch_index, batch in group:
                ctx.entry = self._on_device(batch)
                self._hooks("on_pre_step", ctx)
                ctx.samples += ctx.entry.batch_size
                batches.append(ctx.entry)
            ctx.entry, scores, skipped = step(batches)
            ctx.scores, ctx.optimizer = scores[-1], self.optimizer
            scored = zip(group, batches, scores, strict=True)
            ctx.accumulated.add_step([Scored(i, b.name, s) for (i, _), b, s in scored], skipped)
            self._hooks("on_post_step", ctx)
        if not ctx.samples:
            raise BadValueError("The training loader gave no batch. Check the training dataset.")

    def _fastest_step(self, ctx: RunnerContext, criterion: Criterion) -> Step:
        self._buffers = BufferGuard(ctx.model)
        terms = current_terms(*self.criteria(criterion))
        self._pooled = [m.name for m, weight in terms if weight and m.aggregate == "micro"]
        if self.compile:
            _compile_for_this_epoch(ctx)
        step = partial(self._guarded_step, ctx, criterion)
        if self.device.type != "cuda" or self.cuda_graph is False:
            return step
        parts = [ctx.model, self.criteria(criterion), self.postprocessor]
        hooks = self._hooks.acting_in_steps()
        if reason := obstacle(ctx.world, self.updates, hooks, parts, bool(self.cuda_graph)):
            self.graphs.explain(reason)
            return step
        return self.graphs.for_epoch(step, self._active_updates(criterion), terms, ctx.cleanup)

    def _active_updates(self, criterion: Criterion) -> list[Update]:
        return self.updates

    def _guarded_step(
        self, ctx: RunnerContext, criterion: Criterion, batches: list[Entry]
    ) -> Outcome:
        self._buffers.remember()
        entries, scores, skipped = self._step(ctx, criterion, batches)
        self._buffers.undo_if(skipped)
        return Outcome(entries[-1], scores, skipped)

    def _step(
        self, ctx: RunnerContext, criterion: Criterion, batches: list[Entry]
    ) -> tuple[list[Entry], list[MetricScores], Tensor]:
        return self._optimise(ctx, self.updates[0], self._forward, criterion, batches)

    def _forward(self, ctx: RunnerContext, criterion: Criterion) -> None:
        ctx.entry = self.predict(ctx.model, ctx.entry)
        ctx.scores = criterion(ctx.entry)
        self._hooks("on_post_forward", ctx)

    def _try(self, ctx: RunnerContext, criterion: Criterion) -> None:
        self._forward(ctx, criterion)
        refuse_disconnected(ctx.scores, self.updates[0].network_parameters)

    def _optimise(
        self,
        ctx: RunnerContext,
        update: Update,
        forward: Forward,
        criterion: Criterion,
        batches: list[Entry],
    ) -> tuple[list[Entry], list[MetricScores], Tensor]:
        """One step of one optimizer. Returns each batch's entry and scores, and its verdict."""
        ctx.optimizer = update.optimizer
        previews = self._preview(ctx, forward, criterion, batches[1:])
        sizes = [batch.batch_size for batch in batches]
        joined = Accumulation(sizes, self._pooled, previews, ctx.world, self.device)

        def loss(place: int) -> Tensor:
            ctx.batch_index, ctx.entry = self._first_batch + place, batches[place]
            forward(ctx, criterion)
            return joined.loss(place, ctx.scores)

        update.clear()
        entries, scores = [], []
        for place in range(len(batches)):
            update.accumulate(partial(loss, place), ctx.world, last=place == len(batches) - 1)
            ctx.entry = map_fields(Tensor.detach, ctx.entry)
            ctx.scores = ctx.scores.detached(cpu=False)
            entries.append(ctx.entry)
            scores.append(ctx.scores)
        overflowed = update.unscale()
        self._hooks("on_post_backward", ctx)
        return entries, scores, update.step(overflowed)

    @torch.no_grad()
    def _preview(
        self, ctx: RunnerContext, forward: Forward, criterion: Criterion, batches: list[Entry]
    ) -> list[MetricScores]:
        """The scores of batches to come, on which the gradient of a micro score depends."""
        if not batches or not self._pooled:
            return []
        hooks, self._hooks = self._hooks, Hooks()
        previews = []
        try:
            with buffers_kept(ctx.model):
                for ctx.entry in batches:
                    forward(ctx, criterion)
                    previews.append(ctx.scores)
        finally:
            self._hooks = hooks
        return previews


def _compile_for_this_epoch(ctx: RunnerContext) -> None:
    # Validation stays eager: images of many sizes would each be compiled. So does a
    # discriminator, whose gradient penalty needs a second derivative.
    network = ctx.model.predicting_part()
    for module in network.modules():
        if isinstance(module, Model) and type(module).run is Model.run:
            ctx.cleanup.enter_context(compiled(module))
