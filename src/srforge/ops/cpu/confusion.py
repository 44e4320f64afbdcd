"""`ops.confusion` on a CPU."""

import numpy as np
import torch
from torch import Tensor

from srforge.ops.confusion import Cells
from srforge.ops.cpu import elementwise
from srforge.ops.cpu.elementwise import HARD_CELLS, SOFT_CELLS
from srforge.ops.primitive import Reduced


def forward(
    cells: Cells, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    kind = SOFT_CELLS if cells.threshold is None else HARD_CELLS
    partials = elementwise.sums(kind, float(cells.threshold or 0), x, y, mask)
    sums = np.ascontiguousarray(partials[:, :, :4].sum(1).T)
    high, negated_low = partials[:, :, 4:].max((0, 1))
    count = None if mask is None else torch.from_numpy(np.nan_to_num(sums.sum(0), nan=1))
    return Reduced(torch.from_numpy(sums), count, (-negated_low, high)), None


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
    return elementwise.gradient(SOFT_CELLS, 0.0, x, y, mask, np.stack([tp - fn, fp - tn], 1))
