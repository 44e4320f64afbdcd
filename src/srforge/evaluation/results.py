"""What scoring gives: a result for each method, on the same images."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from srforge.evaluation.capped import Capped
from srforge.metrics import MetricScores
from srforge.metrics.core.metric_entry import MetricEntry

Values = dict[str, float | None]
"""Scores under `metric` and `metric.band`. None stands where nothing was valid to score."""

MODEL, BASELINE, MEAN_FRAME = "model", "bicubic", "bicubic of mean frame"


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
        entries = dict(next(iter(self.results.values())).scores)
        lead = min(entries, key=lambda name: not entries[name].weight)
        return {lead: entries[lead]} | entries

    @property
    def names(self) -> list[str]:
        """The images, in order."""
        return list(next(iter(self.results.values())).images)

    @cached_property
    def summaries(self) -> dict[str, Values]:
        return {method: result.summary for method, result in self.results.items()}

    @cached_property
    def capped(self) -> dict[str, Capped]:
        """The metrics and bands in which some image is at the cap, or infinitely good."""
        found = {}
        for metric, entry in self.metrics.items():
            if entry.aggregate != "macro":  # Pooled errors take an exact match as it is.
                continue
            cap = self.protocol.get("caps", {}).get(metric, -entry.sign * math.inf)
            bands = [f"{metric}.{band}" for band in entry.raw] if entry.bands else []
            for key, columns in ({band: [band] for band in bands} | {metric: bands}).items():
                scores = {
                    method: _by_image(result, columns or [key])
                    for method, result in self.results.items()
                    if metric in result.scores
                }
                capped = Capped(scores, entry.sign, cap)
                if any(map(capped.count, scores)):
                    found[key] = capped
        return found

    def figure(self, metric: str, value: float | None, sign: str = "") -> str:
        """A score with the decimals that its metric declares."""
        if value is None or math.isnan(value):
            return "n/a" if value is None else "nan"
        decimals = self.protocol.get("decimals", {}).get(metric, 4)
        small = decimals > 3 and 0 < abs(value) < 10.0 ** (1 - decimals)
        return f"{value:{sign}.3e}" if small else f"{value:{sign}.{decimals}f}"

    def compared(self, metric: str, method: str, rival: str) -> tuple[float | None, float | None]:
        """The figures that decide between two methods: without exact matches, if any are left."""
        capped = self.capped.get(metric)
        both = capped and {method, rival} <= capped.scores.keys()
        if capped and both and (kept := capped.kept(method, rival)).any():
            return capped.mean(method, kept), capped.mean(rival, kept)
        return self.summaries[method].get(metric), self.summaries[rival].get(metric)

    def defeats(self, metric: str) -> dict[str, int]:
        """For each method, how many others are better."""
        sign = self.metrics[metric].sign

        def loses(method: str, rival: str) -> bool:
            ours, theirs = self.compared(metric, method, rival)
            return _loss(ours, sign) > _loss(theirs, sign)

        return {one: sum(loses(one, other) for other in self.results) for one in self.results}

    def ranking(self) -> list[str]:
        """The methods from best to worst."""
        defeats = self.defeats(next(iter(self.metrics)))
        return sorted(defeats, key=defeats.__getitem__)

    def contenders(self) -> tuple[str, str | None]:
        """The best method that is not the baseline, and the baseline or else the runner-up."""
        method, *others = (name for name in self.ranking() if name != self.baseline)
        return method, self.baseline or next(iter(others), None)

    def ranked_images(self, method: str) -> list[str]:
        """A method's images from best to worst.

        Those with nothing to score are left out, as are maps that are rightly empty: their F1 is
        0 / 0, and says nothing. So are exact matches, unless there is nothing else.
        """
        (lead, entry), result = next(iter(self.metrics.items())), self.results[method]
        parts, telling = result.scores[lead].raw, [True] * len(result.images)
        if isinstance(parts, dict) and parts.keys() >= {"tp", "fp", "fn"}:
            positives = parts["tp"] + parts["fp"] + parts["fn"]
            telling = positives.reshape(len(telling), -1).any(1).tolist()
        scores = {name: values.get(lead) for name, values in result.images.items()}
        if (capped := self.capped.get(lead)) and (kept := capped.kept(method)).any():
            means = np.ma.array(capped.scores[method], mask=~kept).mean(1).tolist()
            scores = dict(zip(scores, means, strict=True))
        names = [name for name in compress(scores, telling) if scores[name] is not None]
        return sorted(names, key=lambda name: _loss(scores[name], entry.sign))


def _loss(value: float | None, sign: int) -> float:
    return math.inf if value is None or math.isnan(value) else sign * value


def _by_image(result: Result, keys: list[str]) -> np.ma.MaskedArray:
    rows = np.array([[values.get(key) for key in keys] for values in result.images.values()])
    return np.ma.array(rows.astype(float), mask=np.equal(rows, np.array(None)))


def _values(scores: MetricScores) -> Values:
    values: Values = {}
    for name, entry in scores:
        if entry.size == 1 and entry.aggregate == "macro" and not entry.bands:
            entry.enforce_checks()  # Taking a mean of one would cost as much as a small image.
            values[name] = float(entry.raw_batch().detach()) if entry.scored_samples() else None
            continue
        values[name] = float(entry.final_value()) if entry.left_out < entry.size else None
        values |= {f"{name}.{band}": float(value) for band, value in entry.band_values().items()}
    return values
