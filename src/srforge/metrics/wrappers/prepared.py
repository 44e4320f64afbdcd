"""`ProtocolMetric`: a member of a protocol, which is a plain metric behind a preparation."""

from typing import Any

from torch import Tensor

from srforge.metrics.core.calls import Memo, once
from srforge.metrics.core.metric import Metric, traits_of
from srforge.metrics.core.signature import Inputs
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK


class ProtocolMetric(Metric):
    """It prepares its inputs also when it is taken out of its protocol."""

    aggregations = ("macro", "micro")
    best_min = True

    def __init__(self, base_metric: Metric, preparation: Any, method: str, weight: float) -> None:
        base = base_metric
        super().__init__(weight=weight, name=base.name, aggregate=base.aggregate)
        self.base_metric, self.preparation, self.method = base, preparation, method
        self.best_min, self.differentiable = base.best_min, base.differentiable
        self.labels = base.labels
        self.reductions, self._part_columns = base.reductions, base._part_columns
        self._score_base = base._score_band  # Looking up a child module is slow.
        self._declare_inputs(Inputs(base.binding.parameters, base._whole_inputs))

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Any:
        return self._score_band({"x": x, "y": y, MASK: y_mask}, None).raw

    def finalize(self, raw: Any) -> Any:
        return self.base_metric.finalize(raw)

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return self.base_metric.needs_batch_axis(inputs)

    def _instance_traits(self) -> dict[str, Any]:
        base = traits_of(self.base_metric)
        border = base.border + getattr(self.preparation, "scale", 0)
        return vars(base) | {"white": base.white and 1, "assumes_range": False, "border": border}

    def _score_band(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        prepared = once(memo, self.preparation, inputs, lambda: self.preparation(inputs))
        raw, support, checks, pairs = self._score_base(prepared.inputs, memo)
        return Measurement(raw, support, prepared.checks + checks, prepared.pairs or pairs)
