"""Configs that would run, but whose scores would hardly mean what their author thinks."""

import logging
from collections.abc import Iterator
from typing import Any

from srforge.config.source import KeyPath, dotted
from srforge.data import FieldSpec
from srforge.dataset.base import specs_of, transforms_of
from srforge.experiment.build.experiment import TRAINING, VALIDATION, Experiment
from srforge.experiment.run.data_digests import sample_files
from srforge.metrics.protocols import PHOTOGRAPHIC_PROTOCOLS, ScoringProtocol
from srforge.transform.base import Transform
from srforge.transform.lineage import Lineage

log = logging.getLogger(__name__)


def refuse_misleading(experiment: Experiment) -> None:
    """Note the mistakes of a config that builds, but would give wrong scores."""
    for path in experiment.dataset_paths()[1:]:
        for message in _unlike_inputs(experiment, path):
            with experiment.problems.collecting(), experiment.locating(*path):
                experiment.refuse_if_new(message)
    for path, criterion in zip((TRAINING, VALIDATION), experiment.criteria(), strict=True):
        for metric in criterion.metrics():
            if giveaway := _giveaway(experiment, path, metric):
                with experiment.problems.collecting(), experiment.locating(*path):
                    experiment.refuse_if_new(giveaway, metric, "io.inputs")


def log_warnings(experiment: Experiment) -> None:
    """Log what is unusual, but may be meant, in an experiment that has no mistakes."""
    for doubt in dict.fromkeys([*_of_targets(experiment), *_of_protocols(experiment)]):
        log.warning("%s", doubt)
    trained_on = set(sample_files(experiment.dataset(TRAINING)))
    for path in experiment.dataset_paths()[1:]:
        dataset = experiment.dataset(path)
        if shared := [files for files in sample_files(dataset) if files in trained_on]:
            log.warning(
                "%d of the %d samples of %s are in dataset.training too, such as %s, so its scores "
                "will flatter the model. Split them with include and exclude.",
                *(len(shared), len(dataset), dotted(path), shared[0][0][0]),
            )


def _unlike_inputs(experiment: Experiment, path: KeyPath) -> Iterator[str]:
    for field in experiment.model.input_fields():
        (stored, trained), (other, judged) = (
            _scaling(experiment.dataset(each), field) for each in (TRAINING, path)
        )
        alike = len(trained) == len(judged) and all(map(Transform.same_as, trained, judged))
        # Files of another type have another full scale, and may need other steps.
        if stored.dtype == other.dtype and not (alike and stored.max_value == other.max_value):
            yield (
                f"The model's input {field!r} is scaled differently in dataset.training "
                f"({_shown(stored, trained)}) and in {dotted(path)} ({_shown(other, judged)}). "
                "Give both the same max_value and transforms."
            )


def _scaling(dataset: Any, field: str) -> tuple[FieldSpec, list[Transform]]:
    """How a field is stored, and the steps that scale its values."""
    lineage = Lineage.of(field, transforms_of(dataset))
    stored = specs_of(dataset).get(lineage.source, FieldSpec())
    return stored, [step for step in lineage.steps if step.inverse()]


def _shown(stored: FieldSpec, steps: list[Transform]) -> str:
    peak = [f"max_value {stored.max_value:g}"] if stored.max_value else []
    return ", ".join(peak + [Transform.__repr__(step)[:120] for step in steps]) or "unscaled"


def _giveaway(experiment: Experiment, path: KeyPath, metric: Any) -> str | None:
    """Why a metric would score well whatever the model has learnt."""
    reads = metric.binding.fields()
    if "y" not in reads or "y" in metric.binding.parameters.defaults:
        return None
    if reads.get("x") == reads["y"]:
        return f"{metric.name} compares {reads['y']!r} with itself. Bind x to a prediction."
    if reads["y"] in experiment.model.input_fields():
        steps = Lineage.of(reads["y"], transforms_of(experiment.dataset(path))).steps
        for step in (step for step in steps if step.role == "degrade"):
            return (
                f"{step.label} degrades {reads['y']!r}, which is both the model's input and the "
                f"target of {metric.name}. Give it io.outputs, so that it spares the target."
            )
    return None


def _of_targets(experiment: Experiment) -> Iterator[str]:
    for metric in (m for criterion in experiment.criteria() for m in criterion.metrics()):
        if (target := metric.binding.fields().get("y")) in experiment.model.input_fields():
            yield (
                f"The model is given {target!r}, the very target of {metric.name}. A transform "
                "that makes an input from it needs io.outputs, or it changes the target in place."
            )


def _of_protocols(experiment: Experiment) -> Iterator[str]:
    scale = getattr(experiment.network, "scale", None)
    for part in experiment.criteria()[1].modules():
        if isinstance(part, ScoringProtocol) and part.name in PHOTOGRAPHIC_PROTOCOLS:
            facts = part.describe()
            if facts["crop_border"] and scale not in (None, facts["scale"]):
                yield (
                    f"The protocol {part.name} has scale {facts['scale']}, but the model has "
                    f"{scale}, so its scores cannot be compared with published ones. Give it "
                    f"scale: {scale}."
                )
