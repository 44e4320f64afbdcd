"""The mean error of a cropped prediction against a window of the target, without copying either."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from srforge.ops.error_sums import SIGNED, MeanError, Windows
from srforge.ops.masking import sample_sums
from srforge.ops.primitive import Reduced, as_planes, disable_kernel, kernel_for, run, with_gradient
from srforge.ops.shift_search import crop, window, windows_at


class WindowError(NamedTuple):
    """Each sample has its own `shift`. With `correct`, the mean difference is taken from `x`."""

    shift: Tensor
    border: int
    correct: bool
    error: MeanError

    @property
    def kernel(self) -> str:
        return self.error.kernel

    def definition(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
        cut = windows_at(self.shift, self.border)
        x, y, mask = crop(x, self.border), cut(y), None if mask is None else cut(mask)
        if self.correct:
            x = x - run(MeanError(SIGNED), x, y, mask).value.view(-1, 1, 1, 1)
        return run(self.error, x, y, mask)

    def views(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
        """The crop of `x`, and the first window of the others."""
        first = (None if image is None else window(image, self.border, 0, 0) for image in (y, mask))
        return crop(x, self.border), *first


def run_in_windows(task: WindowError, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
    """As `primitive.run`. The images are not yet cropped."""
    x, y, mask = as_planes(x, y, mask)
    sums = kernel_for(task.kernel, x, y, mask)
    if sums is None or (y.requires_grad and torch.is_grad_enabled()):
        return task.definition(x, y, mask)
    windows, views = Windows(task.shift, 2 * task.border + 1), task.views(x.detach(), y, mask)
    try:
        if task.correct:
            offset = sums.forward(MeanError(SIGNED), *views, False, windows)[0].value
            windows = windows._replace(offset=offset)
        result, kept = sums.forward(task.error, *views, False, windows)
    except Exception as error:
        disable_kernel(task.kernel, x.get_device(), error)
        return task.definition(x, y, mask)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return result
    return with_gradient(result, kept, _Backward(sums, windows), task, x, y, mask)


class _Backward(NamedTuple):
    """The kernel of `error_sums`, on either device, aimed at the windows."""

    sums: ModuleType
    windows: Windows

    def backward(
        self,
        task: WindowError,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        count: Tensor | None,
        upstream: Tensor,
        kept: Tensor | None,
        of_y: bool,
    ) -> Tensor:
        gradient = torch.zeros_like(x, dtype=torch.float32)
        arguments = task.error, *task.views(x, y, mask), count, upstream, kept, of_y, self.windows
        inner = crop(gradient, task.border)
        self.sums.backward(*arguments, None, inner)
        if task.correct:  # The correction spreads each pixel's slope over all.
            self.sums.backward(*arguments, sample_sums(gradient).neg_(), inner)
        return gradient
