"""A digest of objects, their code and the files they name, which is the same in every process."""

import dis
import functools
import hashlib
import os
import types
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from srforge.dataset.cache import is_cache_file

# Classes from these are known by name, and the digest holds this package's version.
_LIBRARIES = ("abc", "builtins", "srforge", "torch", "typing")
_DATA = (int, float, str, bytes, Path, tuple, list, dict, set, frozenset, torch.Tensor, np.ndarray)


def fingerprint(*values: Any, watch_paths: bool) -> str:
    """Changes when the values do; with `watch_paths`, also when a file that they name does."""
    digest = hashlib.sha256(_version())
    for part in _Describer(watch_paths).parts(values):
        data = part if isinstance(part, bytes) else part.encode(errors="backslashreplace")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


@functools.cache
def _version() -> bytes:
    return version("srforge").encode()


class _Describer:
    def __init__(self, watch_paths: bool) -> None:
        self.watch_paths = watch_paths
        # Holding the objects keeps their ids from being used again.
        self.seen: dict[int, tuple[int, object]] = {}

    def parts(self, value: Any) -> Iterator[str | bytes]:
        yield type(value).__qualname__
        if isinstance(value, str | Path):
            yield str(value)
            if self.watch_paths:
                yield from _stamps(str(value))
        elif isinstance(value, torch.Tensor):
            yield f"{value.dtype}{value.shape}"
            yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray) and value.dtype != object:
            yield f"{value.dtype}{value.shape}"
            yield value.tobytes()
        elif isinstance(value, set | frozenset):
            yield from sorted(fingerprint(item, watch_paths=self.watch_paths) for item in value)
        elif id(value) in self.seen:
            yield f"seen {self.seen[id(value)][0]}"
        elif (contents := _contents(value)) is None:
            # A default repr holds an address, so such an object never finds a stale entry.
            yield repr(value)
        else:
            if not isinstance(value, tuple):  # Whether equal tuples are shared is chance.
                self.seen[id(value)] = len(self.seen), value
            yield str(len(contents))
            for item in contents:
                yield from self.parts(item)


def _contents(value: Any) -> list[Any] | None:
    """What a container, a piece of code or an object is made of; None for a plain value."""
    if isinstance(value, Mapping):
        return [(repr(key).encode(), item) for key, item in value.items()]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, " ".join(value.co_names).encode()]
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _context(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        return [value.__qualname__.encode(), *(_members(cls) for cls in value.__mro__)]
    if hasattr(value, "__dict__") and not isinstance(value, types.ModuleType):
        return [type(value), vars(value)]
    return None


def _members(cls: type) -> dict[str, Any]:
    if cls.__module__.partition(".")[0] in _LIBRARIES:
        return {}
    kinds = (types.FunctionType, staticmethod, classmethod, property, *_DATA)
    return {
        name: member
        for name, member in vars(cls).items()
        if isinstance(member, kinds) and (name[:2] != "__" or name in ("__call__", "__getitem__"))
    }


def _context(function: types.FunctionType) -> list[Any]:
    """What a function takes from around it: its closure, and its module's constants and helpers."""
    around = [cell.cell_contents for cell in function.__closure__ or ()]
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        if isinstance(value, _DATA) or getattr(value, "__module__", None) == function.__module__:
            around.append(value)
    return around


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals that code reads, in its comprehensions and inner functions too."""
    for step, following in pairwise(dis.get_instructions(code)):
        # Appending to a list, such as a log, does not read it.
        if step.opname == "LOAD_GLOBAL" and following.argval != "append":
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _stamps(text: str) -> Iterator[str]:
    """The size and time of the file that `text` names, or of every file under such a folder."""
    if not text.strip("./\\") or not os.path.exists(text):  # noqa: PTH110 (it never raises)
        return
    path = Path(text).resolve()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not is_cache_file(file):
            status = file.stat()
            yield f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
