"""Weights & Biases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srforge.errors import one_of, require
from srforge.files.overwrite import is_foreign, writing_result
from srforge.tracking.tracker import Record, Tracker, flatten, folder_of, in_the_way


class WandbTracker(Tracker):
    """Sends values, pictures and the summary to Weights & Biases.

    A resumed run continues the same W&B run, whose id is kept in the file `wandb_id`.

    Args:
        project, name, entity, group, tags, config: As in `wandb.init`.
        mode: `online`, `offline` or `disabled`; W&B's own setting unless given.
        directory: Where W&B keeps its files; the run folder unless given.
    """

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] | None = None,
        config: dict[str, Any] | None = None,
        mode: str | None = None,
        directory: str | Path | None = None,
    ) -> None:
        one_of("WandbTracker", "mode", mode, [None, "online", "offline", "disabled"])
        self._wandb = require("wandb", "WandbTracker")
        self.project, self.name, self.entity, self.group = project, name, entity, group
        self.tags, self.config, self.mode = tags, config, mode
        self.directory = None if directory is None else Path(directory)

    def start(self, run_folder: Path | None, history: Sequence[Record]) -> None:
        folder = folder_of(self, self.directory, run_folder)
        id_file = folder / "wandb_id"
        continues = bool(history) and id_file.exists()
        if not continues and is_foreign(id_file):
            raise in_the_way(self, id_file)
        self._run = self._wandb.init(
            project=self.project,
            name=self.name or folder.resolve().name,
            entity=self.entity,
            group=self.group,
            tags=self.tags,
            config=self.config,
            mode=self.mode,
            dir=folder,
            id=id_file.read_text().strip() if continues else None,
            resume="allow" if continues else None,
        )
        # W&B drops a step that goes backwards, as after a crash; an axis of our own does not.
        self._run.define_metric("*", step_metric="epoch")
        if not continues and not self._run.disabled:
            with writing_result(id_file, overwrite=False) as temporary:
                temporary.write_text(self._run.id)
        # Online, W&B says whether it knew the run. Offline calls are joined by wandb sync.
        if not (continues if self._run.offline else self._run.resumed):
            for record in history:
                self.log_epoch(record)

    def log_epoch(self, record: Record) -> None:
        self._run.log(flatten(record, "/"))

    def log_image(self, name: str, image: np.ndarray, epoch: int) -> None:
        self._run.log({f"images/{name}": self._wandb.Image(image), "epoch": epoch})

    def set_summary(self, summary: Mapping[str, Any]) -> None:
        values, shown = flatten(summary, "."), self._run.summary
        # After a change of criterion, the kept epoch may lack metrics that an earlier one had.
        for key in set(shown.keys()) - values.keys():
            if key.startswith("best_losses."):
                del shown[key]
        shown.update(values)

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
