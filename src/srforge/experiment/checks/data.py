"""Checks on the files of a dataset, and on what its samples hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from srforge.config.source import KeyPath, dotted
from srforge.data import Entry, named_tensors
from srforge.dataset import Dataset
from srforge.dataset.base import Samples, is_repeatable, stage
from srforge.dataset.batching.decoded import is_small
from srforge.dataset.batching.draws import own_randomness
from srforge.dataset.threads import read_ahead
from srforge.distributed import World
from srforge.errors import BadFileError, BadValueError, UserError
from srforge.experiment.build.parts import Split
from srforge.metrics import Metric, traits_of
from srforge.metrics.fidelity import check_target
from srforge.progress import with_progress
from srforge.transform.lineage import Lineage

_SAMPLES_SHOWN = _SAMPLES_TRIED = 20


@dataclass
class FieldFacts:
    """The shapes and the range of values that a field has over a whole dataset."""

    dtype: str
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    low: float = math.inf
    high: float = -math.inf


def file_problems(dataset: Samples) -> Iterator[UserError]:
    """What the headers of a dataset's files reveal."""
    found = dataset.problems() if isinstance(dataset, Dataset) else []
    yield from found[:_SAMPLES_SHOWN]
    if more := found[_SAMPLES_SHOWN:]:
        yield BadValueError(f"{len(more)} more files have problems, which are not listed.")


def stores_integers(dataset: Samples) -> bool:
    """Whether training keeps what it decodes, from files of integers."""
    if not (isinstance(dataset, Dataset) and is_repeatable(dataset)):
        return False
    types = [spec.dtype for spec in dataset.specs().values()]
    return bool(types) and all(dtype and not dtype.is_floating_point for dtype in types)


@own_randomness()
def read_all(
    split: Split, inputs: list[str], most: int | None = None, in_a_hurry: bool = False
) -> tuple[dict[str, FieldFacts], list[UserError]]:
    """Decode this process's share of the samples, and find damaged files and impossible values.

    `in_a_hurry` takes only a few from all over a large set.
    """
    world, dataset, after = World.current(), split.dataset, split.postprocessing
    # A target that is changed after the model is checked as it is scored.
    metrics = [
        m for m in split.metrics if not Lineage.of(m.binding.fields().get("y", ""), after).steps
    ]
    facts, problems, failures = dict[str, FieldFacts](), list[UserError](), 0

    def read(index: int) -> Entry | UserError:
        try:
            return Entry({"name": f"sample {index}"} | stage(dataset, index).finished())
        except UserError as error:
            return error

    share = range(world.rank, len(dataset), world.size)[:most]
    large = False
    if in_a_hurry and len(share) > _SAMPLES_TRIED and isinstance(first := read(0), Entry):
        large = not is_small(len(dataset), sum(t.nbytes for _, t in named_tensors(first)))
        share = share[:: len(share) // _SAMPLES_TRIED if large else 1]
    entries = (read_ahead if is_repeatable(dataset) else map)(read, share)
    for entry in with_progress(entries, f"Checking {dotted(split.path)}", len(share)):
        # Training skips it, and a resume on other processes may be the first to try it here.
        if large and isinstance(entry, BadFileError) and entry.damaged and is_repeatable(dataset):
            continue
        found = (
            [entry]
            if isinstance(entry, UserError)
            else _misfits(entry, inputs, metrics, split.path)
        )
        problems += found
        failures += bool(found)
        if failures >= _SAMPLES_SHOWN:
            break
        if not isinstance(entry, UserError):
            _note(entry, facts)
            # One sample is enough to show that a metric needs another range.
            metrics = [m for m in metrics if all(error.component is not m for error in found)]
    return facts, problems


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
        if tensor.is_floating_point()
        and tensor.numel()
        and not all(map(math.isfinite, tensor.aminmax()))
    ]
    for metric in metrics:
        reads = metric.binding.fields()
        target = entry.get(reads.get("y", ""))
        if not traits_of(metric).assumes_range or target is None:
            continue
        mask = entry.get(reads["y_mask"])
        for band, tensor in target.items() if isinstance(target, dict) else [(None, target)]:
            valid = mask.get(band) if isinstance(mask, dict) else mask
            fits = valid is None or valid.shape[-2:] == tensor.shape[-2:]
            try:
                if tensor.is_floating_point() and fits:
                    check_target(metric.name, tensor, valid)
            except BadValueError as error:
                where = f" That is so for {entry.name} in {dotted(path)}."
                found.append(BadValueError(f"{error}{where}").at(metric, "params"))
                break
    return found
