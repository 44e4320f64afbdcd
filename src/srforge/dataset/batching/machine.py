"""How much memory and how many cores this machine or container has for its processes."""

import os
from pathlib import Path


def local_ranks(world_size: int) -> int:
    """How many of a run's processes are on this machine; all, unless `torchrun` says otherwise."""
    return min(world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size)))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_in_memory(folder: Path) -> bool:
    """Whether a folder's files take memory rather than disk."""
    mounts, device = Path("/proc/self/mountinfo"), folder.stat().st_dev
    lines = mounts.read_bytes().splitlines() if mounts.is_file() else []
    number = b"%d:%d" % (os.major(device), os.minor(device))
    return any(line.split()[2] == number and b" - tmpfs " in line for line in lines)


def machine_memory() -> int:
    """The bytes of memory that this machine or container has; 8 GiB where that is unknown."""
    if not hasattr(os, "sysconf"):
        return 8 << 30
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.is_file() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                limit = Path("/sys/fs/cgroup", name)
                if os.access(limit, os.R_OK) and (text := limit.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)
