"""What a metric class supports, read from the methods that it writes."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from srforge.data import Parameters
from srforge.errors import BadTypeError

MASK = "y_mask"

_DICT = re.compile(r"(?:[\w.]+\.)?(?:dict|Dict|Mapping|MutableMapping)(?:\[.*\])?")
_UNION = re.compile(r"(?:typing\.)?(?:Union|Optional)\[(.*)\]")


@dataclass(frozen=True)
class Inputs:
    """The inputs of a metric. `whole` names those that take a band dict, and if they need one."""

    parameters: Parameters
    whole: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, method: Callable[..., Any], append_mask: bool) -> "Inputs":
        parameters = Parameters.of(method)
        annotations = inspect.get_annotations(inspect.unwrap(method))
        whole = {}
        for name in parameters.names:
            members = [m for m in _members(_text(annotations.get(name, ""))) if m != "None"]
            if any(dicts := [bool(_DICT.fullmatch(member)) for member in members]):
                whole[name] = all(dicts)
        if append_mask:
            parameters = Parameters((*parameters.names, MASK), parameters.defaults | {MASK: None})
        return cls(parameters, whole)


@dataclass(frozen=True)
class Traits:
    """Which of the three stages a class writes, and what follows from that."""

    pointwise: bool
    calculate_score: bool
    finalize: bool
    measure: bool
    """Whether a built-in's own `measure` still describes the maths, and may be used."""
    aggregations: tuple[str, ...]
    inputs: Inputs | None

    @classmethod
    def of(cls, metric: Any, base: type) -> "Traits":
        def depth(*methods: str) -> int:
            """How far up the bases the first of these methods is written."""
            bases = metric.__mro__
            return next(i for i, owner in enumerate(bases) if vars(owner).keys() & set(methods))

        def writes(method: str) -> bool:
            return getattr(metric, method) is not getattr(base, method)

        has_map, has_score, has_finalize = map(writes, ("pointwise", "calculate_score", "finalize"))
        if has_map:
            _check_signature(metric, metric.pointwise, may_take_mask=has_score)
        if has_score:
            _check_signature(metric, metric.calculate_score, may_take_mask=True)
        method = metric.calculate_score if has_score else metric.pointwise
        inputs = Inputs.of(method, append_mask=not has_score) if has_map or has_score else None

        aggregations = metric.aggregations
        if isinstance(aggregations, property) or aggregations is None:
            plain = ("macro",) if has_score else ("macro", "micro")
            aggregations = ("custom",) if has_finalize else plain
        else:
            _check_aggregations(metric, needs_finalize=has_score and not has_finalize)
        has_measure = writes("measure") and depth("measure") <= depth(*metric.maths)
        return cls(has_map, has_score, has_finalize, has_measure, aggregations, inputs)


def constructor_options(metric: type) -> list[str]:
    """The keywords that a class accepts, following `**kwargs` up its bases."""
    options: dict[str, None] = {}
    for owner in metric.__mro__:
        if "__init__" in vars(owner):
            constructor = vars(owner)["__init__"]
            options |= dict.fromkeys(Parameters.of(constructor).names)
            if not inspect.getfullargspec(constructor).varkw or "aggregate" in options:
                break
    return list(options)


def _check_signature(metric: Any, method: Callable[..., Any], may_take_mask: bool) -> None:
    where = f"{metric.__name__}.{method.__name__}"
    spec = inspect.getfullargspec(inspect.unwrap(method))
    if (spec.varargs or spec.varkw) and not metric.declares_inputs:
        raise BadTypeError(f"{where} must name each input: *args and **kwargs cannot be bound.")
    if not may_take_mask and MASK in spec.args + spec.kwonlyargs:
        raise BadTypeError(
            f"{where} must not take {MASK}, which is applied to its map afterwards. Remove the "
            "parameter, or write calculate_score to apply the mask yourself."
        )


def _check_aggregations(metric: Any, needs_finalize: bool) -> None:
    declared = metric.aggregations
    if not isinstance(declared, tuple) or not declared or not {*declared} <= {"macro", "micro"}:
        raise BadTypeError(
            f"{metric.__name__}.aggregations must be a tuple of 'macro' and 'micro', with the "
            f"default first, not {declared!r}."
        )
    if "micro" in declared and needs_finalize:
        raise BadTypeError(
            f"{metric.__name__} declares 'micro' and writes calculate_score, so it must also write "
            "finalize, which turns the pooled parts into one number."
        )


def _text(annotation: Any) -> str:
    """An annotation as source text, so that quoted ones need not be evaluated."""
    if isinstance(annotation, str):
        return annotation.strip("'\"")
    return inspect.formatannotation(annotation)


def _members(annotation: str) -> Iterator[str]:
    """The alternatives of a union, or the annotation itself."""
    depth = start = 0
    for index, character in enumerate(annotation + "|"):
        depth += (character == "[") - (character == "]")
        if depth == 0 and character in "|,":
            member, start = annotation[start:index].strip(), index + 1
            union = _UNION.fullmatch(member)
            yield from _members(union[1]) if union else ["None" if member == "NoneType" else member]
