"""`World`: this process's place among those of a run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """A rank and the number of ranks. Every rank must call the same methods in the same order.

    >>> World.current().gather("alone")
    ['alone']
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "World":
        """The default process group, or a world of one if there is none."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that writes files and reports."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """The value of every rank, in order of rank. Tensors in it should be on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def mean(self, value: float, device: torch.device) -> float | Tensor:
        """The mean of every rank's value, without waiting for the device that it is left on."""
        if self.size == 1:
            return value
        total = torch.full((), float(value), device=device)
        dist.all_reduce(total)
        return total / self.size

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on the main rank. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        shared = list(outcome)
        dist.broadcast_object_list(shared)
        result, failure = outcome if self.is_main else shared
        if failure is not None:
            raise failure
        return result

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with those of the main rank."""
        if self.size == 1:
            return
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)
