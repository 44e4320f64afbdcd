"""The tracker that writes into the run folder."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from srforge.files.atomic import replacing
from srforge.tracking.tracker import Record, Tracker, folder_of, strict_json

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
        # A crash can leave a line for an epoch that no checkpoint holds.
        path = self._folder / HISTORY
        if (path.read_bytes() if path.exists() else b"") != self._text:
            self._write()

    def log_epoch(self, record: Record) -> None:
        path, line, before = self._folder / HISTORY, _line(record), len(self._text)
        self._text += line
        if not path.exists() or path.stat().st_size != before:  # New, or a write has failed.
            self._write()
            return
        with path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        from PIL import Image

        folder = self._folder / "images" / f"epoch_{epoch:04d}"
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{quote(name, safe=' ')}.png") as temporary:
            Image.fromarray(image).save(temporary)

    def _write(self) -> None:
        with replacing(self._folder / HISTORY) as temporary:
            temporary.write_bytes(self._text)


def _line(record: Record) -> bytes:
    return (strict_json(record) + "\n").encode()


def read_history(run_folder: str | Path) -> list[Record]:
    """The epochs of a run. A value that was not finite is None."""
    *lines, _unfinished = (Path(run_folder) / HISTORY).read_bytes().split(b"\n")
    return [json.loads(line) for line in lines]
