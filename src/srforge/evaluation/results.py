"""What scoring gives: a result for each method, on the same images."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from srforge.evaluation.capped import Capped
from srforge.evaluation.packed import PackedScores
from srforge.metrics import MetricScores
from srforge.metrics.core.metric_entry import MetricEntry
from srforge.metrics.core.traits import Traits

Values = dict[str, float | None]
"""Scores under `metric`, `metric.band` and `metric.class`. None: nothing was there to score."""

Bands = dict[str, Tensor]
"""`[C, H, W]` floats under the name of each band, or under "" if the field is a single image."""

MODEL, BASELINE, MEAN_FRAME = "model", "bicubic", "bicubic of mean frame"


class Result:
    """The scores of one method: `images[name][metric]`, and `summary[metric]` over all of them."""

    def __init__(self) -> None:
        self.images: dict[str, Values] = {}
        self.scores = MetricScores()
        self._added = PackedScores()
        self.runs: dict[str, Result] = {}

    @property
    def seeds(self) -> list["Result"]:
        """The results of which it is the mean: only itself, unless it is a `Seeds`."""
        return list(self.runs.values()) or [self]

    def add(self, name: str, scores: MetricScores) -> None:
        """Append the scores of one image."""
        self.images[name] = _values(scores)
        self.scores.add_scores(scores)
        self._added[name] = scores

    def only(self, names: list[str]) -> "Result":
        """The result of these images alone."""
        part = Result()
        for name in names:
            part.add(name, self._added[name])
        return part

    @property
    def summary(self) -> Values:
        return _values(self.scores)

    @property
    def matrix(self) -> Tensor | None:
        """The pooled confusion matrix, with a row for each actual class, if a metric keeps one."""
        for name, entry in self.scores:
            if "matrix" in entry.pooled_parts():
                each = [run.scores[name].pooled_parts()["matrix"] for run in self.seeds]
                return torch.stack(each).mean(0)
        return None


class Seeds(Result):
    """The mean of `runs` that differ only in their seed. `scores` are those of the first."""

    def __init__(self, runs: Mapping[str, Result]) -> None:
        self.runs = dict(runs)
        first = self.seeds[0]
        self.scores = first.scores
        self.images = {n: _means([run.images[n] for run in self.seeds]) for n in first.images}

    def only(self, names: list[str]) -> Result:
        return Seeds({name: run.only(names) for name, run in self.runs.items()})

    @property
    def summary(self) -> Values:
        return _means([run.summary for run in self.seeds])


class History(NamedTuple):
    """A run's epochs, as `read_history` gives them, and the one whose weights were scored."""

    records: Sequence[Mapping[str, Any]]
    kept_epoch: int | None


class Cost(NamedTuple):
    """A network's size, and what one call takes on the input and device of `conditions`."""

    parameters: int
    flops: int
    seconds: float
    conditions: str


@dataclass(frozen=True)
class View:
    """One sample as pictures: the target, if there is one, and what each method made of it.

    With `classes` they are label maps or probabilities. `valid` has `[H, W]` masks. `inputs` is
    what a model was given, frame by frame, and `lead` what the metric that ranks declares.
    `palette` has the colour of each class, if the labels have their own.
    """

    target: Bands
    predictions: dict[str, Bands]
    valid: Bands = field(default_factory=dict)
    classes: bool = False
    inputs: dict[str, Bands] = field(default_factory=dict)
    lead: Traits = field(default_factory=Traits)
    palette: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class Evaluation:
    """Methods that were scored on the same images.

    `baseline` names the result that the others ought to beat. `view` makes the pictures of an
    image again, so that none need be kept; it gives None if the fields are not pictures.
    `histories` has one for each seed of each method that is a run. With `titled`, the keys of JSON
    and CSV start with the title even if there is no other set.
    """

    protocol: dict[str, Any]
    results: dict[str, Result]
    title: str
    baseline: str | None = None
    view: Callable[[str], View | None] = lambda _: None
    folders: dict[str, str] = field(default_factory=dict)
    """Where each image's target lies, below the place that was named, if its name may not tell."""
    histories: Mapping[str, Sequence[History]] = field(default_factory=dict)
    costs: Mapping[str, Cost] = field(default_factory=dict)
    titled: bool = False

    @property
    def statement(self) -> str:
        """How the methods were scored, for a caption."""
        label = f"Protocol {name}" if (name := self.protocol["name"]) else "Metrics"
        return f"{label}: {self.protocol['description']}"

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
        return {method: _means(each) for method, each in self._seed_summaries.items()}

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
                    method: [_by_image(run, columns or [key]) for run in result.seeds]
                    for method, result in self.results.items()
                    if metric in result.scores
                }
                capped = Capped(scores, entry.sign, cap)
                if any(map(capped.count, scores)):
                    found[key] = capped
        return found

    def compared(self, metric: str, method: str, rival: str) -> tuple[float | None, float | None]:
        """The figures that decide between two methods: without exact matches, if any are left."""
        ours, theirs = self.by_seed(metric, method, rival), self.by_seed(metric, rival, method)
        return _mean(ours), _mean(theirs)

    def by_seed(self, metric: str, method: str, rival: str | None = None) -> Sequence[Any]:
        """The score of each run of a method; with a `rival`, as the two are `compared`."""
        capped = self.capped.get(metric)
        both = capped and {method, rival} <= capped.scores.keys()
        if capped and rival and both and (kept := capped.kept(method, rival)).any():
            return capped.means(method, kept)
        return [summary.get(metric) for summary in self._seed_summaries.get(method, [{}])]

    def spread(
        self, metric: str, method: str, rest: bool = False
    ) -> tuple[float | None, float | None]:
        """A method's score and, of several seeds, their sample standard deviation.

        With `rest`, exact matches are left out if the same images are then left for all methods.
        """
        capped = self.capped.get(metric) if rest else None
        values = (capped and capped.rests(method)) or self.by_seed(metric, method)
        mean = _mean(values)
        known = len(values) > 1 and mean is not None and math.isfinite(mean)
        return mean, float(np.std(values, ddof=1)) if known else None

    @cached_property
    def _seed_summaries(self) -> dict[str, list[Values]]:
        return {method: [run.summary for run in r.seeds] for method, r in self.results.items()}

    def defeats(self, metric: str) -> dict[str, int]:
        """For each method, how many others are better."""
        entry = self.metrics[metric]

        def loses(method: str, rival: str) -> bool:
            ours, theirs = self.compared(metric, method, rival)
            return _loss(ours, entry) > _loss(theirs, entry)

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
        return sorted(names, key=lambda name: _loss(scores[name], entry))


def _loss(value: float | None, entry: MetricEntry) -> float:
    return math.inf if value is None or math.isnan(value) else entry.loss(value)


def _mean(values: Sequence[Any]) -> float | None:
    return None if None in values else sum(values) / len(values)


def _means(each: Sequence[Values]) -> Values:
    return {key: _mean([values.get(key) for values in each]) for key in each[0]}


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
        parts = (entry.class_values() | entry.band_values()).items()
        values |= {f"{name}.{key}": None if value is None else float(value) for key, value in parts}
    return values
