"""The lines that wire a `SequentialModel`: `inputs -> module -> outputs`."""

import re
from dataclasses import dataclass

from srforge.errors import BadValueError

_NAME = re.compile(r"\w[\w.-]*")
_FORM = "Write it as 'lr -> net -> sr, log_var' or '(image=lr) -> net -> sr'."


@dataclass(frozen=True)
class FlowLine:
    """Fields for a module's first parameters, fields for named ones, and the fields written."""

    positional: tuple[str, ...]
    named: dict[str, str]
    module: str
    outputs: tuple[str, ...]


def parse_line(text: str) -> FlowLine:
    """Read one line.

    >>> parse_line("(lrs, alphas=weights) -> net -> sr")
    FlowLine(positional=('lrs',), named={'alphas': 'weights'}, module='net', outputs=('sr',))
    """
    parts = text.split("->")
    if len(parts) != 3:
        raise BadValueError(f"It has {len(parts) - 1} arrow(s), not 2. {_FORM}")
    positional: list[str] = []
    named: dict[str, str] = {}
    for item in _items(parts[0]):
        parameter, equals, field = item.partition("=")
        if not equals and named:
            raise BadValueError(f"{item.strip()!r} must come before the inputs with a name.")
        if not equals:
            positional.append(_name(item))
        elif (parameter := _name(parameter)) in named:
            raise BadValueError(f"It gives the input {parameter!r} twice.")
        else:
            named[parameter] = _name(field)
    outputs = tuple(_name(item) for item in _items(parts[2]))
    return FlowLine(tuple(positional), named, _name(parts[1]), outputs)


def _items(text: str) -> list[str]:
    text = text.strip()
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1].strip()
    return text.split(",") if text else []


def _name(text: str) -> str:
    name = text.strip()
    if not _NAME.fullmatch(name):
        raise BadValueError(
            f"{name!r} is not a name. {_FORM}" if name else f"A name is missing. {_FORM}"
        )
    return name
