"""`RunState`: how far a run has come, and all that its next step depends on."""

import json
from typing import Any

import torch
from torch import Tensor

from srforge.distributed import World
from srforge.errors import BadFileError, is_out_of_memory
from srforge.tracking import Record
from srforge.training.state.randomness import RandomStreams, separate_ranks


class RunState:
    """The side of a trainer that its hooks see, and that a checkpoint holds.

    Attributes:
        epoch: The number of finished epochs.
        stopped: Whether the stop condition has ended the run.
        history: A record of each finished epoch.
    """

    def __init__(self, device: torch.device) -> None:
        self.epoch, self.stopped = 0, False
        self.history: list[Record] = []
        self._history_lines: list[str] = []
        self._streams = RandomStreams(device)

    @property
    def steps(self) -> int:
        """The steps of the run so far, skipped ones included."""
        raise NotImplementedError

    def kept_weights(self) -> dict[str, Tensor]:
        """What a model file holds."""
        raise NotImplementedError

    def _parts(self) -> dict[str, Any]:
        """Those that save and restore their own state, by their keys in a checkpoint."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Every process must call this."""
        # As text, each record is encoded once, and not walked again by every later checkpoint.
        self._history_lines += map(json.dumps, self.history[len(self._history_lines) :])
        return {
            "epochs_done": self.epoch,
            "stopped": self.stopped,
            "history": "\n".join(self._history_lines),
            "random": World.current().gather(self._streams.state_dict()),
        } | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state | {"divergence": state.get("divergence") or {}}  # Format 1 has none.
        for name, part in self._parts().items():
            try:
                part.load_state_dict(state[name])
            except (KeyError, ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise BadFileError(
                    f"The checkpoint does not fit this trainer's {name} ({error}). Resume with the "
                    "settings that made it, or train in another folder."
                ) from error
        self.epoch, self.stopped = state["epochs_done"], state["stopped"]
        self._history_lines = state.get("history", "").splitlines()
        self.history = list(map(json.loads, self._history_lines))
        rank, streams = World.current().rank, state["random"]
        if rank < len(streams):
            self._streams.load_state_dict(streams[rank])
        else:
            separate_ranks(rank, self.epoch)
