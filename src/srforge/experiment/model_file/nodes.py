"""Config nodes that stand alone: without references, and with statistics as plain numbers."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from srforge.config.builder import Builder
from srforge.config.options import with_stored_weights
from srforge.config.references import Reference
from srforge.config.source import KeyPath
from srforge.config.tree import at, is_object
from srforge.errors import BadValueError


def node_of(builder: Builder, component: object) -> dict[str, Any]:
    """The node that builds `component` again, in a form that JSON can hold."""
    path = builder.path_of(component)
    if path is None or builder.built.get(path) is not component:
        raise BadValueError(f"{type(component).__name__} has no node of its own in the config")
    names = component.named_modules() if isinstance(component, nn.Module) else ()
    prefixes = {id(module): f"{name}." if name else "" for name, module in names}
    return _frozen(builder, path, prefixes)


def _frozen(builder: Builder, path: KeyPath, prefixes: Mapping[int, str]) -> Any:
    written, built = at(builder.tree, path), builder.get(*path)
    try:
        return plain(built)
    except TypeError:
        pass
    if isinstance(written, Reference) and not written.method:
        return _frozen(builder, written.path, prefixes)
    if isinstance(written, list):
        return [_frozen(builder, (*path, i), prefixes) for i in range(len(written))]
    if not isinstance(written, dict) or (is_object(written) and not callable(built)):
        raise BadValueError(f"a model file cannot hold the {type(built).__name__} that it needs")
    node = {str(key): _frozen(builder, (*path, key), prefixes) for key in written}
    if getattr(built, "built_from_weights", False):
        # The model file will stand in for the checkpoint.
        node["params"] = {"path": "", "prefix": prefixes.get(id(built), "")}
    if options := with_stored_weights(type(built)):
        node["params"] = (node.get("params") or {}) | options
    return node


def plain(value: Any) -> Any:
    """A value as JSON holds it. Raises `TypeError` for anything but data."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if dataclasses.is_dataclass(value) and not callable(value):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    raise TypeError(type(value))
