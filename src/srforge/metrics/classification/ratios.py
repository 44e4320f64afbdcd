"""Ratios of confusion counts, hard for reporting and soft for training."""

from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadTypeError, check_not_negative
from srforge.metrics.classification.confusion import ConfusionMetric, Counts
from srforge.ops.precision import divide_or_zero


class ConfusionRatio(ConfusionMetric):
    """A score made from the four cells, pooled over all pixels unless `aggregate` is `macro`.

    A subclass writes `ratio`. With `soft`, probabilities are summed instead of decisions, so the
    score has a gradient. `smooth` is added once to the cells; unset, it is 1 if soft and else 0.
    """

    best_min = False
    aggregations = ("micro", "macro")
    reductions = "sum"

    def __init__(
        self,
        threshold: float | None = None,
        smooth: float | None = None,
        soft: bool = False,
        from_logits: bool = False,
        **kwargs: Any,
    ) -> None:
        kind = type(self).__name__
        if type(self).ratio is ConfusionRatio.ratio:
            raise BadTypeError(f"{kind} must write ratio(self, c).")
        if soft and threshold is not None:
            raise BadTypeError(
                f"{kind} with soft=True sums probabilities, so a threshold has no effect. "
                "Remove one of the two."
            ).at(None, "params.threshold")
        if soft and kwargs.get("name") is None:
            kwargs["name"] = f"Soft{kind}"
        super().__init__(threshold, from_logits, **kwargs)
        if smooth is not None:
            check_not_negative(kind, "smooth", smooth)
        self.soft = self.differentiable = soft
        self.smooth = float(soft if smooth is None else smooth)

    @property
    def _part_columns(self) -> tuple[str, ...]:
        pooled = self._stages.kernel and self.aggregate == "micro" and self.reductions == "sum"
        return Counts._fields if pooled else ()

    def ratio(self, c: Counts) -> Tensor:
        """The score of these cells, element by element."""
        raise NotImplementedError

    def share(self, part: Tensor, rest: Tensor) -> Tensor:
        """`(part + smooth) / (part + rest + smooth)`, and 0 where that has no denominator."""
        part = part + self.smooth if self.smooth else part
        return divide_or_zero(part, part + rest)

    def _from_counts(self, counts: Counts) -> Any:
        return counts._asdict() if self.aggregate == "micro" else self.ratio(counts)

    def finalize(self, raw: dict[str, Tensor]) -> Tensor:
        return self.ratio(Counts(**raw))


class Precision(ConfusionRatio):
    """The share of predicted positives that are right: `tp / (tp + fp)`."""

    def ratio(self, c: Counts) -> Tensor:
        return self.share(c.tp, c.fp)


class Recall(ConfusionRatio):
    """The share of actual positives that are found: `tp / (tp + fn)`."""

    def ratio(self, c: Counts) -> Tensor:
        return self.share(c.tp, c.fn)


class F1Score(ConfusionRatio):
    """The harmonic mean of precision and recall: `2tp / (2tp + fp + fn)`.

    >>> F1Score()(x=torch.tensor([[0.9, 0.8, 0.1]]), y=torch.tensor([[1, 0, 1]])).mean_raw()
    {'F1Score': tensor(0.5000, dtype=torch.float64)}
    """

    def ratio(self, c: Counts) -> Tensor:
        return self.share(2 * c.tp, c.fp + c.fn)


class IoU(ConfusionRatio):
    """Intersection over union, or the Jaccard index: `tp / (tp + fp + fn)`."""

    def ratio(self, c: Counts) -> Tensor:
        return self.share(c.tp, c.fp + c.fn)


class TverskyIndex(ConfusionRatio):
    """`tp / (tp + alpha·fp + beta·fn)`. A larger `beta` makes a miss cost more."""

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        threshold: float | None = None,
        smooth: float | None = None,
        soft: bool = False,
        from_logits: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(threshold, smooth, soft, from_logits, **kwargs)
        check_not_negative(type(self).__name__, "alpha", alpha)
        check_not_negative(type(self).__name__, "beta", beta)
        self.alpha, self.beta = alpha, beta

    def ratio(self, c: Counts) -> Tensor:
        return self.share(c.tp, self.alpha * c.fp + self.beta * c.fn)


class MCC(ConfusionRatio):
    """The Matthews correlation of prediction and target, from −1 to 1. `smooth` is unused.

    `(tp·tn − fp·fn) / sqrt((tp + fp)(tp + fn)(tn + fp)(tn + fn))`, and 0 if a factor is 0.
    """

    def ratio(self, c: Counts) -> Tensor:
        product = (c.tp + c.fp) * (c.tp + c.fn) * (c.tn + c.fp) * (c.tn + c.fn)
        return (c.tp * c.tn - c.fp * c.fn) * torch.where(product <= 0, torch.inf, product).rsqrt()


def _always_soft(loss: ConfusionRatio, options: dict[str, Any]) -> dict[str, Any]:
    kind = type(loss).__name__
    for option in options.keys() & {"soft", "threshold"}:
        raise BadTypeError(
            f"{kind} is always soft, and has no option {option!r}. For a score with a threshold, "
            "use F1Score, IoU or TverskyIndex."
        ).at(None, f"params.{option}")
    return options | {"soft": True, "name": options.get("name") or kind}


class DiceLoss(F1Score):
    """Reports the overlap, not one minus it: 1 is perfect, and it enters a total negated.

    It is the soft `F1Score`.
    """

    def __init__(self, smooth: float | None = None, **kwargs: Any) -> None:
        super().__init__(smooth=smooth, **_always_soft(self, kwargs))


class JaccardLoss(IoU):
    """Reports the overlap, not one minus it: 1 is perfect, and it enters a total negated.

    It is the soft `IoU`.
    """

    def __init__(self, smooth: float | None = None, **kwargs: Any) -> None:
        super().__init__(smooth=smooth, **_always_soft(self, kwargs))


class TverskyLoss(TverskyIndex):
    """Reports the overlap, not one minus it: 1 is perfect, and it enters a total negated.

    It is the soft `TverskyIndex`.
    """

    def __init__(
        self, alpha: float = 0.5, beta: float = 0.5, smooth: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(alpha, beta, smooth=smooth, **_always_soft(self, kwargs))
