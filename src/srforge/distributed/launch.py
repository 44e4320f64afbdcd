"""Choosing a device, and joining the other processes that `torchrun` started."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

from srforge.distributed.world import World, host_group
from srforge.errors import BadValueError
from srforge.torch_internals import abort_process_group


def pick_device(device: str | torch.device | None = "auto") -> torch.device:
    """The device of this process. Each rank gets its own GPU.

    `auto` is a CUDA GPU if there is one, else the CPU. Apple's `mps` is untested, so never chosen.
    """
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise BadValueError(
            f"{device!r} is not a device. Use auto, cpu, cuda, cuda:<number> or mps."
        ) from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator == torch.device(chosen.type) else 0
    index = int(os.environ.get("LOCAL_RANK", 0)) if chosen.index is None else chosen.index
    if index >= count:
        raise BadValueError(
            f"The device {chosen.type}:{index} does not exist: PyTorch finds {count} of that kind "
            "here. Use the device auto or cpu, and at most one process for each GPU."
        )
    return torch.device(chosen.type, index)


@contextmanager
def join(device: str | torch.device | None = "auto") -> Iterator[World]:
    """Under `torchrun`, be part of its process group inside the block. Otherwise, work alone."""
    chosen = pick_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    with _default_group(chosen) if starts else nullcontext(), host_group():
        yield World.current()


@contextmanager
def _default_group(device: torch.device) -> Iterator[None]:
    """Nothing may hold the group after the block, since only freeing it ends gloo's threads.

    One that drops its last tensor while Python shuts down aborts the process.
    """
    # PyTorch imports this with the first optimizer. Its default arguments would keep the group.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group(dist.get_default_backend_for_device(device))
    # After an error the other ranks are elsewhere, and NCCL's orderly end would wait for them.
    leave = abort_process_group
    try:
        yield
        leave = dist.destroy_process_group
    except SystemExit as exiting:
        leave = leave if exiting.code else dist.destroy_process_group
        raise
    finally:
        gc.collect()
        if dist.is_initialized():
            leave()
