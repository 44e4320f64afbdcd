"""The masked mean of the cross-entropy of a yes/no map."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.ops.confusion import SOFT_CELLS
from srforge.ops.masking import blank, masked_mean
from srforge.ops.primitive import Reduced

# On a GPU it shares a kernel with errors and cells, which tells them apart by these numbers.
OF_PROBABILITIES, OF_LOGITS = SOFT_CELLS + 1, SOFT_CELLS + 2


class LogLoss(NamedTuple):
    """Per sample, the mean of `−(yes·y·log p + no·(1 − y)·log(1 − p))`.

    The extremes are two rows, for `x` and `y`: 0 if all values lie in [0, 1], and else negative.
    The kernels give no gradient of `y`.
    """

    from_logits: bool
    eps: float
    no: float = 1.0
    yes: float = 1.0

    @property
    def kernel(self) -> str:
        return "log_loss"

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        """The loss of each element."""
        if self.from_logits:
            log_yes, log_no = F.logsigmoid(x), F.logsigmoid(-x)
        else:  # Each side is clipped on its own, since 1 − eps is not a float32 number.
            log_yes, log_no = (p.clamp(self.eps, 1 - self.eps).log() for p in (x, 1 - x))
        return torch.lerp(log_no * -self.no, log_yes * -self.yes, y)

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        x, y = blank(x, mask, 0.5), blank(y, mask, 0.5)
        excess = [torch.maximum(t - 1, -t).nan_to_num(0).amax() for t in (x.detach(), y.detach())]
        return Reduced(*masked_mean(self.pointwise(x, y), mask), -torch.stack(excess).clamp_min(0))
