"""The mean absolute difference between the neighbours along one axis of an image."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from srforge.ops.error_sums import ABSOLUTE, MeanError
from srforge.ops.primitive import Reduced, disable_kernel, kernel_for, run, with_gradient

_ERROR = MeanError(ABSOLUTE)


def mean_step(image: Tensor, mask: Tensor | None, axis: int) -> Reduced:
    """For `[B, C, H, W]`. A difference weighs the product of the mask at its two ends."""
    steps = _Steps(axis, kernel_for(_ERROR.kernel, image, image, mask))
    weight = None if mask is None else torch.mul(*steps.ends(mask))
    if steps.sums is None or not (image.requires_grad and torch.is_grad_enabled()):
        return steps.definition(image, image, weight)
    plain = image.detach()
    try:
        result, kept = steps.sums.forward(_ERROR, *steps.ends(plain), weight, False)
    except Exception as error:
        disable_kernel(steps.kernel, image.get_device(), error)
        return steps.definition(image, image, weight)
    return with_gradient(result, kept, steps, steps, image, plain, weight)


class _Steps(NamedTuple):
    """Autograd would fill an image with zeros for each end, and run the kernel for each."""

    axis: int
    sums: ModuleType | None

    @property
    def kernel(self) -> str:
        return _ERROR.kernel

    def ends(self, image: Tensor) -> tuple[Tensor, Tensor]:
        length = image.shape[self.axis] - 1
        return image.narrow(self.axis, 1, length), image.narrow(self.axis, 0, length)

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        return run(_ERROR, *self.ends(x), mask)

    def backward(self, _: object, x: Tensor, y: Tensor, *others: object) -> Tensor:
        assert self.sums is not None
        slopes = self.sums.backward(_ERROR, *self.ends(x), *others)
        gradient = torch.empty_like(x, dtype=torch.float32)
        later, earlier = self.ends(gradient)
        gradient.select(self.axis, 0).zero_()
        later.copy_(slopes)
        earlier.sub_(slopes)
        return gradient
