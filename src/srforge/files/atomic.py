"""Replace a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from srforge.errors import BadFileError


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, which replaces it if the block succeeds."""
    path = Path(path)
    # The suffix stays last, since writers choose the format by it.
    temporary = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def extend(path: Path, text: bytes | bytearray, written: int) -> None:
    """Make the file hold `text`: by appending, if it holds just the bytes `written` before."""
    if not written or not path.exists() or path.stat().st_size != written:
        with replacing(path) as temporary:
            temporary.write_bytes(text)
    elif len(text) > written:
        with path.open("ab") as file:
            file.write(text[written:])
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """`replacing` for a path that a user named: its folders are made, and a failure names it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            yield temporary
    except OSError as error:
        raise BadFileError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder and its free space."
        ) from error
