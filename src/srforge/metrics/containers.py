"""Criteria made of other criteria: side by side, or one after another."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch import nn

from srforge.errors import BadTypeError, BadValueError
from srforge.metrics.adapters import as_metric
from srforge.metrics.core.calls import SharedFields, fields_of_call
from srforge.metrics.core.criterion import Criterion
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.scores import MetricScores


class _Container(Criterion):
    def __init__(self, members: Iterable[Any], weight: float) -> None:
        super().__init__(weight)
        self._members = [as_metric(member) for member in members]
        for member in self._members:
            if not isinstance(member, Criterion):
                raise BadTypeError(
                    f"{type(self).__name__} holds metrics, not {member!r}. Use a built-in metric, "
                    "a torchmetrics or pyiqa one, a loss module, or a subclass of Metric."
                )
        self.members = nn.ModuleList(self._members)

    def _weigh(self, scores: MetricScores) -> MetricScores:
        if self._weight != 1:
            for _, entry in scores:
                entry.weight *= self._weight
        return scores

    def set_io(self, io: Mapping[str, Any]) -> Self:
        """Bind every member. Each takes the inputs that it has, and keeps its other bindings."""
        metrics = metrics_in(self)
        inputs = io.get("inputs") if isinstance(io, Mapping) else None
        known = {name for metric in metrics for name in metric.binding.parameters.names}
        for metric in metrics:
            if not isinstance(inputs, Mapping):
                metric.set_io(io)
                continue
            foreign = known - set(metric.binding.parameters.names)
            own = {name: field for name, field in inputs.items() if name not in foreign}
            if "y_mask" in inputs and "y_mask" in foreign:
                raise BadValueError(
                    f"{metric.name} takes no mask, and would score masked pixels. Bind y_mask on "
                    "each of the other metrics instead of on all."
                ).at(None, "io.inputs.y_mask")
            metric.set_io({**io, "inputs": metric.binding.calls[0].inputs | own})
        return self


class LossCombiner(_Container):
    """Runs several metrics on one entry and returns all their scores.

    `weight` multiplies the weight of every member.
    """

    def __init__(self, losses: Any, *, weight: float = 1.0) -> None:
        super().__init__(losses if isinstance(losses, list | tuple) else [losses], weight)
        if not self._members:
            raise BadValueError("LossCombiner needs at least one metric in losses.")
        seen: set[str] = set()
        for member in self._members:
            names = {metric.name for metric in metrics_in(member)}
            for name in names & seen:
                raise _repeated(name)
            seen |= names

    @property
    def losses(self) -> tuple[Criterion, ...]:
        return tuple(self._members)

    def __iter__(self) -> Iterator[Criterion]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        fields = fields_of_call("LossCombiner", args, keywords)
        if fields is None:
            raise BadTypeError(
                "LossCombiner takes an Entry or fields as keywords: its members may order their "
                "positional inputs differently."
            )
        if type(fields) is not SharedFields:
            fields = SharedFields(fields)
            fields.memo = {}
        scores = MetricScores()
        for member in self._members:
            for name, entry in member(fields).metrics.items():
                if name in scores.metrics:
                    raise _repeated(name)
                scores.metrics[name] = entry
        return self._weigh(scores)


class LossScheduler(_Container):
    """One criterion for each starting epoch. The trainer calls `update` before every epoch."""

    def __init__(
        self, schedule: Mapping[int, Any], start_epoch: int = 0, *, weight: float = 1.0
    ) -> None:
        if not isinstance(schedule, Mapping):
            raise BadTypeError("The schedule must map each starting epoch to a criterion.")
        stages = {int(key): value for key, value in schedule.items() if str(key).isdecimal()}
        if len(stages) != len(schedule) or 0 not in stages:
            raise BadValueError(
                f"The keys of a schedule are the epochs at which its criteria start, and must "
                f"include 0, but they are {list(schedule)}."
            ).at(None, "params.schedule")
        super().__init__((stages[epoch] for epoch in sorted(stages)), weight)
        self.schedule: dict[int, Criterion] = dict(zip(sorted(stages), self._members, strict=True))
        self.update(start_epoch)

    def update(self, epoch: int) -> Self:
        """Select the criterion with the latest start that is not after `epoch`."""
        if epoch < 0:
            raise BadValueError(f"Epochs count from 0, so there is no epoch {epoch}.")
        self.stage = max(start for start in self.schedule if start <= epoch)
        return self

    @property
    def current_loss(self) -> Criterion:
        return self.schedule[self.stage]

    def get_loss_fn(self) -> Criterion:
        return self.current_loss

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        return self._weigh(self.current_loss(*args, **keywords))


def terms_in(criterion: Criterion, current: bool = False) -> list[tuple[Metric, float]]:
    """Each metric in a criterion, with its weight times those of the containers around it.

    With `current`, a schedule gives only those that are in force.
    """
    if isinstance(criterion, Metric):
        return [(criterion, criterion.weight)]
    members = criterion._members if isinstance(criterion, _Container) else []
    if current and isinstance(criterion, LossScheduler):
        members = [criterion.current_loss]
    return [(m, w * criterion.weight) for each in members for m, w in terms_in(each, current)]


def metrics_in(criterion: Criterion) -> list[Metric]:
    """Each metric in a criterion."""
    return [metric for metric, _ in terms_in(criterion)]


def _repeated(name: str) -> BadValueError:
    return BadValueError(
        f"LossCombiner holds two metrics named {name!r}. Give one of them another name, with "
        "params: {name: ...}."
    ).at(None, "params.losses")
