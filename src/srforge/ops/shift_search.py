"""Find, for each sample, the window of a target that a cropped prediction matches best."""

from collections.abc import Iterator

import torch
from torch import Tensor

from srforge.ops.error_sums import SIGNED, MeanError
from srforge.ops.precision import working_dtype
from srforge.ops.primitive import as_planes, kernel_for, run


def crop(image: Tensor, border: int) -> Tensor:
    """The image without `border` pixels on each side."""
    return window(image, border, border, border)


def window(image: Tensor, border: int, top: int, left: int) -> Tensor:
    """A view that is `2 · border` pixels smaller than the image."""
    height, width = (side - 2 * border for side in image.shape[-2:])
    return image[..., top : top + height, left : left + width]


def shifts(border: int) -> Iterator[tuple[int, int]]:
    """The top and left of every window, in the order by which shifts are numbered."""
    return (divmod(shift, 2 * border + 1) for shift in range((2 * border + 1) ** 2))


def chosen_windows(image: Tensor, border: int, shift: Tensor) -> Tensor:
    """Each sample's window at its own shift."""
    side = 2 * border + 1
    if image.is_cpu and not image.requires_grad and not torch.compiler.is_compiling():
        pairs = zip(image, shift.tolist(), strict=True)
        return torch.stack([window(sample, border, *divmod(s, side)) for sample, s in pairs])
    if image.dtype == torch.uint16:  # Indexing is not implemented for it.
        return chosen_windows(image.view(torch.int16), border, shift).view(torch.uint16)
    height, width = crop(image, border).shape[-2:]
    if not image.requires_grad:
        every = image.unfold(-2, height, 1).unfold(-2, width, 1)
        return every[
            torch.arange(len(image), device=image.device), ..., shift // side, shift % side, :, :
        ]
    # The gradient of `every` above would hold all the windows at once.
    for axis, length, start in (-2, height, shift // side), (-1, width, shift % side):
        along = torch.arange(length, device=image.device)
        index = start.view(-1, *[1] * (image.ndim - 1)) + (along[:, None] if axis == -2 else along)
        image = image.take_along_dim(index, axis)
    return image


def best_shift(costs: Tensor, counts: Tensor | None) -> Tensor:
    """The shift of the lowest of `[B, shifts]` costs. One with nothing to score cannot win."""
    worst = torch.finfo(costs.dtype).max
    costs = costs.nan_to_num(worst, worst)
    return (costs if counts is None else torch.where(counts > 0, costs, torch.inf)).argmin(1)


@torch.no_grad()
def shift_costs(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, correct: bool
) -> tuple[Tensor, Tensor]:
    """The mean error and the valid weight of every shift, each as `[B, shifts]`.

    With `correct`, each shift's mean difference is first taken from `x`. That is a pass of its
    own, since a variance from one pass cancels when the difference is larger than the error.
    """
    x, y, mask = as_planes(x, y, mask)
    x = crop(x, border)
    kernel = kernel_for("shift_search", x, y, mask)
    means = definition if kernel is None else kernel.means
    offsets = means(MeanError(SIGNED), x, y, mask, border, None)[0] if correct else None
    return means(error, x, y, mask, border, offsets)


def definition(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For a cropped `x`, each shift's mean error of `x − offset − y`, and its valid weight."""
    x = x.to(working_dtype(x, y))
    means, counts = [], []
    for shift, (top, left) in enumerate(shifts(border)):
        moved = None if mask is None else window(mask, border, top, left)
        corrected = x if offsets is None else x - offsets[:, shift, None, None, None]
        mean, count, _ = run(error, corrected, window(y, border, top, left), moved)
        means.append(mean)
        counts.append(torch.full_like(mean, x[0].numel()) if count is None else count)
    return torch.stack(means, 1), torch.stack(counts, 1)
