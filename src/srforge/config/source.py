"""Where each key of a config was written, and errors that say so."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srforge.errors import BadValueError, Place, UserError

KeyPath = tuple[Hashable, ...]


def dotted(path: KeyPath) -> str:
    """A key path as users write it: `loss.params.losses.0`."""
    return ".".join(map(str, path))


@dataclass
class Source:
    """The file that a config came from, with the line of each key.

    `mentioned` and `aliased` hold the top-level keys that the file, as written, refers to by
    `${...}` and by alias. `typed` holds each value that an override set, by its exact path.
    """

    name: str = "config"
    folder: Path | None = None
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)
    mentioned: set[str] = field(default_factory=set)
    aliased: set[str] = field(default_factory=set)
    typed: dict[KeyPath, Any] = field(default_factory=dict)

    @property
    def overridden(self) -> set[str]:
        """The top-level keys under which an override sets something."""
        return {str(path[0]) for path in self.typed}

    def record(self, path: KeyPath, line: int) -> None:
        self.lines[tuple(map(str, path))] = line

    def line(self, path: KeyPath) -> int | None:
        """The line of a key or, if it was left out, of the nearest key around it."""
        keys = tuple(map(str, path))
        around = (keys[:n] for n in range(len(keys), -1, -1))
        return next((self.lines[key] for key in around if key in self.lines), None)

    def place[ErrorT: UserError](
        self, error: ErrorT, path: KeyPath, line: int | None = None
    ) -> ErrorT:
        """Give an error its file, line and key, unless it has them already."""
        if error.place is None and not isinstance(error, ManyProblemsError):
            error.place = Place(self.name, self.line(path) if line is None else line, dotted(path))
        return error

    def error(self, path: KeyPath, message: str, line: int | None = None) -> BadValueError:
        return self.place(BadValueError(message), path, line)

    def refuse_loop(self, chain: Collection[KeyPath], path: KeyPath) -> None:
        """Refuse to work out a path that is already among those being worked out."""
        if path in chain:
            paths = list(chain)
            loop = " -> ".join(map(dotted, [*paths[paths.index(path) :], path]))
            raise self.error(paths[-1], f"This refers to itself: {loop}.")


class ManyProblemsError(BadValueError):
    """Several mistakes, found at once. `problems` lists them."""

    def __init__(self, problems: Iterable[UserError]) -> None:
        self.problems = list(problems)
        listed = "\n\n".join(map(str, self.problems))
        super().__init__(f"{listed}\n\n{len(self.problems)} problems.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


class Problems:
    """Collects mistakes, each once, so that they can be reported together."""

    def __init__(self, found: Iterable[UserError] = ()) -> None:
        self._by_text: dict[str, UserError] = {}
        self.add(*found)

    def add(self, *errors: UserError) -> None:
        for error in errors:
            for one in error.problems if isinstance(error, ManyProblemsError) else [error]:
                self._by_text.setdefault(str(one), one)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a mistake made in the block, and carry on after it."""
        try:
            yield
        except UserError as error:
            self.add(error)

    def __iter__(self) -> Iterator[UserError]:
        return iter(self._by_text.values())

    def __len__(self) -> int:
        return len(self._by_text)

    def raise_any(self) -> None:
        found = sorted(self, key=lambda error: (error.place and error.place.line) or 0)
        if found:
            raise found[0] if len(found) == 1 else ManyProblemsError(found)
