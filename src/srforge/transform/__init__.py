"""Steps that change an entry: in a dataset, after a model or between models."""

from srforge.transform import data, entry, frames
from srforge.transform.base import DataTransform, EntryTransform, Inverse

# A transform is exported once, by the module that the manual lists it under.
from srforge.transform.data import *  # noqa: F403
from srforge.transform.entry import *  # noqa: F403
from srforge.transform.frames import *  # noqa: F403

__all__ = ["DataTransform", "EntryTransform", "Inverse"]
__all__ += data.__all__
__all__ += entry.__all__
__all__ += frames.__all__
