"""Shot noise, looked up in a table of quantiles: several times faster than `torch.poisson`."""

import functools

import torch
from torch import Tensor

QUANTILES = 1024
_MOST_PHOTONS = 400  # Nine standard deviations above white.


def shot_noise(images: Tensor, quantiles: Tensor) -> Tensor:
    """`Poisson(v·n) / n - v` for each 8-bit value `v` of `[N, C, H, W]` images in [0, 1].

    As in Real-ESRGAN, `n` is the number of levels that an image uses, rounded up to a power of two.
    `quantiles` holds a random whole number below `QUANTILES` for each value.
    """
    levels = (images.detach() * 255).round_().clamp_(0, 255).to(torch.uint8).flatten(1).long()
    used = levels.new_zeros(len(levels), 256).scatter_(1, levels, 1).sum(1, keepdim=True)
    powers = (used - 0.5).log2().ceil().clamp(min=0).long()
    rows = levels.add_(powers * 256)
    places = torch.add(quantiles.flatten(1), rows, alpha=QUANTILES)
    return _table(images.device).index_select(0, places.flatten()).view(images.shape)


@functools.cache
def _table(device: torch.device) -> Tensor:
    """The noise for each power of two, level and quantile, flattened."""
    white = 2.0 ** torch.arange(9, dtype=torch.float64)[:, None, None]
    means = white * torch.arange(256)[:, None] / 255
    counts = torch.arange(_MOST_PHOTONS, dtype=torch.float64)
    below = (torch.xlogy(counts, means) - means - torch.lgamma(counts + 1)).exp().cumsum(-1)
    shares = (torch.arange(QUANTILES, dtype=torch.float64) + 0.5) / QUANTILES
    photons = torch.searchsorted(below, shares.expand(9, 256, -1).contiguous())
    return ((photons - means) / white).flatten().float().to(device)
