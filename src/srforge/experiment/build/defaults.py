"""The top-level keys of an experiment, and what stands in for those that are left out."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from srforge.config import ConfigResolver
from srforge.config.loading import create, source_of
from srforge.config.source import Problems
from srforge.errors import COMMAND_LINE, did_you_mean
from srforge.experiment.build.settings import System, Training

DEFAULT_NODES: dict[str, Any] = {
    "optimizer": {"_target": "srforge.training.default_optimizer"},
    "lr_scheduler": {"_target": "srforge.training.WarmupCosine"},
    "training_runner": {"_target": "srforge.training.TrainingEpochRunner"},
    "validation_runner": {"_target": "srforge.training.ValidationEpochRunner"},
    "trainer": {"_target": "srforge.training.PyTorchTrainer"},
}
# What the trainer is made of. Giving one of these that it does not use is a mistake.
PARTS = (
    *("model", "loss", "validation_metrics", "postprocessing"),
    *("hooks", "stop_condition", "tracker"),
    *DEFAULT_NODES,
)
# The steps before and after the model that only a model file holds.
PREDICTION_KEYS = ("prediction_transforms", "prediction_postprocessing")
KEYS = ("dataset", "training", "system", *PREDICTION_KEYS, *PARTS)


def with_defaults(config: DictConfig, parts: Mapping[str, Any]) -> DictConfig:
    """The config with a node for each part that it leaves out."""
    tree: Any = OmegaConf.to_container(config, resolve=False)
    if tree.get("validation_metrics") is None:
        tree.pop("validation_metrics", None)
        if "loss" in tree:
            tree["validation_metrics"] = "${ref:loss}"
    for key, node in parts.items():
        constant_rate = key == "lr_scheduler" and key in tree
        if tree.get(key) is None and not constant_rate:
            tree[key] = node
    return create(tree, source_of(config))


def refuse_unknown_keys(resolver: ConfigResolver, problems: Problems) -> None:
    """A top-level key that means nothing, and that nothing refers to, is likely a typo."""
    source = resolver.source
    used = {*KEYS, *resolver.mentioned(), *source.mentioned, *source.aliased}
    for key in map(str, resolver.tree):
        if key not in used and not key.startswith("_"):
            hint = did_you_mean(key, KEYS) or _home_of(key)
            message = (
                f"Nothing uses {key!r}.{hint} To keep a key of your own, refer to it with "
                f"${{{key}}} or start its name with _."
            )
            problems.add(source.error((key,), message))
    for key in sorted((source.aliased & source.overridden).difference(KEYS)):
        message = (
            f"An override of {key} would not reach the aliases (*) that copy it. Override the "
            f"copies, or write ${{{key}}} in their place."
        )
        problems.add(source.error((key,), message, COMMAND_LINE))


def _home_of(key: str) -> str:
    homes = [kind.__name__.lower() for kind in (Training, System) if key in kind.__annotations__]
    return f" Did you mean {homes[0]}.{key}?" if homes else ""
