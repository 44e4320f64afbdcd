"""What a tracker is, and the records that it receives."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srforge.errors import BadFileError, BadValueError

Record = dict[str, Any]
"""One epoch: `epoch`, `lr`, `seconds`, and flat raw values under `training` and `validation`."""


class Tracker:
    """Receives what a run reports, on the main rank. Override the methods that you need."""

    def start(self, run_folder: Path | None, history: Sequence[Record]) -> None:
        """Training begins, or resumes after the epochs in `history`."""

    def log_epoch(self, record: Record) -> None:
        """An epoch has ended. After a crash, the last one may come a second time."""

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        """A picture, as 8-bit RGB of shape `[H, W, 3]`."""

    def set_summary(self, summary: Mapping[str, Any]) -> None:
        """The bests so far, nested as in `summary.json`."""

    def finish(self, succeeded: bool) -> None:
        """Training has ended, or has been cut short."""


class NullTracker(Tracker):
    """Records nothing."""


def flatten(values: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """Nested values under joined keys, without those that are None.

    >>> flatten({"best_losses": {"raw": {"PSNR": 31.0}}, "best_epoch": None}, ".")
    {'best_losses.raw.PSNR': 31.0}
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{k}": v for k, v in flatten(value, separator).items()}
        elif value is not None:
            flat[key] = value
    return flat


def strict_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON that every parser reads: NaN and infinity become null.

    >>> strict_json({"training": {"L1": math.nan}})
    '{"training": {"L1": null}}'
    """

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(values), indent=indent)


def folder_of(tracker: Tracker, own: Path | None, run_folder: Path | None) -> Path:
    """The folder in which a tracker writes, made if need be: its own, or else the run's."""
    folder = own or run_folder
    if folder is None:
        raise BadValueError(
            f"{type(tracker).__name__} has nowhere to write. Give it a directory, or give the "
            "trainer a PyTorchModelSaver."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def in_the_way(tracker: Tracker, path: Path) -> BadFileError:
    """The refusal of a file that the tracker would replace but did not write."""
    return BadFileError(
        f"{type(tracker).__name__} did not write {path}, and will not replace it. Move it, or "
        "give the tracker another directory."
    )
