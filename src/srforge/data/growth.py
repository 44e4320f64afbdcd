"""How much larger than its input a step's result can be, and the limits on that."""

from typing import NamedTuple

MAX_SCALE = 64
MAX_CHANNELS = 4096
NOMINAL_SIDE = 64
"""The side of the input that a step with a fixed output size is taken to enlarge.

It is small, since neither tiles nor a small input spare such a step any memory.
"""


class Size(NamedTuple):
    """A bound on a picture: its side as a multiple of the first input's, and its channels.

    Every model and transform says what it makes of one, in its method `grown`.
    """

    side: float = 1
    channels: int = 1
