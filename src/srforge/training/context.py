"""What a hook is given."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from srforge.data import Entry
from srforge.distributed import World
from srforge.metrics import MetricScores
from srforge.models import Model
from srforge.tracking import Record, TrackerGroup
from srforge.training.state.run_state import RunState
from srforge.training.step.epoch_scores import EpochScores


@dataclass(slots=True)
class RunnerContext:
    """The state of one epoch of training or of validation.

    Attributes:
        training: False during validation.
        batches: The length of the loader, if it has one.
        samples: How many samples this process has been given in this epoch.
        entry: The batch; from `on_post_forward` on, with the model's outputs.
        scores: The scores of that batch.
        optimizer: The optimizer that is at work; None during validation.
        cleanup: Closed when the epoch ends, however it ends.
    """

    model: Model
    epoch: int
    training: bool
    batches: int | None
    world: World
    cleanup: ExitStack
    accumulated: EpochScores
    optimizer: Optimizer | None = None
    batch_index: int = 0
    samples: int = 0
    entry: Entry = field(default_factory=Entry)
    scores: MetricScores = field(default_factory=MetricScores)

    @property
    def epoch_scores(self) -> MetricScores:
        """This process's scores so far, or those of all at `on_epoch_end`. This waits for a GPU."""
        return self.accumulated.flush()


@dataclass(slots=True)
class TrainerContext:
    """The state of a run.

    Attributes:
        trainer: The `PyTorchTrainer`.
        epoch: The epoch that has just finished; at `on_training_began`, the first to come.
        epochs: The number of epochs asked for.
        history: A record of each finished epoch, earlier calls included.
        summary: `best_epoch`, `best_losses` and `best_per_metric` so far.
        is_best: Whether the epoch that has just finished is the best so far.
        tracker: The trackers of every `LossLogger`, on the main rank.
        cleanup: Closed when training ends, however it ends.
    """

    trainer: RunState
    model: Model
    optimizer: Optimizer
    epoch: int
    epochs: int
    history: list[Record]
    world: World
    cleanup: ExitStack
    run_folder: Path | None
    summary: Mapping[str, Any]
    is_best: bool = False
    training_scores: MetricScores = field(default_factory=MetricScores)
    validation_scores: MetricScores = field(default_factory=MetricScores)
    tracker: TrackerGroup = field(default_factory=TrackerGroup)
