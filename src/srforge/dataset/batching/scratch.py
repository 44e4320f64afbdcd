"""The file in which the processes of a machine share decoded samples, and find them again."""

import errno
import mmap
import os
import pickle
import shutil
import stat
import struct
import sys
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge.dataset.batching.machine import is_in_memory, machine_memory
from srforge.dataset.batching.store import Block, Packing

if sys.platform != "win32":
    import fcntl

KEPT, TEMPORARY = ".pixels", ".temporary"
_KEPT_SECONDS = 7 * 24 * 3600
_LEFT_FREE = 2 << 30  # For checkpoints; on a small disk, a tenth of it.
_LOCK_SECONDS = 30  # A suspended process may hold the lock for ever.
_ROW = struct.Struct("<16sQQQI")  # Stamp, start of the pixels, their end, the record's, checksum.


class Scratch(Block):
    """A table with a row for each sample, and records that are appended and never changed.

    A row is written after its record and has its checksum, so no crash leaves one that is believed.
    Each user holds a shared lock on the file, which the system frees when the process dies.
    `budget` is for all such files together. Past `resident` bytes, read pages are given back.
    """

    def __init__(
        self, parent: str | Path | None, name: str, samples: int, budget: float | None
    ) -> None:
        super().__init__(torch.empty(0, dtype=torch.uint8))
        self._given = parent, name, samples, budget
        self.path, self.resident = _private_folder(parent) / name, 0.0
        self._budget, self._turn = budget, threading.Lock()
        self._map: mmap.mmap | None = None
        self._most = machine_memory() / 4 if is_in_memory(self.path.parent) else float("inf")
        with _locked(self.path.parent):
            _sweep(self.path.parent)
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            self._closing = weakref.finalize(
                self, _close, self._file, self.path, os.getpid(), name.endswith(KEPT)
            )
            fcntl.flock(self._file, fcntl.LOCK_SH)
            status = os.fstat(self._file)
            _check_owner(status, self.path)  # Which is why its records may be unpickled.
            os.ftruncate(self._file, max(status.st_size, samples * _ROW.size))
            os.utime(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        # For workers that are spawned rather than forked.
        return _reopened, (self._given, self.used)

    def read(self, index: int, stamp: bytes) -> tuple[Packing, int] | None:
        """A sample and its start, if it is here, whole, and made from the files as they are."""
        row = os.pread(self._file, _ROW.size, index * _ROW.size).ljust(_ROW.size, b"\0")
        found, start, middle, end, checksum = _ROW.unpack(row)
        if found != stamp or not start <= middle < end <= os.fstat(self._file).st_size:
            return None
        data = self._reaching(end).numpy()
        if zlib.crc32(data[start:end]) != checksum:
            return None
        return pickle.loads(data[middle:end]), start

    def write(self, index: int, stamp: bytes, packing: Packing, pixels: Tensor) -> int:
        """Add a sample, and return its start. Raises `OSError` if there is no room."""
        try:
            rest = pickle.dumps(packing)
        except (pickle.PicklingError, TypeError, AttributeError):
            rest = b""  # `read` finds no such record, so it serves this process alone.
        checksum = zlib.crc32(rest, zlib.crc32(pixels.numpy()))
        with _locked(self.path.parent):
            if found := self.read(index, stamp):  # Another rank was faster.
                return found[1]
            self._make_room(packing.alignment + packing.size + len(rest))
            size = os.fstat(self._file).st_size
            start = size + -size % packing.alignment
            middle, end = start + packing.size, start + packing.size + len(rest)
            row = _ROW.pack(stamp, start, middle, end, checksum)
            try:
                for part, at in (pixels.numpy(), start), (rest, middle), (row, index * _ROW.size):
                    left = memoryview(part)
                    while left:
                        count = os.pwrite(self._file, left, at)
                        left, at = left[count:], at + count
            except OSError:
                os.ftruncate(self._file, size)
                raise
        self._reaching(end)
        return start

    def remove_at_end(self) -> None:
        """Have the file removed when this process is done with it, unless another still uses it."""
        self._closing.detach()
        self._closing = weakref.finalize(self, _close, self._file, self.path, os.getpid(), False)

    def release(self) -> None:
        if self._map is not None and self.used > self.resident:
            self._map.madvise(mmap.MADV_DONTNEED)

    def _reaching(self, end: int) -> Tensor:
        """The file's bytes, mapped anew if it has grown."""
        with self._turn:
            if end > len(self.on_host):
                self._map = mmap.mmap(self._file, end)
                self.data = self.on_host = torch.frombuffer(self._map, dtype=torch.uint8)
            self.used = max(self.used, end)
            return self.on_host

    def _make_room(self, size: int) -> None:
        """Remove files that no run is using, the oldest first, until `size` more bytes fit."""
        while True:
            files, disk = _files(self.path.parent), shutil.disk_usage(self.path.parent)
            used = sum(status.st_size for status in files.values())
            half = min((disk.free + used) / 2, self._most)
            budget = half if self._budget is None else self._budget
            if used + size <= budget and size <= disk.free - min(_LEFT_FREE, disk.total / 10):
                return
            if not any(map(_remove_unused, sorted(files, key=lambda path: files[path].st_mtime))):
                raise OSError(errno.ENOSPC, f"no room for more than {used / 1e9:.3g} GB")


def scratch_folder(parent: str | Path | None) -> Path:
    """This user's folder for decoded samples."""
    if parent is None:
        # /tmp is often held in memory, which would defeat the purpose.
        on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
        parent = "/var/tmp" if on_disk else tempfile.gettempdir()
    return Path(parent).expanduser() / f"srforge-{os.getuid() if hasattr(os, 'getuid') else ''}"


def tidy(parent: str | Path | None) -> None:
    """Remove what killed runs have left, and what no run has used for a week."""
    with suppress(OSError):
        if scratch_folder(parent).exists():
            with _locked(folder := _private_folder(parent), seconds=0):
                _sweep(folder)


def _private_folder(parent: str | Path | None) -> Path:
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "not supported on Windows")
    (folder := scratch_folder(parent)).mkdir(0o700, exist_ok=True)
    _check_owner(folder.lstat(), folder)
    folder.chmod(0o700)
    return folder


