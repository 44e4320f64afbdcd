"""Scores of a predicted uncertainty: whether it has the right size, and the right order."""

import math
from numbers import Real
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, one_of
from srforge.metrics.core.masks import mask_for_map
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.tally import mean_of_parts
from srforge.metrics.core.units import Pair, mixed_types
from srforge.metrics.wrappers.uncertainty import FAMILIES, aligned_log_var
from srforge.ops.masking import blank, per_sample
from srforge.ops.precision import divide_or_zero, exact_dtype


class _UncertaintyScore(Metric):
    differentiable = False

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        return mixed_types(inputs)


class Coverage(_UncertaintyScore):
    """The share of all target values that lie in the predicted central interval of `level`.

    It should equal `level`, so it never enters a total. With `s` for `log_var`, the interval is
    `x ± exp(s)·ln(1 / (1 − level))` for `laplace`, and `x ± exp(s / 2)·z` for `gauss`.

    >>> x, y = torch.zeros(1, 4), torch.tensor([[0.0, 0.5, -0.6, 0.7]])
    >>> Coverage(level=0.5)(x=x, y=y, log_var=x).mean_raw()["Coverage"].item()
    0.75
    """

    best_min = False

    def __init__(self, level: float = 0.9, family: str = "laplace", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        one_of("Coverage", "family", family, FAMILIES)
        if not (isinstance(level, Real) and 0 < level < 1):
            raise BadValueError(
                f"Coverage needs a level between 0 and 1, such as 0.9, not {level!r}."
            ).at(None, "params.level")
        self.level: float = level
        self.family: str = family
        self._ideal = level

    def pointwise(self, x: Tensor, y: Tensor, log_var: Tensor) -> Tensor:
        errors = (x - y).abs()
        log_var = aligned_log_var(self, log_var, errors)
        if self.family == "laplace":
            radius = log_var.exp() * -math.log1p(-self.level)
        else:
            radius = (log_var / 2).exp() * NormalDist().inv_cdf((1 + self.level) / 2)
        inside = (errors <= radius).to(exact_dtype(errors))
        return inside.masked_fill(errors.isnan() | radius.isnan(), math.nan)

    def finalize(self, raw: dict[str, Tensor]) -> Tensor:
        return mean_of_parts(raw)


class AUSE(_UncertaintyScore):
    """The area under the sparsification error curve (Ilg et al. 2018) of each image. 0 is best.

    Values are removed one by one, the most uncertain first. The curve is the mean absolute error
    of the rest, less what removing the largest errors would leave, over the error of all values.
    Equally uncertain ones count with their mean error. If `log_var` has one channel, so has the
    error: the mean over the channels.
    """

    best_min = True

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def calculate_score(
        self, x: Tensor, y: Tensor, log_var: Tensor, y_mask: Tensor | None = None
    ) -> Tensor:
        errors = (x - y).detach().abs()
        log_var = aligned_log_var(self, log_var.detach(), errors)
        if errors.ndim > 2 and log_var.shape[1] == 1:
            errors = errors.mean(1, keepdim=True)
        mask = mask_for_map(y_mask, errors, self.name)
        errors = blank(errors, mask).masked_fill(blank(log_var, mask).isnan(), math.nan)
        weights = errors.new_ones(()) if mask is None else mask
        errors, doubts, weights = map(per_sample, torch.broadcast_tensors(errors, log_var, weights))
        weights = weights.to(exact_dtype(errors))
        gap = _area(errors, weights, doubts) - _area(errors, weights, None)
        return divide_or_zero(gap, (errors * weights).sum(1)).to(x.dtype)


def _area(errors: Tensor, weights: Tensor, doubts: Tensor | None) -> Tensor:
    """Summed over `[B, N]` values: the mean error of those up to each, by doubt or by error."""
    keys, order = (errors if doubts is None else doubts).sort(dim=1, stable=True)
    weights = weights.gather(1, order)
    weighted = errors.gather(1, order) * weights
    if doubts is not None:
        ties = (keys != keys.roll(1, 1)).cumsum(1)
        blanks = weights.new_zeros(len(keys), keys.shape[1] + 1)
        means = divide_or_zero(*(blanks.scatter_add(1, ties, each) for each in (weighted, weights)))
        weighted = means.gather(1, ties) * weights
    return (weights * divide_or_zero(weighted.cumsum(1), weights.cumsum(1))).sum(1)
