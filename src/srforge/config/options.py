"""Check the `params` of a node against the signature of what it builds."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from srforge.errors import BadTypeError, UserError, did_you_mean, nearest

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_NAMED = {kind.__name__: kind for kind in _SCALARS} | {"None": types.NoneType}


@dataclass(frozen=True)
class Options:
    """The keyword arguments of a class or function. `open` means that it takes others too."""

    owner: str
    parameters: dict[str, Parameter]
    required: tuple[str, ...]
    open: bool

    @classmethod
    def of(cls, target: Callable[..., Any]) -> "Options":
        """Read a signature, following `**kwargs` up the base classes."""
        parameters: dict[str, Parameter] = {}
        required: tuple[str, ...] = ()
        passes_on = True
        for depth, signature in enumerate(_signatures(target)):
            named = [p for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            if depth == 0:
                required = tuple(p.name for p in named if p.default is p.empty)
            elif not signature:
                break  # A base without options is not where the keywords go.
            parameters |= {p.name: p for p in named if p.name not in parameters}
            # `**unknown` is how a base class collects keywords in order to refuse them.
            passes_on = any(p.kind is p.VAR_KEYWORD and p.name != "unknown" for p in signature)
            if not passes_on:
                break
        return cls(getattr(target, "__name__", str(target)), parameters, required, passes_on)

    def problems(self, given: Mapping[Any, Any], supplied: Collection[str] = ()) -> list[UserError]:
        """Unknown, ill-typed and missing options. Each error's `key` is the option at fault."""
        found: list[UserError] = []
        for name, value in given.items():
            if name in self.parameters:
                if message := self._misfit(name, value):
                    found.append(BadTypeError(message).at(None, name))
            elif not (self.open and isinstance(name, str)):
                hint, accepted = did_you_mean(name, self.parameters), ", ".join(self.parameters)
                message = (
                    f"{self.owner} has no option {name!r}.{hint} It takes: {accepted or 'none'}."
                )
                found.append(unknown_key(message, name, self.parameters))
        meant = [error.suggestion for error in found]
        for name in self.required:
            if name not in (*given, *supplied, *meant):
                found.append(BadTypeError(f"{self.owner} needs {name!r}. Add it.").at(None, name))
        return found

    def _misfit(self, name: str, value: Any) -> str | None:
        parameter = self.parameters[name]
        kinds = _kinds(parameter.annotation)
        if parameter.annotation is Parameter.empty and isinstance(parameter.default, bool):
            # Without an annotation, only catch what would silently count as true.
            kinds = [bool] if str(value).lower() in ("no", "off", "false") else []
        if value == parameter.default or not kinds or _fits(value, kinds):
            return None
        wanted = [_SCALARS[kind] for kind in kinds if kind in _SCALARS]
        wanted += ["a list"] * any(kind in (list, tuple, Sequence) for kind in kinds)
        shown = "null" if value is None else repr(value)
        quoted = isinstance(value, str) and re.fullmatch(r"-?[1-9][0-9.]*|0(\.[0-9]+)?", value)
        return (
            f"The option {name!r} of {self.owner} must be {' or '.join(wanted)}, not {shown}."
            f"{' Write it without quotes.' if quoted else ''}"
        )


def with_stored_weights(target: Any) -> dict[str, Any]:
    """The options that a model declares for when stored weights will replace its first ones.

    A subclass may have settled them itself, and then no longer takes them.
    """
    declared = getattr(target, "with_stored_weights", {})
    return {name: declared[name] for name in declared if name in Options.of(target).parameters}


def unknown_key(message: str, key: Any, choices: Collection[str]) -> UserError:
    """The refusal of a key that is not among `choices`, with the one that it may stand for."""
    error = BadTypeError(message).at(None, str(key))
    error.suggestion = nearest(key, choices)
    return error


def _signatures(target: Callable[..., Any]) -> Iterator[list[Parameter]]:
    """The parameters of a function, or those of each constructor of a class, without `self`."""
    try:
        yield list(inspect.signature(target).parameters.values())
        if isinstance(target, type):
            bases = [base for base in target.__mro__[:-1] if "__init__" in vars(base)]
            for base in bases[1:]:
                yield list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
    except ValueError:
        return  # Some functions written in C have no signature.


def _kinds(annotation: Any) -> list[Any]:
    """The members of an annotation that has a scalar among them; empty for any other."""
    if isinstance(annotation, str):
        kinds = [_NAMED.get(part.strip(), Any) for part in annotation.split("|")]
    elif typing.get_origin(annotation) in (typing.Union, types.UnionType):
        kinds = [typing.get_origin(part) or part for part in typing.get_args(annotation)]
    else:
        kinds = [annotation]
    vague = any(kind in (Any, object, typing.Literal) for kind in kinds)
    return kinds if not vague and any(kind in list(_SCALARS) for kind in kinds) else []


def _fits(value: Any, kinds: list[Any]) -> bool:
    if value is None:
        return types.NoneType in kinds
    if isinstance(value, bool):
        return bool in kinds
    if isinstance(value, int):
        return int in kinds or float in kinds
    if isinstance(value, float | str):
        return type(value) in kinds
    # Lists, mappings and built objects are left to the constructor, if it takes any at all.
    plain = isinstance(value, list | dict) and "_target" not in value
    return not plain or any(kind not in [*_SCALARS, types.NoneType] for kind in kinds)
