"""Keep text from the environment, and absolute paths, out of a model file, and find them again.

Each such text gives way to a placeholder, and `left_out` says which key of the run's config has it.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from srforge.config import ConfigResolver
from srforge.config.interpolation import Interpolation, ResolverCall
from srforge.config.references import Reference, reached
from srforge.config.resolver import MODULES_KEY
from srforge.config.source import KeyPath, dotted
from srforge.config.targets import built_in
from srforge.config.tree import at, differences, is_object, walk
from srforge.errors import BadFileError, UserError
from srforge.experiment.build.defaults import KEYS
from srforge.experiment.model_file.nodes import plain

LEFT_OUT = "left_out"

_ABSOLUTE = re.compile(r"(?:^|(?<=[\s=:,;'\"(\[])|:///?)(?:/[^\s/]|[A-Za-z]:[\\/]|\\\\\w)\S*|^//\w")
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)(,[^${}]*)?\}")
_NUMBER = re.compile(r"[0-9./]+")
_SHORTEST_SECRET = 6  # A shorter value may well be part of other text by chance.
_NOT_DESCRIBED = ("tracker", "hooks", "training", "system")


class PrivateText:
    """The texts of a built config that must not be published, each with where it is written."""

    def __init__(self, config: ConfigResolver) -> None:
        self._config = config
        public = Interpolation(config.config, config.source, _from_outside)
        self._copies, self._literal = public.copies, {*_texts(public.tree), *_texts(config.written)}
        outside = {path for path, *_ in differences(config.values, public.tree)}
        self._origins: dict[str, dict[str, Any]] = {}
        keys = [k for k in (*KEYS, MODULES_KEY) if k in config.tree and k not in _NOT_DESCRIBED]
        for path, value in dict(item for k in keys for item in reached(config.tree, (k,))).items():
            if path in outside or isinstance(value, str):
                self._note(path, path in outside and not self._is_number(path, value))
            elif (is_object(value) or isinstance(value, Reference)) and path in config.built:
                with suppress(TypeError):  # Code may work out text, such as a joined path.
                    if texts := _texts(plain(config.built[path])):
                        read = any(below in outside for below, _ in reached(config.tree, path))
                        self._note(path, read or any(map(_quotes_environment, texts)))

    def holds(self, value: Any) -> bool:
        return not self._origins.keys().isdisjoint(_texts(value))

    def is_written(self, name: str) -> bool:
        """Whether the config itself spells out this name of a folder, or each of its parts."""
        written = {part for text in self._literal for part in re.split(r"[\\/]", text)}
        return written.issuperset(name.split("/"))

    def concealed(self, description: dict[str, Any]) -> dict[str, Any]:
        found = dict.fromkeys(text for text in _texts(description) if text in self._origins)
        names = {text: f"<left out {number}>" for number, text in enumerate(found)}
        origins = {name: self._origins[text] for text, name in names.items()}
        return _replaced(description, names) | {LEFT_OUT: origins} if names else description

    def censored(self, message: str) -> str:
        for text in sorted([*self._origins, self._config.source.name], key=len, reverse=True):
            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "...", message)
        return _ABSOLUTE.sub("...", message)

    def _note(self, path: KeyPath, from_outside: bool) -> None:
        for index, text in enumerate(_texts_at(self._config, path)):
            if _ABSOLUTE.search(text) or (from_outside and text and text not in self._literal):
                origin = {"key": list(path), "index": index, "variable": self._variable(path)}
                self._origins.setdefault(text, origin)

    def _variable(self, path: KeyPath) -> str | None:
        """The variable that a key reads, if its value is just that."""
        while path in self._copies:
            path = self._copies[path]
        with suppress(LookupError, TypeError):
            if whole := _VARIABLE.fullmatch(at(self._config.written, path)):
                return whole[1]
        return None

    def _is_number(self, path: KeyPath, value: Any) -> bool:
        """Our own components read text such as `1/3` as a number. To others it may be a PIN."""
        node = at(self._config.tree, path[:-2])
        ours = is_object(node) and built_in(str(node["_target"])) is not None
        return ours and isinstance(value, str) and bool(_NUMBER.fullmatch(value))


def revealed(description: dict[str, Any], config: ConfigResolver | None) -> dict[str, Any]:
    """A description with what was left out of it, from its run's config or else the environment."""
    texts = {}
    for name, origin in description.get(LEFT_OUT, {}).items():
        key, variable = tuple(origin["key"]), origin["variable"]
        if variable and variable in os.environ:
            texts[name] = os.environ[variable]
        with suppress(LookupError, TypeError):
            texts |= {name: _texts_at(config, key)[origin["index"]]} if config else {}
        if name not in texts:
            remedy = f"Set the environment variable {variable}."
            if not variable:
                remedy = (
                    "Use the file in its run folder, with the environment variables that the run "
                    "read, or put a config.yaml that gives this key beside it."
                )
            raise BadFileError(
                f"The model needs {dotted(key)}, which is left out of model files because it came "
                f"from the environment or is an absolute path. {remedy}"
            )
    return _replaced(description, texts)


def _from_outside(call: ResolverCall) -> UserError | None:
    """A resolver may read anything, but the default of an unset variable is in the config."""
    unset = call.name == "oc.env" and call.args and str(call.args[0]) not in os.environ
    return None if unset else UserError()


def _quotes_environment(text: str) -> bool:
    values = os.environ.values()
    return text in values or any(
        len(value) >= _SHORTEST_SECRET and value in text for value in values
    )


def _texts_at(config: ConfigResolver, path: KeyPath) -> list[str]:
    value = at(config.tree, path)
    if is_object(value) or isinstance(value, Reference):
        with suppress(TypeError):
            value = plain(config.get(*path))
    return _texts(value)


def _texts(tree: Any) -> list[str]:
    """Every key and value that is text."""
    return [t for path, value in walk(tree) for t in (*path[-1:], value) if isinstance(t, str)]


def _replaced(value: Any, texts: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {texts.get(key, key): _replaced(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, texts) for item in value]
    return texts.get(value, value) if isinstance(value, str) else value
