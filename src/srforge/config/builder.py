"""Build the objects of a config: children first, and each path once."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn import Module

from srforge.config.interpolation import Broken
from srforge.config.options import Options, unknown_key, with_stored_weights
from srforge.config.references import Reference
from srforge.config.source import KeyPath, Problems, Source, dotted
from srforge.config.targets import find_target
from srforge.config.tree import at, children, is_object
from srforge.errors import BadTypeError, BadValueError, UserError, did_you_mean, nearest
from srforge.metrics.adapters.recognition import adapt_node, adapter_options
from srforge.models import as_model

NODE_KEYS = ("_target", "params", "io", "adapt")

Supplies = Mapping[str, Callable[[], Any]]


class Builder:
    """Builds plain values in which references are `Reference` objects. It reads no `${...}`.

    A subclass may write `supplies` and `adjust` to fill in options, and `find`, `build` and
    `construct` to limit what is built.
    If `typos` is set, a misspelt option or `params` is noted there and then read as the nearest
    name, so that it hides no other mistake.
    A `stored` tree, of a run or a model file, may name a built-in by a file that it has since left.
    With `has_weights`, stored weights will replace those that a model starts with, so its class's
    `with_stored_weights` options apply, which spare it a download.
    """

    stored = False
    has_weights = False

    def __init__(self, tree: dict[Any, Any], source: Source, folders: Sequence[Path] = ()) -> None:
        self.tree, self.source, self.folders = tree, source, folders
        self.built: dict[KeyPath, Any] = {}
        self.typos: Problems | None = None
        self._failed: dict[KeyPath, UserError] = {}
        self._active: list[KeyPath] = []
        self._paths: dict[int, tuple[KeyPath, object]] = {}  # Holding an object keeps its id.

    def find(self, name: Any) -> Callable[..., Any]:
        """The class or function that a `_target` names."""
        return find_target(name, self.folders, self.stored)

    def supplies(self, path: KeyPath, target: Callable[..., Any]) -> Supplies:
        """Makers of options, used where the target has them and the node leaves them out."""
        return {}

    def adjust(self, path: KeyPath, params: dict[str, Any]) -> None:
        """A last chance to change the options with which a node is built."""

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        """Call a node's target with its finished options."""
        if self.has_weights:
            params = params | with_stored_weights(target)
        return _call(target, getattr(target, "__name__", str(target)), params)

    def origin(self, *path: Any) -> KeyPath:
        """Where the object for a path is written, once references are followed."""
        value = at(self.tree, path)
        return (
            self.origin(*value.path) if isinstance(value, Reference) and not value.method else path
        )

    def again(self, path: KeyPath, supplies: Supplies) -> Any:
        """Another object from the same node, with other options supplied."""
        path = self.origin(*path)
        with self.locating(*path):
            return self._object(at(self.tree, path), path, supplies)

    def get(self, *path: Any) -> Any:
        """The one object for a path. It raises every mistake below that path at once."""
        if path in self._failed:
            raise self._failed[path]
        self.source.refuse_loop(self._active, path)
        if path not in self.built:
            self._active.append(path)
            try:
                self.built[path] = self.build(at(self.tree, path), path)
            except UserError as error:
                self._failed[path] = self.locate(error, path)
                raise
            finally:
                self._active.pop()
        return self.built[path]

    def path_of(self, component: object) -> KeyPath | None:
        """The node that built an object, or the object that it is a part of."""
        return self._paths.get(id(component), (None,))[0]

    def locate(self, error: UserError, otherwise: KeyPath | None = None) -> UserError:
        """Add the place of the component that an error blames, or else the place `otherwise`."""
        path = self.path_of(error.component) or otherwise
        if path is None:
            return error
        return self.source.place(error, (*path, *filter(None, error.key.split("."))))

    @contextmanager
    def locating(self, *otherwise: Any) -> Iterator[None]:
        """Add file, line and key to the mistakes that built objects report in this block."""
        try:
            yield
        except UserError as error:
            self.locate(error, otherwise or None)
            raise

    def build(self, value: Any, path: KeyPath) -> Any:
        """Make the object for the value at a path. `get` calls this once for each."""
        if isinstance(value, Broken):
            raise value.error
        if isinstance(value, Reference):
            shared = self.get(*value.path)
            return _call_method(shared, value) if value.method else shared
        if is_object(value):
            return self._object(value, path)
        if not isinstance(value, dict | list):
            return value
        if isinstance(value, dict):
            _refuse_lost_target(value)
        problems, parts = Problems(), {}
        for key, _ in children(value):
            with problems.collecting():
                parts[key] = self.get(*path, key)
        problems.raise_any()
        return parts if isinstance(value, dict) else list(parts.values())

    def _object(self, node: dict[Any, Any], path: KeyPath, extra: Supplies | None = None) -> Any:
        problems, blocks = Problems(), dict[str, Any]()
        strays = [self.locate(error, path) for error in _stray_keys(node)]
        meant = self._read_typos(strays, node, problems)
        written_as = {name: key for key, name in meant.items()}
        for key in ("params", "io", "adapt"):
            with problems.collecting():
                blocks[key] = self._block(node, (*path, written_as.get(key, key)))
        with problems.collecting(), self.locating(*path, "_target"):
            target = self.find(self.get(*path, "_target"))
            options = Options.of(target)
            supplies = {**self.supplies(path, target), **(extra or {})}
            # Options are checked as written, even if building one of them failed.
            written = node.get("params") if isinstance(node.get("params"), dict) else None
            params = dict(written or blocks.get("params") or {})
            moved = [k for k in adapter_options(target) if k in params.keys() - options.parameters]
            own = {key: value for key, value in params.items() if key not in moved}
            if written or ("params" in blocks and len(strays) == len(meant)):
                place = (*path, written_as.get("params", "params"))
                found = [self.locate(error, place) for error in options.problems(own, supplies)]
                meant = self._read_typos(found, own, problems)
        problems.raise_any()

        params = {meant.get(key, key): value for key, value in blocks["params"].items()}
        if twice := [key for key in moved if key in blocks["adapt"]]:
            raise BadTypeError(f"{twice[0]!r} is in both params and adapt.").at(None, "adapt")
        adapter = {key: params.pop(key) for key in moved} | blocks["adapt"]
        for name, make in supplies.items():
            if name in options.parameters and name not in params:
                with problems.collecting():
                    params[name] = make()
        problems.raise_any()
        self.adjust(path, params)
        built = self.construct(path, target, params)
        built = _call(partial(adapt_node, built, blocks["io"]), "adapt", adapter)
        if node.get("io") is not None:
            built = _bound(built, blocks["io"])
        for part in built.modules() if isinstance(built, Module) else [built]:
            if not isinstance(part, int | float | str | None):
                self._paths.setdefault(id(part), (path, part))
        return built

    def _read_typos(
        self, errors: list[UserError], given: Collection[Any], fatal: Problems
    ) -> dict[Any, str]:
        """Sort errors into `typos` and `fatal`. Returns what each typo among `given` stands for."""
        meant: dict[Any, str] = {}
        for error in errors:
            name = error.suggestion
            if self.typos is None or name is None or name in [*given, *meant.values()]:
                fatal.add(error)
            else:
                self.typos.add(error)
                meant[error.key] = name
        return meant

    def _block(self, node: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        block = None if node.get(path[-1]) is None else self.get(*path)
        if not isinstance(block, dict | None):
            message = f"{path[-1]} must be a mapping of 'name: value' pairs, not {block!r}."
            raise self.source.place(BadTypeError(message), path)
        return block or {}


def _stray_keys(node: dict[Any, Any]) -> list[UserError]:
    return [
        unknown_key(
            f"{key!r} cannot stand beside _target, which takes params, io and adapt."
            f"{did_you_mean(key, NODE_KEYS) or ' Options go under params.'}",
            key,
            ["params"] if nearest(key, NODE_KEYS) == "params" else [],
        )
        for key in node
        if key not in NODE_KEYS
    ]


def _refuse_lost_target(mapping: dict[Any, Any]) -> None:
    """A mapping that was meant to be built must not pass as plain data."""
    bound = isinstance(mapping.get("io"), dict) and "inputs" in mapping["io"]
    for key in map(str, mapping):
        if (key[:1] == "_" or bound or "params" in mapping) and nearest(key, ["_target"]):
            raise BadTypeError(f"Unknown key {key!r}. Did you mean '_target'?").at(None, key)
    if bound:
        raise BadTypeError("This has an io block but no _target. Check the indentation.")


def _call(function: Callable[..., Any], name: str, params: dict[str, Any]) -> Any:
    try:
        return function(**params)
    except UserError:
        raise
    except Exception as error:
        kind = BadTypeError if isinstance(error, TypeError) else BadValueError
        raise kind(f"{name} failed: {type(error).__name__}: {error}") from error


def _call_method(shared: Any, reference: Reference) -> Any:
    name = str(reference.method)
    method = getattr(shared, name, None)
    if not callable(method):
        public = [attribute for attribute in dir(shared) if not attribute.startswith("_")]
        raise BadValueError(
            f"{type(shared).__name__} has no method {name!r}.{did_you_mean(name, public)}"
        )
    result = _call(method, f"{dotted(reference.path)}.{name}()", {})
    # A generator, such as a model's parameters(), would be empty for its second user.
    return list(result) if isinstance(result, Iterator) else result


def _bound(built: Any, io: dict[str, Any]) -> Any:
    if not hasattr(built, "set_io"):
        if not isinstance(built, Module):
            raise BadTypeError(
                f"{type(built).__name__} takes no io block; metrics, models and transforms do."
            ).at(None, "io")
        built = as_model(built)
    built.set_io(io)
    return built
