"""The trainer, its runners and hooks, and the run folder."""

from srforge.training.hooks import (
    BatchImageLogger,
    BatchImageSaver,
    GradientClip,
    Hook,
    LossLogger,
    ProgressBar,
    PyTorchModelSaver,
    R1GradientPenalty,
    RunnerContext,
    TrainerContext,
)
from srforge.training.runners import (
    EpochRunner,
    GANTrainingRunner,
    TrainingEpochRunner,
    ValidationEpochRunner,
)
from srforge.training.schedule import WarmupCosine, default_optimizer
from srforge.training.state.checkpoint import read_checkpoint
from srforge.training.state.randomness import seed_everything
from srforge.training.state.run_folder import RunFolder
from srforge.training.step.soap import SOAP
from srforge.training.stop import StopCondition, ValidationLossDidNotImprove
from srforge.training.trainer import PyTorchTrainer

__all__ = [
    "SOAP",
    "BatchImageLogger",
    "BatchImageSaver",
    "EpochRunner",
    "GANTrainingRunner",
    "GradientClip",
    "Hook",
    "LossLogger",
    "ProgressBar",
    "PyTorchModelSaver",
    "PyTorchTrainer",
    "R1GradientPenalty",
    "RunFolder",
    "RunnerContext",
    "StopCondition",
    "TrainerContext",
    "TrainingEpochRunner",
    "ValidationEpochRunner",
    "ValidationLossDidNotImprove",
    "WarmupCosine",
    "default_optimizer",
    "read_checkpoint",
    "seed_everything",
]
