"""Model files: weights in safetensors, with a description that is enough to rebuild the model."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from srforge.errors import BadFileError, BadTypeError, is_out_of_memory
from srforge.files.atomic import replacing

FORMAT_VERSION = 2
BEST_MODEL = "model_best.safetensors"
LAST_MODEL = "model_last.safetensors"
_COST_OF_A_TENSOR = 100  # In weights, so that thousands of tiny layers are not free either.
_FILLING = (torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange, torch.eye)


def save_model(
    path: str | Path, weights: Mapping[str, Tensor], description: Mapping[str, Any] | None = None
) -> None:
    """Write a state dict and its JSON-able description, whole or not at all."""
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise BadTypeError(
                f"A model file holds only tensors, but {name!r} of the model's state is a "
                f"{type(value).__name__}. Keep it in a buffer instead."
            )
    metadata = {
        "format": "pt",
        "format_version": str(FORMAT_VERSION),
        "description": json.dumps(description or {}),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(save(plain_copies(weights), metadata))


def plain_copies(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies on the CPU, since safetensors refuses tied and channels-last tensors."""
    return {name: each.detach().to("cpu", copy=True).contiguous() for name, each in weights.items()}


def read_pickled(path: Path) -> dict[Any, Any]:
    """The dict in a file of `torch.save`, from anyone: no code in it is run."""
    try:
        with path.open("rb") as file:
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "is not a checkpoint of tensors alone, and anything more could run code"
        if not zipfile.is_zipfile(path):
            problem = "is damaged, or is in a format from before PyTorch 1.6 that could run code"
        raise BadFileError(
            f"{path} {problem}. Use a .safetensors file or, if you trust this one, load it with "
            "torch.load(..., weights_only=False) and save its state_dict again."
        ) from error
    except Exception as error:  # A damaged archive raises whatever its parser meets first.
        if is_out_of_memory(error):
            raise
        raise BadFileError(
            f"{path} is damaged, or is not a state_dict (TorchScript archives are not run)."
        ) from error
    if not isinstance(contents, dict):
        raise BadFileError(f"{path} holds a {type(contents).__name__}, not a state_dict.")
    return contents


def model_file(path: str | Path) -> Path:
    """`path` itself, or the best model in it if it is a run folder."""
    path = Path(path)
    return path / BEST_MODEL if path.is_dir() else path


def read_description(path: str | Path) -> dict[str, Any]:
    """The description in a model file, or in a run's best model. The weights are not read."""
    path = model_file(path)
    with _opened(path) as file:
        text = (file.metadata() or {}).get("description", "")
    try:
        description = json.loads(text)
    except (ValueError, RecursionError):
        description = None
    if not isinstance(description, dict):
        raise BadFileError(
            f"{path} holds weights but no description of their model. "
            f"Use a file that training wrote, such as {BEST_MODEL}."
        )
    return description


def read_weights(path: str | Path) -> dict[str, Tensor]:
    """The state dict in a safetensors file, or in a run's best model, on the CPU."""
    with _opened(model_file(path)) as file:
        # Copies, since a view keeps the file mapped, and Windows cannot replace such a file.
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def read_any(path: Path) -> dict[Any, Any]:
    """The contents of anyone's `.safetensors` file, or of a file of `torch.save`."""
    pickled = path.is_file() and path.suffix.lower() != ".safetensors"
    return read_pickled(path) if pickled else read_weights(path)


def load_weights(module: nn.Module, path: str | Path) -> None:
    """Give a module the weights of a model file. If they do not all fit, nothing is changed."""
    weights, wanted = read_weights(path), module.state_dict()
    misfits = [f"{name} is missing" for name in wanted if name not in weights]
    for name, tensor in weights.items():
        if name not in wanted:
            misfits.append(f"the model has no {name}")
        elif not nn.parameter.is_lazy(wanted[name]) and tensor.shape != wanted[name].shape:
            misfits.append(f"{name} is {list(tensor.shape)}, not {list(wanted[name].shape)}")
    if misfits:
        more = f"; and {len(misfits) - 3} more" if len(misfits) > 3 else ""
        raise BadFileError(
            f"The weights in {model_file(path)} do not fit the model: {'; '.join(misfits[:3])}"
            f"{more}. Build the model with the options that the file was trained with."
        )
    with torch.no_grad():
        module.load_state_dict(weights)


class WeightLimit(TorchFunctionMode):
    """Stops the building of networks that have far more weights than a file could hold."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, size = path, path.stat().st_size if path.is_file() else 0
        # Attention masks need not be in the file, so other tensors get more room.
        self._room = {"weights": 2 * size + 10**6, "others": 2 * size + 10**8}

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """A layer registers its weights before it fills them with values."""
        with (
            register_module_parameter_registration_hook(lambda *a: self._count("weights", a[-1])),
            register_module_buffer_registration_hook(lambda *a: self._count("others", a[-1])),
            self,
        ):
            yield

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FILLING:  # These write to memory before anything is registered.
            self._count("others", func(*args, **(kwargs or {}) | {"device": "meta"}))
        return func(*args, **kwargs or {})

    def _count(self, kind: str, tensor: Tensor | None) -> None:
        self._room[kind] -= 0 if tensor is None else tensor.numel() + _COST_OF_A_TENSOR
        if self._room[kind] < 0:
            raise BadFileError(
                f"This describes a far larger model than {self._path} has weights for. "
                "Give it the options that it was trained with, or copy the file again."
            )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise BadFileError(
            f"There is no model file at {path}. Name a .safetensors file, or the folder of a run "
            "that has finished an epoch."
        )
    try:
        with safe_open(path, framework="pt") as file:
            version = (file.metadata() or {}).get("format_version", str(FORMAT_VERSION))
            if version not in map(str, range(1, FORMAT_VERSION + 1)):
                raise BadFileError(
                    f"{path} has format version {version!r}, but this SR-Forge reads versions "
                    f"1 to {FORMAT_VERSION}. Use the release that wrote it, or a later one."
                )
            yield file
    except (SafetensorError, OSError) as error:
        raise BadFileError(
            f"{path} is not a readable safetensors file ({error}). Copy it again, or name another."
        ) from error
