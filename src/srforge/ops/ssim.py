"""The mean structural similarity over the windows inside an image and its mask."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from srforge.ops.masking import blank, erode, flags_or_weights, masked_mean
from srforge.ops.primitive import Reduced

SIGMA = 1.5


class Similarity(NamedTuple):
    """Mean SSIM per sample, or per channel as `[B · C]`. The extremes are the peaks of `y`.

    The CPU kernel adds, negated, the furthest that a pixel lies from the mean taken out of it;
    then the trough of both, and the negated peak of `x`.

    With `d = x − y`, the usual formula is `L / (L + μd²) · S / (S + σd²)`, where
    `L = 2μxμy + C1` and `S = 2σxy + C2`. This form needs four filtered maps instead of five, and
    is exactly 1 for equal images. `structure_only` leaves out the first factor, as MS-SSIM does.
    """

    window_size: int = 11
    data_range: float = 1.0
    structure_only: bool = False
    per_channel: bool = False

    @property
    def kernel(self) -> str:
        return "ssim"

    def constants(self) -> tuple[float, float]:
        """`C1` and `C2`. Not a property, which torch 2.10 cannot compile on a named tuple."""
        return (0.01 * self.data_range) ** 2, (0.03 * self.data_range) ** 2

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        peaks = blank(y.detach(), mask).amax((1, 2, 3))
        # Moments about each plane's mean: on a large offset, raw ones cancel in float32.
        (x, centre_x), (y, centre_y) = _centred(x, mask), _centred(y, mask)
        taps = _gaussian(self.window_size)
        mean_x, mean_y = _blur(x, taps), _blur(y, taps)
        covariance = _blur(x * y, taps) - mean_x * mean_y
        variance_d = _blur((x - y).square(), taps) - (mean_x - mean_y).square()

        c1, c2 = self.constants()
        structure = 2 * covariance + c2
        similarity = structure / (structure + variance_d)
        if not self.structure_only:
            mean_x, mean_y = mean_x + centre_x, mean_y + centre_y
            luminance = 2 * mean_x * mean_y + c1
            similarity = similarity * luminance / (luminance + (mean_x - mean_y).square())

        if mask is not None:
            mask = erode(flags_or_weights(mask), self.window_size)
        if self.per_channel:
            mask = None if mask is None else mask.expand_as(similarity).flatten(0, 1)[:, None]
            similarity = similarity.flatten(0, 1)[:, None]
        return Reduced(*masked_mean(similarity, mask), peaks)


def _gaussian(size: int) -> tuple[float, ...]:
    bell = [math.exp(-((k - (size - 1) / 2) ** 2) / (2 * SIGMA**2)) for k in range(size)]
    return tuple(value / sum(bell) for value in bell)


gaussian_taps = functools.cache(_gaussian)


def _centred(image: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    usable = image.isfinite() if mask is None else image.isfinite() & mask.bool()
    total = blank(image.detach(), usable).sum((2, 3), keepdim=True)
    centre = total / usable.sum((2, 3), keepdim=True).clamp_min(1)
    return blank(image - centre, mask), centre


def _blur(image: Tensor, taps: tuple[float, ...]) -> Tensor:
    # Sums of slices, since a GPU may run a convolution in the ten-bit precision of TF32.
    for axis in (2, 3):
        length = image.shape[axis] - len(taps) + 1
        blurred = image.narrow(axis, 0, length) * taps[0]
        for offset, tap in enumerate(taps[1:], 1):
            blurred = blurred.add(image.narrow(axis, offset, length), alpha=tap)
        image = blurred
    return image
