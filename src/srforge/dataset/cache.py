"""Samples on disk as safetensors files, named by what made them."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from srforge.data import Entry
from srforge.dataset.staged import Coding, Staged
from srforge.errors import BadFileError, BadTypeError
from srforge.files import Units
from srforge.files.atomic import replacing

_FORMAT = "1"
_NAME = re.compile(r"sample-[0-9a-f]{64}\.srcache|\.partial-[0-9a-f]+\.srcache")


def is_cache_file(path: Path) -> bool:
    """Whether a cache wrote this file."""
    return _NAME.fullmatch(path.name) is not None


class DiskCache:
    """A folder that several datasets and processes can share with the user's own files."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return DiskCache, (self.folder,)

    def get(self, key: str, compute: Callable[[], Staged], thread_safe: bool) -> Staged:
        """The sample kept under `key`. One that is missing or damaged is computed and kept."""
        path = self.folder / f"sample-{key}.srcache"
        try:
            return _read(path)
        except (OSError, SafetensorError, ValueError, KeyError):
            with nullcontext() if thread_safe else self._turn:
                staged = compute()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _write(path, staged)
        except (OSError, SafetensorError) as error:
            raise BadFileError(
                f"Cannot write to the cache {self.folder}: {error}. Choose another cache_dir."
            ) from error
        return staged

    def clear(self) -> None:
        """Delete the entries."""
        for path in filter(is_cache_file, self.folder.glob("*.srcache")):
            path.unlink(missing_ok=True)


def _write(path: Path, staged: Staged) -> None:
    tensors: dict[str, Tensor] = {}
    codings = {key: [*vars(coding).values()] for key, coding in staged.codings.items()}
    layout = json.dumps(_to_json([staged.entry, codings], tensors))
    with replacing(path) as temporary:
        save_file(tensors, temporary, {f"layout-{_FORMAT}": layout})


def _read(path: Path) -> Staged:
    with safe_open(path, "pt") as file:
        layout = json.loads((file.metadata() or {})[f"layout-{_FORMAT}"])
        fields, codings = _from_json(layout, lambda name: file.get_tensor(name).clone())
    for key, (dtype, max_value, units, gap) in codings.items():
        codings[key] = Coding(dtype, max_value, units and Units(*units), gap)
    return Staged(Entry(fields), codings)


def _to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Plain values as they are, and everything else as `[kind, contents]`."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return ["tensor", name]
    if isinstance(value, Mapping):
        return ["dict", [_to_json(item, tensors) for item in value.items()]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_to_json(item, tensors) for item in value]]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadTypeError(
        f"The cache cannot keep a {type(value).__name__}. Entries may hold tensors, numbers, text, "
        "paths, and lists or dicts of them. Convert the field, or leave out cache_dir."
    )


def _from_json(value: Any, tensor: Callable[[str], Tensor]) -> Any:
    if not isinstance(value, list):
        return value
    kind, contents = value
    if kind == "tensor":
        return tensor(contents)
    if kind == "path":
        return Path(contents)
    if kind == "dtype":
        return vars(torch)[contents]
    containers: dict[str, Callable[[Any], Any]] = {"dict": dict, "list": list, "tuple": tuple}
    return containers[kind](_from_json(item, tensor) for item in contents)
