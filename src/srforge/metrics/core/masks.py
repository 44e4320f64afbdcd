"""Fit a user's mask to the tensor or the score map that it applies to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srforge.errors import BadTypeError, BadValueError
from srforge.metrics.core.checks import Check, check_range
from srforge.ops.masking import flags_or_weights, sample_sums, valid_count, weigh
from srforge.ops.precision import exact_dtype, working_dtype


def fit_mask(mask: Tensor, shape: Sequence[int], owner: str, grid_axes: int = 2) -> Tensor:
    """A view of `mask` with the axes of `shape`. Only channel axes may be 1 or missing.

    `grid_axes` is how many of the last axes are the image's own, and so must be equal.
    """
    if not isinstance(mask, Tensor):
        raise BadTypeError(f"The mask of {owner} must be a tensor, not a {type(mask).__name__}.")
    fitted = mask
    if mask.ndim == len(shape) + 1 and mask.shape[1] == 1:
        fitted = mask[:, 0]
    while 0 < fitted.ndim < len(shape):
        fitted = fitted[:, None]
    if not fits(fitted.shape, shape, grid_axes):
        accepted = [[shape[0], 1, *shape[2:]], [shape[0], *shape[2:]]] if len(shape) > 3 else []
        choices = " or ".join(dict.fromkeys(map(str, [*accepted, list(shape)])))
        raise BadValueError(
            f"{owner} cannot apply a mask of shape {list(mask.shape)} to data of shape "
            f"{list(shape)}. The mask must be {choices}."
        )
    return fitted


def fits(mask: Sequence[int], shape: Sequence[int], grid_axes: int = 2) -> bool:
    """Whether a mask of the first shape applies to the second as it is."""
    if len(mask) != len(shape) or mask[0] != shape[0]:
        return False
    grid = max(len(shape) - grid_axes, 1)
    if mask[grid:] != shape[grid:]:
        return False
    return all(mask[axis] in (1, shape[axis]) for axis in range(1, grid))


def mask_for_map(mask: Tensor | None, score_map: Tensor, owner: str) -> Tensor | None:
    """Fit a mask to a map. A value made from all channels needs all of them valid."""
    if mask is None:
        return None
    shape = score_map.shape
    one_channel = mask.ndim == len(shape) > 1 and shape[1] == 1
    if (one_channel or mask.ndim == len(shape) + 1) and mask.shape[1] > 1:
        mask = across_channels(mask)
    return fit_mask(mask, shape, owner, grid_axes=min(2, max(len(shape) - 2, 0)))


def across_channels(mask: Tensor) -> Tensor:
    """The minimum over channels, as one channel."""
    return flags_or_weights(mask).amin(1, keepdim=True)


def check_weights(mask: Tensor | dict[str, Tensor], owner: str) -> tuple[Check, ...]:
    """Refuse a float mask with values outside [0, 1]."""
    if isinstance(mask, dict):
        return sum((check_weights(each, owner) for each in mask.values()), ())
    if not mask.is_floating_point():
        return ()
    extremes = torch.stack(mask.detach().aminmax()).nan_to_num(torch.inf)
    message = (
        f"{owner} got a float mask with values outside [0, 1]. Scale it to that range, or make "
        "it boolean or integer, in which any non-zero value is valid."
    )
    return check_range(extremes, 0, 1, message)


def sum_and_count(score_map: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Per sample, the masked sum of a map and the weight of its valid elements.

    >>> sum_and_count(torch.tensor([[2.0, 4.0]]), torch.tensor([[1.0, 0.5]]))
    {'sum': tensor([4.]), 'count': tensor([1.5000], dtype=torch.float64)}
    """
    mask = mask_for_map(mask, score_map, "sum_and_count")
    weighted = weigh(score_map.to(working_dtype(score_map)), mask)
    # A count of true elements must stay exact, however many there are.
    dtype = None if score_map.is_floating_point() else exact_dtype(score_map)
    return {"sum": sample_sums(weighted, dtype), "count": valid_count(score_map, mask)}
