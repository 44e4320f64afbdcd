"""How much memory a model needs, how much there is, and keeping it from one layer to the next."""

import ctypes
import functools
import math
import os
import platform
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from srforge.data.entry import tensors_in
from srforge.dataset.batching.machine import local_ranks, machine_memory
from srforge.distributed import World

# Options of glibc's `mallopt`, and the values that it arrives at by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}
_KEPT = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_SPARE_BYTES = 128 << 20  # Giving less back would only slow the next small image down.
_requests: dict[object, bool] = {}
_machine_memory = functools.cache(machine_memory)

_WARPS = ("grid_sample", "deform_conv")
_READOUTS = {"__bool__", "__float__", "__int__", "item", "tolist", "numpy", "equal", "allclose"}


class Watcher(TorchFunctionMode):
    """Notes what the operations inside its block make.

    Attributes:
        peak: The most bytes that their results have held at once.
        looks_up: Whether the values of `inputs` chose positions, as in a warp or a table, or went
            to Python, where they can choose a branch.
        gaps: For the axes -2 and -1, the widest gap in a dilated kernel, as a share of the side.
    """

    def __init__(self, inputs: Any = ()) -> None:
        super().__init__()
        self.peak, self.looks_up, self.gaps = 0, False, {-2: 0.0, -1: 0.0}
        self._alive = weakref.WeakSet[torch.UntypedStorage]()
        self._positions = weakref.WeakSet[torch.UntypedStorage]()
        self._derived = weakref.WeakSet(tensor.untyped_storage() for tensor in tensors_in(inputs))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        old = {id(tensor.untyped_storage()) for tensor in given}
        new = [s for tensor in made if id(s := tensor.untyped_storage()) not in old]
        self._alive.update(new)
        # An operation may build its result in another layout first.
        self.peak = max(self.peak, sum(storage.nbytes() for storage in (*self._alive, *new)))
        if any(tensor.untyped_storage() in self._derived for tensor in given):
            self._follow(getattr(func, "__name__", ""), given, made)
        if func in (torch.conv2d, torch.conv3d):
            dilation = args[5] if len(args) > 5 else (kwargs or {}).get("dilation", 1)
            widest = max(dilation) if isinstance(dilation, Sequence) else dilation
            for axis, gap in self.gaps.items():
                self.gaps[axis] = max(gap, (widest - 1) / result.shape[axis])
        return result

    def _follow(self, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        """An operation on something that comes from the inputs."""
        # Sorting or taking a maximum also gives positions, which most models never use.
        by_position = any(tensor.untyped_storage() in self._positions for tensor in given)
        self.looks_up |= by_position or name in _READOUTS or name.startswith(_WARPS)
        for tensor in given[:1] if name == "__setitem__" else made:
            self._derived.add(tensor.untyped_storage())
            if given[0].is_floating_point() and tensor.dtype in (torch.int32, torch.int64):
                self._positions.add(tensor.untyped_storage())


def free_memory(device: torch.device) -> float:
    """The bytes that this process could still use on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    ranks = local_ranks(World.current().size)
    share = _machine_memory() / ranks
    with suppress(OSError, IndexError):
        available = _bytes("/proc/meminfo", "MemAvailable") / ranks
        return min(available, share - _held())
    return share / 2


def holds_much() -> bool:
    """Whether this process has more than a fifth of its share of the host's memory, or may have."""
    return _held() > _machine_memory() / local_ranks(World.current().size) / 5


def _held() -> float:
    with suppress(OSError, IndexError):
        return _bytes("/proc/self/status", "RssAnon")
    return math.inf


def _bytes(path: str, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(path).read_text())[0])


@contextmanager
def keeping_memory(wanted: bool = True) -> Iterator[None]:
    """Inside the block, a layer's result reuses the memory of those before it.

    glibc takes each block above 32 MB afresh from the system, which clears it page by page. On a
    large image that takes a third of a network's time. The innermost block decides.
    """
    before, token, held = _is_kept(), object(), _held()
    _requests[token] = wanted
    try:
        _switch(before, may_stay=wanted)
        yield
    finally:
        before = _is_kept()
        del _requests[token]
        _switch(before, may_stay=_is_kept() or _held() < held + _SPARE_BYTES)


def _is_kept() -> bool:
    return [False, *_requests.values()][-1]


def _switch(before: bool, may_stay: bool) -> None:
    if not (before or _is_kept()) or platform.libc_ver()[0] != "glibc":
        return
    if any(name.startswith(("MALLOC_M", "MALLOC_T", "GLIBC_TUNABLES")) for name in os.environ):
        return  # The user has settings of their own.
    libc = ctypes.CDLL(None)
    for option, value in (_KEPT if _is_kept() else _USUAL).items():
        libc.mallopt(option, value)
    # Images of many sizes leave more and more gaps.
    if before and (not may_stay or holds_much()):
        libc.malloc_trim(0)
