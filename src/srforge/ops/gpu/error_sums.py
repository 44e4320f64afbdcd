"""`ops.error_sums` on a GPU."""

from torch import Tensor

from srforge.ops.error_sums import SIGNED, MeanError, Windows
from srforge.ops.gpu import elementwise
from srforge.ops.gpu.means import empty_means
from srforge.ops.primitive import Reduced


def forward(
    error: MeanError,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    keep: bool,
    windows: Windows | None = None,
) -> tuple[Reduced, Tensor | None]:
    means, counts = empty_means(x, x.shape[0], mask is not None)
    arguments = x, y, mask, means, counts, windows, float(error.peak) or None
    partials = elementwise.sums(error.kind, (error.epsilon,), *arguments)
    return Reduced(means, counts, partials[2]), means if error.peak else None


def backward(
    error: MeanError,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: Tensor | None,
    of_y: bool,
    windows: Windows | None = None,
    lift: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    upstream = error.gradient_of_mean(upstream, kept)
    if of_y:
        x, y, upstream = y, x, -upstream if error.kind == SIGNED else upstream
    arguments = x, y, mask, count, upstream, windows, lift, out
    return elementwise.gradient(error.kind, (error.epsilon,), *arguments)
