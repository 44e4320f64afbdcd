"""Training a generator against a discriminator."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from srforge.data import Entry, map_tensors
from srforge.errors import BadTypeError, BadValueError, MissingFieldError, did_you_mean
from srforge.metrics import Criterion, MetricScores
from srforge.models import GANModel, Model
from srforge.training.context import RunnerContext
from srforge.training.criteria import (
    checked_criterion,
    current_terms,
    fields_read,
    refuse_disconnected,
    weighted_metrics,
)
from srforge.training.hooks.hook import Hook
from srforge.training.runners.runner import Postprocessor
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.step.update import Update

SCORE_FIELDS = {"real_score", "fake_score"}


class GANTrainingRunner(TrainingEpochRunner):
    """Trains a `GANModel`: in each step the generator, then the discriminator on the same images.

    The discriminator's logits are the fields `real_score` and `fake_score`. While no weighted term
    of the generator reads them, as before a `LossScheduler` switches one on, it rests.

    Args:
        d_criterion: What the discriminator minimises.
        g_criterion: The generator's adversarial term, added to the trainer's criterion. It may be
            left out if that criterion holds the term itself.
        real_field: The field of real images.
        fake_field: The field of generated images; the generator's first output unless given.

    The other arguments are those of `TrainingEpochRunner`.
    """

    adversarial = True

    def __init__(
        self,
        optimizer_G: Optimizer,
        optimizer_D: Optimizer,
        d_criterion: Criterion,
        g_criterion: Criterion | None = None,
        real_field: str = "hr",
        fake_field: str | None = None,
        device: str | torch.device | None = "auto",
        precision: str = "fp32",
        postprocessor: Postprocessor = None,
        hooks: Hook | Sequence[Hook] | None = None,
        gradient_accumulation_steps: int = 1,
        compile: bool = False,
        cuda_graph: bool | None = None,
    ) -> None:
        options = (gradient_accumulation_steps, compile, cuda_graph)
        super().__init__(optimizer_G, device, precision, postprocessor, hooks, *options)
        self.updates.append(Update(optimizer_D, self.device, precision == "fp16"))
        self.d_criterion = checked_criterion(d_criterion, "d_criterion")
        if g_criterion is not None:
            checked_criterion(g_criterion, "g_criterion")
        self.g_criterion = g_criterion
        self.real_field, self.fake_field = real_field, fake_field

    def criteria(self, criterion: Criterion) -> list[Criterion]:
        return [c for c in (criterion, self.g_criterion, self.d_criterion) if c is not None]

    def prepare(self, model: nn.Module, criterion: Criterion) -> Model:
        if not isinstance(model, GANModel):
            raise BadTypeError(
                f"GANTrainingRunner trains a GANModel(generator, discriminator), not a "
                f"{type(model).__name__}."
            ).at(model, "_target")
        super().prepare(model, criterion)
        pairs = (("G", model.discriminator, "generator"), ("D", model.generator, "discriminator"))
        for update, (letter, rival, own) in zip(self.updates, pairs, strict=True):
            if set(update.parameters) & set(rival.parameters()):
                raise BadValueError(
                    f"optimizer_{letter} holds parameters of the other network. Give it those of "
                    f"the {own} alone."
                ).at(self, f"params.optimizer_{letter}")
        return model

    def _update_of(self, criterion: Criterion) -> Update:
        return self.updates[criterion is self.d_criterion]

    def _active_updates(self, criterion: Criterion) -> list[Update]:
        weighted = weighted_metrics(*self._generator_criteria(criterion))
        return self.updates if SCORE_FIELDS & fields_read(weighted) else self.updates[:1]

    def _generator_criteria(self, criterion: Criterion) -> list[Criterion]:
        if self.g_criterion is None or not weighted_metrics(self.g_criterion):
            return [criterion]
        return [criterion, self.g_criterion]

    def _step(
        self, ctx: RunnerContext, criterion: Criterion, batches: list[Entry]
    ) -> tuple[list[Entry], list[MetricScores], Tensor]:
        entries, scores, skipped = super()._step(ctx, criterion, batches)
        for update in self._active_updates(criterion)[1:]:
            entries, judged, flag = self._optimise(
                ctx, update, self._discriminate, self.d_criterion, entries
            )
            scores = [own.merge(other) for own, other in zip(scores, judged, strict=True)]
            skipped = torch.maximum(skipped, flag)
        return entries, scores, skipped

    def _forward(self, ctx: RunnerContext, criterion: Criterion) -> None:
        entry = self.predict(ctx.model, ctx.entry)
        criteria = self._generator_criteria(criterion)
        read = fields_read(metric for metric, _ in current_terms(*criteria))
        discriminator = cast(GANModel, ctx.model).discriminator
        if read & SCORE_FIELDS:
            real, fake = self._images(ctx.model, entry)
            trained = [p for p in discriminator.parameters() if p.requires_grad]
            _set_trainable(trained, False)
            try:
                if "real_score" in read:
                    entry.real_score = self._call(discriminator, real)
                if "fake_score" in read:
                    entry.fake_score = self._call(discriminator, fake)
            finally:
                _set_trainable(trained, True)
        ctx.entry, ctx.scores = entry, criterion(entry)
        for adversarial in criteria[1:]:
            ctx.scores = ctx.scores.merge(adversarial(entry))
        self._hooks("on_post_forward", ctx)

    def _discriminate(self, ctx: RunnerContext, criterion: Criterion) -> None:
        discriminator = cast(GANModel, ctx.model).discriminator
        real, fake = self._images(ctx.model, ctx.entry)
        ctx.entry = Entry(ctx.entry, real_image=real, fake_image=fake)
        self._hooks("on_pre_discriminator", ctx)
        ctx.entry.real_score = self._call(discriminator, ctx.entry.real_image)
        ctx.entry.fake_score = self._call(discriminator, ctx.entry.fake_image)
        ctx.scores = criterion(ctx.entry)
        self._hooks("on_post_discriminator", ctx)

    def _try(self, ctx: RunnerContext, criterion: Criterion) -> None:
        super()._try(ctx, criterion)
        for update in self._active_updates(criterion)[1:]:
            generator_scores, ctx.entry = ctx.scores, map_tensors(Tensor.detach, ctx.entry)
            self._discriminate(ctx, self.d_criterion)
            refuse_disconnected(ctx.scores, update.network_parameters)
            ctx.scores = generator_scores.merge(ctx.scores)  # Refuses a name that both use.

    def _images(self, model: Model, entry: Entry) -> tuple[Tensor, Tensor]:
        fields = {"real": self.real_field, "fake": self.fake_field or model.output_fields()[0]}
        for kind, field in fields.items():
            if field not in entry:
                raise MissingFieldError(
                    f"GANTrainingRunner reads {kind} images from the field {field!r}, but the "
                    f"entry holds {', '.join(entry)}.{did_you_mean(field, entry)} Set {kind}_field."
                ).at(self, f"params.{kind}_field")
        return entry[fields["real"]], entry[fields["fake"]]


def _set_trainable(parameters: Sequence[Tensor], trainable: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(trainable)
