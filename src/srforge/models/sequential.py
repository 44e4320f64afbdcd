"""Several models and transforms, wired into one."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import nn

from srforge.data import Bindable, Binding, Entry, FieldSpec, Parameters
from srforge.errors import BadTypeError, BadValueError, MissingFieldError, UserError, did_you_mean
from srforge.models.checks import MAX_LAYERS
from srforge.models.flow import FlowLine, parse_line
from srforge.models.model import Model, as_model


@dataclass(frozen=True)
class _Step:
    line: str
    module: Any
    call: Callable[[Entry], Entry]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    binding: Binding | None = None
    """None for a step that takes the whole entry."""


class SequentialModel(Model):
    """Runs named models and transforms in the order of its `flow` lines.

    A line is `inputs -> module -> outputs`. Inputs are fields, given to the module's parameters in
    order or by name: `(image=lr) -> up -> base`. A transform without outputs works in place, and
    one that takes the whole entry needs neither: `-> stack ->`. A module may appear in many lines.

    Given an Entry it adds every field of the flow. Given tensors, for the fields that the flow
    reads first, it returns the last outputs. An `io` block renames just those inputs and outputs.

    Args:
        modules: The models, plain modules and transforms, by name.
        flow: A list of lines, or one text with a line for each step.
    """

    any_layout = True

    def __init__(self, modules: Mapping[str, Any], flow: str | Sequence[str]) -> None:
        super().__init__()
        if not isinstance(modules, Mapping) or not all(map(callable, modules.values())):
            raise BadTypeError(
                "The modules of a SequentialModel must map names to models and transforms."
            ).at(None, "params.modules")
        self.parts, self._renamed = nn.ModuleDict(), False
        members = {name: self._adopt(name, module) for name, module in modules.items()}
        self._steps: list[_Step] = []
        self._needs: list[str] = []
        used = set()
        for key, text in _lines(flow):
            try:
                line = parse_line(text)
                self._append(_step(text, line, members))
            except UserError as error:
                raise type(error)(f"In the flow line {text!r}: {error}").at(None, key) from None
            used.add(line.module)
        if unused := [name for name in members if name not in used]:
            raise BadValueError(
                f"No flow line runs the module {unused[0]!r}. Add a line, or remove the module."
            ).at(None, f"params.modules.{unused[0]}")
        last = next((step for step in reversed(self._steps) if step.writes), self._steps[-1])
        self._results, self.output_kinds = last.writes, getattr(last.module, "output_kinds", ())
        self.binding = self._bound({})
        networks = [part for part in self.parts.values() if isinstance(part, Model)]
        trained = [part for part in networks if part.trainable_params()]
        self.learning_rate = min(part.learning_rate for part in (self, *trained))
        self.size_multiple = math.lcm(*(part.size_multiple for part in networks))
        self.reach = _reach(self._steps, set(self._needs))

    def _adopt(self, name: str, module: Any) -> Any:
        if not isinstance(module, nn.Module):
            return module
        if not isinstance(name, str) or not name.isidentifier() or hasattr(self.parts, name):
            raise BadValueError(f"A network cannot be named {name!r}. Choose another word.").at(
                None, "params.modules"
            )
        self.parts[name] = module if isinstance(module, Bindable) else as_model(module)
        return self.parts[name]

    def _append(self, step: _Step) -> None:
        written = {field for earlier in self._steps for field in earlier.writes}
        # After a step that takes the whole entry, any field may have appeared.
        if all(earlier.writes for earlier in self._steps):
            self._needs += [f for f in step.reads if f not in written and f not in self._needs]
        for field in step.writes if isinstance(step.module, Model) else ():
            if field in written or field in self._needs:
                was = "writes" if field in written else "reads, before this line makes it"
                raise BadValueError(
                    f"A model may not overwrite {field!r}, which the flow already {was}. "
                    "Rename the output, or reorder the lines."
                )
        self._steps.append(step)

    def _bound(self, io: Mapping[str, Any]) -> Binding:
        io = {"outputs": self._results or None, **io} if isinstance(io, Mapping) else io
        return Binding("SequentialModel", "model", Parameters(tuple(self._needs)), io)

    def set_io(self, io: Mapping[str, Any]) -> Self:
        self.binding, self._renamed = self._bound(io), bool(io)
        return self

    def output_fields(self) -> list[str]:
        if self._renamed:
            return super().output_fields()
        return list(dict.fromkeys(f for step in reversed(self._steps) for f in step.writes))

    def input_spec(self, parameter: str) -> FieldSpec:
        """What the first line takes, if a network reads the field there."""
        first = self._steps[0]
        if not (first.binding and isinstance(first.module, Model)):
            return FieldSpec()
        names = {field: name for name, field in first.binding.fields().items()}
        return first.module.input_spec(names[parameter]) if parameter in names else FieldSpec()

    def bound_steps(self) -> list[tuple[Any, Binding | None]]:
        """The module of each line, with the fields that the line binds it to."""
        return [(step.module, step.binding) for step in self._steps]

    def run(self, entry: Entry) -> Entry:
        return super().run(entry) if self._renamed else self._through(entry)

    def forward(self, *args: Any, **fields: Any) -> Any:
        entry = self._through(Entry(dict(zip(self._needs, args, strict=False), **fields)))
        results = tuple(entry[field] for field in self._results)
        return results[0] if len(results) == 1 else results

    def _through(self, entry: Entry) -> Entry:
        for step in self._steps:
            if missing := [field for field in step.reads if field not in entry]:
                raise MissingFieldError(
                    f"The flow line {step.line!r} reads the field {missing[0]!r}, but the entry "
                    f"holds {', '.join(entry) or 'nothing'}.{did_you_mean(missing[0], entry)}"
                ).at(self, "params.flow")
            entry = step.call(entry)
        return entry


def _reach(steps: Sequence[_Step], inputs: set[str]) -> int | None:
    """The sum of their reaches, which is enough if no step sees coarser pixels than the input's."""
    total, may_reduce = 0, False
    one_resolution = len(inputs) == 1 and all(step.binding for step in steps)
    for step in steps:
        reach, is_network = getattr(step.module, "reach", None), isinstance(step.module, Model)
        # A network that reads only some inputs, or some bands, may count its reach on coarse ones.
        on_finest = not may_reduce and (one_resolution or inputs.issubset(step.reads))
        if reach is None or (reach and not (is_network and on_finest)):
            return None
        total += reach
        may_reduce |= is_network and not getattr(step.module, "scale", None)
    return total


