"""The defaults that a stored run or model file was made with, whatever they are today.

Each records its edition, which gives its settings and parts, and the defaults of the built-ins that
it uses. For an option that it does not record, `editions.yaml` may have the value.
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

LATEST_EDITION = 2
DEFAULTS = "_defaults"


@dataclass(frozen=True)
class Edition:
    """The settings, parts and options that a config may leave out. Empty ones are today's.

    `lr` is the rate that a run took from its model.
    """

    number: int = LATEST_EDITION
    training: Mapping[str, Any] = field(default_factory=dict)
    system: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    lr: float | None = None

    @classmethod
    def numbered(cls, number: Any, recorded: Any = None) -> "Edition":
        """An edition, with the options that a run or a model file has `recorded`."""
        if type(number) is not int or not 1 <= number <= LATEST_EDITION:
            raise BadFileError(
                f"This was made with edition {number!r} of the defaults, but this SR-Forge knows "
                f"1 to {LATEST_EDITION}. Use the release that wrote it, or a later one."
            )
        changes = [_editions()[each] for each in range(1, number + 1)]
        options = dict(_editions()["options"])
        for name, values in children(recorded):
            options[name] = options.get(name, {}) | dict(children(values))
        training, system, parts = (
            {key: value for each in changes for key, value in each.get(block, {}).items()}
            for block in ("training", "system", "parts")
        )
        return cls(number, training, system, parts, options)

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

    def options_of(self, target: Callable[..., Any]) -> dict[str, Any]:
        """The defaults of a built-in class or function."""
        if not _is_built_in(target):
            return {}
        owners = reversed(getattr(target, "__mro__", [target]))
        return {k: v for each in owners for k, v in self.options.get(each.__name__, {}).items()}

    def record_of(self, target: Callable[..., Any]) -> dict[str, Any]:
        """What a run or a model file records of a built-in that it uses."""
        then = self.options_of(target)
        today = current_defaults(target) if _is_built_in(target) else {}
        options = {name: then.get(name, value) for name, value in today.items()}
        storable = {
            k: v for k, v in options.items() if isinstance(v, float | int | str | list | None)
        }
        return {target.__name__: storable} if storable else {}

    def supplies(self, target: Callable[..., Any]) -> Supplies:
        """The options whose defaults have changed since."""
        then = self.options_of(target)
        today = current_defaults(target) if then else {}
        return {
            name: functools.partial(then.get, name)
            for name in then.keys() & today.keys()
            if then[name] != today[name]
        }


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
    return yaml.safe_load(resources.files(__package__).joinpath("editions.yaml").read_bytes())
