"""Samples that the processes of `torchrun` score in turn."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from srforge.distributed import World
from srforge.evaluation.packed import PackedScores
from srforge.metrics import MetricScores

Scored = tuple[str, dict[str, MetricScores]]
"""A sample's name, and the scores of each method on it."""


def shared_among(world: World | None, samples: int) -> World:
    """A score holds code that cannot be sent, so each rank needs a sample to learn it from."""
    return world if world and samples >= world.size else World()


def in_turns(world: World, score: Callable[[], Iterable[Scored]]) -> Iterator[Scored]:
    """Every sample in order, on every rank. `score` does the samples `[rank::size]`."""
    if world.size == 1:
        yield from score()
        return
    packed = PackedScores()

    def share() -> tuple[Any, ...]:
        samples = []
        for index, (name, by) in enumerate(score()):
            samples.append((name, list(by)))
            for method, scores in by.items():
                packed[index, method] = scores
        return samples, packed.buffer, packed.places

    shares = world.on_each(share)
    for place in range(sum(len(samples) for samples, *_ in shares)):
        index, rank = divmod(place, world.size)
        samples, packed.buffer, packed.places = shares[rank]
        name, methods = samples[index]
        yield name, {method: packed[index, method] for method in methods}
