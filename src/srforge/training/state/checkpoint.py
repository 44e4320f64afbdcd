"""Checkpoint files: all the state of a run, which loads without executing anything."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge.errors import BadFileError, BadTypeError
from srforge.files.atomic import replacing
from srforge.files.weights import read_pickled
from srforge.torch_internals import copy_layer_versions

FORMAT_VERSION = 3
LAST_CHECKPOINT = "checkpoint_last.pth"
BEST_CHECKPOINT = "checkpoint_best.pth"
# Format 2 kept here what the last checkpoint now holds: an epoch that awaits its validation.
UNVALIDATED_CHECKPOINT = "checkpoint_unvalidated.pth"

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}


def storable(value: Any, place: str = "state", copy: bool = False) -> Any:
    """`value` as `weights_only` can load it. What would not come back the same is refused."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if copy else value
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        items = {storable(k, place): storable(v, f"{place}.{k}", copy) for k, v in value.items()}
        stored = type(value)(items) if type(value) in (Counter, OrderedDict) else items  # type: ignore[call-arg]
        copy_layer_versions(value, stored)
        return stored
    if type(value) in (list, tuple, set):
        return type(value)(storable(item, place, copy) for item in value)
    raise BadTypeError(
        f"{place} holds a {type(value).__name__}, which a checkpoint cannot store safely. Let "
        "state_dict return only tensors, numbers and text, in lists and dicts."
    )


def is_unfinished(state: Mapping[str, Any]) -> bool:
    """Whether it is from within an epoch: between two steps, or before the validation."""
    return "progress" in state or "record" in state


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    contents = storable({**state, "format_version": FORMAT_VERSION})
    with replacing(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # Closing the archive hides why writing failed.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """The state in a checkpoint, on the CPU."""
    try:
        state = read_pickled(Path(path))
    except BadFileError as error:
        raise BadFileError(
            f"{path} is damaged, or is not a checkpoint. Restore it from a copy (a run can go on "
            f"from {BEST_CHECKPOINT}, copied over it), or train in another folder."
        ) from error
    version = state.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise BadFileError(
            f"{path} has format version {version}, but this SR-Forge reads versions "
            f"1 to {FORMAT_VERSION}. Use the release that wrote it, or train in another folder."
        )
    return state
