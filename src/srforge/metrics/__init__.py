"""Losses and scores: one class for both, bound to the fields of an entry."""

from srforge.metrics.adapters import adapt
from srforge.metrics.containers import LossCombiner, LossScheduler
from srforge.metrics.criterion import Criterion
from srforge.metrics.image import MSSSIM, SSIM
from srforge.metrics.masks import sum_and_count
from srforge.metrics.metric import Metric
from srforge.metrics.metric_entry import MetricEntry
from srforge.metrics.regression import L1, MSE, PSNR, Charbonnier
from srforge.metrics.scores import MetricScores
from srforge.ops.masking import erode_mask

__all__ = [
    "L1",
    "MSE",
    "MSSSIM",
    "PSNR",
    "SSIM",
    "Charbonnier",
    "Criterion",
    "LossCombiner",
    "LossScheduler",
    "Metric",
    "MetricEntry",
    "MetricScores",
    "adapt",
    "erode_mask",
    "sum_and_count",
]
