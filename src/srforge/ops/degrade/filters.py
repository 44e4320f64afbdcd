"""Blur kernels, and filtering with a kernel for each image."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from srforge.ops.primitive import CPU, disable_kernel, kernel_for

_LARGEST_DIRECT = 25  # For larger kernels, the FFT is faster than their sums.


def blur_kernels(
    sizes: Tensor, sigmas: Tensor, angles: Tensor, betas: Tensor, plateau: Tensor
) -> Tensor:
    """`exp(-d^β / 2)`, or with `plateau` `1 / (1 + d^β)`, as `[N, K, K]` kernels that sum to 1.

    `d` is the squared distance from the centre in units of `sigmas`, `[N, 2]`, whose first axis
    lies at `angles` from the rows. Each kernel is 0 outside the square of its odd size.
    """
    x, y, inside = _grid(sizes)
    cos, sin, betas = (each[:, None, None] for each in (angles.cos(), angles.sin(), betas))
    along, across = sigmas.T[..., None, None]
    d = (((cos * x + sin * y) / along) ** 2 + ((cos * y - sin * x) / across) ** 2) ** betas
    return _normalised(torch.where(plateau[:, None, None], 1 / (1 + d), (-d / 2).exp()) * inside)


def sinc_kernels(sizes: Tensor, cutoffs: Tensor) -> Tensor:
    """Circular low-pass kernels, `J₁(ωr) / ωr`, with the cut-offs `ω` in radians a pixel."""
    x, y, inside = _grid(sizes)
    phase = cutoffs[:, None, None] * torch.hypot(x, y)
    return _normalised(torch.where(phase > 0, torch.special.bessel_j1(phase) / phase, 0.5) * inside)


def filtered(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve `[N, C, H, W]` with `[N or 1, K, K]`, reflecting it about its outermost pixels.

    The FFT costs the same for any kernel, and neither autocast nor TF32 coarsens it.
    """
    (height, width), side = images.shape[-2:], kernels.shape[-1]
    edges = "reflect" if side // 2 < min(height, width) else "replicate"
    shape = _fast_length(height + side - 1), _fast_length(width + side - 1)
    spectra = torch.fft.rfft2(functional.pad(images, [side // 2] * 4, edges), shape)
    full = torch.fft.irfft2(spectra * torch.fft.rfft2(kernels[:, None], shape), shape)
    return full.narrow(-2, side - 1, height).narrow(-1, side - 1, width)


def filtered_on_cpu(images: Sequence[Tensor], kernels: Tensor) -> list[Tensor]:
    """`filtered`, for `[C, H, W]` images of any sizes and kernels that a half turn leaves alike."""
    plain = all(image.dtype == torch.float32 and not image.requires_grad for image in images)
    small = kernels.shape[-1] <= _LARGEST_DIRECT
    if plain and small and (module := kernel_for("filters", images[0], images[0], None)):
        try:
            return module.filtered(images, kernels.float())
        except Exception as error:
            disable_kernel("filters", CPU, error)
    pairs = zip(images, kernels, strict=True)
    return [filtered(image[None], kernel[None].to(image))[0] for image, kernel in pairs]


def _grid(sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The column and the row from the centre, and where each kernel is not 0."""
    radius = int(sizes.max()) // 2
    x = torch.arange(-radius, radius + 1, dtype=torch.float64)
    return x, x[:, None], torch.maximum(x.abs(), x.abs()[:, None]) <= sizes[:, None, None] // 2


def _normalised(kernels: Tensor) -> Tensor:
    return kernels / kernels.sum((1, 2), keepdim=True)


@functools.cache
def _fast_length(least: int) -> int:
    """The next even length without a prime factor above 5."""
    return next(n for n in itertools.count(least + least % 2, 2) if 30**32 % n == 0)
