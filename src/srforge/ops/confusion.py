"""The four cells of a binary confusion matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from srforge.ops.error_sums import CHARBONNIER
from srforge.ops.masking import blank, sample_sums, valid_count, weigh
from srforge.ops.precision import exact_dtype
from srforge.ops.primitive import Reduced

# Cells and errors share a kernel, which tells them apart by these numbers.
HARD_CELLS, SOFT_CELLS = CHARBONNIER + 1, CHARBONNIER + 2


class Cells(NamedTuple):
    """Per sample, the masked sums `tp, fp, fn, tn`, as `[B, 4]` in float64.

    The prediction is `x ≥ threshold`, or `x` itself if `threshold` is None; the truth is
    `y ≥ 0.5`. A valid NaN makes every cell NaN. The extremes are those of `x`.
    """

    threshold: float | None

    @property
    def kernel(self) -> str:
        return "confusion"

    @property
    def kind(self) -> int:
        return SOFT_CELLS if self.threshold is None else HARD_CELLS

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        x, y = blank(x, mask), blank(y, mask)
        predicted = x if self.threshold is None else x >= self.threshold
        cells = count_cells(predicted, y >= 0.5, x.isnan() | y.isnan(), mask)
        count = None if mask is None else valid_count(x, mask)
        return Reduced(cells, count, torch.stack(x.detach().aminmax()))


def count_cells(predicted: Tensor, actual: Tensor, unknown: Tensor, mask: Tensor | None) -> Tensor:
    """The cells of two maps in [0, 1]. They are NaN for a sample with any `unknown` element."""
    dtype = exact_dtype(predicted)
    predicted, actual = predicted.to(dtype), actual.to(dtype).masked_fill(unknown, torch.nan)
    cells = [p * a for p in (predicted, 1 - predicted) for a in (actual, 1 - actual)]
    return torch.stack([sample_sums(weigh(cell, mask)) for cell in cells], 1)
