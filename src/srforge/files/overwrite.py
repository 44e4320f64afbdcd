"""Write results without destroying files that SR-Forge did not write.

A hidden file in each folder lists the name, size and digest of every result written there. It is
only appended to, so processes can share it. Losing it can only cause a refusal.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from srforge.errors import BadFileError
from srforge.files.atomic import creating

RECORD = ".srforge-results"

_LISTED = 10
_last_read: dict[Path, tuple[tuple[int, int], frozenset[bytes]]] = {}


class OverwriteError(BadFileError):
    """A result would replace a file that SR-Forge did not write, or that has changed since."""

    remedy_option = "--overwrite"


class InputFiles:
    """What a command reads, under any name or link. Not even `overwrite` lets it be replaced."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities = {_identity(path) for path in paths if path.exists()}

    def __contains__(self, path: Path) -> bool:
        return path.exists() and _identity(path) in self._identities

    def refuse(self, path: Path) -> None:
        if path in self:
            raise BadFileError(f"{path} is an input, so it will not be replaced. Name another.")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def refuse_overwriting(paths: Iterable[Path], overwrite: bool) -> None:
    """Refuse to replace anything but our own unchanged results, unless `overwrite` allows it."""
    foreign: list[str] = []
    for path in paths:
        if path.exists() and not path.is_file():
            raise BadFileError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if not overwrite and is_foreign(path):
            foreign.append(f"\n  {path}" if len(foreign) < _LISTED else "\n  and more")
        if len(foreign) > _LISTED:
            break
    if foreign:
        raise OverwriteError(
            "This would replace files that SR-Forge did not write, or that have changed since:"
            f"{''.join(foreign)}\n"
            "Name another destination, or allow it with --overwrite (overwrite=True in Python)."
        )


@contextmanager
def writing_result(path: str | Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, which becomes our result `path` if the block succeeds."""
    path = Path(path)
    with creating(path) as temporary:
        refuse_overwriting([path], overwrite)
        yield temporary
        # First, so that an interruption leaves no result of ours unlisted.
        record_result(path, temporary)


def is_foreign(path: Path) -> bool:
    """Whether something lies at `path` other than what SR-Forge wrote under that name."""
    if not os.path.lexists(path):
        return False
    record = path.parent / RECORD
    with suppress(OSError):
        if record.is_file() and path.is_file() and not path.is_symlink():
            return not _is_listed(_line(path.name, path), record.absolute())
    return True


def record_result(path: Path, content: Path) -> None:
    """Note that `path` is ours while it equals the file `content`."""
    append_record(path.parent, _line(path.name, content))


def read_record(folder: Path) -> list[bytes]:
    """The lines of a folder's record; none if it cannot be read."""
    with suppress(OSError):
        if (folder / RECORD).is_file():
            return (folder / RECORD).read_bytes().split(b"\n")
    return []


def append_record(folder: Path, line: bytes) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    # A link or a pipe in a stranger's folder must not lead the line elsewhere.
    flags |= getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    with suppress(OSError), os.fdopen(os.open(folder / RECORD, flags, 0o666), "ab") as file:
        # The first line break ends whatever a crash has left half written.
        file.write(b"\n" + line + b"\n")


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _line(name: str, content: Path) -> bytes:
    return json.dumps([name, content.stat().st_size, content_digest(content)]).encode()


def _is_listed(line: bytes, record: Path) -> bool:
    """The record is read again only for a line that it lacked, and only if it has changed."""
    status = record.stat()
    stamp, lines = _last_read.get(record, (None, frozenset()))
    if line not in lines and stamp != (now := (status.st_size, status.st_mtime_ns)):
        lines = frozenset(record.read_bytes().splitlines())
        _last_read.clear()
        _last_read[record] = now, lines
    return line in lines
