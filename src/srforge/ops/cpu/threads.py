"""Run a serial kernel on as many threads as torch uses.

Every thread runs the same kernel, which draws numbered tasks until none is left. Tasks depend on
the shape alone and write their own results, so the number of threads never changes a value.

The threads are torch's own OpenMP team where that can be reached: they are awake after every
torch operation, and would compete with any others for the cores. Elsewhere they are a pool.
numba's `parallel=True` would change torch's thread count and kill forked workers.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from srforge.ops.cpu.compiling import inline
from srforge.ops.cpu.simd import LANES, Pointer, intrinsic, pointer
from srforge.ops.primitive import IMPORTING_PROCESS
from srforge.torch_internals import NATIVE_LIBRARY

Workspace = Any
"""Two counters, of tasks and of threads, and then equal scratch space for each thread."""


def launch(start: Any, threaded: bool, *arguments: Any) -> Any:
    """Call `start(team, threads, *arguments)`, a kernel that uses `on_team`."""
    if not threaded or (threads := torch.get_num_threads()) == 1:
        return start(0, 1, *arguments)
    if (team := _openmp()) and os.getpid() == IMPORTING_PROCESS:  # No team survives a fork.
        return start(team, threads, *arguments)
    # Not on the main thread, where Ctrl-C would break off the wait for the others.
    stand_in = ctypes.cast(_pool_team, ctypes.c_void_p).value
    try:
        call = _pool(threads, os.getpid()).submit(start, stand_in, threads, *arguments)
    except RuntimeError:  # Python is shutting down, and starts no more threads.
        return start(0, 1, *arguments)
    try:
        return call.result()
    finally:
        while not call.done():  # The kernel holds bare addresses, so its tensors must outlive it.
            with suppress(KeyboardInterrupt):
                wait([call])


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _pool_team(entry: int, data: int, threads: int, flags: int) -> None:
    """Stands in for `GOMP_parallel`."""
    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)
    others = []
    with suppress(RuntimeError):
        for _ in range(threads - 1):
            others.append(_pool(threads, os.getpid()).submit(member, data))
    member(data)
    wait([other for other in others if not other.cancel()])  # No task is left for late ones.


@functools.cache
def _openmp() -> int:
    """The address of `GOMP_parallel` in the library that torch uses, or 0."""
    function = getattr(ctypes.CDLL(NATIVE_LIBRARY), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


@functools.lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="srforge")


@intrinsic
def _draw(_: Any, workspace: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counters = context.make_array(workspace)(context, builder, values[0]).data
        address = builder.gep(counters, [values[1]])
        return builder.atomic_rmw("add", address, ir.IntType(32)(1), "monotonic")

    return types.int32(workspace, types.intp), generate


@inline
def new_workspace(threads: int, scratch_floats: int) -> Workspace:
    workspace = np.empty((threads, scratch_floats + 2 * LANES), np.int32)
    workspace[0, 0] = workspace[0, 1] = 0
    return workspace


@inline
def next_task(workspace: Workspace) -> int:
    """A number that no other thread gets."""
    return int(_draw(workspace, 0))


@inline
def own_scratch(workspace: Workspace) -> Pointer:
    """Floats for this thread alone, which begin on a cache line. To be called once."""
    address = np.int64(workspace.ctypes.data) + _draw(workspace, 1) * workspace.strides[0]
    return pointer((address + 127) // 64 * 64, np.float32)


def on_team(walk: Any) -> Any:
    """For use in a kernel: run `walk(workspace, *arguments)` on each thread of a team."""

    @intrinsic
    def run(typing: Any, team: Any, workspace: Any, arguments: Any) -> Any:
        call = typing.resolve_value_type(walk).get_call_type(typing, (workspace, *arguments), {})

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            compiled = walk.overloads[call.args]
            context.add_linking_libs([compiled.library])
            given = [values[1], *cgutils.unpack_tuple(builder, values[2])]
            packed = cgutils.alloca_once_value(
                builder, cgutils.make_anonymous_struct(builder, given)
            )
            entry_type = ir.FunctionType(ir.VoidType(), [packed.type])
            entry = ir.Function(
                builder.module, entry_type, builder.module.get_unique_name("member")
            )
            entry.linkage = "internal"
            inside = ir.IRBuilder(entry.append_basic_block())
            unpacked = cgutils.unpack_tuple(inside, inside.load(entry.args[0]), len(given))
            context.call_internal_no_propagate(inside, compiled.fndesc, call, unpacked)
            inside.ret_void()

            number = ir.IntType(32)
            parallel = ir.FunctionType(ir.VoidType(), [entry.type, packed.type, number, number])
            with builder.if_else(cgutils.is_null(builder, values[0])) as (alone, together):
                with alone:
                    builder.call(entry, [packed])
                with together:
                    start = builder.inttoptr(values[0], parallel.as_pointer())
                    shape = context.make_array(workspace)(context, builder, values[1]).shape
                    threads = builder.trunc(builder.extract_value(shape, 0), number)
                    builder.call(start, [entry, packed, threads, number(0)])
            return context.get_dummy_value()

        return types.none(team, workspace, arguments), generate

    return run
