"""Cross-entropy per pixel, of a yes/no map and of several classes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, check_not_negative, check_positive
from srforge.metrics.classification.classes import check_ignore
from srforge.metrics.classification.probabilities import check_probabilities
from srforge.metrics.constant import Constant
from srforge.metrics.core.checks import Check, check_range, extremes
from srforge.metrics.core.masks import across_channels, fit_mask
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.stages import Measurement, as_sum
from srforge.metrics.core.traits import MASK
from srforge.ops.log_loss import LogLoss
from srforge.ops.primitive import run


class _CrossEntropy(Metric):
    best_min = True

    def __init__(
        self, class_weights: Sequence[float] | None, eps: float, from_logits: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        kind = type(self).__name__
        check_positive(kind, "eps", eps)
        self.eps, self.from_logits = eps, from_logits
        self.class_weights = None
        if class_weights is not None:
            listed = class_weights.tolist() if hasattr(class_weights, "tolist") else class_weights
            if not isinstance(listed, list | tuple):
                raise BadValueError(
                    f"{kind} needs a list with a weight for each class, not {class_weights!r}."
                ).at(None, "params.class_weights")
            for weight in listed:
                check_not_negative(kind, "class_weights", weight)
            self.class_weights = tuple(map(float, listed))

    def _instance_traits(self) -> dict[str, Any]:
        return {"logits": self.from_logits}

    def _check_weight_count(self, classes: int) -> None:
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise BadValueError(
                f"{self.name} needs {classes} class_weights, one for each class in order, but got "
                f"{len(self.class_weights)}."
            ).at(self, "params.class_weights")

    def _check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        x, y = inputs["x"], inputs["y"]
        checks = () if self.from_logits else check_probabilities(extremes(x), self.name)
        return checks + self._check_target(x, y)

    def _check_target(self, x: Tensor, y: Tensor) -> tuple[Check, ...]:
        return self._check_distribution(extremes(y))

    def _check_distribution(self, values: Tensor | tuple[float, ...]) -> tuple[Check, ...]:
        message = (
            f"{self.name} takes targets from 0 to 1, but y has values outside that range. Read "
            "0/255 files as masks or with a label_map, and mask any pixels to ignore."
        )
        return check_range(values, 0, 1, message)


class BinaryCrossEntropy(_CrossEntropy, task="binary", kernel=True):
    """`−(w₁·y·log p + w₀·(1 − y)·log(1 − p))`, with `p` clipped to `[eps, 1 − eps]`.

    `class_weights` is `[w₀, w₁]`. Soft targets are used as given. From logits nothing is clipped.
    """

    def __init__(
        self,
        class_weights: Sequence[float] | None = None,
        eps: float = 1e-7,
        from_logits: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_weights, eps, from_logits, **kwargs)
        self._check_weight_count(2)

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self._loss().pointwise(x, y)

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        if self.reduction == "none" or y.requires_grad:
            return self._run_stages({"x": x, "y": y, MASK: y_mask})
        mean, count, margins = run(self._loss(), x, y, y_mask)
        checks = () if self.from_logits else check_probabilities(margins[:1], self.name)
        checks += self._check_distribution(margins[1:])
        if self.aggregate != "macro" or self.reduction == "sum":
            mean = as_sum(mean, count, x, self.aggregate)
        return Measurement(mean, count, checks)

    def _loss(self) -> LogLoss:
        return LogLoss(self.from_logits, self.eps, *self.class_weights or ())


class CrossEntropy(_CrossEntropy, task="classes"):
    """`−Σ w_k·y_k·log(max(x_k, eps))` over the classes, which are the channels of `x`.

    `y` is a distribution shaped like `x`, or class indices shaped `[B, ...]` or `[B, 1, ...]`.
    The mean is over the valid pixels, whatever their weights, without those labelled `ignore`.
    """

    labels = ("y",)

    def __init__(
        self,
        class_weights: Sequence[float] | None = None,
        eps: float = 1e-12,
        from_logits: bool = False,
        ignore: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_weights, eps, from_logits, **kwargs)
        check_ignore(type(self).__name__, ignore)
        self._weights, self.ignore = Constant(self.class_weights or ()), ignore

    def _instance_traits(self) -> dict[str, Any]:
        return super()._instance_traits() | {"ignore": self.ignore}

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        super()._fit_inputs(inputs | {MASK: None})
        x, mask = inputs["x"], inputs.get(MASK)
        target = self._target(x, inputs["y"])
        if mask is not None:
            mask = across_channels(fit_mask(mask, x.shape, self.name, x.ndim - 2))
        if self.ignore is not None and target.shape != x.shape:
            kept = (target if target.is_floating_point() else target.long()) != self.ignore
            mask = kept if mask is None else mask * kept
        return inputs if mask is None else inputs | {MASK: mask}

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        y = self._target(x, y)
        weights = None if self.class_weights is None else self._weights.like(x)
        if y.shape == x.shape:
            logs = x.log_softmax(1) if self.from_logits else x.clamp_min(self.eps).log()
            terms = y.to(x.dtype) * logs
            if weights is not None:
                terms = terms * weights.view(-1, *[1] * (x.ndim - 2))
            return -terms.sum(1, keepdim=True)
        # A label out of range is reported by check_values, and must not crash a GPU before that.
        checked = y.is_cpu and not (y.is_floating_point() or torch.compiler.is_compiling())
        index = y.long() if checked else y.long().clamp(0, x.shape[1] - 1)
        if self.from_logits:
            loss = x.log_softmax(1).gather(1, index).neg_()
        else:
            loss = x.gather(1, index).clamp_min(self.eps).log().neg_()
        loss = loss if weights is None else loss * weights[index]
        return loss.masked_fill(y.isnan(), math.nan) if y.is_floating_point() else loss

    def _target(self, x: Tensor, y: Tensor) -> Tensor:
        """The target with a class axis: of full length for a distribution, 1 for indices."""
        if x.ndim < 2 or x.shape[1] < 2:
            raise BadValueError(
                f"{self.name} needs a channel for each of at least 2 classes, but x has shape "
                f"{list(x.shape)}. For a yes/no map, use BinaryCrossEntropy."
            ).at(self, "io")
        self._check_weight_count(x.shape[1])
        indices = (len(x), 1, *x.shape[2:])
        target = y[:, None] if y.ndim == x.ndim - 1 else y
        if target.shape not in (x.shape, indices):
            raise BadValueError(
                f"{self.name} needs class indices of shape {[len(x), *x.shape[2:]]} or "
                f"{list(indices)}, or a distribution of shape {list(x.shape)}, but y is "
                f"{list(y.shape)}."
            ).at(self, "io")
        return target

    def _check_class_axis(self, y: Tensor) -> tuple[Check, ...]:
        """One image's distributions, `[K, H, W]`, would pass for a batch with H classes."""
        if y.ndim != 3:
            return ()
        message = (
            f"{self.name} reads a distribution with three axes as [B, K, N], but y adds up to more "
            "than 1 along K. For one image, pass x[None] and y[None]."
        )
        return check_range(y.detach().sum(1).amax(), 0, 1.05, message)

    def _check_target(self, x: Tensor, y: Tensor) -> tuple[Check, ...]:
        y = y if y.is_floating_point() or y.dtype == torch.uint8 else y.long()
        if y.shape == x.shape:
            return super()._check_target(x, y) + self._check_class_axis(y)
        message = (
            f"{self.name} takes whole class indices from 0 to {x.shape[1] - 1}, but y has other "
            "values. To leave out a label such as 255, name it in ignore, or bind a y_mask."
        )
        checks = check_range(extremes(y).float(), 0, x.shape[1] - 1, message)
        if y.is_floating_point():
            checks += check_range(y.detach().frac().amax(), 0, 0, message)
        return checks
