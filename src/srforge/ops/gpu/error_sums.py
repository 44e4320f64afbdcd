"""`ops.error_sums` on a GPU."""

from torch import Tensor

from srforge.ops.error_sums import SIGNED, MeanError
from srforge.ops.gpu import elementwise
from srforge.ops.gpu.means import empty_means
from srforge.ops.primitive import Reduced


def forward(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    means, counts = empty_means(x, x.shape[0], mask is not None)
    peaks = elementwise.sums(error.kind, error.epsilon, x, y, mask, means, counts)
    return Reduced(means, counts, peaks), None


def backward(
    error: MeanError,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: None,
    of_y: bool,
) -> Tensor:
    if of_y:
        x, y, upstream = y, x, -upstream if error.kind == SIGNED else upstream
    return elementwise.gradient(error.kind, error.epsilon, x, y, mask, count, upstream)
