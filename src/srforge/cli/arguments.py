"""Kinds of argument that several commands take."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter, Token


def _whole(_: type, tokens: Sequence[Token]) -> int:
    """Cyclopts itself would round 2.5 to 2."""
    text = tokens[0].value
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a whole number.") from None


Overrides = Annotated[str, Parameter(name="KEY=VALUE")]
Whole = Annotated[int | None, Parameter(converter=_whole)]
Count = Annotated[int, Parameter(converter=_whole)]
Numbers = Annotated[list[float] | None, Parameter(consume_multiple=True, json_list=False)]
