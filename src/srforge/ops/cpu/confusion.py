"""`ops.confusion` on a CPU."""

import numpy as np
import torch
from torch import Tensor

from srforge.ops.confusion import Cells
from srforge.ops.cpu import elementwise
from srforge.ops.cpu.compiling import kernel
from srforge.ops.primitive import Reduced


def forward(
    cells: Cells, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    partials = elementwise.sums(cells.kind, float(cells.threshold or 0), x, y, mask)
    sums, counts = np.zeros((4, len(partials))), np.zeros(len(partials))
    extremes = _finish(partials, sums, counts)
    count = None if mask is None else torch.from_numpy(counts)
    return Reduced(torch.from_numpy(sums), count, extremes), None


@kernel
def _finish(partials: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    low = high = 0.0
    for sample, tasks in enumerate(partials):
        for task in tasks:
            for cell in range(4):
                sums[cell, sample] += task[cell]
                counts[sample] += 1 if np.isnan(task[cell]) else task[cell]  # NaN is not empty.
            low, high = min(low, -task[5]), max(high, task[4])
    return low, high


def backward(
    cells: Cells,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: None,
    of_y: bool,
) -> Tensor | None:
    if of_y or cells.threshold is not None:
        return None
    tp, fp, fn, tn = upstream.numpy(force=True)
    return elementwise.gradient(cells.kind, 0.0, x, y, mask, np.stack([tp - fn, fp - tn], 1))
