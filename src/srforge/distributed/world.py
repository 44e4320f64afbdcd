"""`World`: this process's place among those of a run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_LONGEST_WAIT = timedelta(days=7)
_host_group: Any = None


@contextmanager
def host_group() -> Iterator[None]:
    """Inside the block, Python objects travel by a gloo group that waits as long as work takes.

    NCCL gives up on a rank after ten minutes. One that dies closes its sockets, and so ends a wait.
    """
    global _host_group
    if World.current().size == 1 or _host_group is not None:
        yield
        return
    _host_group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    try:
        yield
    finally:
        group, _host_group = _host_group, None
        if dist.is_initialized():
            dist.destroy_process_group(group)  # For gloo, this waits for no other rank.
        del group  # A traceback would keep it.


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

    def gather[T](self, value: T) -> list[T]:
        """The value of every rank, in order of rank. Tensors in it should be on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, _host_group)
        return values

    def mean(self, value: float, device: torch.device) -> float | Tensor:
        """The mean of every rank's value, without waiting for the device that it is left on."""
        if self.size == 1:
            return value
        total = torch.full((), float(value), device=device)
        dist.all_reduce(total)
        return total / self.size

    def start_max(self, values: list[int]) -> Callable[[], list[int]]:
        """Start finding each value's maximum of all ranks, on the host. The result waits."""
        if self.size == 1:
            return lambda: values
        shared = torch.tensor(values, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(shared, dist.ReduceOp.MAX, _host_group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return shared.tolist()

        return result

    def on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the main rank. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return function()
        if not self.is_main:
            result, failure = _from_main(None)
            if failure is not None:
                raise failure
            return result
        try:
            result = function()
        except Exception as error:
            _from_main((None, error))
            raise
        _from_main((result, None))
        return result

    def on_each[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank. Each gets all the results, or raises if any rank did."""
        try:
            result = function()
        except Exception as error:
            self.gather((None, error))
            raise
        results, failures = zip(*self.gather((result, None)), strict=True)
        if failure := next(filter(None, failures), None):
            raise failure
        return list(results)

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with those of the main rank."""
        if self.size == 1:
            return
        self.gather(None)  # Waits for a late rank without the limit of the tensors' group.
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)


def _from_main(value: Any) -> Any:
    shared = [value]
    dist.broadcast_object_list(shared, src=0, group=_host_group)
    return shared[0]
