"""Replace each `${a.b}` by its value, within the limits on a config's size."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from srforge.config.document import (
    MAX_DEPTH,
    MAX_VALUES,
    PARSED_CHARACTERS_PER_VALUE,
    TOO_DEEP,
    TOO_MANY,
)
from srforge.config.source import KeyPath, Source, dotted
from srforge.config.tree import at, children, key_named, names_in, walk
from srforge.errors import UserError

_PLAIN = re.compile(r"(?<!\\)\$\{\s*(\.*)([^\s${}:'\"\\]+)\s*\}")
_SELECTED = re.compile(r"\$\{\s*oc\.(?:select|dict\.\w+|deprecated):[\s'\"]*(\.*)([^\s${},'\"]+)")
_OPEN_KEY = re.compile(r"\$\{[^\s${}:]*\Z")
_MAX_CHAIN = 3 * MAX_DEPTH
_CHARACTERS_PER_VALUE = 50
_VALUES_PER_PARSE = 20  # OmegaConf parses text again at each use, which is slow.


@dataclass(frozen=True)
class Broken:
    """Stands for a value that could not be worked out. Whatever needs it raises `error`."""

    error: UserError


def resolvers_in(text: str) -> set[str]:
    """The resolvers that a text calls, with `*` for any part of a name that is worked out.

    >>> sorted(resolvers_in("${a.${b}}/${oc.decode:${oc.${c}:N}}"))
    ['oc.*', 'oc.decode']
    """
    count = 1
    while count:
        text, count = re.subn(r"\$\{[^${}:]*\}", "*", text)
    return {name.strip() for name in re.findall(r"\$\{(?=([^:]{0,80}))", text)}


class Interpolation:
    """`tree` is the config as plain values, with only `${ref:...}` left to follow.

    Text for which `withheld` gives an error is never worked out, and is `Broken` with that error.
    """

    def __init__(
        self,
        config: DictConfig,
        source: Source,
        withheld: Callable[[KeyPath, str], UserError | None],
    ) -> None:
        self._config, self._source = config, source
        self.written: Any = OmegaConf.to_container(config, resolve=False)
        self._done: dict[KeyPath, tuple[Any, int]] = {}
        for path, text in walk(self.written):
            if isinstance(text, str) and "${" in text and (error := withheld(path, text)):
                self._done[path] = Broken(source.place(error, path)), 1
        if self._done:  # OmegaConf follows keys by itself, so it must not have that text either.
            rest: Any = OmegaConf.to_container(config, resolve=False)
            for path in self._done:
                at(rest, path[:-1])[path[-1]] = "${withheld:}"
            self._config = OmegaConf.create(rest)
        self._active: list[KeyPath] = []
        self.copies: dict[KeyPath, KeyPath] = {}
        self.tree: dict[Any, Any] = self._expand(())[0]

    def _expand(self, path: KeyPath) -> tuple[Any, int]:
        """The value at a path, and its size."""
        if path in self._done:
            return self._done[path]
        if path in self._active:
            loop = " -> ".join(map(dotted, [*self._active[self._active.index(path) :], path]))
            raise self._source.error(self._active[-1], f"This refers to itself: {loop}.")
        if len(self._active) > _MAX_CHAIN:
            raise self._source.error(self._active[-1], TOO_DEEP)
        self._active.append(path)
        try:
            value, size = self._evaluate(path)
        finally:
            self._active.pop()
        if size > MAX_VALUES:
            raise self._source.error(path, TOO_MANY)
        self._done[path] = value, size
        return value, size

    def _evaluate(self, path: KeyPath) -> tuple[Any, int]:
        value = at(self.written, path)
        if isinstance(value, dict | list):
            parts = {key: self._expand((*path, key)) for key, _ in children(value)}
            values = {key: part for key, (part, _) in parts.items()}
            size = 1 + sum(size for _, size in parts.values())
            return (values if isinstance(value, dict) else list(values.values())), size
        if value == "???":
            message = f"This needs a value. Write one here, or add {dotted(path)}=VALUE."
            return Broken(self._source.error(path, message)), 1
        if not isinstance(value, str) or "${" not in value:
            return value, 1 + len(str(value)) // _CHARACTERS_PER_VALUE
        try:
            return self._interpolate(value, path)
        except UserError as error:
            return Broken(self._source.place(error, path)), 1

    def _interpolate(self, text: str, path: KeyPath) -> tuple[Any, int]:
        text = _PLAIN.sub(lambda match: self._as_key(match, path), text)
        if whole := _PLAIN.fullmatch(text):
            target = self._target(whole, path)
            result = self._expand(target)
            self.copies[path] = target
            return result
        parts = [self._expand(self._target(match, path)) for match in _PLAIN.finditer(text)]
        size = sum(size for _, size in parts)
        size += _VALUES_PER_PARSE + len(text) // PARSED_CHARACTERS_PER_VALUE
        selected = []
        for match in _SELECTED.finditer(text):
            with suppress(UserError):  # These may name a key that is not there.
                selected.append(self._expand(self._target(match, path)))
        size += sum(size for _, size in selected)
        broken = [part for part, _ in parts if isinstance(part, Broken)]
        if broken or size > MAX_VALUES:
            return (broken[0] if broken else None), size
        try:
            value = at(self._config, path)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except OmegaConfBaseException as error:
            if causes := [
                v for part, _ in selected for _, v in walk(part) if isinstance(v, Broken)
            ]:
                return causes[0], size
            reason = str(error).splitlines()[0]
            raise self._source.error(path, f"Cannot work out {text}: {reason}.") from error
        return value, size

    def _as_key(self, match: re.Match[str], origin: KeyPath) -> str:
        """The value of the inner part of `${a.${b}}`. Any other match stays as it is."""
        start = match.string.rfind("${", 0, match.start())
        if start < 0 or not _OPEN_KEY.match(match.string, start, match.start()):
            return match[0]
        key = self._expand(self._target(match, origin))[0]
        return str(key) if type(key) in (str, int) else match[0]

    def _target(self, match: re.Match[str], origin: KeyPath) -> KeyPath:
        dots, names = match.groups()
        if len(dots) > len(origin):
            raise self._source.error(origin, f"{match[0]} has more dots than it has parents.")
        path = origin[: -len(dots)] if dots else ()
        for name in names_in(names):
            if isinstance(at(self.written, path), str):
                if isinstance(found := self._expand(path)[0], Broken):
                    raise found.error
                while path in self.copies:
                    path = self.copies[path]
            path = (*path, key_named(at(self.written, path), name, path))
        return path
