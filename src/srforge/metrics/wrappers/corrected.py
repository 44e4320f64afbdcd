"""`CorrectedLoss`: a metric that forgives small shifts and a difference in brightness."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from srforge.data import Parameters, map_tensors, named_tensors
from srforge.errors import BadTypeError, BadValueError, check_whole
from srforge.metrics.adapters import as_metric
from srforge.metrics.core import bands
from srforge.metrics.core.inputs import check_size
from srforge.metrics.core.metric import KernelScore, Metric, traits_of
from srforge.metrics.core.signature import Inputs
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import Pair, mixed_types
from srforge.ops import shift_search
from srforge.ops.error_sums import SIGNED, MeanError
from srforge.ops.masking import per_sample, valid_count
from srforge.ops.precision import divide_or_zero
from srforge.ops.primitive import Reduced, run
from srforge.ops.window_error import WindowError, run_in_windows

_FIELDS = ("x", "y", MASK)


class CorrectedLoss(KernelScore, kernel=True):
    """The best score of `base_metric` over all shifts of up to `border` pixels, for each image.

    `x` loses `border` pixels on each side and is compared with every window of `y` of that size;
    the mask moves with `y`. With `do_correction`, each window's masked mean of `y − x` is added to
    `x` first. Around PSNR this is the cPSNR of ESA's PROBA-V challenge. Only the winning shift is
    differentiated.

    >>> from srforge.metrics import L1
    >>> y = torch.arange(64.0).view(1, 1, 8, 8).square()
    >>> CorrectedLoss(L1(), border=1)(x=y.roll(1, -1) + 5, y=y)["CorrectedLoss"].raw
    tensor([0.])
    """

    aggregation_note = "The best shift is chosen image by image."

    def __init__(
        self, base_metric: Any, border: int = 3, do_correction: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_whole("CorrectedLoss", "border", border, minimum=0, maximum=32)
        self.base_metric = base = _checked_base(as_metric(base_metric))
        self.border, self.do_correction = border, do_correction
        fields = base.binding.fields()
        whole = {fields[name]: required for name, required in base._whole_inputs.items()}
        whole = {field: required for field, required in whole.items() if field in _FIELDS}
        self._declare_inputs(Inputs(Parameters(_FIELDS, {MASK: None}), whole))

    @property
    def best_min(self) -> bool:
        return self.base_metric.best_min

    @property
    def differentiable(self) -> bool:
        return self.base_metric.differentiable

    def _instance_traits(self) -> dict[str, Any]:
        own = {"border": self.border, "aligns": self.do_correction}
        return vars(traits_of(self.base_metric)) | {"assumes_range": False, "foreign": None} | own

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # The correction makes x a float, which the base would then take for a scaled one.
        return self.base_metric._in_one_unit(super()._fit_inputs(inputs))

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        return self.base_metric._unit_pairs(inputs) or (
            mixed_types(inputs) if self.do_correction else ()
        )

    def _measure(self, x: Any, y: Any, y_mask: Any) -> Measurement:
        if y_mask is not None and MASK not in self.base_metric.binding.fields().values():
            raise BadValueError(
                f"{self.name} was given a mask, but its base {self.base_metric.name} takes none. "
                "Choose a base that has a y_mask input, or leave the mask unbound."
            ).at(self, "io")
        for _, image in named_tensors({"x": x}):
            check_size(self.name, image, 2 * self.border + 1)
        error = self._ranking_error()
        with torch.no_grad():
            if error is None:
                costs = self._costs(x, y, y_mask)
            else:
                costs = shift_search.shift_costs(
                    error, x, y, y_mask, self.border, self.do_correction
                )
            shift = shift_search.best_shift(*costs)
            # NaN if the target holds a real NaN, which the winning window might just avoid.
            poison = _mean_difference(y, y, y_mask)

        def in_windows(error: MeanError, *images: Any) -> Reduced:
            return run_in_windows(
                WindowError(shift, self.border, self.do_correction, error), *images
            )

        if error is None:
            cut = shift_search.windows_at(shift, self.border)
            raw, support, checks, _ = self._score_window(x, y, y_mask, cut)
            # The base saw x with the target's brightness, which hides its units.
            each_band = bands.split({"x": x, "y": y, MASK: y_mask}).values()
            pairs = sum(map(self._unit_pairs, each_band), ())
        else:
            raw, support, checks, pairs = self.base_metric._measure(x, y, y_mask, in_windows)
        poison = poison.to(raw.dtype).view(-1, *[1] * (raw.ndim - 1))
        return Measurement(raw + poison, support, checks, pairs)

    def _ranking_error(self) -> MeanError | None:
        """The error that kernels can search and score in place of the base, if there is one."""
        base = self.base_metric
        plain = base.binding.fields() == {f: f for f in _FIELDS}
        return base._ranking_error() if plain and base._stages.kernel else None

    def _costs(self, x: Any, y: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
        """For each sample and shift, a cost that is lowest for the best, and the valid weight."""
        costs, counts = [], []
        for top, left in shift_search.shifts(self.border):

            def cut(image: Tensor, top: int = top, left: int = left) -> Tensor:
                return shift_search.window(image, self.border, top, left)

            raw, support, *_ = self._score_window(x, y, mask, cut)
            costs.append(per_sample(raw).mean(1) * (1 if self.best_min else -1))
            counts += [] if support is None else [support]
        return torch.stack(costs, 1), torch.stack(counts, 1) if counts else None

    def _score_window(
        self, x: Any, y: Any, mask: Any, cut: Callable[[Tensor], Tensor]
    ) -> Measurement:
        x = map_tensors(lambda image: shift_search.crop(image, self.border), x)
        y, mask = map_tensors(cut, (y, mask))
        if self.do_correction:
            offset = _mean_difference(x, y, mask)
            x = map_tensors(lambda image: image - offset.view(-1, *[1] * (image.ndim - 1)), x)
        base = self.base_metric
        return base._score_band(base.binding.read({"x": x, "y": y, MASK: mask}, base), None)


def _mean_difference(x: Any, y: Any, mask: Any) -> Tensor:
    """Per sample, the masked mean of `x − y` over all channels, or over all bands."""
    if isinstance(x, Tensor):
        return run(MeanError(SIGNED), x, y, mask).value
    sums, counts = [], []
    for band, image in x.items():
        band_mask = mask[band] if isinstance(mask, dict) else mask
        counts.append(valid_count(image, band_mask))
        sums.append(_mean_difference(image, y[band], band_mask))
    means, weights = torch.stack(sums), torch.stack(counts)
    return divide_or_zero((means * weights).sum(0), weights.sum(0)).to(means.dtype)


def _checked_base(base: Any) -> Metric:
    if not isinstance(base, Metric):
        raise BadTypeError(
            f"The base_metric of CorrectedLoss must be one metric, not a {type(base).__name__}. "
            "Wrap each metric in a CorrectedLoss of its own."
        ).at(None, "params.base_metric")
    if isinstance(base, CorrectedLoss):
        raise BadTypeError(
            "A CorrectedLoss inside another would search every pair of shifts. Give one of them "
            "the sum of the borders."
        ).at(None, "params.base_metric")
    if base.aggregate != "macro":
        raise BadValueError(
            f"CorrectedLoss chooses a shift for each image, so its base {base.name} cannot have "
            f"aggregate={base.aggregate!r}. Supported: 'macro'."
        ).at(None, "params.base_metric")
    binding = base.binding
    for name, field in binding.fields().items():
        needed = name not in binding.parameters.defaults or name in binding.calls[0].inputs
        if needed and field not in _FIELDS:
            raise BadValueError(
                f"Inside CorrectedLoss, {base.name} can read only the fields x, y and y_mask, but "
                f"its input {name!r} reads {field!r}. Map its inputs to those names with its own "
                "io, and bind your fields on the CorrectedLoss."
            ).at(None, "params.base_metric")
    return base
