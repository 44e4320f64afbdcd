"""Whether a run has diverged.

Totals cannot tell: they have any sign and scale, and a GAN's get worse by design. So the outputs
for one training batch are compared before and after the run.
"""

import math
import warnings
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import Entry, as_batch, map_tensors, named_tensors
from srforge.distributed import World
from srforge.errors import DivergedError, UserError
from srforge.metrics import L1, Criterion, traits_of
from srforge.models import Model
from srforge.training.context import RunnerContext
from srforge.training.criteria import current_terms
from srforge.training.runners.runner import EpochRunner, map_fields
from srforge.training.runners.validation import ValidationEpochRunner
from srforge.training.trial import Batch, Tried, try_stages

# Outputs without a target in their own units, such as logits, are ordinary up to this size.
ORDINARY_SIZE = 10.0


class Fit(NamedTuple):
    """A batch's loss, the mean error of its outputs, and the error of outputs that are all 0.

    `alike` is 1 if samples with different inputs all got the same output, and else 0.
    """

    loss: float
    error: float
    blank: float
    alike: float = 0.0


class DivergenceCheck:
    """Remembers how a run started, and what its end showed."""

    def __init__(self) -> None:
        self._batch: Batch | None = None
        self._tried: Fit | None = None
        self._start: Fit | None = None
        self.finding: str | None = None

    def note_trial(self, training: Tried | None, validation: Tried | None) -> None:
        """Take the batches that were tried before training. Every process must call this."""
        fit, other = (each and _fit(each.ctx, each.criterion) for each in (training, validation))
        self._batch = training.batch if training and _is_finite(fit) else None
        # One batch of patches may happen to be black.
        blank = max((each.blank for each in (fit, other) if each), default=0.0)
        self._tried = _mean_of_processes(fit and fit._replace(blank=blank))

    def begin(self) -> None:
        """Count the latest trial as the start, unless the run has had one."""
        self._start = self._start or self._tried

    def end(self, runner: EpochRunner, model: Model, criterion: Criterion) -> None:
        """Try the training batch again. Every process must call this."""
        if self._start and any(World.current().gather(self._batch is not None)):
            stages = list(try_stages(runner, model, self._batch, criterion)) if self._batch else []
            end = _fit(stages[-1], criterion) if stages else None
            if end and self._batch:  # In training mode, batch norm can hide that units are dead.
                batch = map_fields(Tensor.clone, as_batch(self._batch).to(runner.device))
                with torch.no_grad():
                    entry = ValidationEpochRunner(runner.device).predict(model.eval(), batch)
                model.train()
                end = end._replace(alike=_alike(model, entry))
            self.finding = divergence(self._start, _mean_of_processes(end))

    def raise_if_diverged(self, best_epoch: int | None) -> None:
        if best_epoch is None:
            raise DivergedError(
                "No epoch had a finite validation score, so there is no best model. Either the "
                "run diverged, and needs a lower learning rate, or the validation data holds NaN, "
                "which y_mask can mask. Mend that in a new run."
            )
        if self.finding:
            raise DivergedError(
                f"The run diverged: {self.finding}. Its best epoch was {best_epoch}, which may be "
                "of no use either. Start a new run with a lower learning rate (training.lr), or "
                "with the hook GradientClip."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start and list(self._start), "finding": self.finding}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = Fit(*state["start"]) if state.get("start") else None
        self.finding = state.get("finding")


@torch.no_grad()
def _fit(ctx: RunnerContext, criterion: Criterion) -> Fit:
    """The fit of the batch that a runner has just scored."""
    terms = sorted(current_terms(criterion), key=lambda term: not term[1])
    trained = [ctx.scores[metric.name] for metric, weight in terms if weight]
    loss = sum(float(entry.weighted(entry.final_value())) for entry in trained)
    alike = _alike(ctx.model, ctx.entry)
    for metric, _ in terms:
        x, y, mask = (
            ctx.entry.get(metric.binding.fields().get(name, "")) for name in ("x", "y", "y_mask")
        )
        if not (x is None or y is None or metric.labels or traits_of(metric).logits):
            with suppress(UserError):
                return Fit(loss, _distance(x, y, mask), _distance(_zeros(x), y, mask), alike)
    with suppress(UserError):
        output = ctx.entry[ctx.model.output_fields()[0]]
        return Fit(loss, _distance(output, _zeros(output), None), ORDINARY_SIZE, alike)
    return Fit(loss, 0.0, ORDINARY_SIZE, alike)


def _alike(model: Model, entry: Entry) -> float:
    def differ(fields: list[str]) -> bool:
        tensors = named_tensors({field: entry.get(field) for field in fields})
        return any(each.ndim and not each[1:].equal(each[:-1]) for _, each in tensors)

    return float(differ(model.input_fields()) and not differ(model.output_fields()))


def divergence(start: Fit, end: Fit | None) -> str | None:
    """What shows that a run has diverged, if it has. An `end` of None was not finite."""
    if end is None:
        return "its results are no longer finite"
    blank = max(start.blank, end.blank)
    worse_than_blank = end.error > max(3 * start.error, blank)
    all_but_blank = end.error > max(10 * start.error, blank / 2)
    # Outputs such as probabilities are bounded, and only the loss shows how wrong they are.
    saturated = end.error > blank / 2 and end.loss > 10 * max(abs(start.loss), 1)
    if end.loss >= start.loss and (worse_than_blank or all_but_blank or saturated):
        return (
            f"on one training batch, its loss went from {start.loss:.4g} to {end.loss:.4g}, and "
            f"the mean error of its outputs from {start.error:.3g} to {end.error:.3g}"
        )
    # Dead units give one answer to every input, which may be no worse than random weights were.
    if end.alike > start.alike and start.loss - end.loss < abs(start.loss) / 2:
        return "the network has collapsed, and gives every sample of a batch the same output"
    return None


def _mean_of_processes(own: Fit | None) -> Fit | None:
    """The mean over those that have a finite fit."""
    finite: list[Any] = list(filter(_is_finite, World.current().gather(own)))
    return Fit(*map(fmean, zip(*finite, strict=True))) if finite else None


def _is_finite(fit: Fit | None) -> bool:
    return fit is not None and all(map(math.isfinite, fit))


def _distance(x: Any, y: Any, mask: Any) -> float:
    with warnings.catch_warnings(action="ignore"):  # The criterion has named any unmatched bands.
        return L1()(x=x, y=y, y_mask=mask)["L1"].final_value().item()


def _zeros(like: Any) -> Any:
    return map_tensors(torch.zeros_like, like)
