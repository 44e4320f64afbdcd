"""Replace each `${a.b}` by its value, within the limits on a config's size.

OmegaConf's parser reads the text. Its own evaluation has no limit, so keys are looked up here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf, grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from srforge.config.document import MAX_VALUES, PARSED_CHARACTERS_PER_VALUE, TOO_DEEP, TOO_MANY
from srforge.config.source import KeyPath, Source, dotted
from srforge.config.tree import at, children, key_named, names_in, walk
from srforge.errors import BadValueError, UserError

_CHARACTERS_PER_VALUE = 50
_VALUES_PER_PARSE = 20  # Parsing is slow, and a resolver may parse text again at each use.
_TAKE_A_KEY = ("oc.select", "oc.dict.keys", "oc.dict.values", "oc.deprecated")

_parse: Callable[[str], Any] = lru_cache(maxsize=1024)(grammar_parser.parse)


@dataclass(frozen=True)
class Broken:
    """Stands for a value that could not be worked out. Whatever needs it raises `error`."""

    error: UserError


class ResolverCall(NamedTuple):
    """A `${name:args}` in the `text` at a path."""

    path: KeyPath
    text: str
    name: str
    args: Sequence[Any]


class Interpolation:
    """`tree` is the config as plain values, with only `${ref:...}` left to follow.

    Any resolver but `ref` and `oc.select` can be made to read the environment. A call for which
    `withheld` gives an error is never made, and its text is `Broken` with that error.
    """

    def __init__(
        self,
        config: DictConfig,
        source: Source,
        withheld: Callable[[ResolverCall], UserError | None],
    ) -> None:
        self._source, self._withheld = source, withheld
        self.written: Any = OmegaConf.to_container(config, resolve=False)
        self.copies: dict[KeyPath, KeyPath] = {}
        self._done: dict[KeyPath, tuple[Any, int]] = {}
        # The paths being worked out, each with the path, value and size of what it has read.
        self._active: dict[KeyPath, list[tuple[KeyPath, Any, int]]] = {}
        try:
            self.tree: dict[Any, Any] = self._expand(())[0]
        except RecursionError:
            raise source.error((), TOO_DEEP) from None

    def _expand(self, path: KeyPath) -> tuple[Any, int]:
        """The value at a path, and its size."""
        self._source.refuse_loop(self._active, path)
        if path not in self._done:
            self._active[path] = []
            try:
                self._done[path] = self._evaluate(at(self.written, path), path)
            except UserError as error:
                if not isinstance(at(self.written, path), str):
                    raise
                self._done[path] = Broken(self._source.place(error, path)), 1
            finally:
                del self._active[path]
        if self._done[path][1] > MAX_VALUES:
            raise self._source.error(path, TOO_MANY)
        return self._done[path]

    def _evaluate(self, value: Any, path: KeyPath) -> tuple[Any, int]:
        if isinstance(value, dict | list):
            parts = {key: self._expand((*path, key)) for key, _ in children(value)}
            values = {key: part for key, (part, _) in parts.items()}
            size = 1 + sum(size for _, size in parts.values())
            return (values if isinstance(value, dict) else list(values.values())), size
        if value == "???":
            raise BadValueError(f"This needs a value. Write one here, or add {dotted(path)}=VALUE.")
        if not isinstance(value, str) or "${" not in value:
            return value, _size(value)
        visitor = GrammarVisitor(
            lambda key, _: self._read(key.relative_dots, key.parts, path),
            lambda name, args, args_str: self._call(name, args, args_str, path),
            None,
        )
        try:
            parsed = _parse(value)
            result, read = visitor.visit(parsed), self._active[path]
        except OmegaConfBaseException as error:
            raise BadValueError(
                f"Cannot work out {value}: {str(error).splitlines()[0]}."
            ) from error
        if parsed.text().getChildCount() == 1 and read and result is read[-1][1]:
            self.copies[path] = read[-1][0]
            return result, read[-1][2]
        self._refuse_broken(path)
        own = _VALUES_PER_PARSE + len(value) // PARSED_CHARACTERS_PER_VALUE
        return result, own + sum(size for *_, size in read)

    def _read(self, dots: int, names: Sequence[str], origin: KeyPath, *default: Any) -> Any:
        """The value of a key that the text at `origin` names, or else the default, if any."""
        if dots > len(origin):
            raise BadValueError(f"{at(self.written, origin)} has more dots than it has parents.")
        path, size = origin[:-dots] if dots else (), None
        value = at(self.written, path)
        for name in names:
            if isinstance(value, str) and size is None:  # The way leads through another `${...}`.
                value, size = self._expand(path)
            if isinstance(value, Broken):
                raise value.error
            if default and name not in (str(key) for key, v in children(value) if v != "???"):
                return default[0]
            path = (*path, key_named(value, name, path))
            value = value[path[-1]]
        value, size = self._expand(path) if size is None else (value, _size(value))
        if isinstance(value, Broken):
            raise value.error
        self._active[origin].append((path, value, size))
        if sum(size for *_, size in self._active[origin]) > MAX_VALUES:
            raise BadValueError(TOO_MANY)
        return value

    def _call(self, name: str, args: Sequence[Any], texts: Sequence[str], path: KeyPath) -> Any:
        """The result of a resolver, given its arguments and how they are written."""
        if name == "ref":
            return f"${{ref:{','.join(map(str, args))}}}"
        if name in _TAKE_A_KEY and args:
            key = str(args[0])
            found = self._read(
                len(key) - len(key.lstrip(".")), names_in(key), path, *args[1:], None
            )
            if name == "oc.select":
                return found
        if error := self._withheld(ResolverCall(path, at(self.written, path), name, args)):
            raise error
        self._refuse_broken(path)
        holder = at(self._scratch, path[:-1])
        holder[path[-1]] = f"${{{name}:{','.join(texts)}}}"
        try:
            value = holder[path[-1]]
            return (
                OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            )
        finally:
            holder[path[-1]] = at(self.written, path)

    def _refuse_broken(self, path: KeyPath) -> None:
        for _, part in walk([value for _, value, _ in self._active[path]]):
            if isinstance(part, Broken):
                raise part.error

    @cached_property
    def _scratch(self) -> Any:
        """A copy of the config, in which OmegaConf can be given one call at a time."""
        return OmegaConf.create(self.written)


def _size(value: Any) -> int:
    parts = (part for _, part in walk(value))
    return sum(1 + (len(p) // _CHARACTERS_PER_VALUE if isinstance(p, str) else 0) for p in parts)
