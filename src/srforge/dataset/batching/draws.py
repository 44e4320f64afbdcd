"""The random choices of an epoch, as a pure function of the seed and the epoch's number."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from srforge.transform.geometry import flip_rotate

# `top` and `left` are shares of the room that a patch has, `code` is for `flip_rotate`, and `seed`
# is for whatever else is random about the sample.
DRAW = np.dtype([("index", "i8"), ("top", "f8"), ("left", "f8"), ("code", "i8"), ("seed", "i8")])


def draw_epoch(samples: int, count: int, seed: int, epoch: int, augment: bool) -> np.ndarray:
    """`count` draws that go through all samples in a new order, again and again."""
    generator = np.random.default_rng([seed % 2**64, epoch])
    passes = np.tile(np.arange(samples), (math.ceil(count / samples), 1))
    draws = np.zeros(count, DRAW)
    draws["index"] = generator.permuted(passes, axis=1).ravel()[:count]
    draws["top"], draws["left"] = generator.random((2, count))
    draws["seed"] = generator.integers(2**32, size=count)
    if augment:
        draws["code"] = generator.integers(8, size=count)
    return draws


def first_draws(indices: list[int]) -> np.ndarray:
    """Draws of the top left patch of these samples."""
    return np.array([(index, 0, 0, 0, 0) for index in indices], DRAW)


@cache
def corners() -> np.ndarray:
    """For each code, the `(row, column)` in a 2x2 image that lands top left, below and beside."""
    image = torch.arange(4).view(2, 2)
    moved = np.stack([flip_rotate(image, code).flatten().numpy() for code in range(8)])
    return np.stack(np.divmod(moved[:, [0, 2, 1]], 2), axis=-1)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Leave the global generators of torch, NumPy and Python as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def reseed(seed: int) -> None:
    """Seed the global generators that a dataset or a transform draws from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def seeded(seed: int, index: int) -> Iterator[None]:
    """The same random numbers whenever this sample is read, at no cost to anyone else's."""
    with own_randomness():
        reseed(int(np.random.SeedSequence([seed % 2**64, index]).generate_state(1)[0]))
        yield
