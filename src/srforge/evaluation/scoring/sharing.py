"""Samples that the processes of `torchrun` score in turn."""

from collections.abc import Callable
from typing import Any

from srforge.distributed import World
from srforge.metrics import MetricScores

Scored = tuple[str, dict[str, MetricScores]]
"""A sample's name, and the scores of each method on it."""


def shared_among(world: World | None, samples: int) -> World:
    """A score holds code that cannot be sent, so each rank needs a sample to learn it from."""
    return world if world and samples >= world.size else World()


def in_turns(world: World, score: Callable[[], list[Scored]]) -> list[Scored]:
    """Every sample in order, on every rank. `score` does the samples `[rank::size]`."""
    if world.size == 1:
        return score()
    own: list[Scored] = []

    def states() -> list[tuple[str, dict[str, Any]]]:
        own.extend(score())
        return [(name, {m: scores.state() for m, scores in by.items()}) for name, by in own]

    shares = world.on_each(states)
    entries = (entry for _, by in own for scores in by.values() for entry in scores)
    finalizers = {name: entry.finalize for name, entry in entries if entry.finalize}
    count = sum(map(len, shares))
    return [
        (name, {m: MetricScores.from_states([state], finalizers) for m, state in by.items()})
        for name, by in (shares[i % world.size][i // world.size] for i in range(count))
    ]
