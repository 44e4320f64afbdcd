"""What scoring gives: a result for each method, on the same images."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from torch import Tensor

from srforge.metrics import Criterion, Metric, MetricScores
from srforge.metrics.metric_entry import MetricEntry
from srforge.metrics.protocols import ScoringProtocol

Values = dict[str, float | None]
"""Scores under `metric` and `metric.band`. None stands where nothing was valid to score."""

MODEL, BASELINE, MEAN_FRAME = "model", "bicubic", "bicubic of mean frame"

_TELLING_OPTIONS = ("luma", "crop_border", "data_range", "scale")


class Result:
    """The scores of one method: `images[name][metric]`, and `summary[metric]` over all of them."""

    def __init__(self) -> None:
        self.images: dict[str, Values] = {}
        self.scores = MetricScores()

    def add(self, name: str, scores: MetricScores) -> None:
        """Append the scores of one image."""
        self.images[name] = _values(scores)
        self.scores.add_scores(scores)

    @property
    def summary(self) -> Values:
        return _values(self.scores)


@dataclass(frozen=True)
class View:
    """One sample as pictures, `[C, H, W]` floats: the target, and what each method made of it.

    With `classes` they are label maps or probabilities. `inputs` is what a model was given.
    """

    target: Tensor
    predictions: dict[str, Tensor]
    valid: Tensor | None = None
    classes: bool = False
    inputs: dict[str, Tensor] = field(default_factory=dict)
    band: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """Methods that were scored on the same images.

    `baseline` names the result that the others ought to beat. `view` makes the pictures of an
    image again, so that none need be kept; it gives None if the fields are not pictures.
    """

    protocol: dict[str, Any]
    results: dict[str, Result]
    title: str
    baseline: str | None = None
    view: Callable[[str], View | None] = lambda _: None

    @property
    def metrics(self) -> dict[str, MetricEntry]:
        """Each metric, starting with the one that ranks methods and images."""
        entries = next(iter(self.results.values())).scores
        return dict(sorted(entries, key=lambda item: not item[1].weight))

    @property
    def names(self) -> list[str]:
        """The images, in order."""
        return list(next(iter(self.results.values())).images)

    def ranking(self) -> list[str]:
        """The methods from best to worst."""
        return self._best_first({name: result.summary for name, result in self.results.items()})

    def contenders(self) -> tuple[str, str | None]:
        """The best method that is not the baseline, and the baseline or else the runner-up."""
        method, *others = (name for name in self.ranking() if name != self.baseline)
        return method, self.baseline or next(iter(others), None)

    def ranked_images(self, method: str) -> list[str]:
        """A method's images from best to worst.

        Those with nothing to score are left out, as are maps that are rightly empty: their F1 is
        0 / 0, and says nothing.
        """
        lead, result = next(iter(self.metrics)), self.results[method]
        parts, telling = result.scores[lead].raw, [True] * len(result.images)
        if isinstance(parts, dict) and parts.keys() >= {"tp", "fp", "fn"}:
            positives = parts["tp"] + parts["fp"] + parts["fn"]
            telling = positives.reshape(len(telling), -1).any(1).tolist()
        images = compress(result.images.items(), telling)
        return self._best_first({name: v for name, v in images if v.get(lead) is not None})

    def _best_first(self, scored: Mapping[str, Values]) -> list[str]:
        lead, entry = next(iter(self.metrics.items()))

        def loss(name: str) -> float:
            value = scored[name].get(lead)
            return math.inf if value is None or math.isnan(value) else entry.sign * value

        return sorted(scored, key=loss)


def described(criterion: Criterion, remark: str = "") -> dict[str, Any]:
    """A protocol's own account of itself, or the like for a list of metrics."""
    if isinstance(criterion, ScoringProtocol):
        return criterion.describe()
    names = list(dict.fromkeys(metric.name for metric in criterion.metrics()))
    stated = dict.fromkeys(map(_with_settings, criterion.metrics()))
    return {"name": None, "metrics": names, "description": f"{', '.join(stated)}{remark}."}


def _with_settings(metric: Metric) -> str:
    """Its name, and the options by which two people's figures for it most often differ."""
    options = {key: getattr(metric, key, None) for key in _TELLING_OPTIONS}
    given = [f"{key} {v}" for key, v in options.items() if v and isinstance(v, str | int | float)]
    return f"{metric.name} ({', '.join(given)})" if given else metric.name


def _values(scores: MetricScores) -> Values:
    values: Values = {}
    for name, entry in scores:
        values[name] = float(entry.final_value()) if entry.left_out < entry.size else None
        values |= {f"{name}.{band}": float(value) for band, value in entry.band_values().items()}
    return values
