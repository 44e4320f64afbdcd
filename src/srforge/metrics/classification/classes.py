"""Maps of several classes: their shapes, their labels, and the counts of each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, check_whole
from srforge.metrics.classification.probabilities import check_probabilities
from srforge.metrics.core.checks import check_range, extremes
from srforge.metrics.core.inputs import first_tensor
from srforge.metrics.core.masks import across_channels, check_weights, fit_mask
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.ops.confusion import IGNORED, STRAY, UNKNOWN, count_pairs, soft_pairs
from srforge.ops.masking import blank
from srforge.ops.precision import working_dtype

Classes = int | Sequence[str]
"""Their number, or their names in order."""

MAX_CLASSES = 1024


def class_names(owner: str, classes: Classes) -> tuple[str, ...]:
    """A name for each class: its own, or its number."""
    if isinstance(classes, str) or not isinstance(classes, Sequence | Mapping):
        check_whole(owner, "classes", classes, 2, MAX_CLASSES)
        return tuple(map(str, range(classes)))  # type: ignore[arg-type]
    names = tuple(map(str, classes))
    if not 2 <= len({*names} - {""}) == len(names) <= MAX_CLASSES:
        raise BadValueError(
            f"{owner} needs the number of classes, or from 2 to {MAX_CLASSES} different names, "
            f"not {list(classes)!r:.200}."
        ).at(None, "params.classes")
    return names


def check_ignore(owner: str, ignore: int | None) -> None:
    """Refuse what no map of labels could hold."""
    whole = isinstance(ignore, Integral) and not isinstance(ignore, bool)
    if ignore is not None and not (whole and abs(ignore) <= 2**32):
        raise BadValueError(
            f"{owner} needs one whole number, such as 255, as the label to ignore, not {ignore!r}."
        ).at(None, "params.ignore")


@dataclass(frozen=True)
class ClassCounter:
    """Counts `tp`, `fp`, `fn` and `tn` of each class against the rest, each as `[B, K]`.

    A hard count also gives the `matrix`, `[B, K, K]`, with a row for each actual class.
    """

    classes: int
    ignore: int | None
    soft: bool
    from_logits: bool

    def __call__(self, metric: Metric, inputs: dict[str, Any]) -> Measurement:
        x, y, mask = self._flattened(metric, inputs)
        checks = () if mask is None else check_weights(inputs[MASK], metric.name)
        count = self.classes
        if self.soft:
            x = blank(x.to(working_dtype(x)), None if mask is None else mask[:, None])
            if self.ignore is not None:
                x = blank(x, ((y if y.is_floating_point() else y.long()) != self.ignore)[:, None])
            checks += () if self.from_logits else check_probabilities(extremes(x), metric.name)
            x = x.softmax(1) if self.from_logits else x
            tp, predicted, rows = soft_pairs(x, y, mask, self.ignore)
            faults, parts = rows[:, None], {}
        else:
            table = count_pairs(x, y, mask, count, self.ignore)
            table[:, count + IGNORED] = 0
            rows, columns = table.sum(2), table.sum(1)
            parts = {"matrix": table[:, :count, :count]}
            tp, predicted = parts["matrix"].diagonal(dim1=1, dim2=2), columns[:, :count]
            faults = torch.stack([rows, columns], 1)
        for side, strays in zip("yx", faults[..., count + STRAY].unbind(1), strict=False):
            checks += check_range(strays, 0, 0, self._on_strays(metric.name, side))
        actual, total = rows[:, :count], rows.sum(1) - rows[:, count + IGNORED]
        tp = tp.masked_fill(faults[..., count + UNKNOWN].sum(1, keepdim=True) > 0, torch.nan)
        fp = predicted - tp
        parts |= {"tp": tp, "fp": fp, "fn": actual - tp, "tn": total[:, None] - actual - fp}
        return Measurement(parts, total, checks)

    def _flattened(
        self, metric: Metric, inputs: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`x` as `[B, K or 1, N]`, and `y` and the mask as `[B, N]`."""
        first_tensor(metric, metric.name, inputs)
        x, y, mask = inputs["x"], inputs["y"], inputs.get(MASK)
        # With a fourth axis, the second one is that of channels.
        if x.ndim and x.ndim < 4 and y.shape in (x.shape, (len(x), 1, *x.shape[1:])):
            x = x[:, None]
        indices = (*x.shape[:1], *x.shape[2:]), (*x.shape[:1], 1, *x.shape[2:])
        channels = (self.classes,) if self.soft else (self.classes, 1)
        if x.ndim < 2 or not x.numel() or x.shape[1] not in channels or y.shape not in indices:
            raise BadValueError(
                f"{metric.name} needs x with a channel for each of its {self.classes} classes"
                f"{'' if self.soft else ' or with their indices'}, and y with indices, as "
                f"[B, 1, H, W] or [B, H, W], but x is {list(inputs['x'].shape)} and y is "
                f"{list(y.shape)}. Check the option classes and the bound fields."
            ).at(metric, "io")
        if mask is not None:
            mask = across_channels(fit_mask(mask, x.shape, metric.name, x.ndim - 2))
            mask = mask.reshape(len(x), -1)
        return x.reshape(*x.shape[:2], -1), y.reshape(len(x), -1), mask

    def _on_strays(self, owner: str, side: str) -> str:
        ignored = "" if self.ignore is None else f", and ignores {self.ignore}"
        holder, remedy = "target", "name a label such as 255 in ignore, or mask it"
        if side == "x":
            holder, remedy = "prediction", "give it a channel for each class"
        return (
            f"{owner} takes whole class indices from 0 to {self.classes - 1}{ignored}, but the "
            f"{holder} has other values. Set classes to the number of classes, or {remedy}."
        )
