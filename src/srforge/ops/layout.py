"""How an element-by-element kernel walks tensors of any memory layout."""

import functools

from torch import Tensor

Strides = tuple[int, ...]
NO_STRIDES: Strides = (0, 0, 0, 0)


def mask_strides(mask: Tensor | None) -> Strides:
    """The strides of a mask as if it were expanded over the channels."""
    if mask is None:
        return NO_STRIDES
    sample, channel, row, column = mask.stride()
    return sample, channel if mask.shape[1] > 1 else 0, row, column


@functools.lru_cache(maxsize=256)
def longest_rows(
    shape: tuple[int, ...], *strides: Strides
) -> tuple[tuple[int, ...], tuple[Strides, ...]]:
    """An equivalent `[B, C, H, W]` shape and strides, in which rows are as long as they can be.

    An axis joins the rows if it continues them in the memory of every tensor.
    """
    sizes, steps = list(shape), [list(each) for each in strides]

    def join(axis: int, inner: int) -> bool:
        if sizes[inner] == 1:
            for step in steps:
                step[inner] = step[axis]
        elif sizes[axis] > 1 and any(step[axis] != step[inner] * sizes[inner] for step in steps):
            return False
        sizes[inner], sizes[axis] = sizes[inner] * sizes[axis], 1
        return True

    if sizes[1] > 1 and join(3, 1):  # Channels last: they and the columns make the row.
        join(1, 3)
    if join(2, 3):
        join(1, 3)
    return tuple(sizes), tuple(map(tuple, steps))
