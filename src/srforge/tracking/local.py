"""The tracker that writes into the run folder."""

import json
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
        self._lines: list[str] = []
        self._run_folder: Path | None = None

    @property
    def _folder(self) -> Path:
        return folder_of(self, self.directory, self._run_folder)

    def start(self, run_folder: Path | None, history: Sequence[Record]) -> None:
        self._run_folder = run_folder
        self._lines = [strict_json(record) + "\n" for record in history]
        # A crash can leave a line for an epoch that no checkpoint holds.
        path = self._folder / HISTORY
        if (path.read_bytes() if path.exists() else b"") != "".join(self._lines).encode():
            self._write()

    def log_epoch(self, record: Record) -> None:
        self._lines.append(strict_json(record) + "\n")
        self._write()

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        from PIL import Image

        folder = self._folder / "images" / f"epoch_{epoch:04d}"
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{quote(name, safe=' ')}.png") as temporary:
            Image.fromarray(image).save(temporary)

    def _write(self) -> None:
        with replacing(self._folder / HISTORY) as temporary:
            temporary.write_bytes("".join(self._lines).encode())


def read_history(run_folder: str | Path) -> list[Record]:
    """The epochs of a run. A value that was not finite is None."""
    return [json.loads(line) for line in (Path(run_folder) / HISTORY).read_bytes().splitlines()]
