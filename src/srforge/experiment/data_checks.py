"""Checks on what the samples of a dataset hold."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from srforge.config.source import KeyPath, dotted
from srforge.data import Entry, named_tensors
from srforge.dataset.base import is_repeatable, stage
from srforge.dataset.threads import read_ahead
from srforge.errors import BadValueError, UserError
from srforge.experiment.assembly import Experiment
from srforge.experiment.trial import inputs_of, metrics_of
from srforge.metrics import Metric
from srforge.metrics.fidelity import FidelityMetric

_SAMPLES_SHOWN = 20


@dataclass
class FieldFacts:
    """The shapes and the range of values that a field has over a whole dataset."""

    dtype: str
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    low: float = math.inf
    high: float = -math.inf


def read_all(experiment: Experiment, path: KeyPath) -> dict[str, FieldFacts]:
    """Decode every sample, and note damaged files and values that cannot be right."""
    dataset, metrics = experiment.dataset(path), metrics_of(experiment, path)
    inputs, facts, failures = inputs_of(experiment), dict[str, FieldFacts](), 0

    def read(index: int) -> Entry | UserError:
        try:
            return Entry({"name": f"sample {index}"} | stage(dataset, index).finished())
        except UserError as error:
            return error

    for entry in (read_ahead if is_repeatable(dataset) else map)(read, range(len(dataset))):
        found = [entry] if isinstance(entry, UserError) else _misfits(entry, inputs, metrics, path)
        experiment.problems.add(*(experiment.locate(error, path) for error in found))
        failures += bool(found)
        if failures >= _SAMPLES_SHOWN:
            break
        if not isinstance(entry, UserError):
            _note(entry, facts)
            # One sample is enough to show that a metric needs another range.
            metrics = [m for m in metrics if all(error.component is not m for error in found)]
    return facts


def _note(entry: Entry, facts: dict[str, FieldFacts]) -> None:
    for name, tensor in named_tensors(entry):
        known = facts.setdefault(name, FieldFacts(str(tensor.dtype).removeprefix("torch.")))
        known.shapes.add(tuple(tensor.shape))
        if tensor.numel():
            low, high = map(float, torch.aminmax(_comparable(tensor)))
            known.low, known.high = min(known.low, low), max(known.high, high)


def _comparable(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.float()


def _misfits(
    entry: Entry, inputs: list[str], metrics: list[Metric], path: KeyPath
) -> list[UserError]:
    found: list[UserError] = [
        BadValueError(
            f"The input {name!r} of {entry.name} holds NaN or infinity, which would spread through "
            "the model. Fill those values in with a transform, or leave the sample out."
        )
        for name, tensor in named_tensors({field: entry.get(field) for field in inputs})
        if tensor.is_floating_point() and not tensor.isfinite().all()
    ]
    for metric in metrics:
        reads = metric.binding.fields()
        target = entry.get(reads.get("y", ""))
        if not isinstance(metric, FidelityMetric) or target is None:
            continue
        mask = entry.get(reads["y_mask"])
        for band, tensor in target.items() if isinstance(target, dict) else [(None, target)]:
            valid = mask.get(band) if isinstance(mask, dict) else mask
            fits = valid is None or valid.shape[-2:] == tensor.shape[-2:]
            try:
                if tensor.is_floating_point() and fits:
                    metric.check_values({"y": tensor, "y_mask": valid})
            except BadValueError as error:
                where = f" That is so for {entry.name} in {dotted(path)}."
                found.append(BadValueError(f"{error}{where}").at(metric, "params"))
                break
    return found
