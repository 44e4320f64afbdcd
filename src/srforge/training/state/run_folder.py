"""The folder of a run, which only one process may write at a time."""

import json
import logging
import math
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from srforge.distributed import World
from srforge.errors import BadFileError
from srforge.files.atomic import extend
from srforge.files.weights import BEST_MODEL, LAST_MODEL
from srforge.tracking.local import HISTORY
from srforge.training.state.checkpoint import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    UNVALIDATED_CHECKPOINT,
    read_checkpoint,
    write_checkpoint,
)

log = logging.getLogger(__name__)

SUMMARY, _LOCK = "summary.json", ".lock"
# Unlike a tracker's file, this one is always written, and keeps values that are not finite.
CHECKPOINT_HISTORY = "checkpoint_history.jsonl"
_LOST = {"lr": math.nan, "seconds": math.nan, "training": {}, "validation": {}}


class RunFolder:
    """Inside `with`, the folder exists, can be written, and is locked against other runs.

    Blocks may be nested. The system frees the lock of a process that dies.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._depth = self._history_written = 0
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

    def is_busy(self) -> bool:
        """Whether a run holds the lock."""
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True

    def checkpoint(self) -> dict[str, Any] | None:
        """The latest state, if there is one. Since format 3, its `history` lies apart."""
        paths = (self.path / name for name in (UNVALIDATED_CHECKPOINT, LAST_CHECKPOINT))
        states = [read_checkpoint(path) for path in paths if path.exists()]
        if states and (states[0]["epochs_done"] == 0 or (self.path / LAST_CHECKPOINT).exists()):
            return states[0 if states[0]["epochs_done"] == states[-1]["epochs_done"] else -1]
        # These are written after the last checkpoint, so someone has removed it.
        for kept in (BEST_CHECKPOINT, BEST_MODEL, LAST_MODEL, SUMMARY):
            if (self.path / kept).exists():
                remedy = f"copy {kept} to that name" if kept == BEST_CHECKPOINT else "restore it"
                raise BadFileError(
                    f"{self.path} holds {kept}, which starting afresh would overwrite, but no "
                    f"{LAST_CHECKPOINT}. To go on, {remedy}. Or choose another output folder."
                )
        return None

    def history(self, epochs: int) -> str:
        """The records of the first `epochs`, a line of JSON for each. Any later ones will go."""
        lines, self._history_written = {}, 0
        for path in filter(Path.is_file, (self.path / HISTORY, self.path / CHECKPOINT_HISTORY)):
            for line in path.read_text("utf-8", "replace").splitlines():
                with suppress(ValueError, LookupError, TypeError):  # A crash may cut one short.
                    lines[json.loads(line)["epoch"]] = line
        if lost := set(range(epochs)) - lines.keys():
            log.warning(
                "The scores of %d earlier epochs are missing from %s. The run goes on anyway.",
                *(len(lost), self.path / CHECKPOINT_HISTORY),
            )
        return "\n".join(lines.get(n) or json.dumps({"epoch": n} | _LOST) for n in range(epochs))

    def save(self, state: Mapping[str, Any]) -> None:
        """Make this the latest state. Its history goes first, and only what is new of it."""
        history = state["history"].encode() + b"\n" * bool(state["history"])
        extend(self.path / CHECKPOINT_HISTORY, history, self._history_written)
        self._history_written = len(history)
        rest = {key: value for key, value in state.items() if key != "history"}
        write_checkpoint(self.path / LAST_CHECKPOINT, rest)
        (self.path / UNVALIDATED_CHECKPOINT).unlink(missing_ok=True)

    def _claim(self) -> None:
        self._history_written = 0
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                probe.write(b"0")
            self._lock = FileLock(self.path / _LOCK, timeout=0)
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
