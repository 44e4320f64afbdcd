"""A square root that can be trained through."""

import torch
from torch import Tensor


def root(squares: Tensor) -> Tensor:
    """`sqrt`, with a gradient of 0 instead of infinity at 0."""
    if not (squares.requires_grad and torch.is_grad_enabled()):
        return squares.sqrt()
    # Unlike a product, relu's gradient drops the infinity that comes back from the root of 0.
    return squares.relu().sqrt()
