"""The one judgement of whether a file's values have white near 1."""

import torch
from torch import Tensor

from srforge.metrics.core.units import LARGEST_UNIT_VALUE

_STRAY_SHARE = 0.01
_LARGEST_STORED = 2 * 65535


def is_far_above_one(values: Tensor, valid: Tensor | None = None) -> bool:
    """Whether more than stray values are too large for an image whose white is 1.

    >>> is_far_above_one(torch.tensor([0.5, 1.2])), is_far_above_one(torch.tensor([3.0, 200.0]))
    (False, True)
    """
    return _are_many(values > LARGEST_UNIT_VALUE, valid)


def has_diverged(values: Tensor, valid: Tensor | None = None) -> bool:
    """Whether more than stray values lie where no picture's do, whatever its white."""
    return _are_many((values < -LARGEST_UNIT_VALUE) | (values > _LARGEST_STORED), valid)


def _are_many(flags: Tensor, valid: Tensor | None) -> bool:
    if valid is None:
        return bool(flags.sum() > _STRAY_SHARE * flags.numel())
    valid = valid.expand_as(flags)
    return bool(torch.logical_and(flags, valid).sum() > _STRAY_SHARE * valid.sum())
