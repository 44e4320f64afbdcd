"""The defaults that a stored run or model file was made with, whatever they are today.

Each records its edition, which gives its settings and parts, and those defaults of its built-ins
that `editions.yaml` does not have.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

import yaml

from srforge.config.builder import Supplies
from srforge.config.options import Options
from srforge.config.tree import children
from srforge.errors import BadFileError

LATEST_EDITION = 3
DEFAULTS = "_defaults"
_PLAIN = float | int | str | list | None


@dataclass(frozen=True)
class Edition:
    """The settings, parts and options that a config may leave out. Empty ones are today's.

    `recorded` are the options in a stored run or model file, and None for a new one. `lr` is the
    rate that a run took from its model.
    """

    number: int = LATEST_EDITION
    training: Mapping[str, Any] = field(default_factory=dict)
    system: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, Any] = field(default_factory=dict)
    recorded: Mapping[Any, Any] | None = None
    lr: float | None = None

    @classmethod
    def numbered(cls, number: Any, recorded: Any = None) -> "Edition":
        if type(number) is not int or not 1 <= number <= LATEST_EDITION:
            raise BadFileError(
                f"This was made with edition {number!r} of the defaults, but this SR-Forge knows "
                f"1 to {LATEST_EDITION}. Use the release that wrote it, or a later one."
            )
        changes = [_editions()[each] for each in range(1, number + 1)]
        training, system, parts = (
            {key: value for each in changes for key, value in each.get(block, {}).items()}
            for block in ("training", "system", "parts")
        )
        return cls(number, training, system, parts, dict(children(recorded)))

    @classmethod
    def of_run(cls, saved: Mapping[str, Any]) -> "Edition":
        """The edition of a run's `config.yaml`. One that records none is of the first."""
        record = saved.get(DEFAULTS)
        if not isinstance(record, Mapping):
            training = saved.get("training")
            record = {"lr": training.get("lr") if isinstance(training, Mapping) else None}
        rate = record.get("lr")
        edition = cls.numbered(record.get("edition", 1), record.get("options"))
        return replace(edition, lr=rate if isinstance(rate, float) else None)

    def supplies(self, target: Callable[..., Any]) -> Supplies:
        """The options whose defaults have changed since."""
        then = self._changed(target)
        return {name: functools.partial(then.get, name) for name in then}

    def record_of(self, target: Callable[..., Any]) -> dict[str, Any]:
        """What a run or a model file records of a built-in that it uses."""
        if not _is_built_in(target):
            return {}
        listed = listed_defaults(target).items()
        used = (current_defaults(target) | self._changed(target)).items()
        unlisted = {k: v for k, v in used if (k, v) not in listed and isinstance(v, _PLAIN)}
        return {target.__name__: unlisted} if unlisted else {}

    def _changed(self, target: Callable[..., Any]) -> dict[str, Any]:
        if self.recorded is None or not _is_built_in(target):
            return {}
        recorded = {str(k): v for k, v in children(self.recorded.get(target.__name__))}
        then = listed_defaults(target) | recorded
        today = current_defaults(target) if then else {}
        return {name: value for name, value in then.items() if today.get(name, value) != value}


def listed_defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """What `editions.yaml` lists for a built-in class and its bases, or for a function."""
    owners, listed = reversed(getattr(target, "__mro__", [target])), _editions()["options"]
    return {k: v for each in owners for k, v in listed.get(each.__name__, {}).items()}


def current_defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """The defaults in a signature, as YAML would give them."""
    return {
        name: list(each.default) if isinstance(each.default, tuple) else each.default
        for name, each in Options.of(target).parameters.items()
        if each.default is not each.empty
    }


def _is_built_in(target: Callable[..., Any]) -> bool:
    return (getattr(target, "__module__", None) or "").startswith("srforge.")


@functools.cache
def _editions() -> dict[Any, Any]:
    text = resources.files(__package__).joinpath("editions.yaml").read_bytes()
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
