"""The adapter of pyiqa's metrics."""

import math
from typing import Any

import torch
from torch import Tensor

from srforge.files import to_float
from srforge.metrics.adapters.adapter import Adapter
from srforge.metrics.core.units import Pair

_OVERSHOOT = 0.5  # Further outside [0, 1], a prediction is in other units.


class PyIQAAdapter(Adapter):
    """The result of `pyiqa.create_metric` as a metric. It trains only with `as_loss=True`.

    pyiqa takes images in [0, 1], so uint8 and uint16 ones are scaled to that range, and a
    prediction that overshoots it is clamped, as saving it would.
    """

    library, wrapped = "pyiqa", "InferenceModel"
    scales_integers = True
    white = 1
    aggregation_note = "pyiqa keeps no totals that could be pooled."

    def __init__(self, inner: Any, **options: Any) -> None:
        self.check(inner)
        super().__init__(inner, inner.metric_name, options)
        self.best_min, self.differentiable = bool(inner.lower_better), bool(inner.as_loss)
        if inner.metric_name in ("psnr", "psnry"):  # It adds `eps` to the squared error.
            options = getattr(inner.net, "kwargs", {})
            self.cap = 10 * math.log10(options.get("data_range", 1) ** 2 / options.get("eps", 1e-8))
        self.take(has_reference=inner.metric_mode != "NR")

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        x, *target = self.convert(*inputs.values())
        return tuple(Pair(x, y, None) for y in target)

    def convert(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return super().convert(*(t if t.is_floating_point() else to_float(t) for t in tensors))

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
            scores = self.guarded(self.inner, *tensors)
            if isinstance(scores, Tensor) and scores.numel() == len(x):
                return scores.reshape(-1)
        # As a loss, pyiqa switches gradients on even where its caller has switched them off.
        given = tensors if torch.is_grad_enabled() else [tensor.detach() for tensor in tensors]
        return torch.stack([self.one_number(each) for each in self.by_image(self.inner, *given)])
