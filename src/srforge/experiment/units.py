"""What transforms do to the values of one field, and how a prediction gets its units back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from srforge import transform
from srforge.data import is_built_in
from srforge.dataset import Dataset
from srforge.dataset.base import View
from srforge.experiment.input_steps import Node, UndecidedStepError, bound_inputs

_PAIRS = {transform.Multiply: transform.Divide, transform.Standardize: transform.Destandardize}
OPPOSITES: dict[type, type] = {**_PAIRS, **{back: there for there, back in _PAIRS.items()}}
_REGROUPING = (transform.StackBands, transform.SelectChannels, transform.ToLuma)
_DECIDING = (transform.Sigmoid, transform.Softmax, transform.Threshold)


def transforms_of(dataset: Any) -> list[Any]:
    """The transforms that a sample passes; for joined datasets, a sample of the first."""
    inner = transforms_of(dataset.datasets[0]) if isinstance(dataset, View) else []
    return [*inner, *(dataset.transforms if isinstance(dataset, Dataset) else ())]


def lineage(field: str, steps: Sequence[Any]) -> tuple[str, list[Any]]:
    """The field that `field` starts as, and those of the steps that change it, in their order."""
    passed: list[Any] = []
    for step in reversed(steps):
        if isinstance(step, transform.RenameFields | transform.CopyFields):
            field = next((old for old, new in step.mapping.items() if new == field), field)
        elif isinstance(step, transform.SelectBands) and step.output == field:
            passed.append(step)
            field = step.field
        elif isinstance(step, transform.DataTransform):
            for call in reversed(step.binding.calls):
                if field in call.outputs:
                    passed.append(step)
                    field = next(iter(bound_inputs(step, call).values()), field)
    return field, passed[::-1]


def colour_sources(dataset: Any, fields: Iterable[str]) -> set[str]:
    """The stored fields whose channels are known to reach `fields` as they are."""
    steps = transforms_of(dataset)
    if not all(map(is_built_in, steps)):
        return set()
    traced = (lineage(field, steps) for field in fields)
    return {f for f, passed in traced if not any(isinstance(s, _REGROUPING) for s in passed)}


def undoing(
    passed: Sequence[Any], output: str, node_of: Callable[[Any], Node], rescaling: object = None
) -> list[Node]:
    """The steps that take `output` from the units of a target to those of the target's files.

    `rescaling` is a user's own step that has changed those units, if there is one.
    """
    if any(isinstance(step, _DECIDING) for step in passed):
        return []
    if rescaling is not None:
        raise UndecidedStepError.about_target(rescaling, output)
    pending: list[Node] = []
    for step in passed:
        if isinstance(step, _REGROUPING):
            # Statistics belong to channels that are no longer there.
            for node in pending:
                if node["_target"] not in ("Multiply", "Divide"):
                    raise UndecidedStepError.about_target(step, output, node["_target"])
        elif type(step) in OPPOSITES:
            params = node_of(step).get("params")
            if pending[-1:] == [{"_target": type(step).__name__, "params": params}]:
                pending.pop()
            else:
                pending.append({"_target": OPPOSITES[type(step)].__name__, "params": params})
    return [node | {"io": {"inputs": {"image": output}}} for node in reversed(pending)]
