"""Between the sums of a kernel's tasks and the per-sample results that a primitive returns."""

import numpy as np
from torch import Tensor

from srforge.ops.cpu.compiling import subroutine
from srforge.ops.error_sums import MOST_DECIBELS

# A task's results: a sum and its weight, or four cells; and then up to four peaks.
SUM, COUNT, PEAK, RESULTS = 0, 1, 4, 8
Peaks = tuple[float, float, float, float]

NO_MEANS, NO_CELLS, NO_COUNTS = np.empty(0, np.float32), np.empty((0, 4)), np.empty(0)


def gradient_of_sums(upstream: Tensor, count: Tensor | None, size: int) -> np.ndarray:
    """The gradient of each sum, given that of its mean over `count`, or else `size`, elements."""
    divisor = size if count is None else np.where(count.numpy() > 0, count.numpy(), np.inf)
    return upstream.numpy(force=True).astype(np.float64) / divisor


@subroutine
def finish(
    partials: np.ndarray,
    decibels_below: float,
    means: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> Peaks:
    """Write those results of `[groups, tasks, RESULTS]` that have room.

    Return the peaks, the last two negated.
    """
    first = second = third = fourth = 0.0
    for group in range(len(partials)):
        totals = partials[group, 0]
        for task in range(partials.shape[1]):
            for k in range(PEAK if task else 0):
                totals[k] += partials[group, task, k]
            first = max(first, partials[group, task, PEAK])
            second = max(second, partials[group, task, PEAK + 1])
            third = max(third, partials[group, task, PEAK + 2])
            fourth = max(fourth, partials[group, task, PEAK + 3])
        if len(means):
            count = totals[COUNT]
            mean = totals[SUM] / count
            if decibels_below:
                mean = np.minimum(-10 * np.log10(mean / decibels_below**2), MOST_DECIBELS)
            means[group] = mean if count > 0 else 0.0
        else:
            count = 0.0
            for k in range(4):
                cells[group, k] = totals[k]
                count += 1 if np.isnan(totals[k]) else totals[k]  # NaN is not empty.
        if len(counts):
            counts[group] = count
    return first, second, -third, -fourth
