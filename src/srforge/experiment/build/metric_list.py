"""Metrics that are named on the command line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from srforge.config import ConfigResolver, load
from srforge.config.document import parse
from srforge.config.loading import create
from srforge.config.source import Problems, Source
from srforge.errors import BadValueError
from srforge.experiment.build.resolver import listed
from srforge.metrics import LossCombiner


def build_metrics(items: Iterable[str]) -> LossCombiner:
    """Each item is a metric's name, a node in YAML, or a YAML file with a list under `metrics`.

    >>> nodes = ["L1,MSE", "{_target: PSNR, params: {name: peak}}"]
    >>> [metric.name for metric in metrics_in(build_metrics(nodes))]
    ['L1', 'MSE', 'peak']
    """
    if not (metrics := [metric for item in items for metric in _built(item)]):
        raise BadValueError("Name at least one metric, as in --metrics PSNR L1.")
    return LossCombiner(metrics)


def _built(item: str) -> list[Any]:
    if Path(item).suffix.lower() in (".yaml", ".yml"):
        resolver = ConfigResolver(load(item))
        if "metrics" not in resolver.tree:
            raise BadValueError(f"{item} needs a key metrics, with a list of nodes.")
    else:
        problems = Problems()
        nodes = parse(item if item.startswith("[") else f"[{item}]", Source("--metrics"), problems)
        problems.raise_any()
        resolver = ConfigResolver(create({"metrics": nodes}, Source("--metrics", Path())))
    nodes = resolver.tree["metrics"]
    for index, node in enumerate(nodes) if isinstance(nodes, list) else ():
        nodes[index] = {"_target": node} if isinstance(node, str) else node
    return listed(resolver.get("metrics"))
