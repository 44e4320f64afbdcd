"""Whether a user's own transforms change the scale of a target, found by trying them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from srforge.data import Entry, is_built_in, map_tensors, named_tensors
from srforge.dataset.base import View
from srforge.experiment.units import OPPOSITES, lineage, transforms_of
from srforge.transform import DataTransform

_LEVELS = (0.2, 0.6)  # Two, since a normalisation may leave one level where it is.


def rescaling_step(
    dataset: Any, postprocessing: Sequence[Any], target: str, outputs: Iterable[str]
) -> object | None:
    """The own step, if any, after which a flat target no longer has its level when it is scored.

    A crop, a flip or a resize keeps the level, and so does a step together with its reverse.
    """
    before, outputs = transforms_of(dataset), list(outputs)
    steps = [*before, *postprocessing]
    passed = lineage(target, steps)[1]
    own = [
        step
        for step in steps
        if not is_built_in(step) and (step in passed or not isinstance(step, DataTransform))
    ]
    if not own:
        return None
    while isinstance(dataset, View) and transforms_of(dataset.datasets[0]):
        dataset = dataset.datasets[0]
    for level in _LEVELS:
        entry, culprit = Entry(dataset.load(0) if before else dataset[0]), None
        for index, step in enumerate(steps):
            field, result = (lineage(target, steps[start:])[0] for start in (index, index + 1))
            try:
                if index == len(before):  # The target stands in for a perfect prediction.
                    entry = Entry.collate([entry | dict.fromkeys(outputs, entry[field])])
                if step in own and culprit is None:
                    flat, value = _flattened(entry.get(field), level)
                    entry = Entry(entry | {field: flat}) if field in entry else entry
                entry = Entry(step(entry))
            except Exception:  # It cannot be tried, so nothing is known of it.
                return culprit or next(each for each in steps[index:] if each in own)
            if step in own and result in entry:
                if _holds_classes(entry[result]):
                    return None
                culprit = None if _is_flat(entry[result], value) else culprit or step
            elif culprit and step in passed and type(step) in OPPOSITES:
                break
            if not any(each in own for each in steps[index + 1 :]):
                break
        if culprit:
            return culprit
    return None


def _holds_classes(image: Any) -> bool:
    """Class numbers are `int64`, and masks `bool`. Neither has a scale."""
    return all(each.dtype in (torch.int64, torch.bool) for _, each in named_tensors({"": image}))


def _flattened(image: Any, level: float) -> tuple[Any, float]:
    """`image` with one value everywhere, `level` of the way up its range."""
    peaks = (each.float().nan_to_num().abs().max().item() for _, each in named_tensors({"": image}))
    peak = max([1.0, *peaks])
    value = round(level * peak) if peak > 10 else level * peak  # Such images may be integers.
    return map_tensors(lambda each: torch.full_like(each, value), image), value


def _is_flat(image: Any, value: float) -> bool:
    """Whether it holds only `value`, beside the zeros of padding."""
    for _, each in named_tensors({"": image}):
        kept = (each.float() - value).abs() <= 2e-3 * value
        if not (kept.any() and (kept | (each == 0)).all()):
            return False
    return True
