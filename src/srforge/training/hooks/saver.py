"""Checkpoints, model files and the summary."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from srforge.distributed import World
from srforge.errors import BadFileError, check_not_negative, check_whole, is_out_of_memory
from srforge.files.atomic import replacing
from srforge.files.weights import BEST_MODEL, LAST_MODEL, read_weights, save_model
from srforge.tracking import strict_json
from srforge.training.context import TrainerContext
from srforge.training.hooks.hook import Hook
from srforge.training.state.checkpoint import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    is_unfinished,
    storable,
)
from srforge.training.state.run_folder import SUMMARY, RunFolder
from srforge.training.state.run_state import RunState
from srforge.training.state.snapshots import snapshot_path, snapshots

log = logging.getLogger(__name__)

# A process that is killed can save nothing, so training that took longer is saved ahead.
SECONDS_AT_RISK = 60


class PyTorchModelSaver(Hook):
    """Saves the run after every epoch, at a signal and by the clock, and lets it be resumed.

    Replacing `checkpoint_last.pth` is what completes an epoch. The other files follow from it, with
    `summary.json` last, and are made again if a crash came in between.

    Args:
        directory: The run folder.
        description: JSON-able facts to store in the model files.
        checkpoint_minutes: The time between checkpoints within an epoch.
        snapshot_every: The steps between model files that are named after their step.
        snapshots_kept: How many of the latest such files to keep; all unless given.
    """

    def __init__(
        self,
        directory: str | Path | RunFolder,
        description: Mapping[str, Any] | None = None,
        checkpoint_minutes: float = 10.0,
        snapshot_every: int | None = None,
        snapshots_kept: int | None = None,
    ) -> None:
        check_not_negative("PyTorchModelSaver", "checkpoint_minutes", checkpoint_minutes)
        for option, count in ("snapshot_every", snapshot_every), ("snapshots_kept", snapshots_kept):
            if count is not None:
                check_whole("PyTorchModelSaver", option, count, 1)
        self.folder = directory if isinstance(directory, RunFolder) else RunFolder(directory)
        self.description, self.checkpoint_seconds = description, 60 * checkpoint_minutes
        self.snapshot_every, self.snapshots_kept = snapshot_every, snapshots_kept

    def restore(self, trainer: RunState) -> dict[str, Any]:
        """Give the trainer the folder's last checkpoint, if there is one.

        Returns its format, the names of its hooks, and what it holds of an unfinished epoch.
        """
        world = World.current()
        state = world.on_main(self.folder.checkpoint)
        if state is None:
            return {}
        if "history" not in state:
            state["history"] = world.on_main(lambda: self.folder.history(state["epochs_done"]))
        trainer.load_state_dict(state)

        def complete() -> None:
            path, summary = self.folder.path / SUMMARY, state["bests"]["summary"]
            if not path.exists() or path.read_bytes() != _summary_file(trainer, summary):
                self._derive_files(trainer, summary)

        if not is_unfinished(state):
            world.on_main(complete)
        wanted = state.keys() & {"format_version", "progress", "record", "scores"}
        return {key: state[key] for key in wanted} | {"hooks": set(state["hooks"])}

    def save(self, state: Mapping[str, Any]) -> None:
        """Replace the last checkpoint. Every process must call this."""
        World.current().on_main(lambda: self._write(state))

    def snapshot_if_due(self, trainer: RunState) -> None:
        """Every process must call this, after each step."""

        def write() -> None:
            with self._reporting_failure():
                path = snapshot_path(self.folder.path, trainer.steps)
                save_model(path, trainer.kept_weights(), self.description)
                taken = [p for step, p in snapshots(path.parent).items() if step <= trainer.steps]
                for old in taken[: -(self.snapshots_kept or len(taken))]:
                    old.unlink(missing_ok=True)

        if self.snapshot_every and not trainer.steps % self.snapshot_every:
            World.current().on_main(write)

    @contextmanager
    def validating(self, state: dict[str, Any], seconds: float) -> Iterator[None]:
        """Keep the state after `seconds` of training, if the validation in the block fails."""
        unsaved = World.current().is_main
        if unsaved and seconds > min(SECONDS_AT_RISK, self.checkpoint_seconds):
            self._write(state)
            unsaved = False
        # Hooks may change these in place during validation.
        copies = {key: storable(state[key], key, copy=unsaved) for key in ("model", "hooks")}
        try:
            yield
        except BaseException as error:
            if unsaved:
                self._write(state | copies)
            if is_out_of_memory(error):
                error.add_note(
                    "This epoch's training is saved: with more free memory, the same command "
                    "resumes there. Other settings or data need a new run, in another folder."
                )
            raise

    def best_weights(self) -> dict[str, Tensor] | None:
        """Those of the best model, unless someone has removed its file."""
        path = self.folder.path / BEST_MODEL
        return World.current().on_main(lambda: read_weights(path) if path.exists() else None)

    def on_training_began(self, ctx: TrainerContext) -> None:
        if ctx.epoch or ctx.trainer.steps:
            place = self.folder.path, ctx.epoch, ctx.trainer.steps
            log.info("Resuming the run in %s at epoch %d, after step %d.", *place)
        storable(ctx.trainer.state_dict())  # Refused now, it does not cost an epoch.

        @ctx.cleanup.push
        def explain(_: object, error: BaseException | None, __: object) -> None:
            if isinstance(error, KeyboardInterrupt | SystemExit) and ctx.world.is_main:
                log.warning("Interrupted. The same command resumes the run in %s.", ctx.run_folder)

    def on_trainer_epoch_finished(self, ctx: TrainerContext) -> None:
        state = ctx.trainer.state_dict()

        def save() -> None:
            self._write(state)
            self._derive_files(ctx.trainer, ctx.summary)

        ctx.world.on_main(save)
        ctx.tracker.set_summary(ctx.summary)

    def _write(self, state: Mapping[str, Any]) -> None:
        with self._reporting_failure():
            self.folder.save(state)

    def _derive_files(self, trainer: RunState, summary: Mapping[str, Any]) -> None:
        folder = self.folder.path
        with self._reporting_failure():
            save_model(folder / LAST_MODEL, trainer.kept_weights(), self.description)
            if summary["best_epoch"] == trainer.epoch - 1:
                for last, best in ((LAST_CHECKPOINT, BEST_CHECKPOINT), (LAST_MODEL, BEST_MODEL)):
                    with replacing(folder / best) as temporary:
                        shutil.copyfile(folder / last, temporary)
            with replacing(folder / SUMMARY) as temporary:
                temporary.write_bytes(_summary_file(trainer, summary))

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadFileError(
                f"The run could not be saved in {self.folder.path}: {error.strerror}. What was "
                "saved before is intact. Mend that, then run the same command to resume."
            ) from error


def _summary_file(trainer: RunState, summary: Mapping[str, Any]) -> bytes:
    return (strict_json({**summary, "last_epoch": trainer.epoch - 1}, indent=2) + "\n").encode()
