"""Validation and tests score a target in the units of its files, however it was normalised."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from srforge.config.source import KeyPath, dotted
from srforge.data import Entry, FieldSpec, map_tensors
from srforge.dataset.base import specs_of, transforms_of
from srforge.experiment.build.experiment import TRAINING, VALIDATION, Experiment, listed
from srforge.files import to_float, to_grey, to_stored
from srforge.metrics import Metric, ScoringProtocol
from srforge.metrics.fidelity import FidelityMetric
from srforge.transform.base import Transform
from srforge.transform.lineage import Lineage, UnknownUnitsError

Step = Callable[[Entry], Entry]

_WIDEST_NORMALISED = 10  # A larger data_range does not describe standardised values.


@dataclass(frozen=True)
class Target:
    """A field that validation metrics compare predictions with, in one dataset."""

    experiment: Experiment
    path: KeyPath
    field: str

    @property
    def metrics(self) -> list[Metric]:
        every = self.experiment.criteria()[1].metrics()
        return [metric for metric in every if metric.binding.fields().get("y") == self.field]

    @property
    def predictions(self) -> list[str]:
        reads = [metric.binding.fields() for metric in self.metrics]
        return list(dict.fromkeys(r["x"] for r in reads if r.get("x", self.field) != self.field))

    @property
    def lineage(self) -> Lineage:
        before = transforms_of(self.experiment.dataset(self.path))
        return Lineage.of(self.field, [*before, *self.experiment.postprocessors()[1]])

    @property
    def stored(self) -> FieldSpec:
        return specs_of(self.experiment.dataset(self.path)).get(self.lineage.source, FieldSpec())

    @property
    def scored(self) -> FieldSpec:
        return self.lineage.specs(self.stored)[-1]

    def rescalings(self) -> list[Transform]:
        """The steps that have taken it out of the units of its files."""
        if self.stored.kind != "image":
            return []
        return self.lineage.rescalings(self.experiment.own_steps_keep_units)


def targets(experiment: Experiment, path: KeyPath) -> Iterator[Target]:
    reads = [metric.binding.fields() for metric in experiment.criteria()[1].metrics()]
    return (Target(experiment, path, y) for y in dict.fromkeys(r["y"] for r in reads if "y" in r))


def fit_protocols(experiment: Experiment, path: KeyPath) -> None:
    """Have the protocols among the validation metrics round as the files of a dataset do."""
    for part in experiment.criteria()[1].modules():
        if isinstance(part, ScoringProtocol):
            part.fit_to(Target(experiment, path, part.metrics()[0].binding.fields()["y"]).scored)


def fit_validation(experiment: Experiment) -> None:
    """Have the trainer validate in the units of the files."""
    fit_protocols(experiment, VALIDATION)
    try:
        steps = scoring_steps(experiment, VALIDATION)
    except UnknownUnitsError as error:
        experiment.refuse_if_new(str(error))
    else:
        experiment.trainer.validation_epoch_runner.to_file_units = steps
    if experiment.resumes and experiment.edition.number == 1:
        # Its losses took a range of 1 for any float target, and must stay what they were.
        floats = specs_of(experiment.dataset(TRAINING))
        for part in experiment.criteria()[0].modules() if floats else ():
            if isinstance(part, FidelityMetric):
                part.data_range = part.data_range or 1


def scoring_steps(experiment: Experiment, path: KeyPath, as_saved: bool = False) -> list[Step]:
    """What comes between postprocessing and the validation metrics.

    With `as_saved`, predictions are also clipped and rounded as `predict` saves them.
    """
    steps: list[Step] = []
    for target in targets(experiment, path):
        fields = [target.field, *target.predictions]
        try:
            rescalings = target.rescalings()
        except UnknownUnitsError as error:
            if not (own := _listed_way_back(target, error)):
                continue
            steps += [_on_fields(own, target.predictions[0], fields)]
            kept: list[Transform] = []
        else:
            kept = _kept(target, rescalings)
            steps += _undoing(rescalings[len(kept) :], fields)
        if as_saved and (saving := _saving(target)):
            steps += [*_undoing(kept, fields), saving, *(_bound(step, fields) for step in kept)]
    return steps


def _kept(target: Target, rescalings: list[Transform]) -> list[Transform]:
    """The first of the rescalings, in whose units the metrics mean to score."""
    scaled = target.stored.is_scaled
    # Where reading leaves files as they are, a plain factor is how the config says what white is.
    scaling = [] if scaled else list(takewhile(lambda step: step.uniform, rescalings))
    others = set(target.experiment.network.output_fields()[1:]) - {*target.predictions}

    def wants_them_normalised(metric: Metric) -> bool:
        stated = metric.white not in (None, 1) and (scaled or metric.white <= _WIDEST_NORMALISED)
        # An uncertainty, say, is in the units in which it was learnt.
        return stated or not others.isdisjoint(metric.binding.fields().values())

    normalised = [metric.name for metric in target.metrics if wants_them_normalised(metric)]
    if not normalised or scaling == rescalings:
        return scaling
    if unit := [m.name for m in target.metrics if m.white == 1 and m.name not in normalised]:
        raise UnknownUnitsError(
            f"{unit[0]} scores {target.field!r} in the units of its files, but {normalised[0]} "
            f"takes it as {rescalings[-1].label} leaves it, and one set of validation metrics "
            f"cannot have both. Leave out {normalised[0]}, or its data_range."
        )
    return rescalings


def _listed_way_back(target: Target, error: UnknownUnitsError) -> list[Step]:
    """The config's own steps to the units of the files, if the metrics need and can use them."""
    experiment, whites = target.experiment, {metric.white for metric in target.metrics}
    if experiment.gives("prediction_postprocessing"):
        usable = target.stored.is_scaled and target.predictions and whites <= {None, 1}
        return listed(experiment.get("prediction_postprocessing")) if usable else []
    if unit := [metric.name for metric in target.metrics if metric.white == 1]:
        raise UnknownUnitsError(
            f"{unit[0]} scores {target.field!r} in the units of its files, but in "
            f"{dotted(target.path)}, {error}. Or list the transforms that take a prediction back "
            "to those units under prediction_postprocessing in the config ([] for none)."
        )
    return []


