"""Between the sums of a kernel's tasks and the masked means that a primitive returns."""

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu.compiling import kernel
from srforge.ops.error_sums import MOST_DECIBELS
from srforge.ops.primitive import Reduced

SUM, COUNT, PEAK = range(3)


def means_of(partials: np.ndarray, masked: bool, decibels_below: float = 0.0) -> Reduced:
    """Finish `[groups, tasks, (sum, count, peak, ...)]`."""
    means, counts = np.empty(len(partials), np.float32), np.empty(len(partials))
    peak = _finish(partials, means, counts, decibels_below)
    return Reduced(torch.from_numpy(means), torch.from_numpy(counts) if masked else None, (peak,))


def gradient_of_sums(upstream: Tensor, count: Tensor | None, size: int) -> np.ndarray:
    """The gradient of each sum, given that of its mean over `count`, or else `size`, elements."""
    divisor = size if count is None else np.where(count.numpy() > 0, count.numpy(), np.inf)
    return upstream.numpy(force=True).astype(np.float64) / divisor


@kernel
def _finish(partials: np.ndarray, means: np.ndarray, counts: np.ndarray, below: float) -> float:
    peak = 0.0
    for group in range(partials.shape[0]):
        total = count = 0.0
        for task in range(partials.shape[1]):
            total += partials[group, task, SUM]
            count += partials[group, task, COUNT]
            peak = max(peak, partials[group, task, PEAK])
        mean = total / count
        if below:
            mean = np.minimum(-10 * np.log10(mean / (below * below)), MOST_DECIBELS)
        means[group], counts[group] = mean if count > 0 else 0.0, count
    return peak
