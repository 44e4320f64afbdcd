"""Kinds of argument that several commands take."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter, Token

from srforge.errors import BadValueError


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
Words = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]


def named_groups(words: list[str] | None) -> dict[str, str] | None:
    """The groups of `--groups RED NIR 'urban=city*'`, each with its word or pattern."""
    if not words:
        return None
    return {w.partition("=")[0] or w: w.partition("=")[2] or w for w in words}


def named_classes(words: list[str] | None) -> int | list[str] | dict[str, str] | None:
    """The classes of `--classes 6`, of `--classes land water` or of `--classes land=8429F6 ...`."""
    if words and any("=" in word for word in words):
        table = {name: colour for name, _, colour in (word.partition("=") for word in words)}
        if len(table) < len(words) or not all(table.values()):
            raise BadValueError("Give each of --classes once, with its colour: land=8429F6.")
        return table
    return int(words[0]) if words and len(words) == 1 and words[0].isdecimal() else words
