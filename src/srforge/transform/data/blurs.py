"""Blurs of random shapes, ringing and sharpening. Edges are reflected."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from srforge.data.entry import upload
from srforge.ops.degrade.filters import blur_kernels, filtered, filtered_on_cpu, sinc_kernels
from srforge.transform.data.degradations import Degradation, Range, between, picked

# Real-ESRGAN's shares.
_KINDS = {
    "isotropic": 0.45,
    "anisotropic": 0.25,
    "generalized_isotropic": 0.12,
    "generalized_anisotropic": 0.03,
    "plateau_isotropic": 0.12,
    "plateau_anisotropic": 0.03,
}


class _Filter(Degradation):
    """Convolves each image with a kernel of its own, whose odd side is drawn from `size`."""

    def _set_size(self, size: int | Sequence[int]) -> None:
        self.size = size
        low, high = self._sides = self._range("size", 1, 201)
        self._require(low % 2 == high % 2 == 1, "size", "odd, or a range between odd numbers")
        self.reach, self.random = int(high) // 2, True

    def _draw_sizes(self, count: int) -> Tensor:
        low, high = self._sides
        return between((0, (high - low) / 2 + 1), self._uniform(count)).long() * 2 + int(low)

    def kernels(self, count: int) -> Tensor:
        """Draw `[count, K, K]` kernels."""
        raise NotImplementedError

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        kernels = self.kernels(len(images))
        if images.is_cpu:
            return torch.stack(filtered_on_cpu(images.unbind(), kernels))
        return filtered(images, upload(kernels.to(images.dtype), images.device))

    def on_each(self, images: Sequence[Tensor]) -> list[Tensor]:
        if images[0].is_cpu and self.probability == 1:
            return filtered_on_cpu(images, self.kernels(len(images)))
        return super().on_each(images)


class RandomBlur(_Filter):
    """Blur with one of Real-ESRGAN's kernels, which `kinds` maps to their weights.

    With `d` the squared distance in units of `sigma`, a Gaussian is `exp(-d / 2)`, a generalised
    one `exp(-d^β / 2)` and a plateau `1 / (1 + d^β)`. Half of all `β` lie on each side of 1.
    An anisotropic kernel has two sigmas, and any angle.
    """

    def __init__(
        self,
        sigma: Range = (0.2, 3.0),
        kinds: Mapping[str, float] | None = None,
        size: int | Sequence[int] = (7, 21),
        generalized_beta: Range = (0.5, 4.0),
        plateau_beta: Range = (1.0, 2.0),
        probability: float = 1.0,
    ) -> None:
        self.sigma, self.kinds = sigma, dict(_KINDS if kinds is None else kinds)
        self.generalized_beta, self.plateau_beta = generalized_beta, plateau_beta
        self._set_strength("sigma", probability, 0.01, 100)
        self._set_size(size)
        self._require(self.kinds.keys() <= _KINDS.keys(), "kinds", f"some of {', '.join(_KINDS)}")
        self._weights = [self.kinds.get(kind, 0) for kind in _KINDS]
        self._require_weights("kinds", self._weights, len(_KINDS))
        betas = [(1, 1), *(self._range(o, 0.1, 20) for o in ("generalized_beta", "plateau_beta"))]
        self._betas = torch.tensor([[a, min(max(a, 1), b), b] for a, b in betas]).double()

    def kernels(self, count: int) -> Tensor:
        kind, first, second, angle, beta = self._uniform(5, count)
        kind = picked(self._weights, kind)
        shares = torch.stack([first, torch.where(kind % 2 == 1, second, first)], 1)
        low, middle, high = self._betas[kind // 2].T
        betas = torch.lerp(middle, torch.where(beta < 0.5, low, high), 2 * beta % 1)
        sigmas = between((self._low, self._high), shares)
        return blur_kernels(self._draw_sizes(count), sigmas, angle * math.pi, betas, kind >= 4)


class SincFilter(_Filter):
    """Cut off the frequencies above `cutoff` radians a pixel, which makes edges ring.

    Kernels of 13 pixels or more draw from `wide_cutoff`, if it is given.
    """

    def __init__(
        self,
        cutoff: Range = (math.pi / 3, math.pi),
        size: int | Sequence[int] = (7, 21),
        wide_cutoff: Range | None = None,
        probability: float = 1.0,
    ) -> None:
        self.cutoff, self.wide_cutoff = cutoff, cutoff if wide_cutoff is None else wide_cutoff
        self._set_strength("cutoff", probability, 0, 3.15)
        self._set_size(size)
        self._wide = self._range("wide_cutoff", 0, 3.15)

    def kernels(self, count: int) -> Tensor:
        sizes, shares = self._draw_sizes(count), self._uniform(count)
        narrow, wide = between((self._low, self._high), shares), between(self._wide, shares)
        return sinc_kernels(sizes, torch.where(sizes < 13, narrow, wide))


class Sharpen(Degradation):
    """Real-ESRGAN's unsharp mask, for images in [0, 1].

    It adds `amount` times the detail that a blur by `sigma` pixels removes, in the regions where
    that detail exceeds `threshold`.
    """

    role = "augment"

    def __init__(self, amount: Range = 0.5, sigma: float = 8.0, threshold: float = 10 / 255):
        self.amount, self.sigma, self.threshold = amount, sigma, threshold
        self._set_strength("amount", 1, 0, math.inf)
        self._require(0 < sigma <= 100, "sigma", "above 0, up to 100")
        radius = math.ceil(3 * sigma) + 1
        offsets = torch.arange(-radius, radius + 1, dtype=torch.float64)
        self._taps, self.reach = (-0.5 * (offsets / sigma) ** 2).softmax(0), 2 * radius

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        if images.is_cpu and len(images) > 1:  # One by one, they stay in the cache.
            return torch.cat(list(map(self._degrade, images.split(1), draws.split(1))))
        self._require_unit_range(images)
        kernel = upload(self._taps.outer(self._taps)[None].to(images.dtype), images.device)
        detail = images - filtered(images, kernel)
        regions = filtered((detail.abs() > self.threshold).to(images.dtype), kernel)
        sharp = torch.addcmul(images, detail, self._strengths(draws, images)).clamp(0, 1)
        return torch.lerp(images, sharp, regions.clamp_(0, 1))
