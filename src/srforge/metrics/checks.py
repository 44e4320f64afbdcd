"""Checks on values that do not make the host wait for a GPU."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from srforge.errors import BadValueError


class Check(NamedTuple):
    """A few numbers, still on their device, that must lie in a range. NaN passes."""

    values: Tensor
    low: float
    high: float
    message: str

    def failed(self) -> Tensor:
        return ((self.values < self.low) | (self.values > self.high)).any()


def check_range(
    values: Tensor | tuple[float, ...], low: float, high: float, message: str
) -> tuple[Check, ...]:
    """Raise now for values on the host. Otherwise return the check, for the scores to carry."""
    if isinstance(values, Tensor):
        if not values.is_cpu or torch.compiler.is_compiling():
            return (Check(values.detach(), low, high, message),)
        values = tuple(values.reshape(-1).tolist())
    for value in values:
        if value < low or value > high:
            raise BadValueError(message)
    return ()


def condense(checks: Iterable[Check]) -> list[Check]:
    """One check for each distinct rule, holding only whether it failed."""
    grouped: dict[str, dict[tuple[float, float], list[Tensor]]] = {}
    for values, low, high, message in checks:
        grouped.setdefault(message, {}).setdefault((low, high), []).append(values.reshape(-1))
    condensed = []
    for message, ranges in grouped.items():
        flags = [Check(torch.cat(v), *bounds, message).failed() for bounds, v in ranges.items()]
        condensed.append(Check(torch.stack(flags).any().float(), 0, 0, message))
    return condensed


def enforce(checks: Sequence[Check]) -> None:
    """Raise the first failed check. This waits for the device."""
    for values, low, high, message in checks if len(checks) == 1 else condense(checks):
        numbers = values.cpu().double().numpy()
        if ((numbers < low) | (numbers > high)).any():
            raise BadValueError(message)


def host_can_read() -> bool:
    """False while a compiler or a CUDA graph records the computation."""
    return not torch.compiler.is_compiling() and not (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )
