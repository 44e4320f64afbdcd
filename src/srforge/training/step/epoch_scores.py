"""The scores of an epoch, with the steps that were not taken kept out of them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import map_tensors
from srforge.distributed import World
from srforge.errors import BadValueError
from srforge.metrics import MetricScores
from srforge.training.step.update import RESCALED, TAKEN

log = logging.getLogger(__name__)

# Steps are entered in groups: a GPU is asked which it skipped only this often.
FLUSH_EVERY = 256
MOST_WARNINGS = 3
# An epoch that skips this share of its steps has not been trained.
HOPELESS = 0.9


class Scored(NamedTuple):
    """A batch's place in the epoch, the names of its samples and its scores."""

    batch_index: int
    names: Any
    scores: MetricScores


class EpochScores:
    """Accumulates scores, and reports each step that was skipped for not being finite."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.scores = MetricScores()
        self._pending: list[tuple[Sequence[Scored], Tensor]] = []
        self._steps = 0
        self._faults: list[str] = []
        self._recalled: dict[str, dict[str, Any]] = {}

    def add_step(self, batches: Sequence[Scored], skipped: Tensor) -> None:
        """Record a step. `skipped` is the verdict of `Update.step`, maybe still on its device."""
        self._steps += 1
        self._pending.append((batches, skipped))
        if len(self._pending) == FLUSH_EVERY:
            self.flush()

    def flush(self) -> MetricScores:
        """The scores of every step so far."""
        pending, self._pending = self._pending, []
        flags = torch.stack([flag for _, flag in pending]).tolist() if pending else []
        for (batches, _), skipped in zip(pending, flags, strict=True):
            if skipped != TAKEN and (fault := self._fault(batches, skipped)):
                self._faults.append(fault)
                if len(self._faults) <= MOST_WARNINGS:
                    log.warning("%s. The step was skipped.", fault)
            else:
                for batch in batches:
                    if self._recalled:
                        self._revive({name: entry.finalize for name, entry in batch.scores})
                    self.scores.add_scores(batch.scores)
        for _, entry in self.scores:
            entry.enforce_checks()
        return self.scores

    def close(self, world: World, finalizers: dict[str, Any]) -> MetricScores:
        """Join the scores of all processes. An epoch with hardly a finite step is an error."""
        scores = self.flush()
        failed = len(self._faults)
        if failed > MOST_WARNINGS:
            log.warning("Epoch %d skipped %d of %d steps.", self.epoch, failed, self._steps)
        hopeless = self._faults[0] if failed and failed >= HOPELESS * self._steps else None
        # Built anew from its samples, a sum is rounded alike whether or not the epoch was broken.
        anew = world.size > 1 or self._steps
        outcomes = world.gather((scores.state() if anew else {}, hopeless))
        if faults := [fault for _, fault in outcomes if fault]:
            others = "no other step" if failed == self._steps else "hardly any step"
            raise BadValueError(
                f"{faults[0]}, and {others} of that epoch was finite. Either the run has "
                "diverged, and needs a lower learning rate, or the data holds NaN, which y_mask "
                "can mask."
            )
        if anew:
            # A hook may have added scores that no criterion knows.
            own = {name: entry.finalize for name, entry in scores if entry.finalize}
            states = [state for state, _ in outcomes]
            if world.size == 1:  # A metric may finish with tensors of its own device.
                states = [{n: _moved(states[0][n], entry.device) for n, entry in scores}]
            self.scores = MetricScores.from_states(states, finalizers | own)
        return self.scores

    def state_dict(self) -> dict[str, Any]:
        scores = self.flush().state() | self._recalled
        return {"scores": scores, "steps": self._steps, "faults": self._faults}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the counts. The scores need `recall`."""
        self._steps, self._faults = state["steps"], state["faults"]

    def recall(
        self, states: Sequence[Mapping[str, Any]], finalizers: dict[str, Any], device: torch.device
    ) -> MetricScores:
        """Begin with stored scores, of any number of processes."""
        self._recalled = _moved(MetricScores.from_states(states, {}).state(), device)
        self._revive(finalizers)
        return self.scores

    def _revive(self, finalizers: dict[str, Any]) -> None:
        # The code that finishes a hook's own pooled score is not stored. Its next batch brings it.
        ready = [
            n for n, s in self._recalled.items() if n in finalizers or s["aggregate"] == "macro"
        ]
        states = {name: self._recalled.pop(name) for name in ready}
        self.scores.add_scores(MetricScores.from_states([states], finalizers))

    def _fault(self, batches: Sequence[Scored], skipped: float) -> str | None:
        for batch in batches:
            for name, entry in batch.scores.weighted_entries():
                if not (value := entry.final_value()).isfinite():
                    return f"{name} is {value.item()} in {self._place(batch)}"
        if skipped == RESCALED:
            return None
        return f"The gradient is not finite in {self._place(batches[-1])}"

    def _place(self, batch: Scored) -> str:
        named = isinstance(batch.names, list) and any(batch.names)
        names = f" ({', '.join(map(str, batch.names))})" if named else ""
        return f"batch {batch.batch_index} of epoch {self.epoch}{names}"


def _moved(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return map_tensors(lambda tensor: tensor.to(device), state)
