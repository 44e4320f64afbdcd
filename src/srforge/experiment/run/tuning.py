"""Choose the threshold of a yes/no map on the validation set, and keep it in the model file."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from srforge.errors import BadFileError, BadValueError
from srforge.evaluation.results import MODEL
from srforge.experiment.build.parts import VALIDATION
from srforge.experiment.comparison.methods import Method
from srforge.experiment.model_file.prediction import load_predictor
from srforge.experiment.model_file.threshold import CHOSEN, cutting, with_threshold
from srforge.experiment.run.evaluation import TestedRun
from srforge.files.weights import read_description, read_weights, save_model
from srforge.inference.outputs import undecided
from srforge.metrics import MetricScores, traits_of

CANDIDATES = tuple(step / 100 for step in range(1, 100))


class Chosen(NamedTuple):
    """The threshold now in a model `file`, and the `metric` at each one that was tried."""

    file: Path
    threshold: float
    configured: float
    metric: str
    scores: dict[float, float]


def choose_threshold(
    model: str | Path,
    overrides: Iterable[str] = (),
    *,
    trust: bool = False,
    progress: Callable[[float, int], object] | None = None,
) -> Chosen:
    """Store the threshold at which a run's first yes/no metric is best on its validation set.

    `model` is the run's folder, for its best model, or a model file in it.
    """
    method = Method.at(model)
    if method.run is None:
        raise BadFileError(f"{model} is in no run's folder, so it has no validation set. Name one.")
    run = TestedRun(method.run, method.file, overrides, trust, [VALIDATION])
    with run.experiment.resolver.folder, run.experiment.locating():
        metric = next(cutting(run.parts.validation_metrics), None)
        description = read_description(method.file)
        if metric is None or metric.binding.fields().get("x") != description.get("output"):
            raise BadValueError(
                f"The run in {method.run} has no threshold to choose. That takes a validation "
                "metric of yes and no, such as the protocol binary, on the map that is saved."
            )
        stored = load_predictor(method.file, device="cpu", trust=trust)
        if undecided(stored) is not stored:
            raise BadValueError(
                f"A step after the model in {method.file} already cuts its map, so no other "
                "threshold would change it. Take Threshold out of the config's postprocessing."
            )
        traits, device = traits_of(metric), run.experiment.system.device
        configured, dataset = float(traits.threshold or 0), run.splits["validation"].dataset
        trial, _ = run.trial("validation", dataset, run, device)
        tried = {
            t: with_threshold(metric, lambda _: True, t, traits.logits)
            for t in (configured, *CANDIDATES)
        }
        results = {threshold: MetricScores() for threshold in tried}
        for index, batch in enumerate(trial.batches()):
            with torch.no_grad():
                entry = trial.predictions(batch, baseline=False)[MODEL]
            x = entry[description["output"]]
            if not traits.logits and torch.is_tensor(x) and ((x < 0) | (x > 1)).any():
                raise BadValueError(
                    f"{metric.name} reads values outside [0, 1], and only a probability can be "
                    "chosen. If they are logits, give it from_logits: true."
                )
            for threshold, each in tried.items():
                results[threshold].add_scores(each(entry).detached())
            if progress:
                progress(index + 1, len(dataset))
        scores = {t: float(each.mean_raw()[metric.name]) for t, each in results.items()}
        known = [t for t in scores if not math.isnan(scores[t])] or [configured]
        # Of equals, the nearest to the configured one.
        sign = 1 if metric.best_min else -1
        best = min(known, key=lambda t: (sign * scores[t], abs(t - configured)))
        found = {"threshold": configured, "threshold_of_logits": traits.logits, CHOSEN: best}
        save_model(method.file, read_weights(method.file), description | found)
    return Chosen(method.file, best, configured, metric.name, scores)