def _saving(target: Target) -> Step | None:
    """What a file does to the main prediction, if that is a picture like the target."""
    spec, main = target.scored, target.predictions[:1]
    if spec.kind != "image" or spec.dtype is None or spec.dtype.is_floating_point or not main:
        return None
    if any(metric.labels or getattr(metric, "from_logits", False) for metric in target.metrics):
        return None
    dtype = spec.dtype

    def save(entry: Entry) -> Entry:
        def saved(image: Tensor) -> Tensor:
            pixels = to_stored(image.nan_to_num(), dtype, spec.max_value)
            if entry.get(f"{target.lineage.source}_grey") and pixels.shape[1] == 3:
                pixels = to_grey(pixels).expand_as(pixels)
            return torch.where(image.isnan(), image, to_float(pixels, spec.max_value))

        return Entry(entry | {main[0]: map_tensors(saved, entry[main[0]])})

    return save


def _undoing(rescalings: Sequence[Transform], fields: list[str]) -> list[Step]:
    return [_bound(step.inverse(), fields) for step in reversed(rescalings)]


def _bound(step: Any, fields: list[str]) -> Step:
    first = step.binding.parameters.names[0]
    return copy.copy(step).set_io({"inputs": [{first: field} for field in fields]})


def _on_fields(steps: list[Step], bound_to: str, fields: list[str]) -> Step:
    """Run steps that are bound to one field on each of several."""

    def run(entry: Entry) -> Entry:
        results = Entry(entry)
        for field in fields:
            passing = Entry(entry | {bound_to: entry[field]})
            for step in steps:
                passing = step(passing)
            results[field] = passing[bound_to]
        return results

    return run
