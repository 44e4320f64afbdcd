"""The processes of one run, and what they tell each other."""

from srforge.distributed.launch import join, pick_device
from srforge.distributed.world import World

__all__ = ["World", "join", "pick_device"]
