"""A config becomes a run: defaults, checks, the run folder, templates and the demo."""

from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.metric_list import build_metrics
from srforge.experiment.checks.check import Checked, check
from srforge.experiment.comparison.compare import compare, evaluate_run
from srforge.experiment.comparison.sweep import Sweep, sweep
from srforge.experiment.model_file.average import average
from srforge.experiment.model_file.export import export
from srforge.experiment.model_file.loading import LoadedModel, load_model
from srforge.experiment.model_file.prediction import load_predictor, predict
from srforge.experiment.run.training import Run, train
from srforge.experiment.run.tuning import choose_threshold
from srforge.experiment.templates.demo import Demo, demo
from srforge.experiment.templates.init import TEMPLATES, init
from srforge.experiment.trust.filter import UntrustedModelError

__all__ = [
    "TEMPLATES",
    "Checked",
    "Demo",
    "Experiment",
    "LoadedModel",
    "Run",
    "Sweep",
    "UntrustedModelError",
    "average",
    "build_metrics",
    "check",
    "choose_threshold",
    "compare",
    "demo",
    "evaluate_run",
    "export",
    "init",
    "load_model",
    "load_predictor",
    "predict",
    "sweep",
    "train",
]
