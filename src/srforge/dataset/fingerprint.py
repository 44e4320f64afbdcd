"""A digest of objects, their source and the files they name, which is the same in every process."""

import functools
import hashlib
import inspect
import linecache
import marshal
import os
import re
import tokenize
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from srforge.dataset.cache import is_cache_file

# Classes from these are known by name, and the digest holds this package's version.
_LIBRARIES = ("abc", "builtins", "srforge", "torch", "typing")
_CODE = (type, types.FunctionType)
_DATA = (int, float, str, bytes, Path, tuple, list, dict, set, frozenset, torch.Tensor, np.ndarray)


def fingerprint(*values: Any, watch_paths: bool) -> str:
    """Changes when the values do; with `watch_paths`, also when a file that they name does."""
    digest = hashlib.sha256(_version())
    for part in _Describer(watch_paths).parts(values):
        data = part if isinstance(part, bytes) else part.encode(errors="backslashreplace")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def holds_own_code(value: Any) -> bool:
    """Whether a function or a class of the user's is in it, whose imports no digest follows."""
    describer = _Describer(watch_paths=False)
    deque(describer.parts(value), 0)
    code = (each for _, each in describer.seen.values() if isinstance(each, _CODE))
    return any(each.__module__.partition(".")[0] not in _LIBRARIES for each in code)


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
    if isinstance(value, types.FunctionType):
        return _function(value)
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


def _function(function: types.FunctionType) -> list[Any]:
    """Its source, its defaults, its closure, and the constants and helpers of its module."""
    code, source = function.__code__, _source(function.__code__)
    text = source.encode() if source else [_bytecode(inner) for inner in _within(code)]
    parts = [text, function.__defaults__, function.__kwdefaults__]
    parts += [cell.cell_contents for cell in function.__closure__ or ()]
    for name in (name for inner in _within(code) for name in inner.co_names):
        value = function.__globals__.get(name)
        own = isinstance(value, _DATA) or getattr(value, "__module__", None) == function.__module__
        # An attribute of that name is no global, and appending to a log does not read it.
        if own and (not source or re.search(rf"(?<![\w.]){name}\b(?!\.append\b)", source)):
            parts.append(value)
    return parts


def _bytecode(code: types.CodeType) -> list[Any]:
    # Only this version of marshal is repeatable, and it does not know slices among the constants.
    constants = [each for each in code.co_consts if not isinstance(each, types.CodeType)]
    return [marshal.dumps(code.replace(co_consts=()), 2), constants]


def _source(code: types.CodeType) -> str | None:
    """The text of running code. None if it has no file, or the file was edited after its import."""
    with suppress(OSError, SyntaxError, tokenize.TokenError):
        source = inspect.getsource(code)
        compiled = _compiled("".join(linecache.getlines(code.co_filename)))
        if code in compiled and code.co_name != "<lambda>":  # Two lambdas may share a line.
            return source
    return None


@functools.lru_cache(maxsize=16)
def _compiled(text: str) -> list[types.CodeType]:
    return list(_within(compile(text, "", "exec", dont_inherit=True)))


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    """Code, and that of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


def _stamps(text: str) -> Iterator[str]:
    """The size and time of the file that `text` names, or of every file under such a folder."""
    if not text.strip("./\\") or not os.path.exists(text):  # noqa: PTH110 (it never raises)
        return
    path = Path(text).resolve()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not is_cache_file(file):
            status = file.stat()
            yield f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