def _lines(flow: str | Sequence[str]) -> list[tuple[str, str]]:
    """Each line, with its key in the config."""
    lines: list[tuple[str, str]] = []
    if isinstance(flow, str):
        lines = [("params.flow", line.strip()) for line in flow.splitlines() if line.strip()]
    elif isinstance(flow, Sequence):
        lines = [(f"params.flow.{index}", line) for index, line in enumerate(flow)]
    if not lines or not all(isinstance(line, str) for _, line in lines):
        raise BadTypeError(
            f"The flow of a SequentialModel must be lines like 'lr -> net -> sr', not {flow!r}."
        ).at(None, "params.flow")
    if len(lines) > MAX_LAYERS:
        raise BadValueError(
            f"A flow may have at most {MAX_LAYERS} lines, not {len(lines)}. Nest SequentialModels."
        ).at(None, "params.flow")
    return lines


def _step(text: str, line: FlowLine, members: Mapping[str, Any]) -> _Step:
    if line.module not in members:
        raise BadValueError(
            f"There is no module {line.module!r}, only {', '.join(map(str, members))}."
            f"{did_you_mean(line.module, members)}"
        )
    module = members[line.module]
    if not isinstance(module, Bindable):
        if line.named:
            raise BadValueError(f"{line.module} takes the whole entry, not inputs by name.")
        return _Step(text, module, module, line.positional, line.outputs)
    own = module.binding
    names = own.parameters.names
    inputs = dict(zip(names, line.positional, strict=False))
    if len(line.positional) > len(names) or inputs.keys() & line.named.keys():
        raise BadValueError(f"{line.module} takes one field for each of: {', '.join(names)}.")
    if own.role == "model" and not line.outputs:
        raise BadValueError(f"Name a field for the result of {line.module} after the last arrow.")
    io = {"inputs": inputs | line.named, "outputs": line.outputs or None}
    binding = Binding(own.owner, own.role, own.parameters, io)
    call: Any = (
        partial(binding.apply, module)
        if isinstance(module, Model)
        else copy.copy(module).set_io(io)
    )
    reads, writes = tuple(binding.required().values()), binding.calls[0].outputs
    return _Step(text, module, call, reads, writes, binding)
