"""`${ref:a.b}`: the one object that is built for a path."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from srforge.config.document import MAX_DEPTH, TOO_DEEP
from srforge.config.interpolation import Broken
from srforge.config.source import KeyPath, Source, dotted
from srforge.config.tree import at, children, key_named, names_in, walk
from srforge.errors import BadValueError, UserError

_REFERENCE = re.compile(r"\$\{ref:([^\s${}]+)\}(?:\.([A-Za-z_]\w*)\(\))?")


@dataclass(frozen=True)
class Reference:
    """The object at `path`, or what its `method` returns."""

    path: KeyPath
    method: str | None = None


def link(tree: dict[Any, Any], source: Source) -> dict[Any, Any]:
    """A copy of `tree` with each reference as a `Reference`, or as `Broken` if it leads nowhere."""

    def copy(value: Any, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            return Broken(source.error(path[:1], TOO_DEEP))
        if isinstance(value, dict):
            return {key: copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or "${ref:" not in value:
            return value
        try:
            return _parse(value, tree, [MAX_DEPTH])
        except UserError as error:
            return Broken(source.place(error, path))

    linked: dict[Any, Any] = copy(tree, ())
    _break_loops(linked, (), [], {}, source)
    return linked


def reached(tree: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Every value below a path of a linked tree, and at each reference what that leads to."""
    for below, value in walk(at(tree, path), path):
        yield below, value
        if isinstance(value, Reference):
            yield from reached(tree, value.path)


def _parse(text: str, tree: Any, hops_left: list[int]) -> Reference:
    match = _REFERENCE.fullmatch(text)
    names = names_in(match[1]) if match else ()
    if not match or not 0 < len(names) <= MAX_DEPTH:
        raise BadValueError(
            f"{text!r} is not a reference. Write ${{ref:a.b}} for an object, or "
            "${ref:a.b}.method() to call it without arguments, with nothing else around it."
        )
    path: KeyPath = ()
    for name in names:
        while isinstance(passed := at(tree, path), str) and _REFERENCE.fullmatch(passed):
            hops_left[0] -= 1
            if hops_left[0] < 0:
                raise BadValueError(f"This refers to itself by way of {dotted(path)}.")
            onward = _parse(passed, tree, hops_left)
            if onward.method:
                break
            path = onward.path
        if isinstance(passed, Broken):
            raise passed.error
        path = (*path, key_named(at(tree, path), name, path))
    return Reference(path[:MAX_DEPTH], match[2])


def _break_loops(
    tree: Any, path: KeyPath, active: list[KeyPath], heights: dict[KeyPath, int], source: Source
) -> int:
    """Replace references that close a loop or go too deep. Returns how deep building goes."""
    if path in heights:
        return heights[path]
    active.append(path)
    value, height = at(tree, path), 0
    for key, _ in children(value):
        below = (*path, key)
        if below in active:
            _close(tree, [*active, below], source)
        else:
            height = max(height, _break_loops(tree, below, active, heights, source))
    if isinstance(value, Reference):
        if value.path in active:
            _close(tree, [*active, value.path], source)
        else:
            within = len(active) < 2 * MAX_DEPTH
            height = _break_loops(tree, value.path, active, heights, source) if within else 0
            if not within or height > 2 * MAX_DEPTH:
                at(tree, path[:-1])[path[-1]], height = Broken(source.error(path, TOO_DEEP)), 0
    active.pop()
    heights[path] = height + 1
    return height + 1


def _close(tree: Any, chain: list[KeyPath], source: Source) -> None:
    loop = chain[chain.index(chain[-1]) : -1]
    steps = [(path, step) for path in loop if isinstance(step := at(tree, path), Reference)]
    if steps:
        route = ", and ".join(f"{dotted(path)} needs {dotted(step.path)}" for path, step in steps)
        last = steps[-1][0]
        error = source.error(last, f"This refers to itself: {route}.")
        at(tree, last[:-1])[last[-1]] = Broken(error)
