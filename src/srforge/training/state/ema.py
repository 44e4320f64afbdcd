"""An exponential moving average of the weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry, map_tensors
from srforge.errors import BadValueError
from srforge.metrics import Criterion
from srforge.metrics.core.traits import AVERAGED
from srforge.models import Model
from srforge.torch_internals import foreach_lerp_
from srforge.training.context import RunnerContext
from srforge.training.criteria import current_terms
from srforge.training.hooks.hook import Hook


class MovingAverage(Hook):
    """Averages a network's floating-point parameters and saved buffers after every step.

    Step `n` uses the decay `min(decay, (1 + n) / (10 + n))`, so that the random initial weights
    are soon forgotten.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        if isinstance(decay, bool) or not 0 < decay < 1:
            raise BadValueError(
                f"ema is the decay of the average, between 0 and 1 (0.999, say), not {decay!r}."
            ).at(None, "params.ema")
        self.network, self.decay, self.steps = network, decay, 0
        self.averages: dict[str, Tensor] = {}

    def on_epoch_start(self, ctx: RunnerContext) -> None:
        # An attention mask may hold infinities, which would average to NaN.
        weights = {name: w for name, w in _weights(self.network).items() if not w.isinf().any()}
        # The weights may have changed their device or their layout since the last epoch.
        self.averages = {
            name: torch.empty_like(weight).copy_(self.averages.get(name, weight))
            for name, weight in weights.items()
        }
        self._pairs = list(self.averages.values()), list(weights.values())

    def on_post_step(self, ctx: RunnerContext) -> None:
        self.steps += 1
        decay = min(self.decay, (1 + self.steps) / (10 + self.steps))
        foreach_lerp_(*self._pairs, 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "averages": self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.averages = state["steps"], state["averages"]


class AveragedResults(Hook):
    """Runs the averaged weights on each batch, for the terms of the loss that take `x_ema`."""

    def __init__(
        self,
        average: MovingAverage,
        predict: Callable[[Model, Entry], Entry],
        criteria: Sequence[Criterion],
    ) -> None:
        self.average, self.predict, self.criteria = average, predict, criteria

    def on_epoch_start(self, ctx: RunnerContext) -> None:
        self._sources: dict[str, str] = {}
        for metric, _ in current_terms(*self.criteria):
            reads = metric.binding.fields()
            field, x = reads.get(AVERAGED), reads.get("x")
            if field and x and self._sources.setdefault(field, x) != x:
                raise BadValueError(
                    f"{metric.name} shares the field {field!r} with a term that has another x. "
                    f"Bind its {AVERAGED} to a name of its own."
                ).at(metric, "io")

    def on_pre_step(self, ctx: RunnerContext) -> None:
        if not (wanted := [field for field in self._sources if field not in ctx.entry]):
            return
        network = self.average.network
        modes = [(module, module.training) for module in network.modules()]
        with torch.no_grad(), with_weights(network.eval(), self.average.averages):
            made = self.predict(ctx.model, map_tensors(Tensor.clone, ctx.entry))
        network.train()
        for module, training in modes:
            module.training = training
        ctx.entry.update({field: made[self._sources[field]] for field in wanted})


@contextmanager
def with_weights(network: nn.Module, others: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside the block, the network has other weights, such as the averages."""
    weights = _weights(network) if others else {}
    own = {name: weight.clone() for name, weight in weights.items()}
    try:
        for name in weights.keys() & others.keys():
            weights[name].copy_(others[name])
        yield
    finally:
        for name, weight in weights.items():
            weight.copy_(own[name])


def _weights(network: nn.Module) -> dict[str, Tensor]:
    state = network.state_dict().items()
    return {name: w for name, w in state if isinstance(w, Tensor) and w.is_floating_point()}
