"""The two kinds of best: the epoch that is kept, and each metric's own peak."""

import copy
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from srforge.metrics import MetricEntry, MetricScores

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """An epoch's validation total (NaN if it has none), and how it compares with earlier ones."""

    total: float
    is_best: bool
    restarted: bool


class Bests:
    """Follows the validation scores, and holds the run's summary."""

    def __init__(self) -> None:
        self.summary: dict[str, Any] = {}
        self._total_terms: list[tuple[str, float]] | None = None
        self.forget()

    def update(
        self, epoch: int, scores: MetricScores, total_terms: list[tuple[str, float]]
    ) -> Verdict:
        """Judge an epoch. `total_terms` says what its total is made of."""
        values = on_host(scores.as_summary_dict())
        total = math.nan if scores.is_empty() else values["total"]
        if self._total_terms not in (None, total_terms):
            self._lowest, self._restarted = math.inf, True
            log.info("Epoch %d is validated by a new criterion; the best starts afresh.", epoch)
        restarted, self._restarted = self._restarted, False
        if not total_terms and self._total_terms != total_terms:
            log.warning("No validation metric has a weight, so the latest epoch counts as best.")
        self._total_terms = total_terms
        if not math.isfinite(total):
            found = "nothing valid to score" if scores.is_empty() else f"a total of {total}"
            log.warning("Validation found %s in epoch %d, which cannot be the best.", found, epoch)
            total = math.nan
        is_best = total < self._lowest or not total_terms
        if is_best:
            self._lowest = total
            self.summary.update(best_epoch=epoch, best_losses=values)
        for name, entry in scores:
            if entry.left_out < entry.size:
                self._peak([name], entry.final_value().item(), entry, epoch)
                for band, value in entry.band_values().items():
                    self._peak([name, str(band)], value.item(), entry, epoch)
        return Verdict(total, is_best, restarted)

    def is_same_as_best(self, scores: MetricScores) -> bool:
        """Whether these are the values of the best epoch, up to the rounding of another device."""
        new, old = on_host(scores.as_raw_flat_dict()), self.summary["best_losses"]["raw"]
        return all(math.isclose(new.get(name, math.nan), old[name], rel_tol=1e-4) for name in old)

    def forget(self) -> None:
        """Drop every best, since the scores to come cannot be compared with them."""
        self.summary.update(best_epoch=None, best_losses={}, best_per_metric={})
        self._lowest, self._restarted = math.inf, self._total_terms is not None

    def _peak(self, path: list[str], value: float, entry: MetricEntry, epoch: int) -> None:
        if not math.isfinite(value):
            return
        peak = self.summary["best_per_metric"]
        for key in path:
            peak = peak.setdefault(key, {})
        if "value" not in peak or entry.loss(value) < entry.loss(peak["value"]):
            peak.update(value=value, epoch=epoch)

    def state_dict(self) -> dict[str, Any]:
        summary = copy.deepcopy(self.summary)
        return {"summary": summary, "lowest": self._lowest, "yardstick": self._total_terms}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.summary = state["summary"]
        self._lowest, self._total_terms = state["lowest"], state["yardstick"]


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested scalar tensors as Python numbers."""
    return {
        key: value.item() if isinstance(value, Tensor) else on_host(value)
        for key, value in values.items()
    }
