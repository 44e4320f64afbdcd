"""Metrics of torchmetrics and pyiqa, and plain loss modules, made to behave like built-ins."""

from srforge.metrics.adapters.modules import LossAdapter
from srforge.metrics.adapters.pyiqa import PyIQAAdapter
from srforge.metrics.adapters.recognition import adapt, as_metric
from srforge.metrics.adapters.torchmetrics import TorchMetricAdapter

__all__ = ["LossAdapter", "PyIQAAdapter", "TorchMetricAdapter", "adapt", "as_metric"]
