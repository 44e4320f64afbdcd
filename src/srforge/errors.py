"""Errors that a user can mend. The command line prints them without a traceback."""

import difflib
import errno
import importlib
import math
import textwrap
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

_NO_MEMORY = ("DefaultCPUAllocator", "out of memory", "Cannot allocate memory", "std::bad_alloc")


COMMAND_LINE = 0  # The "line" of a key that an override set.


class Place(NamedTuple):
    """Where in a config a mistake stands."""

    file: str
    line: int | None
    key: str

    def __str__(self) -> str:
        line = {None: "", COMMAND_LINE: " (command line)"}.get(self.line, f":{self.line}")
        return f"{self.file}{line}: {self.key}".rstrip()


class UserError(Exception):
    """A mistake in a config, a file or a call. The message names the cause and the remedy.

    Attributes:
        component, key: The object at fault, and the key of its config node.
        place: The file, line and key, once a config has found them. They head the message.
        suggestion: The name that was probably meant, where `key` is a misspelt one.
        remedy_option: The option with which the same command would go through.
    """

    component: object = None
    key: str = ""
    place: Place | None = None
    suggestion: str | None = None
    remedy_option: str | None = None

    def at(self, component: object, key: str = "") -> Self:
        """Record the object and the key of its config node at fault, so a config can add a line."""
        self.component, self.key = component, key
        return self

    def __str__(self) -> str:
        message = Exception.__str__(self)  # KeyError would show it in quotes.
        return f"{self.place}\n{textwrap.indent(message, '  ')}" if self.place else message

    def __reduce__(self) -> tuple[Any, ...]:
        # The component means nothing in another process, and may not pickle.
        return type(self), self.args, {"place": self.place}


class BadValueError(UserError, ValueError):
    """An option or an input has a value that cannot be used."""


class BadTypeError(UserError, TypeError):
    """An option, an input or a call has a form that cannot be used."""


class MissingFieldError(UserError, KeyError):
    """An entry lacks a field that something reads."""


class BadFileError(UserError, ValueError):
    """A file or a folder is missing, damaged or not of the kind asked for.

    Attributes:
        damaged: The file, if its contents are at fault, so that another try would fail alike.
    """

    damaged: Path | None = None


class MissingLibraryError(UserError, ImportError):
    """A feature needs an optional library that is not installed."""


class DivergedError(UserError, RuntimeError):
    """A run has ended, and is saved, but its last weights are of no use."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, says that memory ran out on any device."""
    if error is None:
        return False
    # PyTorch gives only CUDA's allocator a class of its own, and must not be imported here.
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return (
        said
        or isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or is_out_of_memory(error.__cause__)
    )


def nearest(name: object, choices: Iterable[Any]) -> Any:
    """The choice that a misspelt name most likely stands for; None if none is near."""
    known = {str(choice).lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).lower(), known, n=1)
    return known[matches[0]] if matches else None


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    return "" if (meant := nearest(name, choices)) is None else f" Did you mean {meant!r}?"


def _bad_option(option: str, message: str) -> BadValueError:
    return BadValueError(message).at(None, f"params.{option}")


def one_of(owner: str, option: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a value of `option` that is not among `choices`."""
    choices = list(choices)
    if value not in choices:
        supported = f"Supported: {', '.join(map(repr, choices))}.{did_you_mean(value, choices)}"
        raise _bad_option(option, f"{owner} does not support {option}={value!r}. {supported}")


def check_positive(owner: str, option: str, value: object) -> None:
    """Refuse anything but a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise _bad_option(option, f"{owner} needs a number above 0 for {option}, not {value!r}.")


def check_not_negative(owner: str, option: str, value: object) -> None:
    """Refuse anything but a finite number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        message = f"{owner} needs a number of at least 0 for {option}, not {value!r}."
        raise _bad_option(option, message)


def check_whole(
    owner: str, option: str, value: object, minimum: int, maximum: float = math.inf
) -> None:
    """Refuse anything but a whole number from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        message = f"{owner} needs a whole number of at least {minimum} for {option}, not {value!r}."
        raise _bad_option(option, message)
    if int(value) > maximum:
        raise _bad_option(option, f"The {option} of {owner} is at most {maximum}, not {value}.")


def require(module: str, feature: str, package: str | None = None) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        if error.name not in (module, library):
            raise
        raise MissingLibraryError(
            f"{feature} needs {library}, which is not installed. "
            f"Run: pip install {package or library}"
        ) from error
