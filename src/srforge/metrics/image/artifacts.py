"""A loss on the artifacts of adversarial training, which spares its fine detail."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.errors import BadValueError, check_whole
from srforge.metrics.core.inputs import check_size
from srforge.metrics.core.masks import across_channels
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.traits import AVERAGED
from srforge.metrics.core.units import mixed_types
from srforge.ops.masking import blank, erode_mask, masked_mean, valid_count
from srforge.ops.primitive import as_planes


class LDL(Metric):
    """Locally discriminative learning (Liang et al. 2022): `|x − y|`, weighted where it is uneven.

    With `r` the sum of `|x − y|` over the channels, a pixel weighs the variance of `r` in its
    window, times the fifth root of that in the whole image. The weight passes a gradient, as in the
    authors' code. It is 0 where `x` is nearer to `y` than is `x_ema`, the result of the averaged
    weights, which a trainer with an `ema` supplies. A pixel counts only if its window is valid.
    """

    best_min = True
    _unit_pairs = staticmethod(mixed_types)

    def __init__(self, window_size: int = 7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_whole("LDL", "window_size", window_size, minimum=3)
        if not window_size % 2:
            message = f"The window_size of LDL must be odd, not {window_size}."
            raise BadValueError(message).at(None, "params.window_size")
        self.window_size = window_size

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def calculate_score(
        self, x: Tensor, y: Tensor, y_mask: Tensor | None = None, x_ema: Tensor | None = None
    ) -> Tensor:
        side = self.window_size
        check_size(self.name, x, side // 2 + 1)
        if x_ema is not None and x_ema.shape != x.shape:
            raise BadValueError(
                f"{self.name} needs {AVERAGED} in the shape of x, {list(x.shape)}, but it is "
                f"{list(x_ema.shape)}."
            ).at(self, "io")
        x, y, mask = as_planes(x, y, y_mask)
        mask = None if mask is None else across_channels(mask)
        residual = blank(x - y, mask).abs().sum(1, keepdim=True)
        # Centred first, so that a difference of means of squares keeps its digits.
        centred = residual - masked_mean(residual, mask)[0].view(-1, 1, 1, 1)
        count = valid_count(residual, None if mask is None else mask > 0)
        whole = masked_mean(centred.square(), mask)[0] * (count / (count - 1).clamp_min(1)).to(x)
        padded = F.pad(centred, [side // 2] * 4, mode="reflect")
        local = F.avg_pool2d(padded.square(), side, 1) - F.avg_pool2d(padded, side, 1).square()
        root = whole.clamp_min(torch.finfo(x.dtype).tiny) ** 0.2  # Its slope at 0 is infinite.
        weight = local.clamp_min(0) * (root * side**2 / (side**2 - 1)).view(-1, 1, 1, 1)
        if x_ema is not None:
            theirs = blank(x_ema.detach().reshape(x.shape) - y, mask).abs().sum(1, keepdim=True)
            weight = blank(weight, residual >= theirs) + 0 * theirs  # NaN must show.
        inside = None if mask is None else erode_mask(mask, side)
        return self.reduce(weight * residual / x.shape[1], inside)
