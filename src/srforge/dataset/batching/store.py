"""Decoded samples, kept in their stored types: in memory, on a GPU, or in a mapped file."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from srforge.dataset.staged import Coding, Key, Staged, dotted, leaves, nested
from srforge.errors import BadFileError
from srforge.transform.pictures import is_kernel

# Indexing lacks the wider unsigned types, and only their bits have to move.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_GPU_SHARE = 0.3  # Of the memory that was free at the network's peak.


class Arena:
    """Images of one field and type, pixel after pixel, so that one gather cuts any patches."""

    def __init__(self, dtype: torch.dtype, depth: tuple[int, ...], coding: Coding) -> None:
        self.dtype, self.depth, self.coding = dtype, depth, coding
        self.length = 0
        self.pixels = self.on_host = torch.empty(0)
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None
        self._map: mmap.mmap | None = None

    def append(self, image: Tensor) -> int:
        """Add an image `[..., H, W]`, and return the position of its first pixel."""
        rows = image.detach().cpu().movedim((-2, -1), (0, 1)).contiguous()
        data = rows.flatten().view(torch.uint8).numpy().data
        if self._file is None:
            self._buffer += data
        else:
            self._file.write(data)
            self._file.flush()
        start, self.length = self.length, self.length + image.shape[-2] * image.shape[-1]
        return start

    def spill(self, folder: str) -> None:
        """Go on in a file without a name, which the system removes however the process ends."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by `seal`)
            self._file.write(self._buffer)
            self._file.flush()
            self._buffer = bytearray()

    def seal(self) -> None:
        """End the appending, and make `pixels`, of shape `[pixels, values per pixel]`."""
        if self._file is not None:
            with self._file as file:
                self._map = mmap.mmap(file.fileno(), 0)
        memory = self._buffer if self._map is None else self._map
        flat = torch.frombuffer(memory, dtype=_SIGNED.get(self.dtype, self.dtype))
        self.pixels = self.on_host = flat.view(self.length, math.prod(self.depth))
        self._buffer, self._file = bytearray(), None

    def release(self) -> None:
        """Give back the pages of a mapped file. The system may keep them in its own cache."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def images(self, pixels: Tensor, *sizes: int) -> Tensor:
        """Rows of `pixels` as images of `(height, width)` or `(count, height, width)`."""
        shaped = pixels.view(self.dtype).view(*sizes, *self.depth)
        return shaped.movedim((len(sizes) - 2, len(sizes) - 1), (-2, -1))

    def __getstate__(self) -> dict[str, Any]:
        # For workers that are spawned rather than forked; they get `pixels` in shared memory.
        return vars(self) | {"_map": None}


@dataclass(frozen=True, slots=True)
class Slot:
    """Where an image lies in an arena."""

    arena: Arena
    start: int
    height: int
    width: int

    def view(self) -> Tensor:
        """The stored image, without a copy."""
        pixels = self.arena.pixels[self.start : self.start + self.height * self.width]
        return self.arena.images(pixels, self.height, self.width)


class Store:
    """Keeps samples. Past `budget` bytes, their images go to a memory-mapped temporary file."""

    def __init__(
        self, samples: Iterable[Staged], budget: float, spill_dir: str | Path | None = None
    ) -> None:
        self.samples: list[Staged] = []  # With a Slot in place of each image.
        self.size, self.on_gpu = 0, False
        self._budget, self._spill_dir = budget, spill_dir
        self._arenas: dict[tuple[object, ...], Arena] = {}
        for staged in samples:
            kept = nested((k, self._keep(staged, k, value)) for k, value in leaves(staged.entry))
            codings = {key: c for key, c in staged.codings.items() if not is_kernel(dotted(key))}
            self.samples.append(replace(staged, entry=kept, codings=codings))
        for arena in self._arenas.values():
            arena.seal()

    def _keep(self, staged: Staged, key: Key, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.ndim < 2 or not value.numel():
            return value
        if is_kernel(dotted(key)):
            return staged.codings.get(key, Coding(value.dtype)).decode(value)
        layout = value.dtype, tuple(value.shape[:-2]), staged.codings.get(key, Coding(value.dtype))
        if (arena := self._arenas.get((key, *layout))) is None:
            arena = self._arenas[(key, *layout)] = Arena(*layout)
        self.size += value.nbytes
        folder = _spill_folder(self._spill_dir) if self.size > self._budget else None
        try:
            if folder is not None:
                for each in self._arenas.values():
                    each.spill(folder)
            return Slot(arena, arena.append(value), *value.shape[-2:])
        except OSError as error:
            raise BadFileError(
                f"The decoded images exceed the memory budget of {self._budget / 2**30:.2f} GiB, "
                f"and cannot be written to {folder}: {error.strerror}. Set TMPDIR to a folder on "
                "a disk with room for them."
            ) from error

    def staged(self, index: int) -> Staged:
        """A sample whose images are views of the store."""
        kept = self.samples[index]
        views = ((k, v.view() if isinstance(v, Slot) else v) for k, v in leaves(kept.entry))
        return replace(kept, entry=nested(views))

    def shortest_side(self, index: int) -> int:
        """The shorter side of a sample's finest image."""
        slots = (v for _, v in leaves(self.samples[index].entry) if isinstance(v, Slot))
        return max((min(slot.height, slot.width) for slot in slots), default=0)

    def move(self, device: torch.device) -> None:
        """Move the images to a GPU if they fit beside the most that this process has used there."""
        if device.type != "cuda":
            return
        given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        if self.size > _GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - given_back):
            return
        self.on_gpu = True
        try:
            for arena in self._arenas.values():
                arena.pixels = arena.on_host.to(device)
                arena.release()
        except torch.OutOfMemoryError:
            self.move_to_host()

    def move_to_host(self) -> bool:
        """Drop the copy on the GPU. False if there was none."""
        for arena in self._arenas.values():
            arena.pixels = arena.on_host
        moved, self.on_gpu = self.on_gpu, False
        return moved

    def release(self) -> None:
        """Keep the resident memory of a mapped store from growing as it is read."""
        for arena in self._arenas.values():
            arena.release()


def _spill_folder(chosen: str | Path | None) -> str:
    if chosen is not None:
        return str(chosen)
    # /tmp is often held in memory, which would defeat the purpose.
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if on_disk else tempfile.gettempdir()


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
