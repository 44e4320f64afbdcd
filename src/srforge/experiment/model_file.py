"""From a model file back to a built model."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from srforge.config.builder import Builder
from srforge.config.document import MAX_DEPTH, MAX_VALUES
from srforge.config.source import KeyPath, Source
from srforge.config.targets import find_target
from srforge.config.tree import at, is_object, walk
from srforge.errors import BadFileError, UserError
from srforge.files.weights import load_weights, model_file, read_description
from srforge.models import Model, Pretrained, as_model
from srforge.transform.base import Transform

_OWN_NAME = re.compile(r"(srforge\.(models|transform)(\.\w+)*\.)?\w+")


class UntrustedModelError(BadFileError):
    """A model file names code that is not one of this package's models or transforms."""

    remedy_option = "--trust"


@dataclass(frozen=True)
class LoadedModel:
    """A trained model on the CPU in eval mode, with the steps before and after it.

    `scaling` says how the files of each field were read, and `output` names the result.
    """

    path: Path
    model: Model
    transforms: list[Any]
    postprocessing: list[Any]
    scaling: dict[str, dict[str, Any]]
    output: str
    description: dict[str, Any]


def load_model(path: str | Path, trust: bool = False) -> LoadedModel:
    """Build the model of a model file, or the best one of a run folder, and give it its weights.

    Without `trust`, only this package's own models and transforms are built, and nothing else is
    imported. `${...}` in a model file is plain text either way.
    """
    path = model_file(path)
    description = read_description(path)
    _check_form(description, path)
    builder = _FileBuilder(description, path, trust)
    if not trust:
        _refuse_foreign(description, path)
    with builder.locating("model"), nullcontext() if trust else _no_larger_than(path):
        model = as_model(builder.get("model"))
    load_weights(model, path)
    steps = (builder.get(key) for key in ("transforms", "postprocessing"))
    scaling, output = description["scaling"], description["output"]
    return LoadedModel(path, model.eval(), next(steps), next(steps), scaling, output, description)


def _check_form(description: dict[str, Any], path: Path) -> None:
    for count, (keys, _) in enumerate(walk(description)):
        if len(keys) > MAX_DEPTH or count > MAX_VALUES:
            raise BadFileError(f"The description in {path} is past the limits of a config.")
    if reason := description.get("incomplete"):
        raise BadFileError(f"{path} is not enough to predict with, since {reason}")
    form = {"transforms": list, "postprocessing": list, "scaling": dict, "output": str}
    complete = all(isinstance(description.get(key), kind) for key, kind in form.items())
    if not complete or not is_object(description.get("model")):
        raise BadFileError(
            f"{path} does not describe its model. Use a file that `srforge train` wrote, or build "
            "the model yourself and call srforge.files.weights.load_weights on it."
        )


def _refuse_foreign(description: dict[str, Any], path: Path) -> None:
    names = [node["_target"] for _, node in walk(description) if is_object(node)]
    if foreign := [ascii(name)[:100] for name in names if not _is_own(name)]:
        raise UntrustedModelError(
            f"{path} asks for {', '.join(dict.fromkeys(foreign))}, which is not one of SR-Forge's "
            "own models or transforms. Building it can run any code. If you trust where the file "
            "came from, pass trust=True or add --trust."
        )


def _is_own(name: Any) -> bool:
    if not isinstance(name, str) or not _OWN_NAME.fullmatch(name):
        return False
    try:
        target = find_target(name)
    except UserError:
        return False
    own = getattr(target, "__module__", "").startswith("srforge.")
    return own and isinstance(target, type) and issubclass(target, Model | Transform)


@contextmanager
def _no_larger_than(path: Path) -> Iterator[None]:
    """Stop building a model that has far more weights than its file could hold."""
    room = 2 * path.stat().st_size + 10**6

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        nonlocal room
        room -= 0 if parameter is None else parameter.numel()
        if room < 0:
            raise BadFileError("This describes a far larger model than the file has weights for.")

    with register_module_parameter_registration_hook(count):
        yield


class _FileBuilder(Builder):
    def __init__(self, description: dict[str, Any], path: Path, trust: bool) -> None:
        # The user's own modules may lie where they did in training, or in the working directory.
        folders = [Path(str(description.get("modules") or ".")), Path()] if trust else []
        super().__init__(description, Source(str(path)), folders)
        self._path = path

    def adjust(self, path: KeyPath, params: dict[str, Any]) -> None:
        target: Callable[..., Any] = self.find(at(self.tree, path)["_target"])
        if target is Pretrained:
            params["path"] = self._path
