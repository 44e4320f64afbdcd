"""The adapter of pyiqa's metrics."""

import math
from typing import Any

import torch
from torch import Tensor

from srforge.metrics.adapters.adapter import Adapter
from srforge.metrics.core.inputs import scale_integers
from srforge.metrics.core.units import one_pair

_OVERSHOOT = 0.5  # Further outside [0, 1], a prediction is in other units.


class PyIQAAdapter(Adapter, white=1):
    """The result of `pyiqa.create_metric` as a metric. It trains only with `as_loss=True`.

    pyiqa takes images in [0, 1], so uint8 and uint16 ones are scaled to that range, and a
    prediction that overshoots it is clamped, as saving it would.
    """

    library, wrapped = "pyiqa", "InferenceModel"
    aggregation_note = "pyiqa keeps no totals that could be pooled."
    _in_one_unit = staticmethod(scale_integers)
    _unit_pairs = staticmethod(one_pair)

    def __init__(self, inner: Any, **options: Any) -> None:
        self._check_wrapped(inner)
        super().__init__(
            inner, inner.metric_name, "x" if inner.metric_mode == "NR" else "xy", options
        )
        self.best_min, self.differentiable = bool(inner.lower_better), bool(inner.as_loss)

    def _instance_traits(self) -> dict[str, Any]:
        if self.inner.metric_name not in ("psnr", "psnry"):
            return {"foreign": self.inner}
        options = getattr(self.inner.net, "kwargs", {})  # It adds `eps` to the squared error.
        cap = 10 * math.log10(options.get("data_range", 1) ** 2 / options.get("eps", 1e-8))
        return {"foreign": self.inner, "unit": "dB", "cap": cap}

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return scale_integers(super()._fit_inputs(inputs))

    def calculate_score(self, **inputs: Tensor) -> Tensor:
        x = inputs["x"]
        clamped = x.clamp(0, 1) if self.inner.check_input_range else x
        if clamped is not x and (x - clamped).abs().max() <= _OVERSHOOT:
            inputs["x"] = clamped
        tensors = inputs.values()
        # pyiqa sends its inputs to the device of this tensor, which `to` moves only from the CPU.
        marker = self.inner.to(x.device).dummy_param
        marker.data = marker.data.to(x.device)
        if not self.inner.as_loss:  # Only as a loss does pyiqa average over the batch.
            scores = self._guarded(self.inner, *tensors)
            if isinstance(scores, Tensor) and scores.numel() == len(x):
                return scores.reshape(-1)
        # As a loss, pyiqa switches gradients on even where its caller has switched them off.
        given = tensors if torch.is_grad_enabled() else [tensor.detach() for tensor in tensors]
        return torch.stack([self._one_number(each) for each in self._by_image(self.inner, *given)])
