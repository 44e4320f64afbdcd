"""A square root that can be trained through."""

import torch
from torch import Tensor


def root(squares: Tensor) -> Tensor:
    """`sqrt`, with a gradient of 0 instead of infinity at 0."""
    if not (squares.requires_grad and torch.is_grad_enabled()):
        return squares.sqrt()
    floor = torch.finfo(squares.dtype).tiny  # An even power of 2, so its root is exact.
    return squares.clamp_min(floor).sqrt() - floor**0.5
