"""The place within an epoch, and the way back to it."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from srforge.data import map_tensors
from srforge.data.entry import tensors_in
from srforge.dataset import TrainingBatches
from srforge.progress import with_progress
from srforge.training.context import RunnerContext
from srforge.training.criteria import finalizers
from srforge.training.runners.runner import Loader
from srforge.training.state.checkpoint import storable
from srforge.training.state.randomness import RandomStreams


def can_seek(loader: Loader) -> bool:
    """Whether its batches depend on their place alone, and on no generator that others use."""
    return type(loader).__iter__ is TrainingBatches.__iter__


def resumed_batch(stored: Mapping[str, Any], batches: int | None, per_step: int) -> int:
    """The next batch. If other processes make the epoch another length, it is as far through."""
    done, then = stored["batches_done"], stored["batches"]
    if not batches or not then or batches == then:
        return done
    return done * batches // then // per_step * per_step


class EpochProgress:
    """What a checkpoint in mid-epoch holds beside the state of the trainer's `parts`.

    Args:
        restored: What the saver found, for the first epoch of this call.
    """

    def __init__(
        self, parts: Mapping[str, Any], streams: RandomStreams, restored: Mapping[str, Any]
    ) -> None:
        self._parts, self.streams = parts, streams
        self._stored, self._stored_hooks = restored.get("progress"), restored.get("hooks", ())

    def open(self, ctx: RunnerContext, loader: Loader, start: Callable[[], None]) -> Iterator[Any]:
        """Call `start`, the epoch's first hooks, and give the batches that are still to come."""
        stored, self._stored = self._stored, None
        self._began = time.perf_counter() - (stored["seconds"] if stored else 0)
        if stored:
            return self._reopen(ctx, loader, start, stored)
        hooks = self._parts["hooks"].state_dict().items()
        # Tensors may be large, and would come back on another device.
        counters = {key: storable(own) for key, own in hooks if not tensors_in(own)}
        self._opening = {"hooks": counters, "random": self.streams.state_dict()}
        start()
        return iter(loader)

    def state(self, ctx: RunnerContext, batches_done: int) -> dict[str, Any]:
        """Every process must call this."""
        buffers = dict(ctx.model.named_buffers())
        on_main = {name: buffer.detach().clone() for name, buffer in buffers.items()}
        ctx.world.broadcast(on_main.values())
        differing = {n: b.cpu() for n, b in buffers.items() if not b.equal(on_main[n])}
        own = {"opening": self._opening, "samples": ctx.samples, "buffers": differing}
        return {
            "batches_done": batches_done,
            "batches": ctx.batches,
            "seconds": time.perf_counter() - self._began,
            "processes": ctx.world.gather(own | ctx.accumulated.state_dict()),
        }

    def _reopen(
        self, ctx: RunnerContext, loader: Loader, start: Callable[[], None], stored: dict[str, Any]
    ) -> Iterator[Any]:
        """Start the epoch as it first started, then undo whatever that did a second time."""
        parts, runner, rank = self._parts, self._parts["runner"], ctx.world.rank
        own = (processes := stored["processes"])[rank % len(processes)]
        ctx.batch_index = resumed_batch(stored, ctx.batches, runner.gradient_accumulation_steps)
        ctx.samples, self._opening = own["samples"], own["opening"]
        ctx.accumulated.load_state_dict(own)
        scores = [each["scores"] for each in processes[rank :: ctx.world.size]]
        ctx.accumulated.recall(scores, finalizers(parts["criteria"]), runner.device)
        now = {n: storable(parts[n].state_dict(), copy=True) for n in ("model", "runner")}
        # A hook that has been added since keeps what `start` sets up.
        hooks = {k: v for k, v in parts["hooks"].state_dict().items() if k in self._stored_hooks}
        now["hooks"] = map_tensors(lambda tensor: tensor.detach().clone(), storable(hooks))
        with self.streams.rewound():
            parts["hooks"].load_state_dict(storable(self._opening["hooks"]))
            self.streams.load_state_dict(self._opening["random"])
            start()
            batches = _starting_at(loader, ctx.batch_index)
        for name, state in now.items():
            parts[name].load_state_dict(state)
        runner.prepare(ctx.model, parts["criteria"][0])
        with torch.no_grad():
            for name, buffer in own["buffers"].items():
                ctx.model.get_buffer(name).copy_(buffer)
        return batches


def _starting_at(loader: Any, batch: int) -> Iterator[Any]:
    if can_seek(loader):
        return loader.starting_at(batch)
    batches = iter(loader)
    deque(with_progress(islice(batches, batch), "Reading up to the saved batch", batch), 0)
    return batches
