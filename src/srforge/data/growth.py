"""How much larger than its input a step's result can be, and the limits on that."""

from typing import NamedTuple

MAX_SCALE = 64
MAX_CHANNELS = 4096
NOMINAL_SIDE = 256
"""The side of the input that a step with a fixed output size is taken to enlarge."""


class Size(NamedTuple):
    """A bound on a picture: its side as a multiple of the first input's, and its channels.

    A step that changes it by more than its `scale` says so in a method `grown(size)`.
    """

    side: float = 1
    channels: int = 1
