"""What a criterion is made of, and how each part scores, in words."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from srforge.data import Parameters
from srforge.metrics import Criterion, LossCombiner, LossScheduler, Metric, traits_of

# Two people's figures for a metric most often differ by these, so even their defaults are stated.
_TELLING_OPTIONS = ("luma", "crop_border", "data_range", "scale", "border")
_NOT_METHOD = ("weight", "name", "aggregate")


def parts_of(criterion: Criterion, weight: float = 1) -> Iterator[tuple[Criterion, float]]:
    """The protocols and metrics in use, each with the weight of the containers around it."""
    if type(criterion) is LossCombiner:
        for member in criterion:
            yield from parts_of(member, weight * criterion.weight)
    elif isinstance(criterion, LossScheduler):
        yield from parts_of(criterion.current_loss, weight * criterion.weight)
    else:
        yield criterion, weight


def method_of(metric: Metric) -> str:
    """Its name, with its class, its options and the metrics that it wraps."""
    maths = metric if (foreign := traits_of(metric).foreign) is None else foreign
    kind = getattr(maths, "metric_name", type(maths).__name__)
    given = [kind] * (kind != metric.name) + _options(maths)
    if metric.aggregate == "micro":
        given.append("pooled")
    elif metric.labels and metric.aggregate == "macro":
        given.append("mean over images")
    given += [f"of {method_of(base)}" for base in metric.children() if isinstance(base, Metric)]
    return f"{metric.name} ({', '.join(given)})" if given else metric.name


def _options(component: Any) -> list[str]:
    """The constructor's arguments that it keeps under their names, unless they are the defaults."""
    stated: dict[str, Any] = dict.fromkeys(_TELLING_OPTIONS)
    seen = set(_NOT_METHOD)
    for owner in type(component).__mro__:
        parameters = Parameters.of(owner.__init__)  # type: ignore[misc]
        # Text that a user's own class was given may be a path or a token.
        public = owner.__module__.startswith(("srforge.", "torchmetrics."))
        for key in (key for key in parameters.names if key not in seen):
            seen.add(key)
            value = getattr(component, key, None)
            value = value.tolist() if isinstance(value, Tensor) and value.numel() < 10 else value
            items = value if isinstance(value, list | tuple) else [value]
            if all(isinstance(i, int | float) or (public and isinstance(i, str)) for i in items):
                usual = (0,) if key in _TELLING_OPTIONS else (parameters.defaults.get(key),)
                stated[key] = None if value in usual else value
    return [f"{key} {value}" for key, value in stated.items() if value is not None]
