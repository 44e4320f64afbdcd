"""What a test needs of someone else's run. Its trainer, hooks and trackers are never built."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn

from srforge.config.source import KeyPath, Problems
from srforge.config.tree import is_object
from srforge.data.growth import Size
from srforge.dataset import Dataset
from srforge.dataset.base import View
from srforge.experiment.build.editions import DEFAULTS
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.resolver import ExperimentResolver, listed
from srforge.experiment.build.run_files import model_files
from srforge.experiment.trust.filter import TrustFilter, UntrustedModelError
from srforge.experiment.trust.growth import Growth, largest
from srforge.files.weights import model_file
from srforge.metrics import Criterion
from srforge.training.criteria import checked_criterion


class _UntrustedResolver(TrustFilter, ExperimentResolver):
    """It also builds datasets, their statistics and metrics."""

    def __init__(self, config: str | Path, overrides: Iterable[str], out: Path) -> None:
        self.weights, self.sizes = [*model_files(out), model_file(out)][0], dict[int, Size]()
        ExperimentResolver.__init__(self, config, overrides, out)
        # Such a refusal is raised when its value is needed, as these two are.
        self.problems = Problems(p for p in self.problems if not isinstance(p, UntrustedModelError))
        self.optional("system")
        self.optional(DEFAULTS)

    def accepts(self, target: Any) -> bool:
        scores = target.__module__.startswith(("srforge.metrics.", "srforge.dataset.stats."))
        reads = isinstance(target, type) and issubclass(target, Dataset)
        return scores or reads or super().accepts(target)

    def option(self, part: KeyPath, name: str) -> KeyPath | None:
        """The part is not built, so it must be one whose options mean what they say."""
        part = self.origin(*part)
        if not is_object(node := self.node(*part)):
            self.get(*part)
            return None
        with self.locating(*part):
            self.refuse_foreign(node["_target"], callable)
        params = self.node(*part, "params") if "params" in node else None
        if is_object(params) or not isinstance(params, dict | None):
            path = (*part, "params")
            raise self.source.place(self.refusal(path, "is worked out by code"), path)
        return super().option(part, name)

    def build(self, value: Any, path: KeyPath) -> Any:
        # A test never calls a discriminator, and the model file has no weights for it.
        unused = path[-2:] == ("params", "discriminator")
        return nn.Identity() if unused else super().build(value, path)

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        built = super().construct(path, target, params)
        if isinstance(built, Dataset):  # Now, since statistics may read it before a test does.
            parts = built.datasets if isinstance(built, View) else ()
            start = largest(self.sizes.get(id(part), Size()) for part in parts)
            self.sizes[id(built)] = Growth().through(built.transforms, start)
        return built


class UntrustedExperiment(Experiment):
    """Reads from the nodes of the trainer and its runner what they would validate with."""

    resolver: _UntrustedResolver
    resolver_class = _UntrustedResolver
    has_trainer = True

    def scoring(self, path: KeyPath) -> tuple[list[Any], Criterion]:
        resolver = self.resolver
        runner = resolver.option(("trainer",), "validation_epoch_runner") or ("validation_runner",)
        steps = resolver.option(runner, "postprocessor")
        own = resolver.option(("trainer",), "validation_criterion")
        criterion = self.get(*own) if own else resolver.validation_criterion()
        return (
            listed(self.get(*steps) if steps else resolver.optional("postprocessing")),
            checked_criterion(criterion, "Validation"),
        )

    def dataset(self, path: KeyPath) -> Any:
        steps, dataset = self.scoring(path)[0], super().dataset(path)
        with self.locating("model"):
            Growth().through([self.model, *steps], self.resolver.sizes.get(id(dataset), Size()))
        return dataset
