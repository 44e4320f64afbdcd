"""Penalties on the size of one field."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from srforge.errors import BadValueError, check_positive, one_of
from srforge.metrics.core.masks import mask_for_map
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.traits import MASK
from srforge.ops.masking import blank

_PENALTIES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda x, _: x,
    "abs": lambda x, _: x.abs(),
    "square": lambda x, _: x.square(),
    "exp": lambda x, _: x.exp(),
    "entropy": lambda x, _: -x * x.clamp_min(1e-12).log(),
    "huber": lambda x, delta: F.huber_loss(
        x, x.new_zeros(()).expand_as(x), reduction="none", delta=delta
    ),
}


class Regularizer(Metric):
    """The mean of a penalty on each element of `x`.

    `penalty` is `identity`, `abs`, `square`, `exp`, `entropy` (`−x·log x`), `huber` (`x²/2` up
    to `huber_delta`, linear beyond), or a function that keeps the shape of a tensor.

    >>> Regularizer("square")(x=torch.tensor([[1.0, -3.0]]))["Regularizer"].raw
    tensor([5.])
    """

    best_min = True
    uses_reduction = True

    def __init__(
        self,
        penalty: str | Callable[[Tensor], Tensor] = "identity",
        huber_delta: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(penalty):
            one_of("Regularizer", "penalty", penalty, _PENALTIES)
        check_positive("Regularizer", "huber_delta", huber_delta)
        self.penalty, self.huber_delta = penalty, huber_delta

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        x, mask = inputs["x"], inputs.get(MASK)
        if isinstance(x, Tensor) and isinstance(mask, Tensor):  # It may be that of a wider target.
            inputs = inputs | {MASK: mask_for_map(mask, x, self.name)}
        return super()._fit_inputs(inputs)

    def pointwise(self, x: Tensor) -> Tensor:
        if isinstance(self.penalty, str):
            return _PENALTIES[self.penalty](x, self.huber_delta)
        penalties = self.penalty(x)
        if not isinstance(penalties, Tensor) or penalties.shape != x.shape:
            raise BadValueError(
                f"The penalty of {self.name} must return a tensor of the shape that it gets, "
                f"{list(x.shape)}, with a value for each element."
            ).at(self, "params.penalty")
        return penalties

    def calculate_score(self, x: Tensor, y_mask: Tensor | None = None) -> Tensor:
        return self.reduce(self.pointwise(blank(x, y_mask)), y_mask)
