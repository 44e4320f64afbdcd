"""What a model file or a run's config may do when it may have come from someone else."""

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from srforge.config.builder import Builder
from srforge.config.document import MAX_VALUES, TOO_MANY
from srforge.config.interpolation import Broken, resolvers_in
from srforge.config.references import Reference, reached
from srforge.config.source import KeyPath, Problems, dotted
from srforge.config.targets import find_target
from srforge.config.tree import at, is_object
from srforge.data.growth import Size
from srforge.dataset import Dataset
from srforge.errors import BadFileError, UserError
from srforge.experiment.build.experiment import Experiment, listed
from srforge.experiment.trust.growth import Growth, largest
from srforge.files.weights import WeightLimit, model_file
from srforge.metrics import Criterion
from srforge.models import Model
from srforge.training.criteria import checked_criterion
from srforge.transform.base import Transform

TRUST = "If you trust where it came from, pass trust=True or add --trust."

# Others can be made to read the environment, as oc.decode and oc.dict.keys can, or to import.
_HARMLESS_RESOLVERS = {"ref", "oc.select"}
_HOME = re.compile(r"(\.[\\/]+)*~")
_REMOTE = re.compile(r"[\\/]{2}|[\\/](\?\?|vsi\w+)[\\/?]|[A-Za-z][\w+.-]+:/")


class UntrustedModelError(BadFileError):
    """A model file or a run asks for something that only a trusted one may."""

    remedy_option = "--trust"


class UntrustedBuilder(Builder):
    """Builds this package's models and transforms, with no more weights than `weights` holds."""

    weights: Path

    def accepts(self, target: Any) -> bool:
        return isinstance(target, type) and issubclass(target, Model | Transform)

    def refuse_foreign(self, name: Any, accepts: Callable[[Any], bool] | None = None) -> None:
        """Refuse a target that is not one of our own, without importing any of it."""
        if isinstance(name, Broken):
            raise name.error
        package, _, bare = name.rpartition(".") if isinstance(name, str) else ("", "", "")
        try:
            target = find_target(bare)
        except UserError:
            if bare and not package:
                raise  # Perhaps a typo. No code could be found by it, trusted or not.
        else:
            home = f"{getattr(target, '__module__', '')}."
            if home.startswith(f"{package or 'srforge'}.") and (accepts or self.accepts)(target):
                return
        raise UntrustedModelError(
            f"This asks for {ascii(name)[:100]}, which is not one of SR-Forge's own components "
            f"for this place. Building it can run any code. {TRUST}"
        )

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        is_model = isinstance(target, type) and issubclass(target, Model)
        with self._limit.enforced() if is_model else nullcontext():
            return super().construct(path, target, params)

    @cached_property
    def _limit(self) -> WeightLimit:
        return WeightLimit(self.weights)


