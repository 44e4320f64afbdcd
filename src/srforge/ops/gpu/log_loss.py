"""`ops.log_loss` on a GPU."""

from torch import Tensor

from srforge.ops.gpu import elementwise
from srforge.ops.gpu.means import empty_means
from srforge.ops.log_loss import OF_LOGITS, OF_PROBABILITIES, LogLoss
from srforge.ops.primitive import Reduced


def forward(
    loss: LogLoss, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    means, counts = empty_means(x, x.shape[0], mask is not None)
    partials = elementwise.sums(*_described(loss), x, y, mask, means, counts)
    return Reduced(means, counts, partials[2:]), None


def backward(
    loss: LogLoss,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: None,
    of_y: bool,
) -> Tensor:
    return elementwise.gradient(*_described(loss), x, y, mask, count, upstream)


def _described(loss: LogLoss) -> tuple[int, tuple[float, ...]]:
    return OF_LOGITS if loss.from_logits else OF_PROBABILITIES, tuple(map(float, loss[1:]))
