"""Running a model on images that are too large for it, for validation and prediction alike."""

from srforge.tiling.stitching import Pictures, Tiling, Window, assembled, stitched
from srforge.tiling.tiles import Reader, Tiler, frame_count, run_in_tiles

__all__ = [
    "Pictures",
    "Reader",
    "Tiler",
    "Tiling",
    "Window",
    "assembled",
    "frame_count",
    "run_in_tiles",
    "stitched",
]
