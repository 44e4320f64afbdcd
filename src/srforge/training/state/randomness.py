"""The random generators that a run draws from."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def separate_ranks(rank: int, epoch: int) -> None:
    """Processes that were seeded alike must not draw the same dropout and noise."""
    if rank:
        seed_everything(hash((torch.initial_seed(), rank, epoch)) % 2**63)


def host_state() -> dict[str, Any]:
    """The state of the global generators on the CPU, as plain values that can be compared."""
    kind, keys, *rest = np.random.get_state(legacy=True)
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


def set_host_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))


class RandomStreams:
    """One process's generators: the global ones, its device's, and those of any `DataLoader`."""

    def __init__(self, device: torch.device, loaders: Iterable[object] = ()) -> None:
        self.device = device
        owners = [part for loader in loaders for part in (loader, getattr(loader, "sampler", None))]
        found = [getattr(owner, "generator", None) for owner in owners]
        self._generators = [each for each in found if isinstance(each, torch.Generator)]

    def state_dict(self) -> dict[str, Any]:
        state = host_state() | {"loaders": [each.get_state() for each in self._generators]}
        if self.device.type != "cpu":
            module = torch.get_device_module(self.device)
            state[self.device.type] = module.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_host_state(state)
        for generator, saved in zip(self._generators, state["loaders"], strict=False):
            generator.set_state(saved)
        if self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type], self.device)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Whatever the block draws will be drawn again."""
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)
