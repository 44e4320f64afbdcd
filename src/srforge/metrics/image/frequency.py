"""Errors between the Fourier spectra of two images."""

from typing import Any

import torch
from torch import Tensor

from srforge.errors import check_not_negative
from srforge.metrics.core.inputs import check_size
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.units import mixed_types
from srforge.ops.masking import per_sample, weigh
from srforge.ops.precision import divide_or_zero


class _SpectrumError(Metric):
    best_min = True
    _unit_pairs = staticmethod(mixed_types)

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return inputs.get("y_mask") is not None

    def _error(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        """`x − y`, with the mask as a window that keeps the power of an error spread evenly."""
        check_size(self.name, x, 1)
        if mask is None:
            return x - y
        gain = per_sample(mask.square()).mean(1).sqrt().view(-1, *[1] * (x.ndim - 1))
        return divide_or_zero(weigh(x - y, mask), gain)


class FFTLoss(_SpectrumError):
    """The mean absolute real and imaginary part of `rfft2(x) − rfft2(y)`, as in SAFMN.

    The transform is not normalised, so the value grows with the side of the image.

    >>> FFTLoss()(x=torch.ones(1, 1, 2, 2), y=torch.zeros(1, 1, 2, 2)).mean_raw()
    {'FFTLoss': tensor(0.5000)}
    """

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Tensor:
        spectrum = torch.view_as_real(torch.fft.rfft2(self._error(x, y, y_mask)))
        return per_sample(spectrum.abs()).mean(1)


class FocalFrequencyLoss(_SpectrumError):
    """The mean of `w · |d|²`, where `d` is the orthonormal `fft2` of `x − y` (Jiang et al. 2021).

    `w = (|d| / max|d|)^alpha` in each channel stresses the frequencies that are furthest off. It
    passes no gradient. With `alpha=0` this is the mean squared error.
    """

    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_not_negative("FocalFrequencyLoss", "alpha", alpha)
        self.alpha = alpha

    def calculate_score(self, x: Tensor, y: Tensor, y_mask: Tensor | None = None) -> Tensor:
        spectrum = torch.fft.fft2(self._error(x, y, y_mask), norm="ortho")
        power = torch.view_as_real(spectrum).square().sum(-1)
        share = divide_or_zero(power, power.amax((-2, -1), keepdim=True)).detach()
        return per_sample(share ** (self.alpha / 2) * power).mean(1)
