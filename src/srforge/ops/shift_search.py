"""Find, for each sample, the window of a target that a cropped prediction matches best."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from srforge.ops.error_sums import SIGNED, SQUARED, MeanError
from srforge.ops.precision import working_dtype
from srforge.ops.primitive import as_planes, disable_kernel, kernel_for, run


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


def windows_at(shift: Tensor, border: int) -> Callable[[Tensor], Tensor]:
    """A function that cuts from each sample of an image the window of its own shift."""
    side = 2 * border + 1
    on_host = shift.is_cpu and not torch.compiler.is_compiling()
    samples, tops, lefts = (
        torch.arange(len(shift), device=shift.device),
        shift // side,
        shift % side,
    )

    def cut(image: Tensor) -> Tensor:
        if on_host and not image.requires_grad:
            windows = torch.empty_like(crop(image, border))
            for sample, corner in enumerate(zip(tops.tolist(), lefts.tolist(), strict=True)):
                windows[sample] = window(image[sample], border, *corner)
            return windows
        if image.dtype == torch.uint16:  # Indexing is not implemented for it.
            return cut(image.view(torch.int16)).view(torch.uint16)
        height, width = (length - 2 * border for length in image.shape[-2:])
        if not image.requires_grad:
            return image.unfold(-2, height, 1).unfold(-2, width, 1)[samples, ..., tops, lefts, :, :]
        # The gradient of that unfolded view would hold all the windows at once.
        by_sample = (-1, *[1] * (image.ndim - 1))
        rows, columns = (torch.arange(length, device=image.device) for length in (height, width))
        image = image.take_along_dim(tops.view(by_sample) + rows[:, None], -2)
        return image.take_along_dim(lefts.view(by_sample) + columns, -1)

    return cut


def best_shift(costs: Tensor, counts: Tensor | None) -> Tensor:
    """The shift of the lowest of `[B, shifts]` costs. One with nothing to score cannot win."""
    worst = torch.finfo(costs.dtype).max
    costs = costs.nan_to_num(worst, worst)
    return (costs if counts is None else costs.masked_fill_(counts == 0, torch.inf)).argmin(1)


@torch.no_grad()
def shift_costs(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, correct: bool
) -> tuple[Tensor, Tensor]:
    """The mean error and the valid weight of every shift, each as `[B, shifts]`.

    With `correct`, each shift's mean difference is first taken from `x`.
    """
    x, y, mask = as_planes(x, y, mask)
    x = crop(x, border)

    def means(error: MeanError, offsets: Tensor | None) -> tuple[Tensor, ...]:
        if (kernel := kernel_for("shift_search", x, y, mask)) is not None:
            try:
                return kernel.means(error, x, y, mask, border, offsets)
            except Exception as failure:
                disable_kernel("shift_search", x.get_device(), failure)
        return definition(error, x, y, mask, border, offsets)

    offsets = None
    if correct and error.kind == SQUARED:
        # A variance needs one pass, about a value near enough to its mean that nothing cancels.
        valid = None if mask is None else crop(mask, border)
        centre = run(MeanError(SIGNED), x, crop(y, border), valid).value
        offsets = centre.nan_to_num(0, 0, 0)[:, None]
        errors, differences, counts = means(error, offsets)
        return errors.addcmul(differences, differences, value=-1), counts
    if correct:
        offsets = means(MeanError(SIGNED), None)[0]
    errors, _, counts = means(error, offsets)
    return errors, counts


def definition(
    error: MeanError, x: Tensor, y: Tensor, mask: Tensor | None, border: int, offsets: Tensor | None
) -> tuple[Tensor, ...]:
    """For a cropped `x`, each shift's mean error, mean difference and valid weight.

    The difference is `x − offset − y`, with `[B, shifts]` or `[B, 1]` offsets. A kernel need give
    its mean only beside a squared error.
    """
    x = x.to(working_dtype(x, y))
    offsets = None if offsets is None else offsets.expand(-1, (2 * border + 1) ** 2)
    results = []
    for shift, (top, left) in enumerate(shifts(border)):
        moved = (
            window(y, border, top, left),
            None if mask is None else window(mask, border, top, left),
        )
        corrected = x if offsets is None else x - offsets[:, shift, None, None, None]
        mean, count, _ = run(error, corrected, *moved)
        count = torch.full_like(mean, x[0].numel()) if count is None else count
        results.append((mean, run(MeanError(SIGNED), corrected, *moved).value, count))
    return tuple(torch.stack(each, 1) for each in zip(*results, strict=True))
