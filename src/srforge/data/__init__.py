"""The record that flows through a pipeline, and how components are bound to its fields."""

from srforge.data.binding import Bindable, Binding, Call, Parameters, is_built_in
from srforge.data.entry import Entry, as_batch, batch_size_of, map_tensors, named_tensors
from srforge.data.spec import FieldSpec

__all__ = [
    "Bindable",
    "Binding",
    "Call",
    "Entry",
    "FieldSpec",
    "Parameters",
    "as_batch",
    "batch_size_of",
    "is_built_in",
    "map_tensors",
    "named_tensors",
]
