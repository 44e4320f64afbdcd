"""The adapter of plain loss modules: PyTorch's, a user's own, or another project's."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srforge.data import Parameters
from srforge.errors import BadTypeError, BadValueError
from srforge.metrics.core.masks import across_channels, sum_and_count
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.signature import Inputs
from srforge.metrics.core.tally import POOLED_RULES
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import Pair, mixed_types
from srforge.ops.masking import blank
from srforge.ops.precision import divide_or_zero

TORCH_LOSSES = nn.L1Loss.__module__
_TARGETS = "y", "target", "gt"


class LossAdapter(Metric, any_inputs=True):
    """A module whose `forward` takes a prediction, and as a rule a target, as a metric to minimise.

    It is called on each image alone, and returns one number or a map. Only a map can be masked.
    PyTorch's own losses by element are asked for their maps, of the whole batch at once.

    >>> LossAdapter(nn.SmoothL1Loss())(x=torch.ones(1, 4), y=torch.zeros(1, 4)).mean_raw()
    {'SmoothL1Loss': tensor(0.5000)}
    """

    best_min = True
    reductions = POOLED_RULES

    def __init__(self, inner: nn.Module, *, name: str | None = None, **kwargs: Any) -> None:
        kind = type(inner).__name__
        super().__init__(name=name or kind, **kwargs)
        taken = Parameters.of(inner.forward) if isinstance(inner, nn.Module) else None
        count = taken and (len(taken.names) - len(taken.defaults) or 2)  # None is named in `*args`.
        if taken and count == 1 and any(name in _TARGETS for name in taken.names[1:2]):
            count = 2  # The target is optional.
        if count not in (1, 2):
            raise BadTypeError(
                f"A loss must be a torch.nn.Module whose forward needs a prediction and at most a "
                f"target, which {kind} is not. Subclass srforge.metrics.Metric for other inputs."
            ).at(None, "_target")
        self._of_torch = type(inner).__module__ == TORCH_LOSSES
        self.labels = ("y",) * isinstance(inner, nn.CrossEntropyLoss | nn.NLLLoss)
        reduction = getattr(inner, "reduction", None)
        self._by_element = self._of_torch and reduction != "batchmean"
        if self._by_element:
            inner = copy.copy(inner)
            vars(inner)["reduction"] = "none"
            self.reduction = "sum" if reduction == "sum" else "mean"
        # PyTorch pools a loss of classes over the batch, in which one image may have no labels.
        self._weighted = self._by_element and bool(self.labels) and self.reduction == "mean"
        if self._weighted and kwargs.get("aggregate") is None:
            self.aggregate = "micro"
        self.inner = inner
        self._declare_inputs(Inputs(Parameters((*"xy"[:count], MASK), {MASK: None})))

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        plain_mean = self._by_element and self.reduction == "mean" and inputs.get(MASK) is None
        return not plain_mean and not self.labels

    def _instance_traits(self) -> dict[str, Any]:
        logits = isinstance(self.inner, nn.BCEWithLogitsLoss)
        return {"logits": logits, "foreign": self.inner if self._of_torch else None}

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        return () if self.labels else mixed_types(inputs)

    def calculate_score(self, **inputs: Any) -> Any:
        mask, (x, *targets) = inputs.pop(MASK), inputs.values()
        if self.labels and targets[0].shape != x.shape:  # A map of classes has one channel.
            targets = [targets[0].long().reshape(len(x), *x.shape[2:])]
        if self._weighted:
            return self._of_classes(x, targets[0], mask)
        tensors = [t if self.labels else blank(t, mask, self.masked_value) for t in (x, *targets)]
        if self._by_element:
            return self.reduce(self.inner(*tensors), mask)
        images = zip(*(tensor.split(1) for tensor in tensors), strict=True)
        values = torch.cat([self._row(self.inner(*image)) for image in images])
        if mask is not None and (values.ndim < 3 or values.shape[-2:] != x.shape[-2:]):
            raise BadValueError(
                f"{self.name} gives no value for each pixel, so it cannot leave out the masked "
                "ones. Have it return a map (reduction: none, if it has that option), use a "
                f"built-in metric, or leave {MASK} unbound."
            ).at(self, f"io.inputs.{MASK}")
        return self.reduce(values, mask)

    def _of_classes(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Any:
        """The sum of the loss over that of its pixels' class weights, which is PyTorch's mean."""
        inner: Any = self.inner
        weights = torch.ones_like(x[:, 0])
        if y.shape != x.shape:
            if mask is not None:
                y = y.where(across_channels(mask)[:, 0] > 0, inner.ignore_index)
            options = {"ignore_index": inner.ignore_index, "reduction": "none"}
            weights = F.nll_loss(x.new_full((), -1).expand_as(x), y, inner.weight, **options)
        total, count = (sum_and_count(each, mask)["sum"] for each in (inner(x, y), weights))
        pooled = self.aggregate != "macro"
        return {"sum": total, "count": count} if pooled else divide_or_zero(total, count)

    def _row(self, result: Any) -> Tensor:
        if not isinstance(result, Tensor):
            raise BadTypeError(
                f"{self.name} must return a tensor, not a {type(result).__name__}. Call it from a "
                "subclass of srforge.metrics.Metric, which picks the value."
            ).at(self, "_target")
        return result if result.shape[:1] == (1,) and result.numel() > 1 else result.reshape(1, -1)
