"""`MetricScores`: the results of several metrics, for a batch or for an epoch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadTypeError, BadValueError, MissingFieldError, did_you_mean
from srforge.metrics.core.metric_entry import Finalize, MetricEntry


class MetricScores:
    """One `MetricEntry` for each metric name.

    Totals and `add_scores` never wait for a GPU. The methods that report one number per metric
    do, once, to raise any failed check of the values that were scored there.

    >>> scores = MetricScores.single("PSNR", torch.tensor([30.0, 32.0]), best_min=False, weight=1)
    >>> scores.as_summary_dict()
    {'PSNR': tensor(-31.), 'total': tensor(-31.), 'raw': {'PSNR': tensor(31.)}}
    """

    __slots__ = ("_accumulating", "metrics")

    def __init__(self, metrics: Mapping[str, MetricEntry] | None = None) -> None:
        self.metrics: dict[str, MetricEntry] = {}
        self._accumulating: dict[str, MetricEntry] = {}
        if metrics:
            for name, entry in metrics.items():
                self[name] = entry

    @classmethod
    def empty(cls) -> "MetricScores":
        return cls()

    @classmethod
    def single(
        cls, name: str, raw: Any, *, best_min: bool, weight: float, **options: Any
    ) -> "MetricScores":
        """Scores of one metric; the arguments are those of `MetricEntry`."""
        return cls({name: MetricEntry(raw, best_min, weight, **options)})

    def __getitem__(self, name: str) -> MetricEntry:
        if name not in self.metrics:
            raise MissingFieldError(
                f"There is no score {name!r}; there are: {', '.join(self.metrics) or 'none'}."
                f"{did_you_mean(name, self.metrics)}"
            )
        return self.metrics[name]

    def __setitem__(self, name: str, entry: MetricEntry) -> None:
        if not isinstance(entry, MetricEntry):
            raise BadTypeError(
                f"The score {name!r} must be a MetricEntry, not a {type(entry).__name__}. "
                "Wrap it: MetricEntry(value, best_min=True, weight=1.0)."
            )
        self.metrics[name] = entry

    def __contains__(self, name: object) -> bool:
        return name in self.metrics

    def __iter__(self) -> Iterator[tuple[str, MetricEntry]]:
        return iter(self.metrics.items())

    def __len__(self) -> int:
        return len(self.metrics)

    def __repr__(self) -> str:
        return f"MetricScores({self.metrics})"

    @property
    def size(self) -> int:
        """The number of samples held."""
        return max([1] + [entry.size for entry in self.metrics.values()])

    def weighted_entries(self) -> list[tuple[str, MetricEntry]]:
        """The names and entries of the scores that enter the total."""
        return [(n, e) for n, e in self.metrics.items() if e.weight and e.aggregate != "custom"]

    def total_weighted(self) -> Tensor:
        """`[B]`: the sum of weight × sign × score, which training minimises."""
        return self._total([(name, e, e.sign * e.weight) for name, e in self.weighted_entries()])

    def total_raw(self) -> Tensor:
        """`[B]`: the plain sum of the macro and micro scores."""
        return self._total([(name, e, 1) for name, e in self if e.aggregate != "custom"])

    def is_empty(self) -> bool:
        """Whether no metric that enters the total had anything valid to score."""
        return all(entry.left_out == entry.size for _, entry in self.weighted_entries() or self)

    def mean_raw(self) -> dict[str, Tensor]:
        return {name: entry.final_value() for name, entry in self}

    def mean_weighted(self) -> dict[str, Tensor]:
        return {name: entry.weighted(entry.final_value()) for name, entry in self}

    def as_raw_dict(self) -> dict[str, Any]:
        return {name: entry.raw for name, entry in self}

    def as_weighted_dict(self) -> dict[str, Any]:
        return {name: entry.as_weighted() for name, entry in self}

    def as_raw_flat_dict(
        self, reduce_batch: bool = True, include_metric_totals: bool = True
    ) -> dict[str, Tensor]:
        """Values under `name`, `name.band` and `name.class`, and pooled parts under `name.part`."""
        flat: dict[str, Tensor] = {}
        for name, entry in self:
            flat |= _flat(name, entry, reduce_batch, include_metric_totals)
            parts = (entry.class_values() | entry.scalar_parts()).items()
            flat |= {f"{name}.{part}": value for part, value in parts if value is not None}
        return flat

    def as_weighted_flat_dict(
        self,
        reduce_batch: bool = True,
        include_metric_totals: bool = True,
        include_global_total: bool = True,
        global_total_key: str = "total",
    ) -> dict[str, Tensor]:
        """Signed and weighted values, and their total. Custom values stand unweighted."""
        flat = {
            key: entry.weighted(value)
            for name, entry in self
            for key, value in _flat(name, entry, reduce_batch, include_metric_totals).items()
        }
        if include_global_total and reduce_batch:
            # Not the mean of `total_weighted()`, in which a sample with nothing to score counts.
            terms = (entry.weighted(entry.final_value()) for _, entry in self.weighted_entries())
            flat[global_total_key] = sum(terms, self._zeros(1)[0])
        elif include_global_total:
            flat[global_total_key] = self.total_weighted()
        return flat

    def as_summary_dict(self) -> dict[str, Any]:
        """The weighted flat dict, with the raw flat dict under `raw`."""
        return {**self.as_weighted_flat_dict(), "raw": self.as_raw_flat_dict()}

    def merge(self, other: "MetricScores") -> "MetricScores":
        """New scores with the metrics of both."""
        if shared := [name for name in other.metrics if name in self.metrics]:
            raise BadValueError(
                f"Both scores hold {shared[0]!r}. Give one of the metrics another name, or use "
                "add_scores to append a batch of the same metric."
            )
        return MetricScores(self.metrics | other.metrics)

    def add_scores(self, other: "MetricScores") -> None:
        """Append another batch in place, without its graph. A score map becomes its mean."""
        batch_size = other.size
        for name, entry in other:
            added = entry.for_accumulation(batch_size)
            held = self.metrics.get(name)
            if held is not None:
                if held is not self._accumulating.get(name):  # It may belong to other scores too.
                    held = held.for_accumulation(self.size)
                held.extend(added, name)
            self._accumulating[name] = added if held is None else held
        self.metrics |= {name: self._accumulating[name] for name in other.metrics}

    def detached(self, cpu: bool = True) -> "MetricScores":
        """A copy cut from the autograd graph. With `cpu=False` it stays on its device."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu" if cpu else tensor.device, copy=True)

        if cpu:
            for _, entry in self:
                entry.enforce_checks()
        return MetricScores({name: entry.mapped(copy) for name, entry in self})

    def state(self) -> dict[str, dict[str, Any]]:
        """Plain values on the CPU, to send to another process."""
        return {name: entry.state() for name, entry in self}

    @classmethod
    def from_states(
        cls, states: Iterable[Mapping[str, dict[str, Any]]], finalizers: Mapping[str, Finalize]
    ) -> "MetricScores":
        """The scores of several processes as one. A state holds no code, hence `finalizers`."""
        scores = cls()
        for state in states:
            entries = {n: MetricEntry(**s, finalize=finalizers.get(n)) for n, s in state.items()}
            scores.add_scores(cls(entries))
        return scores

    def _zeros(self, size: int) -> Tensor:
        for entry in self.metrics.values():
            return torch.zeros(size, device=entry.device)
        return torch.zeros(size)

    def _total(self, terms: list[tuple[str, MetricEntry, float]]) -> Tensor:
        size = self.size
        total = None
        for name, entry, factor in terms:
            term = entry.raw_batch() if entry.aggregate == "macro" else entry.unchecked_value()
            if term.numel() not in (1, size):
                raise BadValueError(
                    f"{name} holds {len(term)} samples and another metric {size}, so there is no "
                    "total per sample. Read as_summary_dict()['total'] instead."
                )
            if total is not None:
                total = total.add(term, alpha=factor)
            else:  # A product with a Python number takes several times as long as a copy.
                total = term.clone() if factor == 1 and term.is_floating_point() else term * factor
        if total is None:
            return self._zeros(size)
        return total if total.shape == (size,) else total.expand(size)


def _flat(name: str, entry: MetricEntry, reduce: bool, with_total: bool) -> dict[str, Tensor]:
    entry.enforce_checks()
    per_sample = not reduce and entry.aggregate == "macro"
    bands = entry.band_batches() if per_sample else entry.band_values()
    flat = {f"{name}.{band}": value for band, value in bands.items()}
    if with_total or not entry.bands:
        flat[name] = entry.raw_batch() if per_sample else entry.final_value()
    return flat
