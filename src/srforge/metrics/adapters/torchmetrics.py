"""The adapter of torchmetrics' metrics."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError
from srforge.metrics.adapters.adapter import Adapter
from srforge.metrics.core.checks import Check, check_range, extremes
from srforge.metrics.core.units import Pair, mixed_types

_RULES = {f"dim_zero_{rule}": rule for rule in ("sum", "mean", "min", "max")}
_STATE_IN_USE = threading.RLock()  # One for all, since a lock in the adapter would not pickle.
_OF_IMAGES = ("torchmetrics.image", "torchmetrics.regression")
_OF_CLASSES = tuple(
    f"torchmetrics.{domain}"
    for domain in ("classification", "segmentation", "clustering", "nominal")
)
# Its other multiclass metrics only rank the classes, which logits do as well.
_OF_SOFTMAX = (
    "MulticlassPrecisionRecallCurve",
    "MulticlassCalibrationError",
    "MulticlassHingeLoss",
)
# The library declares no direction for these, or the wrong one.
_BEST_MIN = {
    "torchmetrics.classification.specificity": False,
    "torchmetrics.classification.negative_predictive_value": False,
    "torchmetrics.clustering.adjusted_mutual_info_score": False,
    "torchmetrics.clustering.adjusted_rand_score": False,
    "torchmetrics.clustering.normalized_mutual_info_score": False,
    "torchmetrics.clustering.rand_score": False,
    "torchmetrics.clustering.davies_bouldin_score": True,
    "torchmetrics.image.d_lambda": True,
}


class TorchMetricAdapter(Adapter):
    """A `torchmetrics.Metric` as a metric, which keeps no state between calls.

    Under `macro` the library scores each image alone. Under `micro` the parts are the library's
    states, merged by its own rules, and its `compute` runs once on the result.
    """

    library, wrapped = "torchmetrics", "Metric"
    aggregations = ("macro", "micro")

    def __init__(self, inner: Any, **options: Any) -> None:
        self._check_wrapped(inner)
        super().__init__(
            inner, type(inner).__name__, "xy" if _tensors_taken(inner) > 1 else "x", options
        )
        self.best_min = _BEST_MIN.get(type(inner).__module__, not inner.higher_is_better)
        self.differentiable = self.aggregate == "macro" and inner.is_differentiable is not False
        self._of_images = _is_from(inner, _OF_IMAGES)
        self._squash = next(filter(None, map(_guessed_squash, inner.modules())), None)
        self.labels = ("y",) if any(map(_takes_classes, inner.modules())) else ()
        for part in inner.modules():
            if self.recognises(part):  # Processes merge their scores once, outside the metric.
                part.sync_on_compute = part.dist_sync_on_step = False
                part.distributed_available_fn = _never
        if self.aggregate == "micro":
            self.reductions = self._state_rules()

    def _instance_traits(self) -> dict[str, Any]:
        parts = list(self.inner.modules())
        ignores = any(getattr(part, "ignore_index", None) is not None for part in parts)
        binary = self._squash == "Sigmoid" and not ignores
        task = "binary" if binary else "classes" if self.labels else "image"
        stated = [getattr(part, "data_range", None) for part in parts]
        whites = [float(torch.as_tensor(each).max()) for each in stated if each is not None]
        return {"task": task, "white": max(whites, default=None), "foreign": self.inner}

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return _is_from(self.inner, ("torchmetrics.image",))

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        return mixed_types(inputs) if self._of_images else ()

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._of_images or not isinstance(inputs.get("y"), Tensor):
            return super()._fit_inputs(inputs)
        # The library knows which shapes go together.
        super()._fit_inputs(inputs | {"y": inputs["x"]})
        return inputs

    def _check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        if not self._squash or not inputs["x"].is_floating_point():
            return ()
        message = (
            f"{self.name} takes probabilities, but x has values outside [0, 1], and torchmetrics "
            "would guess for each image whether it holds logits. Pass them through the transform "
            f"{self._squash} first, or use a built-in metric with from_logits: true."
        )
        return check_range(extremes(inputs["x"]), 0, 1, message)

    def _for_library(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self._of_images:
            return super()._for_library(*tensors)
        tensors = tuple(
            t.float() if t.is_floating_point() and t.itemsize < 4 else t for t in tensors
        )
        if self._squash == "Sigmoid" or not _is_from(self.inner, _OF_CLASSES):
            return tensors
        # Floats with one channel can only be indices. Any fraction is left for it to refuse.
        if type(self.inner).__name__.startswith("Multiclass"):
            tensors = tuple(t.long() if _holds_indices(t) else t for t in tensors)
        return tuple(map(self._as_classes, tensors))

    def _as_classes(self, tensor: Tensor) -> Tensor:
        """A class map, `[B, 1, H, W]`, in the form that the library takes."""
        if tensor.is_floating_point() or tensor.ndim != 4 or tensor.shape[1] != 1:
            return tensor
        if getattr(self.inner, "input_format", None) != "one-hot":
            return tensor[:, 0].long()
        # The library would take the indices for the bits of one class.
        classes = self.inner.num_classes or 1
        if (largest := int(tensor.long().max())) >= max(classes, 2):
            raise BadValueError(
                f"{self.name} was given the class {largest}. Set num_classes to the number of "
                "classes, which count from 0."
            ).at(self, "params")
        if classes == 1:
            return tensor
        return torch.nn.functional.one_hot(tensor[:, 0].long(), classes).movedim(-1, 1)

    def calculate_score(self, **inputs: Tensor) -> Any:
        if self.inner.device != inputs["x"].device:
            self.inner.to(inputs["x"].device)
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            if self.aggregate == "macro":
                values = self._by_image(self._value, *inputs.values())
                return torch.stack([self._one_number(value) for value in values])
            states = list(self._by_image(self._states, *inputs.values()))
        return {name: torch.cat([state[name] for state in states]) for name in states[0]}

    def finalize(self, raw: dict[str, Tensor]) -> Tensor:
        with self._blank() as inner:
            for name, merged in raw.items():
                blank, merged = getattr(inner, name), merged.to(inner.device)
                if isinstance(blank, list):
                    blank.append(merged)
                else:  # Totals are kept in float64, which holds counts exactly.
                    is_count = not blank.is_floating_point() and self.reductions[name] != "mean"
                    setattr(inner, name, merged.to(blank.dtype) if is_count else merged)
            value = self._one_number(self._guarded(lambda: type(inner).compute(inner)))
        return value.to(next(iter(raw.values())).device)

    # The methods are taken from the class, since the instance's are wrapped to drop gradients.
    def _update(self, *image: Tensor) -> None:
        if image[0].ndim > 2 and _is_from(self.inner, _OF_CLASSES[2:]):  # They take lists.
            image = tuple(tensor.flatten() for tensor in image)
        type(self.inner).update(self.inner, *image)

    def _value(self, *image: Tensor) -> Any:
        with self._blank() as inner:
            self._update(*image)
            return type(inner).compute(inner)

    def _states(self, *image: Tensor) -> dict[str, Tensor]:
        with self._blank() as inner:
            self._update(*image)
            states = {}
            for name, state in inner.metric_state.items():
                if isinstance(state, Tensor):
                    states[name] = state[None]
                elif state:
                    states[name] = torch.cat([torch.atleast_1d(item) for item in state])
            return states

    @contextmanager
    def _blank(self) -> Iterator[Any]:
        with _STATE_IN_USE:
            if self.inner.update_count:
                self.inner.reset()
            try:
                yield self.inner
            finally:
                self.inner.reset()

    def _state_rules(self) -> dict[str, str]:
        rules = {}
        for name, state in self.inner.metric_state.items():
            merge = getattr(self.inner._reductions[name], "__name__", "")
            rules[name] = "cat" if isinstance(state, list) else _RULES.get(merge, "")
        if not rules or not all(rules.values()):
            odd = ", ".join(name for name, rule in rules.items() if not rule)
            reason = f"its states {odd} follow none of these rules" if odd else "it has no states"
            raise BadValueError(
                f"{self.name} does not support aggregate='micro'. Supported: 'macro'.\nPooling "
                f"merges states by sum, mean, min, max or concatenation, and {reason}."
            ).at(None, "params.aggregate")
        return rules


def _is_from(metric: Any, domains: tuple[str, ...]) -> bool:
    return any(base.__module__.startswith(domains) for base in type(metric).mro())


def _holds_indices(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.shape[1:-2] == (1,) and not tensor.frac().any()


def _takes_classes(metric: Any) -> bool:
    """One that is not the library's own tells by `num_classes`, or by `labels` as ours do."""
    declares = hasattr(metric, "num_classes") or isinstance(getattr(metric, "labels", 0), tuple)
    return _is_from(metric, _OF_CLASSES) or (declares and TorchMetricAdapter.recognises(metric))


def _guessed_squash(part: Any) -> str | None:
    """What the library applies to an image only if it has a value outside [0, 1]."""
    for base in type(part).mro():
        if base.__module__.startswith("torchmetrics.classification"):
            if base.__name__ in _OF_SOFTMAX:
                return "Softmax"
            if base.__name__.startswith(("Binary", "Multilabel")):
                return "Sigmoid"
    return None


def _never() -> bool:
    return False


def _tensors_taken(inner: Any) -> int:
    """How many arguments `update` needs; two where its signature does not tell."""
    parameters = list(inspect.signature(type(inner).update).parameters.values())[1:]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return 2
    return sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)
