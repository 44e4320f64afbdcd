"""Sending each epoch's values to trackers."""

from collections.abc import Sequence

from srforge.errors import BadTypeError
from srforge.tracking import LocalTracker, Tracker, TrackerGroup
from srforge.training.context import TrainerContext
from srforge.training.hooks.hook import Hook


class LossLogger(Hook):
    """Gives each epoch's record to the trackers, and offers them to other hooks as `ctx.tracker`.

    Args:
        tracker: One tracker or several; a `LocalTracker` unless given.
    """

    def __init__(self, tracker: Tracker | Sequence[Tracker | None] | None = None) -> None:
        given = tracker if isinstance(tracker, Sequence) else [tracker or LocalTracker()]
        self.tracker = TrackerGroup([each for each in given if each is not None])
        for each in self.tracker.trackers:
            if not isinstance(each, Tracker):
                raise BadTypeError(
                    f"{each!r} is not a tracker. Use one from srforge.tracking, or a subclass of "
                    "its Tracker."
                ).at(each, "_target")

    def on_training_began(self, ctx: TrainerContext) -> None:
        if ctx.world.is_main:
            ctx.cleanup.push(lambda failure, *_: self.tracker.finish(failure is None))
            self.tracker.start(ctx.run_folder, ctx.history)
            ctx.tracker.include(self.tracker)

    def on_trainer_epoch_finished(self, ctx: TrainerContext) -> None:
        self.tracker.log_epoch(ctx.history[-1])
