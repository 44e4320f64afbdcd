"""The scores of single images, kept without a tensor for each."""

import pickle
from collections.abc import Hashable
from typing import Any

from srforge.metrics import MetricScores


class PackedScores:
    """Scores in one buffer. Kept as tensors, each would pin an image's worth of freed memory."""

    def __init__(self) -> None:
        self.buffer, self.places = bytearray(), dict[Hashable, tuple[int, int]]()
        self.finalizers: dict[str, Any] = {}

    def __setitem__(self, key: Hashable, scores: MetricScores) -> None:
        start = len(self.buffer)
        self.buffer += pickle.dumps(scores.state())
        self.places[key] = start, len(self.buffer)
        self.finalizers |= {name: entry.finalize for name, entry in scores if entry.finalize}

    def __getitem__(self, key: Hashable) -> MetricScores:
        state = pickle.loads(self.buffer[slice(*self.places[key])])
        return MetricScores.from_states([state], self.finalizers)
