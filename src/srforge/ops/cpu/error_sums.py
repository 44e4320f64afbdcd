"""`ops.error_sums` on a CPU."""

import numpy as np
from torch import Tensor

from srforge.ops.cpu import elementwise
from srforge.ops.cpu.means import gradient_of_sums, means_of
from srforge.ops.error_sums import SIGNED, MeanError
from srforge.ops.primitive import Reduced


def forward(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    partials = elementwise.sums(error.kind, error.epsilon, x, y, mask)
    return means_of(partials, mask is not None), None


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
    slope = gradient_of_sums(upstream, count, x.numel() // len(x))
    if of_y:
        x, y, slope = y, x, -slope if error.kind == SIGNED else slope
    return elementwise.gradient(error.kind, error.epsilon, x, y, mask, np.stack([slope, slope], 1))
