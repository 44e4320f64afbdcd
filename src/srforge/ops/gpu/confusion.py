"""`ops.confusion` on a GPU."""

import torch
from torch import Tensor

from srforge.ops.confusion import Cells
from srforge.ops.gpu import elementwise
from srforge.ops.primitive import Reduced


def forward(
    cells: Cells, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    sums = x.new_empty((x.shape[0], 4), dtype=torch.float64)
    counts = None if mask is None else sums.new_empty(x.shape[0])
    numbers = (float(cells.threshold or 0),)
    partials = elementwise.sums(cells.kind, numbers, x, y, mask, sums, counts)
    return Reduced(sums, counts, partials[4:]), None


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
    return elementwise.gradient(cells.kind, (0.0,), x, y, mask, None, upstream)
