"""Losses and scores: one class for both, bound to the fields of an entry."""

from srforge.metrics.adapters import PyIQAAdapter, TorchMetricAdapter, adapt
from srforge.metrics.adversarial import (
    GANDiscriminatorLoss,
    GANGeneratorLoss,
    RaGANDiscriminatorLoss,
    RaGANGeneratorLoss,
)
from srforge.metrics.classification import (
    MCC,
    BinaryCrossEntropy,
    ConfusionCount,
    ConfusionMetric,
    ConfusionRatio,
    Counts,
    CrossEntropy,
    DiceLoss,
    F1Score,
    FalseNegatives,
    FalsePositives,
    IoU,
    JaccardLoss,
    Precision,
    Recall,
    TrueNegatives,
    TruePositives,
    TverskyIndex,
    TverskyLoss,
)
from srforge.metrics.containers import LossCombiner, LossScheduler, metrics_in, terms_in
from srforge.metrics.core.criterion import Criterion
from srforge.metrics.core.masks import sum_and_count
from srforge.metrics.core.metric import Metric, traits_of
from srforge.metrics.core.metric_entry import MetricEntry
from srforge.metrics.core.scores import MetricScores
from srforge.metrics.image import (
    ERGAS,
    LPIPS,
    MGE,
    MSSSIM,
    SAM,
    SSIM,
    TBE,
    TotalVariation,
    VGGFeatureLoss,
)
from srforge.metrics.protocols import PHOTOGRAPHIC_PROTOCOLS, PROTOCOLS, ScoringProtocol, protocol
from srforge.metrics.regression import L1, MSE, PSNR, Charbonnier
from srforge.metrics.regularization import Regularizer
from srforge.metrics.wrappers import CorrectedLoss, UncertaintyLoss
from srforge.ops.masking import erode_mask

__all__ = [
    "ERGAS",
    "L1",
    "LPIPS",
    "MCC",
    "MGE",
    "MSE",
    "MSSSIM",
    "PHOTOGRAPHIC_PROTOCOLS",
    "PROTOCOLS",
    "PSNR",
    "SAM",
    "SSIM",
    "TBE",
    "BinaryCrossEntropy",
    "Charbonnier",
    "ConfusionCount",
    "ConfusionMetric",
    "ConfusionRatio",
    "CorrectedLoss",
    "Counts",
    "Criterion",
    "CrossEntropy",
    "DiceLoss",
    "F1Score",
    "FalseNegatives",
    "FalsePositives",
    "GANDiscriminatorLoss",
    "GANGeneratorLoss",
    "IoU",
    "JaccardLoss",
    "LossCombiner",
    "LossScheduler",
    "Metric",
    "MetricEntry",
    "MetricScores",
    "Precision",
    "PyIQAAdapter",
    "RaGANDiscriminatorLoss",
    "RaGANGeneratorLoss",
    "Recall",
    "Regularizer",
    "ScoringProtocol",
    "TorchMetricAdapter",
    "TotalVariation",
    "TrueNegatives",
    "TruePositives",
    "TverskyIndex",
    "TverskyLoss",
    "UncertaintyLoss",
    "VGGFeatureLoss",
    "adapt",
    "erode_mask",
    "metrics_in",
    "protocol",
    "sum_and_count",
    "terms_in",
    "traits_of",
]
