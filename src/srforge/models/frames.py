"""What the networks that fuse frames share. Stacks are `[B, T, ...]` here."""

import torch
from torch import Tensor, nn

from srforge.errors import BadValueError


def real_frames(model: object, frames: Tensor, alphas: Tensor | None) -> Tensor:
    """`[B, T, 1, 1, 1]`: True for the frames that are no padding."""
    batch, count = frames.shape[:2]
    if alphas is None:
        return frames.new_ones(batch, count, 1, 1, 1, dtype=torch.bool)
    if alphas.shape != (batch, count):
        raise BadValueError(
            f"{type(model).__name__} needs one alpha for each frame, {[batch, count]}, "
            f"not {list(alphas.shape)}."
        ).at(model, "io.inputs.alphas")
    return alphas[..., None, None, None] != 0


def per_frame(layers: nn.Module, frames: Tensor) -> Tensor:
    return layers(frames.flatten(0, 1)).unflatten(0, (frames.shape[0], frames.shape[1]))


def median(frames: Tensor, real: Tensor) -> Tensor:
    """The lower median of the real frames, as a stack of one."""
    ranked = torch.where(real, frames, torch.inf).sort(1).values
    count = real.sum(1, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    return torch.where(count > 0, ranked.gather(1, middle.expand_as(frames[:, :1])), 0)
