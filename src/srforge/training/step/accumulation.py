"""Training on the batches of a step, in all processes, as if they were one batch."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from srforge.distributed import World
from srforge.errors import BadValueError
from srforge.metrics import MetricScores


class Accumulation:
    """Gives each batch of a step a loss whose gradient is its part of the joined batch's.

    Those parts are summed over a process's batches, and averaged over processes by DDP.

    Args:
        sizes: The number of samples in each of this process's batches.
        pooled: The names of the weighted micro scores, whose gradient depends on every batch.
        previews: If there are any such, the scores of each batch after the first.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        pooled: Collection[str],
        previews: Sequence[MetricScores],
        world: World,
        device: torch.device,
    ) -> None:
        self._sizes, self._world, self._device = sizes, world, device
        self._samples = world.mean(sum(sizes), device)
        self._pooled = pooled if len(sizes) * world.size > 1 else ()
        self._previews = previews
        self._totals: list[MetricScores] = []

    def loss(self, place: int, scores: MetricScores) -> Tensor:
        """The loss of the batch at `place`. Every process must ask for its batches in order."""
        pooled = self._pooled_of(scores)
        rest = MetricScores({n: e for n, e in scores if n not in pooled}) if pooled else scores
        loss = rest.total_weighted().mean()
        if len(self._sizes) * self._world.size > 1:
            loss = loss * (self._sizes[place] / self._samples)
        if pooled and place == 0:
            self._totals = self._all_totals(pooled)
        for name, entry in pooled:
            joined = entry.mapped(lambda tensor: tensor)
            for other in self._totals[:place] + self._totals[place + 1 :]:
                joined.extend(other[name], name)
            loss = loss + self._world.size * joined.weighted(joined.unchecked_value())
        if not loss.requires_grad:
            raise BadValueError(
                f"There is nothing to train on: no gradient flows from {', '.join(scores.metrics)}"
                ". Give a weight to a differentiable metric that reads the model's output."
            )
        return loss

    def _pooled_of(self, scores: MetricScores) -> MetricScores:
        return MetricScores({name: entry for name, entry in scores if name in self._pooled})

    def _all_totals(self, first: MetricScores) -> list[MetricScores]:
        """The micro scores of this process's batches, and then those of the other processes."""
        own = [first.detached(cpu=False), *map(self._pooled_of, self._previews)]
        if self._world.size == 1:
            return own
        shared = self._world.gather([scores.state() for scores in own])
        del shared[self._world.rank]
        foreign = MetricScores.from_states((state for states in shared for state in states), {})
        here = {name: entry.mapped(lambda t: t.to(self._device)) for name, entry in foreign}
        return [*own, MetricScores(here)]
