"""`UncertaintyLoss`: an error that counts for less where the model declares itself unsure."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from srforge.data import Parameters
from srforge.errors import BadTypeError, BadValueError, UserError, one_of
from srforge.metrics.adapters import adapt
from srforge.metrics.core.checks import Check
from srforge.metrics.core.metric import Metric, traits_of
from srforge.metrics.core.signature import Inputs
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import Pair

LOG_VAR = "log_var"
FAMILIES = {"laplace": 1.0, "gauss": 0.5}
"""The distributions of errors, each with its factor in the loss."""


class UncertaintyLoss(Metric, any_inputs=True, uncertainty=True):
    """`k · base · exp(−log_var)` for each element (Kendall and Gal 2017).

    `k` is 1 for `laplace` and 0.5 for `gauss`. Train it together with a `Regularizer` on
    `log_var`, of weight `k`. The inputs are those of the base's `pointwise`, and `log_var`, which
    is clipped to `logvar_clamp`; below the lower bound it still gets the gradient of the bound.
    """

    best_min = True

    def __init__(
        self,
        base_metric: Any,
        family: str = "laplace",
        logvar_clamp: Sequence[float] | None = (-14.0, 14.0),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        one_of("UncertaintyLoss", "family", family, FAMILIES)
        self.base_metric = base = _checked_base(adapt(base_metric))
        self.family, self.logvar_clamp = family, _checked_bounds(logvar_clamp)
        self.labels, self.differentiable = base.labels, base.differentiable
        self.masked_value = base.masked_value

        of_base = Inputs.of(base.pointwise, append_mask=False)
        self._no_mask = {MASK: None} if MASK in of_base.parameters.names else {}
        defaults = of_base.parameters.defaults | {MASK: None}
        names = [name for name in of_base.parameters.names if name != MASK]
        required = [name for name in names if name not in defaults]
        order = (*required, LOG_VAR, *(name for name in names if name in defaults), MASK)
        self._declare_inputs(Inputs(Parameters(order, defaults), of_base.whole))

    def _instance_traits(self) -> dict[str, Any]:
        base = traits_of(self.base_metric)
        return {"task": base.task, "logits": base.logits, "network": base.network}

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs[LOG_VAR], Tensor):
            raise BadTypeError(
                f"{self.name} needs a tensor for log_var, not a {type(inputs[LOG_VAR]).__name__}."
            ).at(self, "io")
        try:
            return inputs | self.base_metric._fit_inputs(_without_log_var(inputs))
        except UserError as error:  # The fields are bound on the wrapper, so that is at fault.
            raise type(error)(f"{self.name}: {error}").at(self, "io") from None

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return self.base_metric.needs_batch_axis(inputs)

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        return self.base_metric._unit_pairs(inputs)

    def _stack_bands(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | self.base_metric._stack_bands(_without_log_var(inputs))

    def _check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        return self.base_metric._check_values(_without_log_var(inputs))

    def pointwise(self, **inputs: Any) -> Tensor:
        log_var = inputs.pop(LOG_VAR)
        errors = self.base_metric.pointwise(**inputs, **self._no_mask)
        confidence = (-self._clipped(aligned_log_var(self, log_var, errors))).exp()
        if errors.ndim > 1 and errors.shape[1] < confidence.shape[1]:
            confidence = confidence.mean(1, keepdim=True)  # The base spans the channels.
        return errors * (confidence if self.family == "laplace" else confidence * FAMILIES["gauss"])

    def _clipped(self, log_var: Tensor) -> Tensor:
        if self.logvar_clamp is None:
            return log_var
        low, high = self.logvar_clamp
        if not log_var.requires_grad:
            return log_var.clamp(low, high)
        # Without a gradient from here, the regulariser would push a low value down for ever.
        capped = log_var.clamp_max(high)
        return capped.detach().clamp_min(low) + (capped - capped.detach())


def aligned_log_var(metric: Metric, log_var: Any, errors: Tensor) -> Tensor:
    """`log_var` with the axes of the map, so that broadcasting cannot mix samples."""
    if isinstance(log_var, Tensor) and log_var.shape[:1] == errors.shape[:1]:
        missing = max(errors.ndim - log_var.ndim, 0)
        shape = (len(log_var), *[1] * missing, *log_var.shape[1:])
        sizes = list(zip(shape, errors.shape, strict=False))
        if len(shape) == errors.ndim and all(
            own in (1, full) or (axis, full) == (1, 1) for axis, (own, full) in enumerate(sizes)
        ):
            return log_var.reshape(shape)
    found = list(log_var.shape) if isinstance(log_var, Tensor) else "a dict of bands"
    raise BadValueError(
        f"{metric.name} needs log_var in the shape of the errors, {list(errors.shape)}, or "
        f"with one channel, but got {found}."
    ).at(metric, "io")


def _without_log_var(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != LOG_VAR}


def _checked_base(base: Any) -> Metric:
    if not isinstance(base, Metric) or not base._stages.pointwise:
        raise BadTypeError(
            f"UncertaintyLoss weighs a value at each pixel, and {type(base).__name__} has no "
            "pointwise method to give one. Choose a base such as L1, MSE or LPIPS."
        ).at(None, "params.base_metric")
    if LOG_VAR in base.binding.parameters.names:
        raise BadTypeError(
            f"{base.name} has an input log_var of its own, so UncertaintyLoss cannot add one."
        ).at(None, "params.base_metric")
    if base.aggregate != "macro":
        raise BadValueError(
            f"The base of UncertaintyLoss cannot have aggregate={base.aggregate!r}, since only its "
            "map is used. Supported: 'macro'. Set aggregate on the UncertaintyLoss itself."
        ).at(None, "params.base_metric")
    return base


def _checked_bounds(bounds: Any) -> tuple[float, float] | None:
    if bounds is None:
        return None
    numbers = isinstance(bounds, list | tuple) and all(isinstance(each, Real) for each in bounds)
    if not numbers or len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise BadValueError(
            f"UncertaintyLoss needs [low, high] or null for logvar_clamp, not {bounds!r}."
        ).at(None, "params.logvar_clamp")
    return float(bounds[0]), float(bounds[1])
