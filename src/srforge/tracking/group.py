"""Several trackers as one, of which none can end a run."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srforge.tracking.tracker import Record, Tracker

log = logging.getLogger(__name__)


class TrackerGroup(Tracker):
    """Passes everything on to each tracker, and turns a failure into one warning.

    A tracker that could not start is left out. One that fails later is tried again each time,
    since a network may come back.
    """

    def __init__(self, trackers: Sequence[Tracker] = ()) -> None:
        self.trackers = list(trackers)
        self._started: list[Tracker] = []
        self._warned: set[int] = set()

    def start(self, run_folder: Path | None, history: Sequence[Record]) -> None:
        self._started = [t for t in self.trackers if self._try(t, "start", run_folder, history)]

    def include(self, started: Tracker) -> None:
        """Add a tracker that has been started already."""
        self._started.append(started)

    def log_epoch(self, record: Record) -> None:
        self._each("log_epoch", record)

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        self._each("log_image", name, image, epoch)

    def set_summary(self, summary: Mapping[str, Any]) -> None:
        self._each("set_summary", summary)

    def finish(self, succeeded: bool) -> None:
        self._each("finish", succeeded)
        self._started = []

    def _each(self, method: str, *arguments: Any) -> None:
        for tracker in self._started:
            self._try(tracker, method, *arguments)

    def _try(self, tracker: Tracker, method: str, *arguments: Any) -> bool:
        try:
            getattr(tracker, method)(*arguments)
        except Exception as error:
            if id(tracker) not in self._warned:
                self._warned.add(id(tracker))
                log.warning(
                    "%s failed in %s (%s: %s). Training goes on; the run folder keeps every value.",
                    *(type(tracker).__name__, method, type(error).__name__, error),
                )
            return False
        return True
