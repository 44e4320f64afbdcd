"""The masked mean of a per-element error."""

from typing import NamedTuple

from torch import Tensor

from srforge.ops.masking import blank, sample_sums, valid_count, weigh
from srforge.ops.precision import divide_or_zero
from srforge.ops.primitive import Reduced

SIGNED, ABSOLUTE, SQUARED, CHARBONNIER = range(4)


class MeanError(NamedTuple):
    """Per sample, the masked mean of an error of `x − y`; as extremes, the peaks of a float `y`."""

    kind: int
    epsilon: float = 0.0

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
        count = valid_count(x, mask)
        mean = divide_or_zero(sample_sums(weigh(self.pointwise(x, y), mask)), count)
        return Reduced(mean, None if mask is None else count, y.detach().amax((1, 2, 3)))
