"""Configs that would run, but whose scores would hardly mean what their author thinks."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from srforge.config.source import dotted
from srforge.errors import BadValueError, UserError
from srforge.experiment.build.parts import TRAINING, Parts, Split
from srforge.experiment.checks.input_units import Scaling, difference
from srforge.experiment.run.data_digests import sample_files
from srforge.files import Box
from srforge.metrics import Metric
from srforge.metrics.protocols import PHOTOGRAPHIC_PROTOCOLS, ScoringProtocol

log = logging.getLogger(__name__)


def misleading(parts: Parts, split: Split) -> Iterator[UserError]:
    """The mistakes by which a dataset that builds would give wrong scores."""
    inputs = parts.network.input_fields()
    for field in inputs:
        trained, found = (Scaling.of(each, [field]) for each in (parts.splits[TRAINING], split))
        if trained.types() == found.types() and (refusal := difference(trained, found)):
            yield BadValueError(refusal)
    for metric in split.metrics:
        if reason := _trivially_met(metric, split, inputs):
            yield BadValueError(reason).at(metric, "io.inputs")


def log_warnings(parts: Parts) -> None:
    """Log what is unusual, but may be meant, in an experiment that has no mistakes."""
    for warning in dict.fromkeys([*_of_targets(parts), *_of_protocols(parts), *_of_files(parts)]):
        log.warning("%s", warning)


def _trivially_met(metric: Metric, split: Split, inputs: list[str]) -> str | None:
    """Why a metric would score well whatever the model has learnt."""
    reads = metric.binding.fields()
    if "y" not in reads or "y" in metric.binding.parameters.defaults:
        return None
    if reads.get("x") == reads["y"]:
        return f"{metric.name} compares {reads['y']!r} with itself. Bind x to a prediction."
    for step in split.lineage(reads["y"]).steps if reads["y"] in inputs else ():
        if step.role == "degrade":
            return (
                f"{step.label} degrades {reads['y']!r}, which is both the model's input and the "
                f"target of {metric.name}. Give it io.outputs, so that it spares the target."
            )
    return None


def _of_targets(parts: Parts) -> Iterator[str]:
    for metric in (metric for split in parts.splits.values() for metric in split.metrics):
        if (target := metric.binding.fields().get("y")) in parts.network.input_fields():
            yield (
                f"The model is given {target!r}, the very target of {metric.name}. A transform "
                "that makes an input from it needs io.outputs, or it changes the target in place."
            )


def _of_protocols(parts: Parts) -> Iterator[str]:
    scale = getattr(parts.network, "scale", None)
    for part in parts.validation_metrics.modules():
        if isinstance(part, ScoringProtocol) and part.name in PHOTOGRAPHIC_PROTOCOLS:
            facts = part.describe()
            if facts["crop_border"] and scale not in (None, facts["scale"]):
                yield (
                    f"The protocol {part.name} has scale {facts['scale']}, but the model has "
                    f"{scale}, so its scores cannot be compared with published ones. Give it "
                    f"scale: {scale}."
                )


def _of_files(parts: Parts) -> Iterator[str]:
    trained_on = defaultdict(list)
    for *files, window in sample_files(parts.splits[TRAINING].dataset):
        trained_on[*files].append(window)
    for split in (split for split in parts.splits.values() if split.path != TRAINING):
        shared = [
            files[0]
            for files, tile, window in sample_files(split.dataset)
            if any(_meet(window, other) for other in trained_on.get((files, tile), ()))
        ]
        if shared:
            yield (
                f"{len(shared)} of the {len(split.dataset)} samples of {dotted(split.path)} are in "
                f"dataset.training too, such as {shared[0]}, so its scores will flatter the "
                "model. Split them with include and exclude, or by region."
            )


def _meet(one: Box | None, other: Box | None) -> bool:
    if one is None or other is None:
        return True
    return all(one[k] < other[k] + other[k + 2] and other[k] < one[k] + one[k + 2] for k in (0, 1))
