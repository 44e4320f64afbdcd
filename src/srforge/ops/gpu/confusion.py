"""`ops.confusion` on a GPU."""

from torch import Tensor

from srforge.ops.confusion import Cells
from srforge.ops.gpu import elementwise
from srforge.ops.gpu.elementwise import HARD_CELLS, SOFT_CELLS
from srforge.ops.primitive import Reduced


def forward(
    cells: Cells, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    kind = SOFT_CELLS if cells.threshold is None else HARD_CELLS
    partials = elementwise.sums(kind, float(cells.threshold or 0), x, y, mask)
    sums = partials[:4].sum(2)
    return Reduced(sums, None if mask is None else sums.sum(0).nan_to_num(1), partials[4:]), None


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
    return elementwise.gradient(SOFT_CELLS, 0.0, x, y, mask, None, upstream)
