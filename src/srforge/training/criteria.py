"""What the trainer asks of a criterion: its schedule, and whether it can be trained on."""

import logging
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from srforge.errors import BadTypeError, BadValueError
from srforge.metrics import (
    Criterion,
    LossScheduler,
    Metric,
    MetricScores,
    metrics_in,
    terms_in,
    traits_of,
)
from srforge.torch_internals import gradient_reaches

log = logging.getLogger(__name__)


def checked_criterion(criterion: object, option: str) -> Criterion:
    if not isinstance(criterion, Criterion):
        raise BadTypeError(
            f"{option} must be a metric, a LossCombiner or a LossScheduler, not a "
            f"{type(criterion).__name__}. Wrap a loss module in srforge.metrics.LossAdapter."
        ).at(criterion, "_target")
    return criterion


def follow_schedules(criteria: Iterable[Criterion], epoch: int) -> None:
    for scheduler in loss_schedulers(criteria):
        scheduler.update(epoch)


def switch_epochs(criteria: Iterable[Criterion]) -> list[int]:
    """Epoch 0, and each epoch at which one of the criteria changes."""
    return sorted({0}.union(*(scheduler.schedule for scheduler in loss_schedulers(criteria))))


def current_terms(*criteria: Criterion) -> list[tuple[Metric, float]]:
    """The metrics that are in force, each with the weight by which it enters the total."""
    terms = [term for criterion in criteria for term in terms_in(criterion, current=True)]
    return [(metric, 0.0 if metric.aggregate == "custom" else weight) for metric, weight in terms]


def fields_read(metrics: Iterable[Metric]) -> set[str]:
    return {field for metric in metrics for field in metric.binding.fields().values()}


def weighted_metrics(*criteria: Criterion) -> list[Metric]:
    """The metrics that enter the total at present."""
    return [metric for metric, weight in current_terms(*criteria) if weight]


def finalizers(criteria: Iterable[Criterion]) -> dict[str, Any]:
    """What `MetricScores.from_states` needs to finish the scores of these criteria."""
    return {metric.name: metric.finalize for metric, _ in current_terms(*criteria)}


def total_terms(criterion: Criterion) -> list[tuple[str, float]]:
    """What the total is made of at present. Totals are comparable only while this is the same."""
    places = {id(module): place for place, module in criterion.named_modules()}
    return [(places[id(metric)], weight) for metric, weight in current_terms(criterion) if weight]


def own_parameters(
    module: nn.Module, prefix: str = "loss", networks: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """The parameters of a criterion that may be there to be learnt.

    A network that is another library's, or that its metric has put in eval mode, is a fixed judge.
    Without `networks`, so is any other whose metric does not declare `trains_networks = True`.
    """
    if isinstance(module, Metric) and traits_of(module).foreign is not None:
        return
    networks = networks or getattr(module, "trains_networks", False)
    if networks or isinstance(module, Criterion | nn.ParameterList | nn.ParameterDict):
        yield from module.named_parameters(prefix, recurse=False)
    for name, child in module.named_children():
        if child.training or not module.training or isinstance(child, Criterion):
            yield from own_parameters(child, f"{prefix}.{name}", networks)


def refuse_unclear_networks(criterion: Criterion, held: Container[Tensor]) -> None:
    """Refuse a network in a loss that is neither fixed nor among the `held` parameters."""
    for metric in metrics_in(criterion):
        for name, parameter in own_parameters(metric, metric.name):
            if parameter.requires_grad and parameter not in held:
                raise BadValueError(
                    f"{metric.name} holds a network that is neither frozen nor trained ({name}). "
                    "If it judges images, training it would make the loss vanish: call "
                    "requires_grad_(False) on it. If it is meant to learn, set "
                    "trains_networks = True on the class that holds it."
                ).at(metric, "_target")


def refuse_undifferentiable(criterion: Criterion) -> None:
    for metric, weight in terms_in(criterion):
        if weight and not metric.differentiable:
            raise BadValueError(
                f"{metric.name} has no gradient, so it cannot be trained on. Give it weight: 0 to "
                "watch it, or train on a differentiable form (soft: true, where there is one)."
            ).at(metric, "params.weight")


def refuse_disconnected(scores: MetricScores, parameters: Sequence[Tensor]) -> None:
    """Refuse a weighted score from which no gradient reaches any of the parameters."""
    for name, entry in scores.weighted_entries():
        term = MetricScores({name: entry}).total_weighted().sum()
        if not gradient_reaches(term, parameters):
            raise BadValueError(
                f"{name} has a weight, but no gradient flows from it to the parameters being "
                "optimised. Bind its io to an output of the model, make sure that nothing in "
                "between detaches it, or give it weight: 0."
            )


def warn_of_free_uncertainty(criterion: Criterion) -> None:
    """Warn if, at some stage, nothing stops a model from declaring everything uncertain."""
    for epoch in switch_epochs([criterion]):
        follow_schedules([criterion], epoch)
        weighted = weighted_metrics(criterion)
        uncertain = [metric for metric in weighted if traits_of(metric).uncertainty]
        restrained = fields_read(metric for metric in weighted if metric not in uncertain)
        for metric in uncertain:
            if (field := metric.binding.fields()["log_var"]) not in restrained:
                log.warning(
                    "%s is the only kind of weighted term that reads %r, so the model can make the "
                    "loss vanish by declaring everything uncertain. Add a Regularizer on that "
                    "field.",
                    *(metric.name, field),
                )
                return


def loss_schedulers(criteria: Iterable[Criterion]) -> list[LossScheduler]:
    return [m for each in criteria for m in each.modules() if isinstance(m, LossScheduler)]
