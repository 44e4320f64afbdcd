"""The inputs and options that a metric class supports, read from the methods that it writes."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from srforge.data import Parameters
from srforge.errors import BadTypeError, BadValueError, did_you_mean, one_of
from srforge.metrics.core.traits import MASK

_MATHS = ("pointwise", "calculate_score", "reduce", "_fit_inputs", "_check_values")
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
class Stages:
    """Which stages a class writes, and what follows from that."""

    pointwise: bool = False
    calculate_score: bool = False
    aggregations: tuple[str, ...] = ()
    inputs: Inputs | None = None
    any_inputs: bool = False
    kernel: bool = False
    kernel_maths: dict[str, Any] = field(default_factory=dict)
    """The methods that the kernel stands for, as the class that declared it had them."""

    def of_subclass(self, kind: Any, base: Any, kernel: Any, any_inputs: bool) -> "Stages":
        has_map, has_score = hasattr(kind, "pointwise"), hasattr(kind, "calculate_score")
        has_finalize, any_inputs = kind.finalize is not base.finalize, any_inputs or self.any_inputs
        if has_map:
            _check_signature(kind, kind.pointwise, any_inputs, may_take_mask=has_score)
        if has_score:
            _check_signature(kind, kind.calculate_score, any_inputs, may_take_mask=True)
        method = getattr(kind, "calculate_score" if has_score else "pointwise", None)
        inputs = method and Inputs.of(method, append_mask=not has_score)

        aggregations = kind.aggregations
        if isinstance(aggregations, property) or aggregations is None:
            plain = ("macro",) if has_score else ("macro", "micro")
            aggregations = ("custom",) if has_finalize else plain
        else:
            _check_aggregations(kind, needs_finalize=has_score and not has_finalize)

        maths = self.kernel_maths
        if kernel:
            listed = (*_MATHS, *maths, *(() if kernel is True else kernel))
            maths = {name: getattr(kind, name, None) for name in listed}
        kernel = bool(maths) and all(getattr(kind, n, None) is own for n, own in maths.items())
        return Stages(has_map, has_score, aggregations, inputs, any_inputs, kernel, maths)

    def choose_aggregate(self, metric: Any, aggregate: str | None) -> str:
        supported = metric.aggregations or self.aggregations
        if aggregate is None or aggregate in supported:
            return aggregate or supported[0]
        reason = did_you_mean(aggregate, supported).strip()
        if supported == ("custom",):
            reason = "It has its own rule for an epoch, so leave aggregate unset."
        elif aggregate in ("macro", "micro"):
            finished = "It reports a finished value per image and defines no pooled form."
            reason = finished if aggregate == "micro" else "It defines no value per image."
        raise BadValueError(
            f"{type(metric).__name__} does not support aggregate={aggregate!r}. "
            f"Supported: {', '.join(map(repr, supported))}.\n"
            f"{reason} {metric.aggregation_note}".strip()
        ).at(None, "params.aggregate")

    def choose_reduction(self, metric: Any, reduction: str) -> str:
        kind = type(metric).__name__
        one_of(kind, "reduction", reduction, ("mean", "sum", "none"))
        if reduction != "mean" and self.calculate_score and not metric.uses_reduction:
            raise BadTypeError(
                f"{kind} has no per-pixel map to which reduction={reduction!r} could apply. "
                "Supported: 'mean'."
            ).at(None, "params.reduction")
        if reduction != "mean" and metric.aggregate == "micro":
            raise BadValueError(
                f"{kind} cannot combine aggregate='micro', which is a pooled mean, with "
                f"reduction={reduction!r}. Use reduction='mean' or aggregate='macro'."
            ).at(None, "params.reduction")
        return reduction


def check_options(kind: type, stages: Stages, unknown: dict[str, Any]) -> Inputs:
    """Refuse unknown keywords, and a class that cannot score. Returns its inputs."""
    for option in unknown:
        options = _constructor_options(kind)
        raise BadTypeError(
            f"{kind.__name__} has no option {option!r}.{did_you_mean(option, options)} "
            f"It accepts {', '.join(options)}."
        ).at(None, f"params.{option}")
    if stages.inputs is None or not hasattr(kind, "best_min"):
        raise BadTypeError(
            f"{kind.__name__} must define best_min (True if lower is better) and write pointwise "
            "or calculate_score."
        )
    return stages.inputs


def _constructor_options(metric: type) -> list[str]:
    """The keywords that a class accepts, following `**kwargs` up its bases."""
    options: dict[str, None] = {}
    for owner in metric.__mro__:
        if "__init__" in vars(owner):
            constructor = vars(owner)["__init__"]
            options |= dict.fromkeys(Parameters.of(constructor).names)
            if not inspect.getfullargspec(constructor).varkw or "aggregate" in options:
                break
    return list(options)


def _check_signature(metric: Any, method: Any, any_inputs: bool, may_take_mask: bool) -> None:
    where = f"{metric.__name__}.{method.__name__}"
    spec = inspect.getfullargspec(inspect.unwrap(method))
    if (spec.varargs or spec.varkw) and not any_inputs:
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
