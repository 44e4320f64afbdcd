"""Ratios of confusion counts, hard for reporting and soft for training."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadTypeError, check_not_negative
from srforge.metrics.classification.classes import ClassCounter, Classes, check_ignore, class_names
from srforge.metrics.classification.confusion import ConfusionMetric, Counts
from srforge.metrics.core.calls import Memo, once
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.tally import ByClass
from srforge.metrics.core.traits import MASK
from srforge.ops.masking import blank
from srforge.ops.precision import divide_or_zero, working_dtype


class ConfusionRatio(ConfusionMetric, kernel=True):
    """A score made from the four cells, pooled over all pixels unless `aggregate` is `macro`.

    A subclass writes `ratio`. With `soft`, probabilities are summed instead of decisions, so the
    score has a gradient. `smooth` is added once to the cells; unset, it is 1 if soft and else 0.

    With `classes`, their number or their names, `y` holds indices and `x` a channel for each class
    or indices too. The score is the mean of each class's ratio against the rest, over the classes
    that either side has; if soft, that the target has. Pixels labelled `ignore` are left out.
    """

    best_min = False
    aggregations = ("micro", "macro")
    reductions = "sum"
    _class_parts: tuple[str, ...] = Counts._fields

    def __init__(
        self,
        threshold: float | None = None,
        smooth: float | None = None,
        soft: bool = False,
        from_logits: bool = False,
        classes: Classes | None = None,
        ignore: int | None = None,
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
        self.classes, self.ignore = classes, ignore
        self._names = () if classes is None else class_names(kind, classes)
        if self._names:
            self._check_class_options(threshold)
            self.labels = ("y",)
            self._counter = ClassCounter(len(self._names), ignore, soft, soft and from_logits)
        elif ignore is not None:
            raise BadTypeError(
                f"{kind} ignores a label only among classes. Set classes, or bind a y_mask."
            ).at(None, "params.ignore")

    def _check_class_options(self, threshold: float | None) -> None:
        kind = type(self).__name__
        check_ignore(kind, self.ignore)
        if threshold is not None:
            raise BadTypeError(
                f"{kind} with classes takes the likeliest one, so a threshold has no effect. "
                "Remove one of the two."
            ).at(None, "params.threshold")
        if not self._stages.kernel:
            raise BadTypeError(
                f"{kind} counts yes and no in its own way, so it cannot take classes. Write only "
                "ratio, or leave classes out."
            ).at(None, "params.classes")

    def _instance_traits(self) -> dict[str, Any]:
        of_classes: dict[str, Any] = {"task": "classes", "classes": self._names, "threshold": None}
        of_classes |= {"ignore": self.ignore}
        return super()._instance_traits() | (of_classes if self._names else {})

    @property
    def _part_columns(self) -> tuple[str, ...]:
        pooled = self._stages.kernel and self.aggregate == "micro" and self.reductions == "sum"
        return Counts._fields if pooled and not self._names else ()

    def ratio(self, c: Counts) -> Tensor:
        """The score of these cells, element by element."""
        raise NotImplementedError

    def share(self, part: Tensor, rest: Tensor) -> Tensor:
        """`(part + smooth) / (part + rest + smooth)`, and 0 where that has no denominator."""
        part = part + self.smooth if self.smooth else part
        return divide_or_zero(part, part + rest)

    def _from_counts(self, counts: Counts) -> Any:
        return counts._asdict() if self.aggregate == "micro" else self.ratio(counts)

    def _over_classes(self, c: Counts) -> ByClass | Tensor:
        """The score of cells that have the classes along their last axis."""
        # A softmax gives every class some share, so a soft prediction has them all.
        extent = c.actual_positive if self.soft else c.actual_positive + c.fp
        return ByClass(self._names, self.ratio(c), extent != 0)

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Any:
        if not self._names:
            return super().calculate_score(x, y, y_mask)
        return self._score_band({"x": x, "y": y, MASK: y_mask}, None).raw

    def _score_band(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        if not self._names:
            return super()._score_band(inputs, memo)
        counted = once(memo, self._counter, inputs, partial(self._counter, self, inputs))
        parts = {name: counted.raw[name] for name in self._class_parts if name in counted.raw}
        if self.aggregate == "micro":
            return counted._replace(raw=parts)
        scores = self.finalize(parts)
        scores = scores.mean() if isinstance(scores, ByClass) else scores
        scores = scores.to(working_dtype(inputs["x"]))
        return counted._replace(raw=blank(scores, counted.support))

    def finalize(self, raw: dict[str, Tensor]) -> Any:
        counts = Counts(*(raw[name] for name in Counts._fields))
        return self._over_classes(counts) if self._names else self.ratio(counts)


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
    With classes it is Gorodkin's (2004), which is no mean over them.
    """

    def ratio(self, c: Counts) -> Tensor:
        product = (c.tp + c.fp) * (c.tp + c.fn) * (c.tn + c.fp) * (c.tn + c.fn)
        return _covariance(c) * torch.where(product <= 0, torch.inf, product).rsqrt()

    def _over_classes(self, c: Counts) -> Tensor:
        total = c.total[..., 0]
        classless = total - c.predicted_positive.sum(-1)  # Predictions of the ignored label.
        predicted = (c.predicted_positive * (c.tn + c.fn)).sum(-1) + classless * (total - classless)
        product = predicted * (c.actual_positive * (c.tn + c.fp)).sum(-1)
        return _covariance(c).sum(-1) * torch.where(product <= 0, torch.inf, product).rsqrt()


class Accuracy(ConfusionRatio):
    """The share of all pixels that are right. With classes it keeps the confusion `matrix`.

    >>> scores = Accuracy(classes=3)(x=torch.tensor([[0, 2, 2]]), y=torch.tensor([[0, 1, 2]]))
    >>> scores["Accuracy"].pooled_parts()["matrix"].long().tolist()
    [[1, 0, 0], [0, 0, 1], [0, 0, 1]]
    """

    _class_parts = (*Counts._fields, "matrix")

    def ratio(self, c: Counts) -> Tensor:
        return self.share(c.tp + c.tn, c.fp + c.fn)

    def _over_classes(self, c: Counts) -> Tensor:
        return self.share(c.tp.sum(-1), c.fn.sum(-1))


class Kappa(ConfusionRatio):
    """Cohen's kappa: `(accuracy − chance) / (1 − chance)`, and 0 if chance is 1.

    `chance` is the accuracy of a random map with the prediction's shares. `smooth` is unused.
    """

    def ratio(self, c: Counts) -> Tensor:
        pairs = zip(c, reversed(c), strict=True)  # The cells of yes, and those of no.
        return self._over_classes(Counts(*(torch.stack(pair, -1) for pair in pairs)))

    def _over_classes(self, c: Counts) -> Tensor:
        return divide_or_zero(_covariance(c).sum(-1), (c.actual_positive * (c.tn + c.fn)).sum(-1))


def _covariance(c: Counts) -> Tensor:
    """That of prediction and target, times the squared number of pixels."""
    return c.tp * c.tn - c.fp * c.fn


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
