"""TensorBoard event files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srforge.errors import require
from srforge.tracking.tracker import Record, Tracker, flatten, folder_of


class TensorBoardTracker(Tracker):
    """Writes scalars and pictures for TensorBoard, with the epoch as the step.

    Args:
        directory: Where to write; the run folder unless given. Events go in `tensorboard/` there.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        require("tensorboard", "TensorBoardTracker")
        self.directory = None if directory is None else Path(directory)
        self._epoch = 0

    def start(self, run_folder: Path | None, history: Sequence[Record]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = folder_of(self, self.directory, run_folder) / "tensorboard"
        earlier = [] if folder.exists() else history
        # purge_step hides what a crashed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=len(history) - len(earlier))
        self._epoch = max(len(history) - 1, 0)
        for record in earlier:
            self.log_epoch(record)

    def log_epoch(self, record: Record) -> None:
        values = flatten(record, "/")
        self._epoch = values.pop("epoch")
        self._add(values)

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        self._writer.add_image(name, image, epoch, dataformats="HWC")

    def set_summary(self, summary: Mapping[str, Any]) -> None:
        self._add({f"summary/{key}": value for key, value in flatten(summary, ".").items()})

    def finish(self, succeeded: bool) -> None:
        self._writer.close()

    def _add(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, self._epoch)
        self._writer.flush()
