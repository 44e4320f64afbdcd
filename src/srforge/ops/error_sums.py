"""The masked mean of a per-element error."""

import math
from typing import NamedTuple

from torch import Tensor

from srforge.ops.masking import blank, masked_mean
from srforge.ops.primitive import Reduced

SIGNED, ABSOLUTE, SQUARED, CHARBONNIER = range(4)
MOST_DECIBELS = 120.0


class MeanError(NamedTuple):
    """Per sample, the masked mean of an error of `x − y`; as extremes, the peaks of a float `y`.

    With a `peak`, a squared error is given in decibels below it. For a squared error the CPU
    kernel's extremes are the peak of `y`, 0, the trough of both and the negated peak of `x`.
    """

    kind: int
    epsilon: float = 0.0
    peak: float = 0.0

    @property
    def kernel(self) -> str:
        return "error_sums"

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        """The error of each element."""
        difference = x - y
        if self.kind == SIGNED:
            return difference
        if self.kind == ABSOLUTE:
            return difference.abs()
        if self.kind == SQUARED:
            return difference.square()
        return (difference.square() + self.epsilon**2).sqrt()

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        x, y = blank(x, mask), blank(y, mask)
        mean, count = masked_mean(self.pointwise(x, y), mask)
        if self.peak:
            mean = blank(decibels(mean / self.peak**2), count)
        return Reduced(mean, count, y.detach().amax((1, 2, 3)))

    def gradient_of_mean(self, upstream: Tensor, value: Tensor | None) -> Tensor:
        """The gradient of the mean error, given that of the value, which is needed in decibels."""
        if value is None:
            return upstream
        nepers = math.log(10) / 10
        slope = (value * nepers).exp_().mul_(-1 / (nepers * self.peak**2))
        return slope.masked_fill_(value >= MOST_DECIBELS, 0).mul_(upstream)


class Windows(NamedTuple):
    """Makes a kernel read each sample's `y` and mask from further down and to the right.

    `shift` is `[B]`, each `top · side + left`. `offset`, also `[B]`, is taken from `x`.
    """

    shift: Tensor
    side: int
    offset: Tensor | None = None


def decibels(relative_error: Tensor) -> Tensor:
    """`−10·log10`, at most `MOST_DECIBELS`."""
    return relative_error.clamp_min(10 ** (-MOST_DECIBELS / 10)).log10().mul_(-10.0)
