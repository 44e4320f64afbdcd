"""Runners take a model through one epoch."""

from srforge.training.runners.adversarial import GANTrainingRunner
from srforge.training.runners.runner import EpochRunner
from srforge.training.runners.training import TrainingEpochRunner
from srforge.training.runners.validation import ValidationEpochRunner

__all__ = ["EpochRunner", "GANTrainingRunner", "TrainingEpochRunner", "ValidationEpochRunner"]
