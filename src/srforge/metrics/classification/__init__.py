"""Scores and losses of models that give each pixel a class."""

from srforge.metrics.classification.confusion import ConfusionMetric, Counts
from srforge.metrics.classification.counts import (
    ConfusionCount,
    FalseNegatives,
    FalsePositives,
    TrueNegatives,
    TruePositives,
)
from srforge.metrics.classification.cross_entropy import BinaryCrossEntropy, CrossEntropy
from srforge.metrics.classification.ratios import (
    MCC,
    Accuracy,
    ConfusionRatio,
    DiceLoss,
    F1Score,
    IoU,
    JaccardLoss,
    Kappa,
    Precision,
    Recall,
    TverskyIndex,
    TverskyLoss,
)

__all__ = [
    "MCC",
    "Accuracy",
    "BinaryCrossEntropy",
    "ConfusionCount",
    "ConfusionMetric",
    "ConfusionRatio",
    "Counts",
    "CrossEntropy",
    "DiceLoss",
    "F1Score",
    "FalseNegatives",
    "FalsePositives",
    "IoU",
    "JaccardLoss",
    "Kappa",
    "Precision",
    "Recall",
    "TrueNegatives",
    "TruePositives",
    "TverskyIndex",
    "TverskyLoss",
]
