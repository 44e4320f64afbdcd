"""What the trainer asks of a criterion: its schedule, and whether it can be trained on."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from srforge.errors import BadTypeError, BadValueError
from srforge.metrics import Criterion, LossCombiner, LossScheduler, Metric, MetricScores
from srforge.metrics.adapters.adapter import Adapter
from srforge.torch_internals import gradient_reaches

log = logging.getLogger(__name__)


def checked_criterion(criterion: object, option: str) -> Criterion:
    if not isinstance(criterion, Criterion):
        raise BadTypeError(
            f"{option} must be a metric, a LossCombiner or a LossScheduler, not a "
            f"{type(criterion).__name__}. Wrap a loss of your own in a subclass of Metric."
        ).at(criterion, "_target")
    return criterion


def follow_schedules(criteria: Iterable[Criterion], epoch: int) -> None:
    for scheduler in _schedulers(criteria):
        scheduler.update(epoch)


def switch_epochs(criteria: Iterable[Criterion]) -> list[int]:
    """Epoch 0, and each epoch at which one of the criteria changes."""
    return sorted({0}.union(*(scheduler.schedule for scheduler in _schedulers(criteria))))


def current_terms(criterion: Criterion) -> Iterator[tuple[Metric, float]]:
    """The metrics that are in force, each with the weight by which it enters the total."""
    if isinstance(criterion, LossScheduler | LossCombiner):
        members = [criterion.current_loss] if isinstance(criterion, LossScheduler) else criterion
        for member in members:
            yield from ((m, weight * criterion.weight) for m, weight in current_terms(member))
    else:
        for metric, weight in criterion.terms():
            yield metric, 0.0 if metric.aggregate == "custom" else weight


def total_terms(criterion: Criterion) -> list[tuple[str, float]]:
    """What the total is made of at present. Totals are comparable only while this is the same."""
    places = {id(module): place for place, module in criterion.named_modules()}
    return [(places[id(metric)], weight) for metric, weight in current_terms(criterion) if weight]


def own_parameters(module: nn.Module, prefix: str = "loss") -> Iterator[tuple[str, Tensor]]:
    """The parameters of a criterion that are there to be learnt.

    A network that is another library's, or that its metric has put in eval mode, is a fixed judge.
    """
    if not isinstance(module, Adapter):
        yield from module.named_parameters(prefix, recurse=False)
        for name, child in module.named_children():
            if child.training or not module.training or isinstance(child, Criterion):
                yield from own_parameters(child, f"{prefix}.{name}")


def refuse_undifferentiable(criterion: Criterion) -> None:
    for metric, weight in criterion.terms():
        if weight and not metric.differentiable:
            raise BadValueError(
                f"{metric.name} has no gradient, so it cannot be trained on. Give it weight: 0 to "
                "watch it, or train on a differentiable form (soft: true, where there is one)."
            ).at(metric, "params.weight")


def refuse_disconnected(scores: MetricScores, parameters: Sequence[Tensor]) -> None:
    """Refuse a weighted score from which no gradient reaches any of the parameters."""
    for name, entry in scores:
        if not entry.weight or entry.aggregate == "custom":
            continue
        term = MetricScores({name: entry}).total_weighted().sum()
        if not gradient_reaches(term, parameters):
            raise BadValueError(
                f"{name} has a weight, but no gradient flows from it to the parameters being "
                "optimised. Bind its io to an output of the model, make sure that nothing in "
                "between detaches it, or give it weight: 0."
            )


def warn_of_free_uncertainty(criterion: Criterion) -> bool:
    """Warn, and return True, if nothing stops a model from declaring everything uncertain."""
    weighted = [(m, m.binding.fields()) for m, weight in current_terms(criterion) if weight]
    data_terms = [(m, f["log_var"]) for m, f in weighted if _is_uncertainty(m)]
    restrained = {field for m, f in weighted if not _is_uncertainty(m) for field in f.values()}
    for metric, field in data_terms:
        if field not in restrained:
            log.warning(
                "%s is the only kind of weighted term that reads %r, so the model can make the "
                "loss vanish by declaring everything uncertain. Add a Regularizer on that field.",
                *(metric.name, field),
            )
            return True
    return False


def _is_uncertainty(metric: Metric) -> bool:
    return hasattr(metric, "base_metric") and "log_var" in metric.binding.parameters.names


def _schedulers(criteria: Iterable[Criterion]) -> list[LossScheduler]:
    return [m for each in criteria for m in each.modules() if isinstance(m, LossScheduler)]
