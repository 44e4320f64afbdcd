"""Compile serial kernels, and run one on as many threads as torch uses.

numba's own `parallel=True` would change torch's thread count and kill forked workers. Here every
thread runs the same kernel, which draws numbered tasks until none is left. Tasks depend on the
shape alone and write their own results, so the thread count never changes a value.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from srforge.ops.cpu.simd import LANES, Pointer, pointer

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
subroutine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return numba.njit(function, nogil=True, **_OPTIONS)


@intrinsic
def next_task(_: Any, counter: Any) -> Any:
    """A number that no other thread gets."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate


@inline
def aligned(scratch: np.ndarray) -> Pointer:
    """The scratch floats from their first cache line on."""
    return pointer((np.int64(scratch.ctypes.data) + 63) // 64 * 64, np.float32)


@inline
def whole_vectors(length: int) -> int:
    return (length + LANES - 1) // LANES * LANES


def launch(task_kernel: Any, scratch_floats: int, most_threads: int, *arguments: Any) -> None:
    """Run `task_kernel(counter, scratch, *arguments)`, with scratch space for each thread."""
    counter = np.zeros(1, np.int64)
    size = scratch_floats + LANES
    if most_threads <= 1 or (threads := torch.get_num_threads()) == 1:
        task_kernel(counter, np.empty(size, np.float32), *arguments)
        return
    helpers = [
        _pool(threads - 1).submit(task_kernel, counter, np.empty(size, np.float32), *arguments)
        for _ in range(min(threads, most_threads) - 1)
    ]
    try:
        task_kernel(counter, np.empty(size, np.float32), *arguments)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.lru_cache(maxsize=1)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="srforge")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
