"""Paired differences between methods, with bootstrap confidence intervals."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from srforge.evaluation.results import Evaluation, Result
from srforge.metrics.metric_entry import MetricEntry
from srforge.metrics.tally import rule_of

RESAMPLES = 2000
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Difference:
    """`method` less `reference` on one metric, and the images on which each was the better.

    `interval` is the 95% percentile interval over resampled images. It is None for a single image,
    for scores that are not finite, and for a pooled metric whose parts do not add up.
    """

    method: str
    reference: str
    metric: str
    value: float
    interval: tuple[float, float] | None
    wins: int
    losses: int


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
        _difference(results, method, reference, metric)
        for method, reference in pairs
        for metric in evaluation.metrics
        if metric in results[reference].scores
    ]


def _difference(results: dict[str, Result], method: str, reference: str, metric: str) -> Difference:
    ours, theirs = results[method], results[reference]
    entry = ours.scores[metric]
    pairs = [(values[metric], theirs.images[name][metric]) for name, values in ours.images.items()]
    # Equal scores are a tie even if both are infinite.
    gaps = np.array([0 if a == b else a - b for a, b in pairs if a is not None and b is not None])
    totals = ours.summary[metric], theirs.summary[metric]
    value = math.nan if totals[0] is None or totals[1] is None else totals[0] - totals[1]
    interval = None
    if len(gaps) > 1 and math.isfinite(value):
        if entry.aggregate == "macro":
            drawn = np.concatenate([counts @ gaps for counts in _resamples(len(gaps))]) / len(gaps)
        else:
            drawn = _pooled(entry) - _pooled(theirs.scores[metric])
        if np.isfinite(drawn).all():
            low, high = np.quantile(drawn, [0.025, 0.975]).tolist()
            interval = low, high
    wins, losses = int((entry.sign * gaps < 0).sum()), int((entry.sign * gaps > 0).sum())
    return Difference(method, reference, metric, value, interval, wins, losses)


def _resamples(images: int) -> Iterator[np.ndarray]:
    """How often each resample draws each image: the same every time, which pairs the methods."""
    generator, step = np.random.default_rng(0), max(1, _CELLS_AT_ONCE // images)
    for start in range(0, RESAMPLES, step):
        draws = generator.integers(images, size=(min(step, RESAMPLES - start), images))
        yield np.array([np.bincount(row, minlength=images) for row in draws], dtype=np.float64)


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
