"""Taking back what a forward pass did to running statistics and other buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from srforge.torch_internals import foreach_copy_


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """After the block, the model's buffers hold what they did before."""
    before = {name: b.clone() for name, b in model.named_buffers() if not nn.parameter.is_lazy(b)}
    try:
        yield
    finally:
        with torch.no_grad():
            for name, buffer in model.named_buffers():
                if name in before and 0 not in buffer.stride():  # Expanded ones are read-only.
                    buffer.copy_(before[name])


class BufferGuard:
    """Restores the saved buffers after a skipped step, in a few kernels and without waiting."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for name, buffer in model.named_buffers():
            if name in saved and buffer.is_contiguous():
                by_type.setdefault(buffer.dtype, []).append(buffer.detach().view(-1))
        self._groups = list(by_type.values())

    def remember(self) -> None:
        self._before = [torch.cat(buffers) for buffers in self._groups]

    def undo_if(self, flag: Tensor) -> None:
        if not flag.is_cpu or flag.item():
            for buffers, before in zip(self._groups, self._before, strict=True):
                kept = torch.where(flag.bool(), before, torch.cat(buffers))
                foreach_copy_(buffers, kept.split([len(buffer) for buffer in buffers]))
