"""The folder of a run, which only one process may write at a time."""

import tempfile
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from srforge.distributed import World
from srforge.errors import BadFileError
from srforge.files.weights import BEST_MODEL, LAST_MODEL
from srforge.training.state.checkpoint import BEST_CHECKPOINT, LAST_CHECKPOINT, read_checkpoint

SUMMARY = "summary.json"


class RunFolder:
    """Inside `with`, the folder exists, can be written, and is locked against other runs.

    Blocks may be nested. The system frees the lock of a process that dies.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._depth = 0
        self._lock: Any = None

    def __enter__(self) -> Self:
        if not self._depth:
            World.current().on_main(self._claim)
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and self._lock is not None:
            self._lock.release()

    def checkpoint(self) -> dict[str, Any] | None:
        """The state after the last finished epoch, if there is one."""
        path = self.path / LAST_CHECKPOINT
        if path.exists():
            return read_checkpoint(path)
        # These are written after the last checkpoint, so someone has removed it.
        for kept in (BEST_CHECKPOINT, BEST_MODEL, LAST_MODEL, SUMMARY):
            if (self.path / kept).exists():
                remedy = f"copy {kept} to that name" if kept == BEST_CHECKPOINT else "restore it"
                raise BadFileError(
                    f"{self.path} holds {kept}, which starting afresh would overwrite, but no "
                    f"{LAST_CHECKPOINT}. To go on, {remedy}. Or choose another output folder."
                )
        return None

    def _claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                probe.write(b"0")
            self._lock = FileLock(self.path / ".lock", timeout=0)
            self._lock.acquire()
        except Timeout as error:
            raise BadFileError(
                f"Another process is training in {self.path}. Let it finish, or choose another "
                "output folder."
            ) from error
        except OSError as error:
            raise BadFileError(
                f"The run folder {self.path} cannot be written: {error.strerror}. Choose another "
                "output folder."
            ) from error
        for leftover in self.path.glob(".partial-" + "[0-9a-f]" * 12 + "*"):
            leftover.unlink()
