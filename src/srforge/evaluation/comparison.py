"""Paired differences between methods, with bootstrap confidence intervals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from srforge.evaluation.results import Evaluation, Result
from srforge.metrics.core.metric_entry import MetricEntry
from srforge.metrics.core.tally import rule_of

RESAMPLES = 2000
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Difference:
    """`method` less `reference` on one metric, and the images on which each was the better.

    `interval` is the 95% percentile interval over resampled images. It is None for a single image,
    for scores that are not finite, and for a pooled metric whose parts do not add up.

    Images at the metric's cap count among the wins and losses, but not in `value` and `interval`.
    If no others are left, `value` is NaN.

    Where either method has several seeds, `seed_interval` is Welch's 95% interval over the scores
    of their runs, and `interval` covers both: each end lies at the root of the sum of their
    squared distances (Zou and Donner's MOVER).
    """

    method: str
    reference: str
    metric: str
    value: float
    interval: tuple[float, float] | None
    wins: int
    losses: int
    seed_interval: tuple[float, float] | None = None


def differences(evaluation: Evaluation) -> list[Difference]:
    """Each method against the baseline or, without one, against the best.

    With a baseline and several methods, those are also compared with the best of them.
    """
    methods = [name for name in evaluation.ranking() if name != evaluation.baseline]
    pairs = [(method, methods[0]) for method in methods[1:]]
    if evaluation.baseline:
        pairs = [(method, evaluation.baseline) for method in methods] + pairs
    results = evaluation.results
    return [
        difference(evaluation, method, reference, metric)
        for method, reference in pairs
        for metric in evaluation.metrics
        if metric in results[reference].scores and metric in results[method].scores
    ]


def difference(evaluation: Evaluation, method: str, reference: str, metric: str) -> Difference:
    """Any two methods on one metric."""
    ours, theirs = evaluation.results[method], evaluation.results[reference]
    entry = ours.scores[metric]
    pairs = [(values[metric], theirs.images[name][metric]) for name, values in ours.images.items()]
    # Equal scores are a tie even if both are infinite.
    known = [(a, b) for a, b in pairs if a is not None and b is not None]
    gaps = np.array([0 if a == b else a - b for a, b in known])
    wins = sum(entry.loss(a) < entry.loss(b) for a, b in known)
    losses = sum(entry.loss(a) > entry.loss(b) for a, b in known)
    totals = evaluation.compared(metric, method, reference)
    value = math.nan if totals[0] is None or totals[1] is None else totals[0] - totals[1]
    gaps, kept = gaps[:, None], np.ones((len(gaps), 1), bool)
    if capped := evaluation.capped.get(metric):
        kept = capped.kept(method, reference)
        first, second = (np.where(kept, capped.scores[name], 0) for name in (method, reference))
        gaps, kept = (first - second)[kept.any(1)], kept[kept.any(1)]
        value = value if len(gaps) else math.nan
    interval = None
    if len(gaps) > 1 and math.isfinite(value):
        if entry.aggregate == "macro":
            drawn = np.concatenate([_means(c @ gaps, c @ kept) for c in _resamples(len(gaps))])
        else:
            drawn = _pooled_mean(ours, metric) - _pooled_mean(theirs, metric)
        if np.isfinite(drawn).all():
            low, high = np.quantile(drawn, [0.025, 0.975]).tolist()
            interval = low, high
    over_seeds = None
    if (ours.runs or theirs.runs) and math.isfinite(value):
        both = (method, reference), (reference, method)
        margin = _welch_margin([evaluation.by_seed(metric, *pair) for pair in both])
        over_seeds = value - margin, value + margin
        if interval:
            below, above = (math.hypot(end - value, margin) for end in interval)
            interval = value - below, value + above
    return Difference(method, reference, metric, value, interval, wins, losses, over_seeds)


def _welch_margin(sides: Sequence[Sequence[float]]) -> float:
    """Half the 95% interval of a difference of two means. A single value counts as fixed."""
    from scipy.special import stdtrit

    parts = [(np.var(s, ddof=1) / len(s), len(s) - 1) for s in sides if len(s) > 1]
    if not (variance := sum(part for part, _ in parts)):
        return 0
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)


def _means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each resample, the mean over the bands that it has, of the mean over its images."""
    return (sums / counts.clip(1)).sum(1) / (counts > 0).sum(1)


def _resamples(images: int) -> Iterator[np.ndarray]:
    """How often each resample draws each image: the same every time, which pairs the methods."""
    generator, step = np.random.default_rng(0), max(1, _CELLS_AT_ONCE // images)
    for start in range(0, RESAMPLES, step):
        draws = generator.integers(images, size=(min(step, RESAMPLES - start), images))
        yield np.array([np.bincount(row, minlength=images) for row in draws], dtype=np.float64)


def _pooled_mean(result: Result, metric: str) -> np.ndarray:
    return np.mean([_pooled(run.scores[metric]) for run in result.seeds], 0)


def _pooled(entry: MetricEntry) -> np.ndarray:
    """A pooled metric's value on each resample, from the sums of its parts."""
    parts = entry.raw
    additive = isinstance(parts, dict) and all(rule_of(entry.reductions, p) == "sum" for p in parts)
    if entry.bands or entry.finalize is None or not additive:
        return np.array([math.nan])
    values = []
    for counts in map(torch.from_numpy, _resamples(entry.size)):
        sums = [torch.tensordot(counts, part.cpu().double(), 1) for part in parts.values()]
        for row in zip(*sums, strict=True):
            values.append(float(entry.finalize(dict(zip(parts, row, strict=True)))))
    return np.array(values)
