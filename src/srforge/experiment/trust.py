"""The config of a run that may have come from someone else."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from srforge.config import ConfigResolver
from srforge.config.loading import read
from srforge.config.references import Reference
from srforge.config.source import Problems
from srforge.config.targets import BUILT_IN, find_target
from srforge.config.tree import is_object, walk
from srforge.errors import UserError
from srforge.experiment.assembly import Experiment
from srforge.experiment.model_file import UntrustedModelError

_HARMLESS_METHODS = (None, "parameters", "trainable_params")
_OPTIMISATION = re.compile(r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*")


class UntrustedExperiment(Experiment):
    """Builds this package's components and PyTorch's optimizers and schedulers, and no more.

    A config that names anything else is refused before any of it is imported.
    """

    def __init__(self, config: Path, overrides: Iterable[str], out: Path) -> None:
        overrides, later = list(overrides), Problems()
        tree = ConfigResolver(read(config, overrides, later), later).tree
        if foreign := dict.fromkeys(filter(None, (_foreign(value) for _, value in walk(tree)))):
            raise UntrustedModelError(
                f"The config in {out} asks for {', '.join(foreign)}, which is not one of "
                "SR-Forge's own components. Building it can run any code. If you trust where the "
                "run came from, pass trust=True or add --trust."
            )
        super().__init__(config, overrides, out)

    def find(self, name: Any) -> Callable[..., Any]:
        # Never in the run's folder, where a module could stand in for a library.
        return find_target(name)


def _foreign(value: Any) -> str | None:
    if isinstance(value, Reference) and value.method not in _HARMLESS_METHODS:
        return f"the method {value.method}()"
    if is_object(value) and not _is_own(value["_target"]):
        return ascii(value["_target"])[:100]
    return None


def _is_own(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    # A bare name is only ever looked up among the built-ins.
    if "." not in name or _OPTIMISATION.fullmatch(name):
        return True
    if not name.startswith(tuple(f"{package}." for package in BUILT_IN)):
        return False
    try:
        return find_target(name) is find_target(name.rpartition(".")[2])
    except UserError:
        return False
