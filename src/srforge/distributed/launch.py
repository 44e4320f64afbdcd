"""Choosing a device, and joining the other processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from srforge.distributed.world import World
from srforge.errors import BadValueError


def pick_device(device: str | torch.device | None = "auto") -> torch.device:
    """The device of this process. `auto` is a GPU if there is one; each rank gets its own GPU."""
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
    if starts:
        dist.init_process_group(dist.get_default_backend_for_device(chosen))
    try:
        yield World.current()
    finally:
        if starts:
            dist.destroy_process_group()
