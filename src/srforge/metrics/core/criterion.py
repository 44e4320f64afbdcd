"""`Criterion`: what a trainer can optimise or judge by, be it one metric or several."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import nn

from srforge.errors import BadTypeError, BadValueError
from srforge.metrics.core.metric_entry import Finalize
from srforge.metrics.core.scores import MetricScores

if TYPE_CHECKING:
    from srforge.metrics.core.metric import Metric


class Criterion(nn.Module):
    """Reads an entry and returns `MetricScores`."""

    _weight: float

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    @property
    def weight(self) -> float:
        """The factor in the weighted total. With 0 a score is only watched."""
        return self._weight

    @weight.setter
    def weight(self, weight: float) -> None:
        if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
            raise BadValueError(
                f"The weight of {type(self).__name__} must be a finite number, not {weight!r}."
            ).at(None, "params.weight")
        self._weight = float(weight)

    def terms(self) -> Iterator[tuple["Metric", float]]:
        """Each metric inside, with its weight times those of the containers around it."""
        raise NotImplementedError

    def metrics(self) -> list["Metric"]:
        """Each metric inside."""
        return [metric for metric, _ in self.terms()]

    def finalizers(self) -> dict[str, Finalize]:
        """What `MetricScores.from_states` needs to finish this criterion's scores."""
        return {metric.name: metric.finalize for metric in self.metrics()}

    def _weigh(self, scores: MetricScores) -> MetricScores:
        if self._weight != 1:
            for _, entry in scores:
                entry.weight *= self._weight
        return scores

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **fields: Any) -> MetricScores: ...


def fields_of_call(
    owner: str, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Mapping[str, Any] | None:
    """The fields given as an entry or as keywords; None for a call with positional inputs."""
    if not args:
        if "entry" not in keywords or not isinstance(keywords["entry"], Mapping):
            return keywords
        args, keywords = (keywords["entry"],), {k: v for k, v in keywords.items() if k != "entry"}
    if keywords:
        raise BadTypeError(
            f"{owner} takes an entry, or keywords, or positional inputs, but not a mix of them."
        )
    return args[0] if len(args) == 1 and isinstance(args[0], dict | Mapping) else None
