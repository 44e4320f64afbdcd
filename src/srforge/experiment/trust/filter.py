"""What a model file or a run's config may build when it may have come from someone else."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from srforge.config.builder import Builder
from srforge.config.document import MAX_VALUES, TOO_MANY
from srforge.config.interpolation import Broken, ResolverCall
from srforge.config.references import Reference, reached
from srforge.config.source import KeyPath, dotted
from srforge.config.targets import built_in, find_target
from srforge.config.tree import is_object
from srforge.errors import BadFileError, UserError
from srforge.files.weights import WeightLimit
from srforge.models import Model
from srforge.transform.base import Transform

TRUST = "If you trust where it came from, pass trust=True or add --trust."

_HOME = re.compile(r"(\.[\\/]+)*~")
_REMOTE = re.compile(r"[\\/]{2}|[\\/](\?\?|vsi\w+)[\\/?]|[A-Za-z][\w+.-]+:/")


class UntrustedModelError(BadFileError):
    """A model file or a run asks for something that only a trusted one may."""

    remedy_option = "--trust"


class TrustFilter(Builder):
    """Builds only this package's components, and no more weights than the file `weights` holds.

    A value is refused once it is needed, unless an override set it. A component names the options
    by which it would write in `writes_to`, and those by which it would download in `downloads`.
    """

    weights: Path
    has_weights = True

    def accepts(self, target: Any) -> bool:
        """Whether this kind of built-in may be built."""
        return isinstance(target, type) and issubclass(target, Model | Transform)

    def refuse_foreign(self, name: Any, accepts: Callable[[Any], bool] | None = None) -> Any:
        """The built-in that a target names. Anything else is refused, and none of it imported."""
        if isinstance(name, Broken):
            raise name.error
        target = built_in(name) if isinstance(name, str) else None
        if target is None and isinstance(name, str) and name.isidentifier():
            find_target(name)  # It refuses a typo. No code could be found by it, trusted or not.
        if target is None or not (accepts or self.accepts)(target):
            raise UntrustedModelError(
                f"This asks for {ascii(name)[:100]}, which is not one of SR-Forge's own components "
                f"for this place. Building it can run any code. {TRUST}"
            )
        return target

    def find(self, name: Any) -> Callable[..., Any]:
        if not any(path[-1] == "_target" and v == name for path, v in self.source.typed.items()):
            return self.refuse_foreign(name)
        # Never in the run's folder, where a module could stand in for a library.
        inside = Path.cwd().is_relative_to(self.weights.parent.resolve())
        return find_target(name, [] if inside else [Path()])

    def withheld(self, call: ResolverCall) -> UserError | None:
        problem = f"is {call.text[:100]!a}, which can read your environment"
        return None if call.path in self.source.typed else self.refusal(call.path, problem)

    def build(self, value: Any, path: KeyPath) -> Any:
        if next(islice(reached(self.tree, path), MAX_VALUES, None), None):
            raise self.source.error(path, TOO_MANY)
        if is_object(value) and (*path, "_target") not in self.source.typed:
            self.refuse_foreign(value["_target"])
        if is_object(value) and isinstance(value.get("params"), dict):
            self._drop_writing(path, self.find(value["_target"]), value["params"])
        if isinstance(value, Reference) and value.method and path not in self.source.typed:
            raise self.refusal(path, f"calls the method {value.method}()")
        if isinstance(value, str) and not self._is_given(path, value):
            if _HOME.match(value):
                raise self.refusal(path, f"is {value[:100]!a}, which reads your home's path")
            if _REMOTE.match(value):
                raise self.refusal(path, f"is {value[:100]!a}, which may be on another machine")
        return super().build(value, path)

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        self._drop_writing(path, target, params)  # They may have come by a reference.
        for option in getattr(target, "downloads", ()):
            key, value = (*path, "params", option), str(params.get(option))
            if params.get(option) is not None and not (
                self._is_given(key, value) or Path(value).is_file()
            ):
                problem = f"is {value[:100]!a}, which is no file here and would be downloaded"
                raise self.refusal(key, problem).at(None, f"params.{option}")
        is_model = isinstance(target, type) and issubclass(target, Model)
        with self._limit.enforced() if is_model else nullcontext():
            return super().construct(path, target, params)

    def refusal(self, path: KeyPath, problem: str) -> UntrustedModelError:
        return UntrustedModelError(
            f"This {problem}. A run may not do that unasked. {TRUST} Or give the value yourself, "
            f"by adding {dotted(path)}=VALUE."
        )

    @cached_property
    def _limit(self) -> WeightLimit:
        return WeightLimit(self.weights)

    def _is_given(self, path: KeyPath, text: str) -> bool:
        """Whether an override set this text, or set the key from which it or its folder comes."""
        typed = [each.rstrip("/") for each in self.source.typed.values() if isinstance(each, str)]
        folders = tuple(f"{each}/" for each in typed if _HOME.match(each) or _REMOTE.match(each))
        return path in self.source.typed or text in typed or text.startswith(folders)

    def _drop_writing(self, path: KeyPath, target: Any, params: dict[str, Any]) -> None:
        for option in getattr(target, "writes_to", ()):
            if (*path, "params", option) not in self.source.typed:
                params.pop(option, None)
