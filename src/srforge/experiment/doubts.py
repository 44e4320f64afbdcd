"""Warnings about configs that run, but whose scores would hardly mean what their author thinks."""

import logging
from collections.abc import Iterator
from typing import Any

from srforge.config.source import KeyPath, dotted
from srforge.dataset import Dataset
from srforge.errors import UserError
from srforge.experiment.assembly import TRAINING, VALIDATION, Experiment
from srforge.experiment.description import restoring
from srforge.experiment.input_steps import UndecidedStepError
from srforge.experiment.provenance import sample_files
from srforge.experiment.units import OPPOSITES, lineage, transforms_of
from srforge.metrics.protocols import PHOTOGRAPHIC_PROTOCOLS, ScoringProtocol

log = logging.getLogger(__name__)


def warn_of_doubts(experiment: Experiment) -> None:
    """Log each doubt about an experiment that has no mistakes."""
    doubts = [*_of_metrics(experiment), *_of_protocols(experiment)]
    doubts += of_scored_units(experiment, VALIDATION)
    training = experiment.dataset(TRAINING)
    trained_on = set(sample_files(training))
    for path in experiment.dataset_paths()[1:]:
        dataset = experiment.dataset(path)
        if shared := [files for files in sample_files(dataset) if files in trained_on]:
            doubts.append(
                f"{len(shared)} of the {len(dataset)} samples of {dotted(path)} are in "
                f"dataset.training too, such as {shared[0][0][0]}, so its scores will flatter the "
                "model. Split them with include and exclude."
            )
        doubts += _of_units(experiment, path)
    for doubt in dict.fromkeys(doubts):
        log.warning("%s", doubt)


def of_scored_units(experiment: Experiment, path: KeyPath) -> Iterator[str]:
    """A metric that takes values to lie between 0 and 1 is misled by normalised ones."""
    judges = {}
    for part in experiment.criteria()[1].modules():
        if isinstance(part, ScoringProtocol):
            judges[f"The protocol {part.name}"] = part.metrics()[0].binding.fields()
    for metric in () if judges else experiment.criteria()[1].metrics():
        if getattr(metric, "data_range", 1) is None:
            judges[metric.name] = metric.binding.fields()
    for name, reads in judges.items():
        if {"x", "y"} <= reads.keys() and _is_normalised(experiment, path, reads):
            yield (
                f"{name} scores {reads['x']!r} and {reads['y']!r} as they are normalised, not in "
                "the units of the files, so its values cannot be compared with others. Add the "
                "reverse transform to postprocessing, bound to both."
            )
            return


def _is_normalised(experiment: Experiment, path: KeyPath, reads: dict[str, str]) -> bool:
    try:
        nodes = restoring(experiment, path, reads["y"], reads["x"])
    except UserError as error:
        return isinstance(error, UndecidedStepError)
    return any(node["_target"] == "Destandardize" for node in nodes)


def _of_units(experiment: Experiment, path: KeyPath) -> Iterator[str]:
    for field in experiment.model.input_fields():
        (stored, trained), (other, judged) = (
            _units(experiment.dataset(each), field) for each in (TRAINING, path)
        )
        # Files of another type have another full scale, and may need other steps.
        if stored.get("dtype") == other.get("dtype") and trained != judged:
            was, now = (", ".join(map(str, steps)) or "unscaled" for steps in (trained, judged))
            yield (
                f"The model's input {field!r} is scaled differently in dataset.training ({was}) "
                f"and in {dotted(path)} ({now}). Give both the same max_value and transforms."
            )


def _units(dataset: Any, field: str) -> tuple[dict[str, Any], list[str]]:
    """How a field is stored, and the ways in which its values are scaled."""
    source, passed = lineage(field, transforms_of(dataset))
    how = (dataset.scaling() if isinstance(dataset, Dataset) else {}).get(source, {})
    steps = [repr(step).rpartition("[{")[0][:120] for step in passed if type(step) in OPPOSITES]
    peak = [f"max_value {how['max_value']:g}"] if how.get("max_value") else []
    return how, peak + steps


def _of_metrics(experiment: Experiment) -> Iterator[str]:
    inputs = experiment.model.input_fields()
    for metric in (m for criterion in experiment.criteria() for m in criterion.metrics()):
        reads = metric.binding.fields()
        if "y" in reads and reads.get("x") == reads["y"]:
            yield f"{metric.name} compares {reads['y']!r} with itself. Bind x to a prediction."
        elif reads.get("y") in inputs:
            yield (
                f"The model is given {reads['y']!r}, the very target of {metric.name}. A transform "
                "that makes an input from it needs io.outputs, or it changes the target in place."
            )


def _of_protocols(experiment: Experiment) -> Iterator[str]:
    scale = getattr(experiment.network, "scale", None)
    dataset = experiment.dataset(VALIDATION)
    for part in experiment.criteria()[1].modules():
        if not isinstance(part, ScoringProtocol) or part.name not in PHOTOGRAPHIC_PROTOCOLS:
            continue
        facts = part.describe()
        if facts["crop_border"] and scale not in (None, facts["scale"]):
            yield (
                f"The protocol {part.name} has scale {facts['scale']}, but the model has {scale}, "
                f"so its scores cannot be compared with published ones. Give it scale: {scale}."
            )
        stored, _ = _units(dataset, part.metrics()[0].binding.fields()["y"])
        if facts["levels"] == 255 and stored.get("dtype", "uint8") != "uint8":
            levels = 0 if stored["dtype"].startswith("float") else round(stored["max_value"] or 0)
            yield (
                f"The protocol {part.name} rounds predictions to 8 bits, but the targets are "
                f"{stored['dtype']}, so saved predictions will score otherwise. Give it "
                f"levels: {levels}."
            )
