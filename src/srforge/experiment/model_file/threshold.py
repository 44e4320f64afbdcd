"""The threshold of a yes/no map, in a model file and in the metrics."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from srforge.metrics import Criterion, Metric, metrics_in, terms_in, traits_of
from srforge.metrics.classification.confusion import ConfusionMetric

CHOSEN = "chosen_threshold"


def cutting(criterion: Criterion) -> Iterator[Metric]:
    """The metrics that cut a map into yes and no, those with a weight first."""
    terms = sorted(terms_in(criterion), key=lambda term: not term[1])
    return (metric for metric, _ in terms if traits_of(metric).threshold is not None)


def threshold_in(description: Mapping[str, Any]) -> Any:
    """A model file's threshold, as its validation metrics take one."""
    return description.get(CHOSEN, description.get("threshold"))


def with_threshold[C: Criterion](
    criterion: C, moves: Callable[[Metric], bool], value: float, of_logits: bool
) -> C:
    """A copy in which the metrics that `moves` accepts cut at this value.

    With `of_logits` it is the probability of the logits that they read, and else what they read.
    """
    criterion = copy.deepcopy(criterion)
    for metric in metrics_in(criterion):
        if traits_of(metric).threshold is not None and moves(metric):
            for part in metric.modules():
                if isinstance(part, ConfusionMetric):
                    cut = torch.tensor(value, dtype=torch.float64)
                    if part.from_logits != of_logits:
                        cut = cut.logit() if of_logits else cut.sigmoid()
                    part.threshold = cut.item()
    return criterion
