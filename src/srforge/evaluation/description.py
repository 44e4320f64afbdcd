"""What a criterion is made of, and how each part scores, in words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from srforge.data import Parameters
from srforge.metrics import Criterion, LossCombiner, LossScheduler, Metric, metrics_in, traits_of
from srforge.metrics.protocols import ScoringProtocol

# Two people's figures for a metric most often differ by these, so even their defaults are stated.
_TELLING_OPTIONS = ("luma", "crop_border", "data_range", "scale", "border", "level")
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


def described(criterion: Criterion, integers: bool = True) -> dict[str, Any]:
    """How a criterion scores: see `described_parts`."""
    return described_parts([(part, "") for part, _ in parts_of(criterion)], integers)


def described_parts(
    parts: Sequence[tuple[Criterion, str]], integers: bool = True
) -> dict[str, Any]:
    """Each protocol's account of itself, and the method of each other metric, ready for JSON.

    A part's remark says what was done to its inputs. The name and settings are those of the
    protocol, if there is just one.
    """
    protocols = []
    others: dict[str, list[str]] = defaultdict(list)
    for part, remark in parts:
        if isinstance(part, ScoringProtocol):
            protocols.append(part.describe(integers))
        else:
            others[remark] += map(_method_of, metrics_in(part))
    sentences = [
        f"Protocol {each['name']}: " * (len(protocols) > 1) + each["description"]
        for each in protocols
    ]
    outside = "Outside the protocol: " * bool(protocols)
    sentences += [f"{outside}{', '.join(listed)}{remark}." for remark, listed in others.items()]
    metrics = [metric for part, _ in parts for metric in metrics_in(part)]
    about = protocols[0] if len(protocols) == 1 else {"name": None}
    about |= {"metrics": [metric.name for metric in metrics], "description": " ".join(sentences)}
    traits = {metric.name: traits_of(metric) for metric in metrics}
    declared = {
        "caps": {name: each.cap for name, each in traits.items() if each.cap is not None},
        "units": {name: each.unit for name, each in traits.items() if each.unit},
        "decimals": {name: each.decimals for name, each in traits.items()},
    }
    return about | {key: by_name for key, by_name in declared.items() if by_name}


def _method_of(metric: Metric) -> str:
    """Its name, with its class, its options and the metrics that it wraps."""
    maths = metric if (foreign := traits_of(metric).foreign) is None else foreign
    kind = getattr(maths, "metric_name", type(maths).__name__)
    given = [kind] * (kind != metric.name) + _options(maths)
    if metric.aggregate == "micro":
        given.append("pooled")
    elif metric.labels and metric.aggregate == "macro":
        given.append("mean over images")
    given += [f"of {_method_of(base)}" for base in metric.children() if isinstance(base, Metric)]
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
