"""Finding keys in nested plain dicts and lists."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from srforge.config.source import KeyPath, dotted
from srforge.errors import BadValueError, did_you_mean

_MENTION = re.compile(
    r"\$\{\s*(?:(?:ref|oc\.select|oc\.dict\.\w+):)?[\s'\".]*([^\s.\[\]${}:,'\"]+)"
)


def names_in(text: str) -> tuple[str, ...]:
    """The keys of a path as users write it: `a.b.0` or `a.b[0]`."""
    return tuple(re.findall(r"[^.\[\]]+", text))


def is_object(value: Any) -> bool:
    """Whether a value is a node that gets built."""
    return isinstance(value, dict) and "_target" in value


def children(value: Any) -> list[tuple[Hashable, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value with its path, parents first."""
    yield path, value
    for key, child in children(value):
        yield from walk(child, (*path, key))


def differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Each path at which two trees differ, with both values. `...` stands for a missing key."""
    before, after = dict(children(old)), dict(children(new))
    if before and after:
        for key in before | after:
            yield from differences(before.get(key, ...), after.get(key, ...), (*path, key))
    elif old != new:
        yield path, old, new


def mentions(tree: dict[Any, Any]) -> set[str]:
    """The top-level keys that a `${...}` under another top-level key starts with."""
    return {
        name
        for path, value in walk(tree)
        if isinstance(value, str)
        for name in _MENTION.findall(value)
        if name != path[0]
    }


def at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def key_named(container: Any, name: Hashable, path: KeyPath) -> Hashable:
    """The key or index that `name` spells, in the container that lies at `path`."""
    if isinstance(container, dict) and name in container:
        return name
    keys = [key for key, _ in children(container)]
    for key in keys:
        if str(key) == str(name):
            return key
    owner = dotted(path) or "The config"
    if isinstance(container, list):
        raise BadValueError(f"{owner} is a list of {len(keys)}, counted from 0: no {name!r}.")
    hint = did_you_mean(name, keys) or (f" It has {', '.join(map(str, keys))}." if keys else "")
    raise BadValueError(f"{owner} has no key {name!r}.{hint}")
