"""Whether a run has diverged.

Totals cannot tell: they have any sign and scale, and a GAN's get worse by design. So the outputs
for one training batch are compared before and after the run.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import torch

from srforge.data import map_tensors
from srforge.errors import UserError
from srforge.metrics import L1, Criterion
from srforge.training.context import RunnerContext
from srforge.training.criteria import current_terms

# Outputs without a target in their own units, such as logits, are ordinary up to this size.
ORDINARY_SIZE = 10.0


class Fit(NamedTuple):
    """A batch's loss, the mean error of its outputs, and the error of outputs that are all 0."""

    loss: float
    error: float
    blank: float


@torch.no_grad()
def fit_of(ctx: RunnerContext, criterion: Criterion) -> Fit:
    """The fit of the batch that a runner has just scored."""
    terms = sorted(current_terms(criterion), key=lambda term: not term[1])
    trained = [ctx.scores[metric.name] for metric, weight in terms if weight]
    loss = sum(float(entry.weighted(entry.final_value())) for entry in trained)
    for metric, _ in terms:
        x, y, mask = (
            ctx.entry.get(metric.binding.fields().get(name, "")) for name in ("x", "y", "y_mask")
        )
        if not (x is None or y is None or metric.labels or getattr(metric, "from_logits", False)):
            with suppress(UserError):
                return Fit(loss, _distance(x, y, mask), _distance(_zeros(x), y, mask))
    with suppress(UserError):
        output = ctx.entry[ctx.model.output_fields()[0]]
        return Fit(loss, _distance(output, _zeros(output), None), ORDINARY_SIZE)
    return Fit(loss, 0.0, ORDINARY_SIZE)


def mean_fit(fits: Sequence[Fit | None]) -> Fit | None:
    """The mean over those processes that have a finite fit."""
    finite = [fit for fit in fits if fit and all(map(math.isfinite, fit))]
    return Fit(*map(fmean, zip(*finite, strict=True))) if finite else None


def divergence(start: Fit, end: Fit | None) -> str | None:
    """What shows that a run has diverged, if it has. An `end` of None was not finite."""
    if end is None:
        return "its results are no longer finite"
    blank = max(start.blank, end.blank)
    worse_than_blank = end.error > max(3 * start.error, blank)
    all_but_blank = end.error > max(10 * start.error, blank / 2)
    # Outputs such as probabilities are bounded, and only the loss shows how wrong they are.
    saturated = end.error > max(start.error, blank) and end.loss > 30 * max(abs(start.loss), 1)
    if end.loss >= start.loss and (worse_than_blank or all_but_blank or saturated):
        return (
            f"on one training batch, its loss went from {start.loss:.4g} to {end.loss:.4g}, and "
            f"the mean error of its outputs from {start.error:.3g} to {end.error:.3g}"
        )
    return None


def _distance(x: Any, y: Any, mask: Any) -> float:
    with warnings.catch_warnings(action="ignore"):  # The criterion has named any unmatched bands.
        return L1()(x=x, y=y, y_mask=mask)["L1"].final_value().item()


def _zeros(like: Any) -> Any:
    return map_tensors(torch.zeros_like, like)
