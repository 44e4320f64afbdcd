"""DISTS: a distance of structure and texture that forgives a texture drawn anew."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srforge.errors import require
from srforge.metrics.constant import Constant
from srforge.metrics.image.backbone import Backbone
from srforge.metrics.image.perceptual import NetworkMetric
from srforge.ops.masking import blank
from srforge.ops.precision import divide_or_zero

_TAPS, _CHANNELS = (3, 8, 15, 22, 29), (3, 64, 128, 256, 512, 512)
_EPSILON = 1e-6


class DISTS(NetworkMetric):
    """Deep image structure and texture similarity (Ding et al. 2020), from 0 for equal images.

    For each channel of the image and of five layers of VGG-16, it weighs
    `(μx − μy)² / (μx² + μy² + c)` and `var(x − y) / (σx² + σy² + c)`, with `c` = 1e-6 and the
    factors of the `DISTS-pytorch` package. Images and `weights` are as for `LPIPS`, and are not
    resized. Masked pixels are black in both images, and left out of the means and variances.
    """

    _smallest = 1

    def __init__(self, weights: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        package = require("DISTS_pytorch", "DISTS", "DISTS-pytorch torchvision")
        # As trusted as the code beside it, and in an old format that `weights_only` refuses.
        learnt = torch.load(Path(package.__path__[0], "weights.pt"), "cpu", weights_only=False)
        factors = torch.stack(
            [learnt[name].detach().double().flatten() for name in ("alpha", "beta")]
        )
        self._factors = [Constant(each) for each in (factors / factors.sum()).split(_CHANNELS, 1)]
        self._backbone = Backbone("DISTS", "vgg16", _TAPS, weights, pooling=_L2Pooling())

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Tensor:
        x, y = (blank(image, y_mask).expand(-1, 3, -1, -1) for image in (x, y))
        valid = None if y_mask is None else y_mask.mean(1, keepdim=True)
        with self._exactly(x, y):
            layers = zip([x, *self._backbone(x)], [y, *self._backbone(y)], strict=True)
        distances = (
            (_distances(*pair, valid) * factors.like(x)).sum((1, 2))
            for pair, factors in zip(layers, self._factors, strict=True)
        )
        return torch.stack(list(distances)).sum(0)


def _distances(x: Tensor, y: Tensor, valid: Tensor | None) -> Tensor:
    """`[B, 2, C]`: how far each channel's means, and its deviations from them, lie apart."""
    if valid is not None:
        valid = F.adaptive_avg_pool2d(valid, (x.shape[2], x.shape[3]))
        valid = divide_or_zero(valid, valid.mean((2, 3), keepdim=True))

    def mean(values: Tensor) -> Tensor:
        return (values if valid is None else values * valid).mean((2, 3), keepdim=True)

    mean_x, mean_y = mean(x), mean(y)
    x, y = x - mean_x, y - mean_y
    texture = (mean_x - mean_y).square() / (mean_x.square() + mean_y.square() + _EPSILON)
    structure = mean((x - y).square()) / (mean(x.square()) + mean(y.square()) + _EPSILON)
    return torch.stack([texture, structure], 1).flatten(2)


class _L2Pooling(nn.Module):
    """The root of the mean square under a 3×3 Hann window, which aliases less than a maximum."""

    def __init__(self) -> None:
        super().__init__()
        self._window = Constant([[a * b / 16 for a in (1, 2, 1)] for b in (1, 2, 1)])

    def forward(self, features: Tensor) -> Tensor:
        channels = features.shape[1]
        window = self._window.like(features).expand(channels, 1, 3, 3)
        return (F.conv2d(features.square(), window, None, 2, 1, groups=channels) + 1e-12).sqrt()