class UntrustedExperiment(UntrustedBuilder, Experiment):
    """What a test needs of a run: its network, test sets, validation metrics and postprocessing.

    The trainer with its optimizers, hooks and trackers is never built. What the config asks for
    is refused once it is needed, unless an override set it. A component names the options by
    which it would write in `writes_to`, and those by which it would download in `downloads`.
    """

    has_trainer = True

    def __init__(self, config: Path, overrides: Iterable[str], out: Path) -> None:
        self.weights, self._sizes = model_file(out), dict[int, Size]()
        Experiment.__init__(self, config, overrides, out)
        self.problems = Problems(p for p in self.problems if not isinstance(p, UntrustedModelError))
        self.optional("system")

    def criteria(self) -> tuple[Criterion, Criterion]:
        return self._criterion, self._criterion

    def postprocessors(self) -> tuple[list[Any], list[Any]]:
        runner = self._option(("trainer",), "validation_epoch_runner") or ("validation_runner",)
        path = self._option(runner, "postprocessor")
        steps = listed(self.get(*path) if path else self.optional("postprocessing"))
        return steps, steps

    def dataset(self, path: KeyPath) -> Any:
        self.criteria()  # Their mistakes are not those of the dataset.
        dataset, steps = super().dataset(path), [self.network, *self.postprocessors()[1]]
        with self.locating("model"):
            Growth().through(steps, self._sizes.get(id(dataset), Size()))
        return dataset

    @cached_property
    def _criterion(self) -> Criterion:
        if path := self._option(("trainer",), "validation_criterion"):
            return checked_criterion(self.get(*path), "Validation")
        return self._validation_criterion()

    def _option(self, part: KeyPath, option: str) -> KeyPath | None:
        """Where an option of the trainer or of a runner is written, if it is."""
        part = self.origin(*part)
        node = at(self.tree, part)
        if not is_object(node):
            self.get(*part)
            return None
        with self.locating(*part):  # A subclass may do anything with its options.
            self.refuse_foreign(node["_target"], callable)
        params = self.origin(*part, "params") if "params" in node else None
        given = params and at(self.tree, params)
        if params and not isinstance(given, dict | None):
            raise self.source.place(self._refusal(params, "is worked out by code"), params)
        return (*params, option) if params and given and option in given else None

    def withheld(self, path: KeyPath, text: str) -> UserError | None:
        if path in self.source.typed or resolvers_in(text) <= _HARMLESS_RESOLVERS:
            return None
        return self._refusal(path, f"is {text[:100]!a}, which can read your environment")

    def accepts(self, target: Any) -> bool:
        scores = target.__module__.startswith(("srforge.metrics.", "srforge.dataset.stats."))
        reads = isinstance(target, type) and issubclass(target, Dataset)
        return scores or reads or super().accepts(target)

    def find(self, name: Any) -> Callable[..., Any]:
        typed = (path for path in self.source.typed if path[-1] == "_target")
        if not any(name == self.source.typed[path] for path in typed):
            self.refuse_foreign(name)
            return find_target(name)
        # Never in the run's folder, where a module could stand in for a library.
        return find_target(name, [] if Path.cwd().is_relative_to(self.out.resolve()) else [Path()])

    def _build(self, value: Any, path: KeyPath) -> Any:
        if path[-2:] == ("params", "discriminator"):
            return nn.Identity()  # A test never calls it, and the model file has no weights for it.
        if next(islice(reached(self.tree, path), MAX_VALUES, None), None):
            raise self.source.error(path, TOO_MANY)
        if is_object(value) and (*path, "_target") not in self.source.typed:
            self.refuse_foreign(value["_target"])
        if is_object(value) and isinstance(value.get("params"), dict):
            self._drop_writing(path, self.find(value["_target"]), value["params"])
        if isinstance(value, Reference) and value.method and path not in self.source.typed:
            raise self._refusal(path, f"calls the method {value.method}()")
        if isinstance(value, str) and not self._is_given(path, value):
            if _HOME.match(value):
                raise self._refusal(path, f"is {value[:100]!a}, which reads your home's path")
            if _REMOTE.match(value):
                raise self._refusal(path, f"is {value[:100]!a}, which may be on another machine")
        return super()._build(value, path)

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        self._drop_writing(path, target, params)  # They may have come by a reference.
        for option in getattr(target, "downloads", ()):
            key, value = (*path, "params", option), str(params.get(option))
            if params.get(option) is not None and not (
                self._is_given(key, value) or Path(value).is_file()
            ):
                problem = f"is {value[:100]!a}, which is no file here and would be downloaded"
                raise self._refusal(key, problem).at(None, f"params.{option}")
        built = super().construct(path, target, params)
        if isinstance(built, Dataset):  # Now, since statistics may read it before a test does.
            parts = (self._sizes.get(id(part), Size()) for part in getattr(built, "datasets", ()))
            self._sizes[id(built)] = Growth().through(built.transforms, largest(parts))
        return built

    def _is_given(self, path: KeyPath, text: str) -> bool:
        """Whether an override set this text, or set the key from which it or its folder comes."""
        typed = [each.rstrip("/") for each in self.source.typed.values() if isinstance(each, str)]
        folders = tuple(f"{each}/" for each in typed if _HOME.match(each) or _REMOTE.match(each))
        return path in self.source.typed or text in typed or text.startswith(folders)

    def _drop_writing(self, path: KeyPath, target: Any, params: dict[str, Any]) -> None:
        for option in getattr(target, "writes_to", ()):
            if (*path, "params", option) not in self.source.typed:
                params.pop(option, None)

    def _refusal(self, path: KeyPath, problem: str) -> UntrustedModelError:
        return UntrustedModelError(
            f"This {problem}. A run may not do that unasked. {TRUST} Or give the value yourself, "
            f"by adding {dotted(path)}=VALUE."
        )