def _check_owner(status: os.stat_result, path: Path) -> None:
    if status.st_uid != os.getuid() or stat.S_ISLNK(status.st_mode):
        raise OSError(errno.EPERM, f"{path.name} is a link, or another user's")


@contextmanager
def _locked(folder: Path, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
    """Only one thread at a time opens, extends or removes the folder's files."""
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline = time.monotonic() + seconds
        while not _has_alone(lock):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "another process keeps it locked")
            time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not free it after a fork.
    finally:
        os.close(lock)


def _has_alone(file: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _files(folder: Path) -> dict[Path, os.stat_result]:
    return {path: path.lstat() for path in folder.iterdir() if path.suffix in (KEPT, TEMPORARY)}


def _sweep(folder: Path) -> None:
    for path, status in _files(folder).items():
        if path.suffix == TEMPORARY or time.time() - status.st_mtime > _KEPT_SECONDS:
            _remove_unused(path)


def _remove_unused(path: Path) -> bool:
    with path.open("r+b") as file:
        if unused := _has_alone(file.fileno()):
            path.unlink()
    return unused


def _close(file: int, path: Path, owner: int, keep: bool) -> None:
    if os.getpid() == owner:  # A forked worker shares the lock.
        with suppress(OSError):
            os.utime(file)
            if not keep:
                with _locked(path.parent, seconds=5):
                    fcntl.flock(file, fcntl.LOCK_UN)
                    _remove_unused(path)
    os.close(file)


def _reopened(given: tuple[Any, ...], used: int) -> Scratch:
    (scratch := Scratch(*given))._reaching(used)
    return scratch
