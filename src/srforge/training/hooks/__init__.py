"""Code that runs at named points of training."""

from srforge.training.context import RunnerContext, TrainerContext
from srforge.training.hooks.gradients import GradientClip, R1GradientPenalty
from srforge.training.hooks.hook import Hook
from srforge.training.hooks.images import BatchImageLogger, BatchImageSaver
from srforge.training.hooks.logger import LossLogger
from srforge.training.hooks.progress import ProgressBar
from srforge.training.hooks.saver import PyTorchModelSaver

__all__ = [
    "BatchImageLogger",
    "BatchImageSaver",
    "GradientClip",
    "Hook",
    "LossLogger",
    "ProgressBar",
    "PyTorchModelSaver",
    "R1GradientPenalty",
    "RunnerContext",
    "TrainerContext",
]
