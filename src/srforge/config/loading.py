"""Read a config file and apply `key=value` overrides to it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from srforge.config.document import MAX_BYTES, MAX_DEPTH, TOO_DEEP, parse
from srforge.config.source import KeyPath, Problems, Source
from srforge.config.tree import at, is_object, key_named, mentions, names_in, walk
from srforge.errors import COMMAND_LINE, BadFileError, BadValueError, UserError, did_you_mean

_SOURCE = "srforge.source"


def load(path: str | Path, overrides: Iterable[str] = ()) -> DictConfig:
    """Read a YAML config. Each override is `key.path=value`, with the value in YAML."""
    problems = Problems()
    config = read(path, overrides, problems)
    problems.raise_any()
    return config


def read(path: str | Path, overrides: Iterable[str], problems: Problems) -> DictConfig:
    """Like `load`, but mistakes that leave the rest readable are added to `problems`."""
    file = Path(path).expanduser()
    source = Source(str(path), file.parent, {(): 1})
    tree = parse(_contents(file), source, problems)
    if not isinstance(tree, dict):
        found = "is empty" if tree is None else "does not hold 'key: value' lines"
        raise source.error((), f"The file {found}. `srforge init` writes a config to start from.")
    source.mentioned = mentions(tree)
    # A new _target drops the old params, but not those given beside it on the command line.
    for override in sorted(overrides, key=lambda text: "._target=" not in text):
        with problems.collecting():
            _override(tree, override, source)
    return create(tree, source)


def create(tree: dict[Any, Any], source: Source) -> DictConfig:
    """An OmegaConf config of plain values that remembers its source."""
    keep_references()
    try:
        config = OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        raise source.error(
            names_in(error.full_key or ""),
            f"This value cannot be read ({str(error).splitlines()[0]}). "
            r"Write ${a.b} for a value, ${ref:a.b} for a shared object and \${ for plain text.",
        ) from error
    OmegaConf.get_cache(config)[_SOURCE] = source
    return config


def source_of(config: DictConfig) -> Source:
    return OmegaConf.get_cache(config).get(_SOURCE) or Source()


def keep_references() -> None:
    """Have OmegaConf pass `${ref:...}` through as it is, for the builder to follow."""
    if not OmegaConf.has_resolver("ref"):
        OmegaConf.register_resolver("ref", lambda path: f"${{ref:{path}}}")


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = did_you_mean(path, map(str, path.parent.glob("*.y*ml")))
        raise BadFileError(
            f"Cannot read the config {path}: {error.strerror}."
            f"{hint or ' `srforge init` writes one to start from.'}"
        ) from error
    if len(contents) > MAX_BYTES:
        raise BadFileError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit of a config.")
    return contents


def _override(tree: dict[Any, Any], override: str, source: Source) -> None:
    key, equals, text = override.partition("=")
    names = names_in(key.strip())
    if not equals or not names:
        raise BadValueError(
            f"{override!r} is not an override. Write KEY=VALUE, such as training.epochs=10."
        )
    if len(names) > MAX_DEPTH:
        raise source.error(names[:1], TOO_DEEP, COMMAND_LINE)
    repeated = Problems()
    value = parse(text, Source(f"The value of {key}"), repeated)
    repeated.raise_any()
    try:
        _assign(tree, names, value, source)
    except UserError as error:
        raise source.place(error, names, COMMAND_LINE) from None


def _assign(tree: dict[Any, Any], names: KeyPath, value: Any, source: Source) -> None:
    """Set a value, making the mappings on the way. A mapping is merged into one that is there."""
    path: KeyPath = ()
    for name in names:
        parent = at(tree, path)
        if parent is None:
            parent = at(tree, path[:-1])[path[-1]] = {}
        if not isinstance(parent, dict | list):
            raise BadValueError(
                f"{path[-1]} is {parent!r}, which has no keys. Replace it whole, or override "
                "what it refers to."
            )
        if isinstance(parent, dict) and str(name) not in map(str, parent):
            name = int(name) if re.fullmatch("0|[1-9][0-9]{0,17}", str(name)) else name  # type: ignore[call-overload]
            parent[name] = None
            source.record((*path, name), COMMAND_LINE)
        path = (*path, key_named(parent, name, path))
    old = parent[path[-1]]
    if isinstance(old, dict) and isinstance(value, dict) and value:
        for key in sorted(value, key=lambda key: key != "_target"):
            _assign(tree, (*path, key), value[key], source)
        return
    if path[-1] == "_target" and is_object(parent) and old not in (None, value):
        parent.pop("params", None)
        parent.pop("adapt", None)
    parent[path[-1]] = value
    for changed, typed in walk(value, path):
        source.record(changed, COMMAND_LINE)
        source.typed[changed] = typed
