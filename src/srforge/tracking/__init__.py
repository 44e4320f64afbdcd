"""Where the values and pictures of a run are sent."""

from srforge.tracking.group import TrackerGroup
from srforge.tracking.local import LocalTracker, read_history
from srforge.tracking.tensorboard import TensorBoardTracker
from srforge.tracking.tracker import NullTracker, Record, Tracker, strict_json
from srforge.tracking.wandb import WandbTracker

__all__ = [
    "LocalTracker",
    "NullTracker",
    "Record",
    "TensorBoardTracker",
    "Tracker",
    "TrackerGroup",
    "WandbTracker",
    "read_history",
    "strict_json",
]
