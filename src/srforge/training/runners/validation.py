"""Scoring a model without changing it."""

from torch.utils.data import DistributedSampler

from srforge.errors import BadValueError, is_out_of_memory
from srforge.metrics import Criterion
from srforge.training.context import RunnerContext
from srforge.training.runners.runner import EpochRunner, Loader


class ValidationEpochRunner(EpochRunner):
    """Scores each batch in evaluation mode, without gradients, and large images in tiles.

    With several processes, each one's loader holds its own share of the samples, which may be
    none. The shares are joined once, at the end.
    """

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
            self._try(ctx, criterion)
            ctx.accumulated.scores.add_scores(ctx.scores)
            self._hooks("on_post_step", ctx)

    def _try(self, ctx: RunnerContext, criterion: Criterion) -> None:
        try:
            ctx.entry = self.predict(ctx.model, ctx.entry)
            ctx.scores = criterion(ctx.entry)
        except Exception as error:
            if is_out_of_memory(error):
                error.add_note(f"That was while validating {ctx.entry!r}.")
                if ctx.model.reach is None:
                    error.add_note("A model that declares its reach is validated in tiles.")
            raise
