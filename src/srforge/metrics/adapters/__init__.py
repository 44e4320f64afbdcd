"""Metrics of torchmetrics and pyiqa, made to behave like the built-in ones."""

from srforge.metrics.adapters.pyiqa import PyIQAAdapter
from srforge.metrics.adapters.recognition import adapt
from srforge.metrics.adapters.torchmetrics import TorchMetricAdapter

__all__ = ["PyIQAAdapter", "TorchMetricAdapter", "adapt"]
