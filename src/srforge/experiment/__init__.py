"""A config becomes a run: defaults, checks, the run folder, templates and the demo."""

from srforge.experiment.assembly import Experiment
from srforge.experiment.checks import Checked, check
from srforge.experiment.demonstration import Demo, demo
from srforge.experiment.deployment import export, load_predictor, predict
from srforge.experiment.judging import evaluate_run
from srforge.experiment.metric_list import build_metrics
from srforge.experiment.model_file import LoadedModel, UntrustedModelError, load_model
from srforge.experiment.run import Run, train
from srforge.experiment.starters import TEMPLATES, init

__all__ = [
    "TEMPLATES",
    "Checked",
    "Demo",
    "Experiment",
    "LoadedModel",
    "Run",
    "UntrustedModelError",
    "build_metrics",
    "check",
    "demo",
    "evaluate_run",
    "export",
    "init",
    "load_model",
    "load_predictor",
    "predict",
    "train",
]
