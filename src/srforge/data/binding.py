"""The `io` block: which fields a component's parameters read, and where its results go."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from srforge.data.entry import Entry
from srforge.errors import BadTypeError, BadValueError, MissingFieldError, did_you_mean

Role = Literal["metric", "model", "transform"]

DEFAULT_MODEL_OUTPUT = "output"


@dataclass(frozen=True)
class Parameters:
    """The inputs of a component, in order, with the defaults of the optional ones."""

    names: tuple[str, ...]
    defaults: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parameters":
        """The named parameters of a function or method, without `self`."""
        named = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name != "self"
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        defaults = {p.name: p.default for p in named if p.default is not p.empty}
        return cls(tuple(p.name for p in named), defaults)


@dataclass(frozen=True)
class Call:
    """One call of a component: the parameters bound by name, and the fields written."""

    inputs: dict[str, str]
    outputs: tuple[str, ...]


class Binding:
    """A checked `io` block. A parameter that it leaves out reads the field of its own name."""

    def __init__(
        self, owner: str, role: Role, parameters: Parameters, io: Mapping[str, Any] | None = None
    ) -> None:
        self.owner, self.role, self.parameters = owner, role, parameters
        self.calls = self._parse({} if io is None else io)

    def fields(self, call: Call | None = None) -> dict[str, str]:
        """The field that each parameter reads."""
        bound = (call or self.calls[0]).inputs
        return {name: bound.get(name, name) for name in self.parameters.names}

    def required(self, call: Call | None = None) -> dict[str, str]:
        """Those `fields` that a call cannot do without: all but the optional and unbound."""
        optional = self.parameters.defaults.keys() - (call or self.calls[0]).inputs.keys()
        return {name: source for name, source in self.fields(call).items() if name not in optional}

    def read(
        self, entry: Mapping[str, Any], component: object = None, call: Call | None = None
    ) -> dict[str, Any]:
        """The arguments of one call. `component` is named in the error for a missing field."""
        bound = (call or self.calls[0]).inputs
        defaults = self.parameters.defaults
        arguments = {}
        for name in self.parameters.names:
            source = bound.get(name, name)
            if source in entry:
                arguments[name] = entry[source]
            elif name in defaults and name not in bound:
                arguments[name] = defaults[name]
            else:
                raise MissingFieldError(
                    f"Parameter {name!r} not found! {self.owner} reads it from the field "
                    f"{source!r}, but the entry holds {', '.join(map(str, entry)) or 'nothing'}."
                    f"{did_you_mean(source, entry)} "
                    f"Choose a field with io: {{inputs: {{{name}: <field>}}}}."
                ).at(component, f"io.inputs.{name}")
        return arguments

    def apply(
        self, function: Callable[..., Any], entry: Mapping[str, Any], component: object = None
    ) -> Entry:
        """A new entry with the results of calling `function` on the bound fields."""
        result = Entry(entry)
        for call in self.calls:
            if self.role == "model" and (taken := [f for f in call.outputs if f in result]):
                raise BadValueError(
                    f"{self.owner} would overwrite the field {taken[0]!r}, which a model may "
                    "not do. Give its result a new name with io: {outputs: <field>}."
                ).at(component, "io.outputs")
            returned = function(**self.read(result, component, call))
            result.update(self._name_results(returned, call.outputs, component))
        return result

    def _name_results(
        self, returned: Any, outputs: tuple[str, ...], component: object
    ) -> dict[str, Any]:
        values = returned if isinstance(returned, tuple) else (returned,)
        if len(outputs) > 1 and isinstance(returned, list):
            values = tuple(returned)
        if len(values) != len(outputs):
            raise BadValueError(
                f"{self.owner} returned {len(values)} result(s), but io.outputs names "
                f"{len(outputs)}: {', '.join(outputs)}. List one field for each result."
            ).at(component, "io.outputs")
        return dict(zip(outputs, values, strict=True))

    def _parse(self, io: Mapping[str, Any]) -> tuple[Call, ...]:
        keys = ["inputs"] if self.role == "metric" else ["inputs", "outputs"]
        if not isinstance(io, Mapping):
            raise BadTypeError(
                f"The io of {self.owner} must be a mapping with {' and '.join(keys)}, not {io!r}."
            ).at(None, "io")
        for key in io:
            if key not in keys:
                raise BadTypeError(
                    f"The io of the {self.role} {self.owner} takes only {' and '.join(keys)}, "
                    f"not {key!r}.{'' if key == 'outputs' else did_you_mean(key, keys)}"
                ).at(None, f"io.{key}")
        inputs, outputs = io.get("inputs"), io.get("outputs")
        if not _is_list(inputs) or self.role != "transform":
            return (self._call({} if inputs is None else inputs, outputs),)
        assert inputs is not None
        outputs = [None] * len(inputs) if outputs is None else outputs
        if not inputs or not _is_list(outputs) or len(outputs) != len(inputs):
            raise BadValueError(
                f"{self.owner} has a list of {len(inputs)} inputs, so outputs must be a list of "
                "the same length, or be left out to work in place."
            ).at(None, "io.outputs")
        return tuple(self._call(*pair) for pair in zip(inputs, outputs, strict=True))

    def _call(self, inputs: Any, outputs: Any) -> Call:
        names = self.parameters.names
        if not isinstance(inputs, Mapping) or not all(isinstance(f, str) for f in inputs.values()):
            raise BadTypeError(
                f"The io.inputs of {self.owner} must be one mapping from its parameters "
                f"({', '.join(names)}) to field names, not {inputs!r}."
            ).at(None, "io.inputs")
        for name in inputs:
            if name not in names:
                raise BadValueError(
                    f"{self.owner} has no input {name!r}. Its inputs are {', '.join(names)}."
                    f"{did_you_mean(name, names)}"
                ).at(None, f"io.inputs.{name}")
        if self.role == "metric":
            return Call(dict(inputs), ())
        if outputs is None:
            in_place = self.role == "transform" and names
            outputs = inputs.get(names[0], names[0]) if in_place else DEFAULT_MODEL_OUTPUT
        written = tuple(outputs) if _is_list(outputs) else (outputs,)
        if not all(isinstance(f, str) for f in written) or not 0 < len(written) == len({*written}):
            raise BadTypeError(
                f"The io.outputs of {self.owner} must be a field name or a list of different "
                f"field names, not {outputs!r}."
            ).at(None, "io.outputs")
        return Call(dict(inputs), written)


class Bindable:
    """A component that sets `binding` when it is built, and can be bound again."""

    binding: Binding

    def set_io(self, io: Mapping[str, Any]) -> Self:
        """Bind parameters to fields, as the `io` block of a config does. Returns the component."""
        current = self.binding
        self.binding = Binding(current.owner, current.role, current.parameters, io)
        return self


def is_built_in(component: object) -> bool:
    """Whether its class is one of this package's own, and not a user's subclass or a library's."""
    return type(component).__module__.startswith("srforge.")


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
