"""Numbers computed once from a dataset, to be handed to a loss or a transform as constants."""

from srforge.dataset.stats.classes import class_counts, get_class_weights
from srforge.dataset.stats.report import (
    FieldSummary,
    SpatialSizes,
    field_report,
    indices_with_coverage,
    mask_coverage,
    spatial_sizes,
)
from srforge.dataset.stats.values import ChannelStats, ValueRange, channel_mean_std, value_range

__all__ = [
    "ChannelStats",
    "FieldSummary",
    "SpatialSizes",
    "ValueRange",
    "channel_mean_std",
    "class_counts",
    "field_report",
    "get_class_weights",
    "indices_with_coverage",
    "mask_coverage",
    "spatial_sizes",
    "value_range",
]
