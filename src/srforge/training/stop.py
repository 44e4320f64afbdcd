"""Conditions that end training early."""

import math
from typing import Any

from srforge.errors import check_not_negative, check_whole


class StopCondition:
    """Is told each epoch's validation total, and says whether to stop."""

    def __call__(self, epoch: int, total: float) -> bool:
        raise NotImplementedError

    def restart(self) -> None:
        """The validation criterion has changed, so earlier totals no longer count."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class ValidationLossDidNotImprove(StopCondition):
    """Stops after `patience` epochs in a row that fail to beat the best total by over `min_delta`.

    The best total is that of the last epoch that did, so small gains can add up to one.

    >>> stop = ValidationLossDidNotImprove(patience=2)
    >>> [stop(epoch, total) for epoch, total in enumerate([3.0, 2.0, 2.0, 2.5])]
    [False, False, False, True]
    """

    def __init__(self, patience: int, min_delta: float = 0) -> None:
        check_whole(type(self).__name__, "patience", patience, 1)
        check_not_negative(type(self).__name__, "min_delta", min_delta)
        self.patience, self.min_delta = patience, min_delta
        self.best, self.failures = math.inf, 0

    def __call__(self, epoch: int, total: float) -> bool:
        if math.isfinite(total) and self.best - total > self.min_delta:
            self.best, self.failures = total, 0
        else:
            self.failures += 1
        return self.failures >= self.patience

    def restart(self) -> None:
        self.best, self.failures = math.inf, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "failures": self.failures}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.failures = state["best"], state["failures"]
