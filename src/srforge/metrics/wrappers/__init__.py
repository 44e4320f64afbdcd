"""Metrics that build on another metric."""

from srforge.metrics.wrappers.corrected import CorrectedLoss
from srforge.metrics.wrappers.uncertainty import UncertaintyLoss

__all__ = ["CorrectedLoss", "UncertaintyLoss"]
