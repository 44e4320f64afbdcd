"""Checks on values that do not make the host wait for a GPU."""

from collections.abc import Callable, Hashable, Iterable, Sequence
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
    statistic: Callable[[Tensor], Tensor] | None = None
    """If given, the values are a row for each image, and this makes the numbers from them."""


def check_range(
    values: Tensor | tuple[float, ...],
    low: float,
    high: float,
    message: str,
    statistic: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Check, ...]:
    """Raise now for values on the host. Otherwise return the check, for the scores to carry."""
    if isinstance(values, Tensor):
        if not values.is_cpu or torch.compiler.is_compiling():
            return (Check(values.detach(), low, high, message, statistic),)
        values = values if statistic is None else statistic(values)
        values = tuple(values.reshape(-1).tolist())
    for value in values:
        if value < low or value > high:
            raise BadValueError(message)
    return ()


def extremes(values: Tensor) -> Tensor:
    """The smallest and the largest value."""
    return torch.stack(values.detach().aminmax())


def condense(checks: Iterable[Check]) -> list[Check]:
    """One check for each distinct rule, holding only whether it failed."""
    by_rule: dict[Hashable, list[Check]] = {}
    for check in checks:
        rule = check.message, check.low, check.high, check.statistic is None
        by_rule.setdefault(rule, []).append(check)
    return [_verdict(alike) for alike in by_rule.values()]


def _verdict(alike: list[Check]) -> Check:
    _, low, high, message, statistic = alike[0]
    values = torch.cat([c.values if statistic else c.values.reshape(-1) for c in alike])
    numbers = values if statistic is None else statistic(values)
    return Check(((numbers < low) | (numbers > high)).any().float(), 0, 0, message)


def enforce(checks: Sequence[Check]) -> None:
    """Raise the first failed check. This waits for the device."""
    for values, low, high, message, statistic in checks if len(checks) == 1 else condense(checks):
        numbers = (values if statistic is None else statistic(values)).cpu().double().numpy()
        if ((numbers < low) | (numbers > high)).any():
            raise BadValueError(message)


def host_can_read() -> bool:
    """False while a compiler or a CUDA graph records the computation."""
    return not torch.compiler.is_compiling() and not (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )
