"""Scoring a model without changing it."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from srforge.data import Entry
from srforge.errors import BadValueError, is_out_of_memory
from srforge.metrics import Criterion, MetricScores
from srforge.metrics.groups import Groups, SampleGroups
from srforge.training.context import RunnerContext
from srforge.training.hooks.hook import Hook
from srforge.training.runners.runner import EpochRunner, Loader, Postprocessor


class ValidationEpochRunner(EpochRunner):
    """Scores each batch in evaluation mode, without gradients, and large images in tiles.

    With several processes, each one's loader holds its own share of the samples, which may be
    none. The shares are joined once, at the end.

    Args:
        groups: Words in the samples' names, or a pattern for each group. Each metric is then also
            reported on each group alone, as `RED/PSNR`, with no weight.

    The other arguments are those of `EpochRunner`.
    """

    def __init__(
        self,
        device: str | torch.device | None = "auto",
        precision: str = "fp32",
        postprocessor: Postprocessor = None,
        hooks: Hook | Sequence[Hook] | None = None,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(device, precision, postprocessor, hooks)
        self._groups = SampleGroups(() if groups is None else groups)

    def _run(self, ctx: RunnerContext, loader: Loader, criterion: Criterion) -> None:
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.total_size != len(sampler.dataset):  # type: ignore[arg-type]
            raise BadValueError(
                "DistributedSampler repeats or drops validation samples to give each process the "
                "same number. Use EvaluationBatches, or sampler=range(rank, n, world_size)."
            )
        for ctx.batch_index, batch in enumerate(loader):
            ctx.entry = self._on_device(batch)
            ctx.samples += ctx.entry.batch_size
            names = ctx.entry.name
            self._try(ctx, criterion)
            ctx.accumulated.scores.add_scores(ctx.scores)
            for group in self._groups.names:
                inside = [group in self._groups.of(str(name)) for name in names]
                if any(inside):
                    self._add_to_group(group, inside, ctx, criterion)
            self._hooks("on_post_step", ctx)

    def _add_to_group(
        self, group: str, inside: list[bool], ctx: RunnerContext, criterion: Criterion
    ) -> None:
        """A pooled metric's parts cannot be told apart by sample, so a mixed batch is rescored."""
        if all(inside):
            scores = ctx.scores.detached(cpu=False)
        else:
            scores = criterion(Entry.collate(list(compress(ctx.entry.unbatch(), inside))))
        for _, entry in scores:
            entry.weight = 0
        named = {f"{group}/{name}": entry for name, entry in scores}
        ctx.accumulated.scores.add_scores(MetricScores(named))

    def _close(self, ctx: RunnerContext, finalizers: dict[str, Any]) -> MetricScores:
        groups = self._groups.names
        named = {f"{group}/{name}": last for group in groups for name, last in finalizers.items()}
        scores = super()._close(ctx, finalizers | named)
        if ctx.world.is_main:
            filled = [g for g in groups if any(name.startswith(f"{g}/") for name, _ in scores)]
            self._groups.warn_of_empty(filled, "the validation set")
        return scores

    def _try(self, ctx: RunnerContext, criterion: Criterion) -> None:
        try:
            ctx.entry = self.predict(ctx.model, ctx.entry)
            ctx.scores = criterion(ctx.entry)
        except Exception as error:
            if is_out_of_memory(error):
                error.add_note(f"That was while validating {ctx.entry!r}.")
            raise
