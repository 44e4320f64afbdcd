"""`MetricEntry`: one metric's result, with all that is needed to read it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadTypeError, BadValueError
from srforge.metrics.core.checks import Check, condense, enforce, host_can_read
from srforge.metrics.core.tally import (
    FOLD_EVERY,
    ByClass,
    Chunk,
    Rules,
    Tally,
    at_least_one,
    checked_rules,
    collapse,
    mean_of_parts,
    parts_of,
)
from srforge.ops.precision import working_dtype

Finalize = Callable[[Any], Any]


class MetricEntry:
    """A metric's raw result with its direction, its weight and the rule that makes it one number.

    `raw` is `[B]` or a scalar under `macro`; under `micro` and `custom` it holds the parts that
    `reductions` collapses and `finalize` finishes. With `bands`, it is a dict of those by band.
    `support` (by band too) is 0 for each sample that had nothing valid to score; so is its `raw`.
    Parts with one rule may come as the `columns` of one tensor, which is quicker to accumulate.
    `ideal` is the best value of a score that can be too high as well as too low.

    >>> MetricEntry(torch.tensor([30.0, 32.0]), best_min=False, weight=0.5).weighted_batch()
    tensor([-15., -16.])
    """

    __slots__ = (
        "_checks",
        "_columns",
        "_tallies",
        "aggregate",
        "bands",
        "best_min",
        "finalize",
        "ideal",
        "weight",
    )

    def __init__(
        self,
        raw: Any,
        best_min: bool,
        weight: float,
        finalize: Finalize | None = None,
        reductions: Rules | None = None,
        aggregate: str = "macro",
        bands: bool = False,
        *,
        support: Any = None,
        size: int | None = None,
        checks: Sequence[Check] = (),
        columns: tuple[str, ...] = (),
        ideal: float | None = None,
    ) -> None:
        self.best_min, self.weight, self.finalize = best_min, weight, finalize
        self.aggregate, self._checks = aggregate, checks
        self._columns, self.ideal = columns, ideal
        self._tallies: dict[Any, Tally]
        if aggregate == "macro" and type(raw) is Tensor and size is None and raw.ndim:
            # Nearly every call of a metric ends here.
            self.bands = False
            self._tallies = {None: Tally(Chunk(raw, support, raw.shape[0]), "mean")}
            return
        self.bands = bands or (aggregate == "macro" and isinstance(raw, dict))
        rules = "mean" if aggregate == "macro" else checked_rules(reductions, aggregate)
        self._tallies = {}
        if self.bands:
            for band, part in raw.items():
                self._tallies[band] = Tally(_chunk(part, (support or {}).get(band), size), rules)
        else:
            self._tallies[None] = Tally(_chunk(raw, support, size), rules)

    @property
    def raw(self) -> Any:
        """What the metric returned: a tensor, a dict of parts, or a dict of either by band."""
        return self._by_band(lambda tally: self._named(tally.samples().raw))

    @property
    def reductions(self) -> Rules:
        return self._first().rules

    @property
    def size(self) -> int:
        """The number of samples held."""
        return self._first().size

    @property
    def device(self) -> torch.device:
        return self._first().latest().first_part().device

    @property
    def sign(self) -> int:
        """1 if lower is better, else −1."""
        return 1 if self.best_min else -1

    def loss(self, value: Any) -> Any:
        """One of its values on a scale on which lower is better, to rank by."""
        return self.sign * value if self.ideal is None else abs(value - self.ideal)

    @property
    def left_out(self) -> int:
        """How many samples had nothing valid to score, in any band, and so are in no average."""
        if self.bands:
            return self.size - int(self.scored_samples().sum())
        return self.size - int(self._first().totals().scored)

    def scored_samples(self) -> Tensor:
        """`[B]`: true for each sample that had something valid to score."""
        return torch.stack([tally.samples().valid() for tally in self._tallies.values()]).any(0)

    def as_raw(self) -> Any:
        return self.raw

    def as_opt(self) -> Any:
        """Signed so that lower is better. A micro or custom entry gives its finished values."""
        return self._scaled(self.sign)

    def as_weighted(self) -> Any:
        """Signed and weighted. A custom entry, which enters no total, is left as it is."""
        return self._scaled(self._factor())

    def raw_batch(self) -> Tensor:
        """`[B]`: each sample's score, averaged over the bands in which it has one."""
        if self.aggregate != "macro":
            raise BadTypeError(
                f"A {self.aggregate} entry holds the parts of one value, not a score per sample. "
                "Read final_value(), or use aggregate='macro'."
            )
        if not self.bands:
            return self._tallies[None].samples().scores()
        chunks = [tally.samples() for tally in self._tallies.values()]
        scores = torch.stack([chunk.scores() for chunk in chunks])
        if all(chunk.support is None for chunk in chunks):
            return scores.mean(0)
        return scores.sum(0) / torch.stack([chunk.valid() for chunk in chunks]).sum(0).clamp_min(1)

    def opt_batch(self) -> Tensor:
        return _times(self.raw_batch(), self.sign)

    def weighted_batch(self) -> Tensor:
        return _times(self.raw_batch(), self._factor())

    def final_value(self) -> Tensor:
        """The one number for all that the entry holds; 0 if nothing was valid."""
        self.enforce_checks()
        return self.unchecked_value()

    def weighted(self, value: Tensor) -> Tensor:
        """One of this entry's values, signed and weighted as `as_weighted` does."""
        return _times(value, self._factor())

    def unchecked_value(self) -> Tensor:
        """`final_value` without waiting for the device to report on the checks of values."""
        tallies = list(self._tallies.values())
        if not self.bands or (self.aggregate == "custom" and not tallies[0].keeps_samples()):
            return self._finish(tallies)[0]
        values, counts = zip(*(self._finish([tally]) for tally in tallies), strict=True)
        return torch.stack(values).sum() / at_least_one(sum(count > 0 for count in counts))

    def band_values(self) -> dict[str, Tensor]:
        """The one number of each band. A band in which nothing was valid has none."""
        if not self.bands:
            return {}
        finished = {band: self._finish([tally]) for band, tally in self._tallies.items()}
        readable = host_can_read()
        return {band: value for band, (value, n) in finished.items() if not readable or n > 0}

    def band_batches(self) -> dict[str, Tensor]:
        """The per-sample scores of each band of a macro entry."""
        return self._by_band(lambda tally: tally.samples().scores()) if self.bands else {}

    def class_values(self) -> dict[str, Tensor | None]:
        """The score of each class, if the entry is their pooled mean. An absent class has None."""
        if self.bands or self.aggregate != "micro" or self.finalize is None:
            return {}
        if self._columns or self.reductions != "sum" or not host_can_read():
            return {}
        if not isinstance(scores := self.finalize(collapse([self._first()])[0]), ByClass):
            return {}
        each = zip(scores.names, scores.values, scores.present.tolist(), strict=True)
        return {name: value if present else None for name, value, present in each}

    def pooled_parts(self) -> dict[str, Tensor]:
        """The collapsed parts of an unbanded micro or custom entry."""
        if self.bands or self.aggregate == "macro":
            return {}
        parts = self._first().totals().parts
        return self._named(*parts.values()) if self._columns else parts

    def scalar_parts(self) -> dict[str, Tensor]:
        """Those of the pooled parts that are single numbers."""
        return {name: part for name, part in self.pooled_parts().items() if name and not part.ndim}

    def enforce_checks(self) -> None:
        """Raise if a value that was scored on a GPU turned out to be out of range."""
        if self._checks and host_can_read():
            enforce(self._checks)
            self._checks = ()

    def extend(self, other: "MetricEntry", name: str = "The metric") -> None:
        """Append the samples of another entry of the same metric."""
        for trait in ("weight", "best_min", "aggregate"):
            if getattr(self, trait) != getattr(other, trait):
                raise BadValueError(
                    f"{name} changed its {trait} from {getattr(self, trait)} to "
                    f"{getattr(other, trait)} between batches, so they have no common average. "
                    "Change it between epochs, with a LossScheduler."
                )
        if self._tallies.keys() != other._tallies.keys():
            before, after = (sorted(e._tallies) if e.bands else "none" for e in (self, other))
            raise BadValueError(
                f"{name} changed its bands from {before} to {after} between batches. "
                "Give every sample the same bands."
            )
        for band, tally in self._tallies.items():
            tally.append(other._tallies[band].samples())
        self._checks = [*self._checks, *other._checks]
        if len(self._checks) > FOLD_EVERY:
            self._checks = condense(self._checks)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "MetricEntry":
        """A new entry with `function` applied to every tensor."""
        checks = [check._replace(values=function(check.values)) for check in self._checks]
        return self._with((t.samples().map(function) for t in self._tallies.values()), checks)

    def for_accumulation(self, batch_size: int) -> "MetricEntry":
        """A copy without a graph. A macro one gets exactly one number for each sample."""
        chunks = [
            tally.samples().map(lambda t: t.detach().clone()) for tally in self._tallies.values()
        ]
        if self.aggregate == "macro":
            chunks = [chunk.one_per_sample(batch_size) for chunk in chunks]
        return self._with(chunks, self._checks)

    def state(self) -> dict[str, Any]:
        """Plain values on the CPU. With `finalize`, they are the arguments that build the entry."""
        self.enforce_checks()
        moved = self.mapped(lambda tensor: tensor.detach().cpu())
        rules = self.reductions
        return {
            "raw": moved._by_band(lambda tally: tally.samples().raw),
            "best_min": self.best_min,
            "weight": self.weight,
            "reductions": rules if isinstance(rules, str) else dict(rules),
            "aggregate": self.aggregate,
            "bands": self.bands,
            "support": moved._by_band(lambda tally: tally.samples().support),
            "size": self.size,
            "columns": self._columns,
            "ideal": self.ideal,
        }

    def __repr__(self) -> str:
        return f"MetricEntry({self.raw}, best_min={self.best_min}, weight={self.weight})"

    def _with(self, chunks: Iterable[Chunk], checks: Sequence[Check]) -> "MetricEntry":
        entry = MetricEntry.__new__(MetricEntry)
        entry.best_min, entry.weight, entry.finalize = self.best_min, self.weight, self.finalize
        entry.aggregate, entry.bands, entry._checks = self.aggregate, self.bands, checks
        entry._columns, entry.ideal = self._columns, self.ideal
        rules = self.reductions
        entry._tallies = {b: Tally(c, rules) for b, c in zip(self._tallies, chunks, strict=True)}
        return entry

    def _first(self) -> Tally:
        return next(iter(self._tallies.values()))

    def _by_band(self, read: Callable[[Tally], Any]) -> Any:
        if self.bands:
            return {band: read(tally) for band, tally in self._tallies.items()}
        return read(self._tallies[None])

    def _named(self, raw: Any) -> Any:
        return dict(zip(self._columns, raw.unbind(-1), strict=True)) if self._columns else raw

    def _factor(self) -> float:
        return 1 if self.aggregate == "custom" else self.sign * self.weight

    def _scaled(self, factor: float) -> Any:
        if self.aggregate == "macro":
            return self._by_band(lambda tally: _times(tally.samples().raw, factor))
        return self._by_band(lambda tally: _times(self._finish([tally])[0], factor))

    def _finish(self, tallies: Sequence[Tally]) -> tuple[Tensor, Any]:
        collapsed, scored = collapse(tallies)
        parts = list(parts_of(tallies[0].latest().raw).values())
        if self.aggregate == "macro":
            assert isinstance(collapsed, Tensor)
            return collapsed.mean().to(working_dtype(parts[0])), scored
        if tallies[0].keeps_samples() and scored == 0:
            return parts[0].new_zeros((), dtype=working_dtype(parts[0])), scored
        finalize = mean_of_parts if self.finalize is None else self.finalize
        value = _as_tensor(finalize(self._named(collapsed)))
        if value.numel() != 1:
            raise BadValueError(
                f"finalize must return one number, but returned shape {list(value.shape)}. "
                "Declare reductions to collapse the samples, or reduce them in finalize."
            )
        value = value.reshape(()) if value.ndim else value
        if self.aggregate == "micro" and any(part.dtype == torch.float32 for part in parts):
            value = value.float()
        return value.masked_fill(scored == 0, 0) if isinstance(scored, Tensor) else value, scored


def _chunk(raw: Any, support: Tensor | None, size: int | None) -> Chunk:
    if size is None:
        if type(raw) is not Tensor and not isinstance(raw, dict):
            raw = _as_tensor(raw)
        shape = raw.shape if type(raw) is Tensor else next(iter(parts_of(raw).values())).shape
        size = shape[0] if shape else 1
    return Chunk(raw, support, size)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, ByClass):
        return value.mean()
    # torch.as_tensor would move a tensor to the default device.
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def _times(values: Tensor, factor: float) -> Tensor:
    return values * factor if factor else torch.zeros_like(values)
