"""The defaults that a stored run or model file was made with, whatever they are today."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

import yaml

from srforge.config.builder import Supplies
from srforge.config.options import Options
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
    def numbered(cls, number: Any) -> "Edition":
        if type(number) is not int or not 1 <= number <= LATEST_EDITION:
            raise BadFileError(
                f"This was made with edition {number!r} of the defaults, but this SR-Forge knows "
                f"1 to {LATEST_EDITION}. Use the release that wrote it, or a later one."
            )
        changes = [_editions()[each] for each in range(1, number + 1)]
        options: dict[str, Any] = {}
        for name, values in (item for each in changes for item in each.get("options", {}).items()):
            options[name] = options.get(name, {}) | values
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
        edition = cls.numbered(record.get("edition", 1))
        return replace(edition, lr=rate if isinstance(rate, float) else None)

    def options_of(self, target: Callable[..., Any]) -> dict[str, Any]:
        """The defaults of a built-in class or function."""
        if not getattr(target, "__module__", "").startswith("srforge."):
            return {}
        owners = reversed(getattr(target, "__mro__", [target]))
        return {k: v for each in owners for k, v in self.options.get(each.__name__, {}).items()}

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


@functools.cache
def _editions() -> dict[int, Any]:
    return yaml.safe_load(resources.files(__package__).joinpath("editions.yaml").read_bytes())
