"""The plain record of an experiment's parts, which checks and scoring work on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from srforge.config.source import KeyPath
from srforge.dataset.base import transforms_of
from srforge.metrics import Criterion, Metric
from srforge.models import Model
from srforge.transform.lineage import Lineage

TRAINING, VALIDATION = ("dataset", "training"), ("dataset", "validation")


@dataclass(frozen=True)
class Split:
    """The dataset at a path of the config, and what its batches meet after the model."""

    path: KeyPath
    dataset: Any
    postprocessing: list[Any]
    metrics: list[Metric]

    def lineage(self, field: str) -> Lineage:
        """Where a field of the samples comes from."""
        return Lineage.of(field, transforms_of(self.dataset))


@dataclass(frozen=True)
class Parts:
    """What is needed to score a model.

    Attributes:
        network: The part of the model that predicts.
        splits: The datasets that were asked for, by their paths.
        listed_way_back: Builds the config's `prediction_postprocessing`, if it has any.
        own_steps_keep_units: Whether a transform that declares nothing is known to keep them.
    """

    network: Model
    validation_metrics: Criterion
    splits: Mapping[KeyPath, Split]
    listed_way_back: Callable[[], list[Any]] | None
    own_steps_keep_units: bool
