"""Take one sample through the model and each metric, so that one mistake hides no other."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from srforge.config.source import KeyPath, dotted
from srforge.config.tree import at, children, is_object
from srforge.data import Entry, as_batch
from srforge.dataset.base import stage
from srforge.distributed import pick_device
from srforge.errors import BadValueError, UserError, is_out_of_memory
from srforge.experiment.build.experiment import TRAINING, Experiment, listed
from srforge.experiment.build.scored_units import scoring_steps
from srforge.metrics import Criterion, LossCombiner, Metric
from srforge.models import Model
from srforge.tiling import run_in_tiles
from srforge.training.runners.adversarial import SCORE_FIELDS
from srforge.transform import DataTransform
from srforge.transform.lineage import UnknownUnitsError

_SAMPLES_TRIED = 20


def metrics_of(experiment: Experiment, dataset: KeyPath) -> list[Metric]:
    """The metrics that score a dataset; if their container failed to build, those that did not."""
    trains = dataset == TRAINING
    if experiment.has_trainer:
        return experiment.criteria()[not trains].metrics()
    key = "loss" if trains else "validation_metrics"
    return list(_built_metrics(experiment, (key,))) if key in experiment.tree else []


def _built_metrics(experiment: Experiment, path: KeyPath) -> Iterator[Metric]:
    path = experiment.origin(*path)
    if isinstance(built := experiment.built.get(path), Criterion):
        yield from built.metrics()
        return
    node = at(experiment.tree, path)
    for key, _ in children(node):
        if key in ("params", "losses", "schedule") or str(key).isdecimal():
            members = _built_metrics(experiment, (*path, key))
            bound = is_object(node) and node.get("io") is not None
            yield from _bound(members, experiment.built.get((*path, "io"))) if bound else members


def _bound(metrics: Iterable[Metric], io: Any) -> Iterator[Metric]:
    """The metrics that take their container's `io`, which it had no chance to give them."""
    for metric in metrics if io else ():
        with suppress(UserError):
            LossCombiner([metric]).set_io(io)
            yield metric


def inputs_of(experiment: Experiment) -> list[str]:
    """The fields that the model reads; none if it failed to build."""
    with suppress(UserError):
        return experiment.model.input_fields()
    return []


def steps_after_model(experiment: Experiment, path: KeyPath) -> list[Any]:
    """What a batch of a dataset passes between the model and the metrics."""
    if path == TRAINING:
        return experiment.postprocessors()[0]
    steps = experiment.postprocessors()[1]
    with suppress(UnknownUnitsError):  # Only a test of that dataset is refused for it.
        steps = [*steps, *scoring_steps(experiment, path)]
    return steps


def diagnose(experiment: Experiment, path: KeyPath, metrics: list[Metric]) -> None:
    """Note everything that fails on one sample of a dataset."""
    problems = experiment.problems
    if (sample := _sample(experiment, path)) is None:
        return
    entry = None
    with problems.collecting(), torch.no_grad():
        entry = _predict(experiment, sample, path)
    names = _field_names(experiment, sample) if entry is None else entry
    for metric in metrics if names is not None else ():
        if not SCORE_FIELDS.isdisjoint(metric.binding.fields().values()):
            continue
        with problems.collecting(), experiment.locating(*path), torch.no_grad():
            metric.binding.read(names or {}, metric)
            if entry is not None:
                metric.to(pick_device(experiment.system.device))
                _call(metric, entry, path).as_raw_flat_dict()


def _sample(experiment: Experiment, path: KeyPath) -> Entry | None:
    device, dataset = pick_device(experiment.system.device), experiment.dataset(path)
    if path == TRAINING:
        with suppress(UserError):  # A patch is much cheaper than a whole image.
            return next(iter(experiment.training_batches))
    for index in range(min(len(dataset), _SAMPLES_TRIED)):
        with experiment.problems.collecting(), experiment.locating(*path):
            return as_batch(Entry.collate([stage(dataset, index).finished()])).to(device)
    return None


def _predict(experiment: Experiment, entry: Entry, path: KeyPath) -> Entry:
    model = experiment.model.to(pick_device(experiment.system.device)).eval()
    if experiment.has_trainer:
        steps = steps_after_model(experiment, path)
    else:
        steps = listed(experiment.optional("postprocessing"))
    for step in [model, *steps]:
        with experiment.locating("model" if step is model else "postprocessing"):
            entry = _call(step, entry, path)
    return entry


def _call(component: Any, entry: Entry, path: KeyPath) -> Any:
    try:
        return run_in_tiles(component, entry) if isinstance(component, Model) else component(entry)
    except UserError as error:
        raise error.at(error.component or component, error.key) from error.__cause__
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BadValueError(
            f"This failed on a sample of {dotted(path)}, {entry!r}:\n"
            f"{type(error).__name__}: {error}"
        ).at(component) from error


def _field_names(experiment: Experiment, sample: Entry) -> dict[str, None] | None:
    """The fields that there would be if the model had run; None if that cannot be told."""
    try:
        steps = listed(experiment.optional("postprocessing"))
    except UserError:
        return None
    if ("model",) in experiment.built:
        outputs = experiment.model.output_fields() if inputs_of(experiment) else []
    else:
        node = at(experiment.tree, experiment.origin("model")) if "model" in experiment.tree else {}
        io = node.get("io") if is_object(node) else None
        outputs = listed(io.get("outputs")) if isinstance(io, dict) else []
    if not outputs or not all(isinstance(step, DataTransform) for step in steps):
        return None
    after = [field for step in steps for call in step.binding.calls for field in call.outputs]
    return dict.fromkeys(map(str, [*sample, *outputs, *after]))
