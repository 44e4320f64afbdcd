"""The names of `srforge.tiling` that describe pieces of a result."""

from srforge.tiling import Pictures, Window

__all__ = ["Pictures", "Window"]
