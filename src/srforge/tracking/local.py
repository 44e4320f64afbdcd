"""The tracker that writes into the run folder."""

import json
from collections.abc import Sequence
from itertools import count, filterfalse
from pathlib import Path
from urllib.parse import quote

import numpy as np

from srforge.files.atomic import extend
from srforge.files.overwrite import is_foreign, writing_result
from srforge.tracking.tracker import Record, Tracker, folder_of, in_the_way, strict_json

HISTORY = "metrics.jsonl"


class LocalTracker(Tracker):
    """Writes `metrics.jsonl`, a line for each epoch, and pictures under `images/`.

    Args:
        directory: Where to write; the run folder unless given.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        self.directory = None if directory is None else Path(directory)
        self._text = bytearray()
        self._run_folder: Path | None = None

    @property
    def _folder(self) -> Path:
        return folder_of(self, self.directory, self._run_folder)

    def start(self, run_folder: Path | None, history: Sequence[Record]) -> None:
        self._run_folder = run_folder
        self._text = bytearray().join(map(_line, history))
        path = self._folder / HISTORY
        found = path.read_bytes() if path.exists() else b""
        resumes_here = bool(history) and self._folder == run_folder
        if found != self._text:  # A crash can leave a line for an epoch that no checkpoint holds.
            if not resumes_here and not _is_history(found):
                raise in_the_way(self, path)
            extend(path, self._text, 0)

    def log_epoch(self, record: Record) -> None:
        before = len(self._text)
        self._text += _line(record)
        extend(self._folder / HISTORY, self._text, before)

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        from PIL import Image

        folder = self._folder / "images" / f"epoch_{epoch:04d}"
        # A picture is not worth ending a run for, so it steps around another program's file.
        paths = (folder / f"{quote(name, safe=' ')}{f' ({n})' if n else ''}.png" for n in count())
        with writing_result(next(filterfalse(is_foreign, paths)), overwrite=False) as temporary:
            Image.fromarray(image).save(temporary)


def _line(record: Record) -> bytes:
    return (strict_json(record) + "\n").encode()


def _is_history(text: bytes) -> bool:
    """Whether a trainer wrote every line. The last may have been cut short."""
    *lines, unfinished = text.split(b"\n")
    try:
        whole = all({"epoch", "lr", "seconds", "training"} <= set(json.loads(x)) for x in lines)
    except (ValueError, TypeError):
        return False
    return whole and (not unfinished or (bool(lines) and unfinished.startswith(b"{")))


def read_history(run_folder: str | Path) -> list[Record]:
    """The epochs of a run. A value that was not finite is None."""
    *lines, _unfinished = (Path(run_folder) / HISTORY).read_bytes().split(b"\n")
    return [json.loads(line) for line in lines]
