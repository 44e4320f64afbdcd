"""Confusion matrices: the four cells of yes and no, and the pairs of several classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from srforge.ops.error_sums import CHARBONNIER
from srforge.ops.masking import blank, sample_sums, valid_count, weigh
from srforge.ops.precision import exact_dtype
from srforge.ops.primitive import CPU, Reduced, disable_kernel, kernel_for

# Cells and errors share a kernel, which tells them apart by these numbers.
HARD_CELLS, SOFT_CELLS = CHARBONNIER + 1, CHARBONNIER + 2

# The slots that follow those of the classes: the label to ignore, any other number, and NaN.
IGNORED, STRAY, UNKNOWN = range(3)
_NO_LABEL = -(2**40)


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


def count_pairs(
    x: Tensor, y: Tensor, mask: Tensor | None, classes: int, ignore: int | None
) -> Tensor:
    """`[B, K + 3, K + 3]` in float64: the weight of each actual slot (row) and predicted slot.

    `x` is `[B, 1, N]` labels or `[B, K, N]` scores, of which the first largest wins. `y` and the
    mask, of booleans or weights, are `[B, N]`.
    """
    ignore, side = _NO_LABEL if ignore is None else ignore, classes + 3
    if x.is_cpu and (kernel := kernel_for("confusion", x, y, mask, any_type=True)):
        try:
            return kernel.count_pairs(x, y, mask, classes, ignore).view(-1, side, side)
        except Exception as error:
            disable_kernel("confusion", CPU, error)
    return pairs_by_definition(x, y, mask, classes, ignore)


def pairs_by_definition(
    x: Tensor, y: Tensor, mask: Tensor | None, classes: int, ignore: int
) -> Tensor:
    """`count_pairs` in plain PyTorch."""
    side = classes + 3
    if x.shape[1] == 1:
        columns = _slots(x[:, 0], classes, ignore)
    else:
        best, winners = (x.detach() if x.is_floating_point() else x.long()).max(1)
        columns = _slots(winners, classes, ignore).masked_fill(best.isnan(), classes + UNKNOWN)
    cells = _slots(y, classes, ignore) * side + columns
    return _histogram(cells, mask, side**2).view(-1, side, side)


def soft_pairs(
    x: Tensor, y: Tensor, mask: Tensor | None, ignore: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The diagonal, the column sums and the row sums of `count_pairs`, for probabilities `x`.

    The first two are `[B, K]`, and leave out the pixels whose label is ignored.
    """
    classes, exact = x.shape[1], exact_dtype(x)
    slots = _slots(y, classes, _NO_LABEL if ignore is None else ignore)
    weights = weigh((slots < classes).to(x.dtype), mask)[:, None]
    actual = slots[:, None] == torch.arange(classes, device=x.device)[:, None]
    x = x * weights
    sums = (x * actual).sum(2).to(exact), x.sum(2).to(exact)
    return *sums, _histogram(slots, mask, classes + 3)


def _slots(labels: Tensor, classes: int, ignore: int) -> Tensor:
    labels = labels.detach()
    if not labels.is_floating_point():
        labels = labels.long()
        slots = labels.where((labels >= 0) & (labels < classes), classes + STRAY)
    else:
        labels = labels.to(exact_dtype(labels))
        listed = labels == labels.round().clamp(0, classes - 1)
        slots = labels.where(listed, classes + STRAY + labels.isnan()).long()
    return slots.masked_fill(labels == ignore, classes + IGNORED)


def _histogram(cells: Tensor, mask: Tensor | None, size: int) -> Tensor:
    """`[B, size]`. Unlike `bincount`, it does not wait for a GPU."""
    # On a GPU, neighbours that add to one address would take turns.
    copies = max(1, min(256, 2**16 // size))
    cells = cells + torch.arange(cells.shape[1], device=cells.device) % copies * size
    sums = cells.new_zeros((len(cells), copies * size), dtype=exact_dtype(cells))
    weights = sums.new_ones(()).expand(cells.shape) if mask is None else mask.to(sums.dtype)
    return sums.scatter_add(1, cells, weights).view(-1, copies, size).sum(1)
