"""The samples that one metric has scored on one band, and the one merge of them.

Batches, bands and processes are all combined here.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import map_tensors
from srforge.errors import BadTypeError, BadValueError, one_of
from srforge.ops.masking import blank, per_sample
from srforge.ops.precision import divide_or_zero, exact_dtype, working_dtype

Raw = Tensor | dict[str, Tensor]
Rules = str | Mapping[str, str]
RULES = ("sum", "mean", "min", "max", "cat")
POOLED_RULES = {"sum": "sum", "count": "sum"}

# Batches are folded into running totals in groups: a step then adds no tensor work, and a read
# costs the same however many came before.
FOLD_EVERY = 64
_ONLY_PART = ""


class Chunk(NamedTuple):
    """Some samples: their values or named parts, and how much of each was valid (None: all).

    The values of a sample with nothing valid are 0.
    """

    raw: Any
    support: Tensor | None
    size: int

    def map(self, function: Callable[[Tensor], Tensor]) -> "Chunk":
        support = None if self.support is None else function(self.support)
        return Chunk(map_tensors(function, self.raw), support, self.size)

    def first_part(self) -> Tensor:
        return next(iter(parts_of(self.raw).values()))

    def valid(self) -> Tensor:
        """`[B]`: true for each sample that had something to score."""
        if self.support is not None:
            return self.support > 0
        return self.first_part().new_ones(self.size, dtype=torch.bool)

    def scores(self) -> Tensor:
        """`[B]`: the value of each sample, or the mean of its map."""
        if self.raw.ndim == 1:
            return self.raw
        return per_sample(self.raw).mean(1) if self.raw.ndim else self.raw[None]

    def one_per_sample(self, batch_size: int) -> "Chunk":
        if self.raw.ndim == 0:
            return Chunk(self.raw.expand(batch_size), None, batch_size)
        return Chunk(self.scores(), self.support, self.size)


class Totals(NamedTuple):
    """Parts collapsed over the samples that had something to score, and the number of those."""

    parts: dict[str, Tensor]
    scored: Tensor | int


class ByClass(NamedTuple):
    """A score of each class, along the last axis, which stands for the mean of the `present` ones.

    A metric's `finalize` may return it.
    """

    names: tuple[str, ...]
    values: Tensor
    present: Tensor

    def mean(self) -> Tensor:
        return divide_or_zero(blank(self.values, self.present).sum(-1), self.present.sum(-1))

    def __float__(self) -> float:
        return float(self.mean())


def checked_rules(reductions: Rules | None, aggregate: str) -> Rules:
    """The rules of a micro or custom score, whose metric may have declared none."""
    if reductions == "sum" and aggregate == "micro":
        return reductions
    one_of("MetricEntry", "aggregate", aggregate, ("macro", "micro", "custom"))
    if reductions is None:
        return POOLED_RULES if aggregate == "micro" else "cat"
    for rule in [reductions] if isinstance(reductions, str) else reductions.values():
        one_of("A metric's parts", "reductions", rule, RULES)
    return reductions


def rule_of(rules: Rules, part: str) -> str:
    return rules if isinstance(rules, str) else rules.get(part, "cat")


def parts_of(raw: Raw) -> dict[str, Tensor]:
    return raw if isinstance(raw, dict) else {_ONLY_PART: raw}


class Tally:
    """A growing list of samples with running totals."""

    __slots__ = ("_folded", "_recent", "_totals", "rules", "size")

    def __init__(self, chunk: Chunk, rules: Rules) -> None:
        self.rules, self.size = rules, chunk.size
        self._recent = [chunk]
        self._folded: list[Chunk] = []
        self._totals: Sequence[Totals] = ()

    def append(self, chunk: Chunk) -> None:
        if len(self._recent) == FOLD_EVERY:
            joined = _join(self._recent)
            self._folded.append(joined)
            self._totals = [_merge([*self._totals, _collapse(joined, self.rules)], self.rules)]
            self._recent = []
        self._recent.append(chunk)
        self.size += chunk.size

    def samples(self) -> Chunk:
        """Every sample so far."""
        return _join([*self._folded, *self._recent]) if self._folded else _join(self._recent)

    def latest(self) -> Chunk:
        return self._recent[-1]

    def totals(self) -> Totals:
        return _merge([*self._totals, _collapse(_join(self._recent), self.rules)], self.rules)

    def keeps_samples(self) -> bool:
        """Whether any part follows the rule `cat`."""
        return any(rule_of(self.rules, part) == "cat" for part in parts_of(self.latest().raw))


def collapse(tallies: Sequence[Tally]) -> tuple[Raw, Tensor | int]:
    """What `finalize` receives for these tallies together, and how many samples went into it."""
    first = tallies[0]
    totals = _merge([tally.totals() for tally in tallies], first.rules)
    kept = _join([tally.samples() for tally in tallies]) if first.keeps_samples() else None
    collapsed = {}
    for part in parts_of(first.latest().raw):
        rule = rule_of(first.rules, part)
        if kept is not None and rule == "cat":
            values = parts_of(kept.raw)[part]
            collapsed[part] = values if kept.support is None else values[kept.support > 0]
        elif rule == "mean":
            collapsed[part] = totals.parts[part] / at_least_one(totals.scored)
        else:
            collapsed[part] = totals.parts[part]
    return collapsed.get(_ONLY_PART, collapsed), totals.scored


def mean_of_parts(raw: Raw) -> Tensor:
    """The default last step: `sum / count` of those two parts, or the mean of a tensor."""
    if not isinstance(raw, dict):
        return raw.to(working_dtype(raw)).mean()
    if "sum" not in raw or "count" not in raw:
        raise BadTypeError(
            f"The parts {', '.join(raw)} have no default rule. Write finalize(self, raw) to turn "
            "them into one number, or name them 'sum' and 'count'."
        )
    return divide_or_zero(raw["sum"].sum(), raw["count"].sum())


def at_least_one(count: Tensor | int) -> Tensor | int:
    return count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1)


def _join(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    first = parts_of(chunks[0].raw)
    parts = {part: _cat(parts_of(chunk.raw)[part] for chunk in chunks) for part in first}
    supports = [chunk.support for chunk in chunks if chunk.support is not None]
    support = None
    if supports:
        ones = supports[0].new_ones
        support = _cat(ones(c.size) if c.support is None else c.support for c in chunks)
    return Chunk(parts.get(_ONLY_PART, parts), support, sum(chunk.size for chunk in chunks))


def _cat(tensors: Iterable[Tensor]) -> Tensor:
    listed = [tensor if tensor.ndim else tensor[None] for tensor in tensors]
    if len(shapes := {tensor.shape[1:] for tensor in listed if len(tensor)}) > 1:
        raise BadValueError(
            f"A metric's parts differ in shape between batches: {sorted(map(list, shapes))}. "
            "Return parts whose shape does not depend on the size of the image."
        )
    device = listed[0].device
    return torch.cat([tensor.to(device) for tensor in listed])


def _collapse(chunk: Chunk, rules: Rules) -> Totals:
    valid = None if chunk.support is None else chunk.support > 0
    parts = {}
    for part, values in parts_of(chunk.raw).items():
        rule = rule_of(rules, part)
        if rule == "cat":
            continue
        values = values if values.ndim else values[None]
        if rule in ("sum", "mean"):
            parts[part] = values.sum(0, dtype=exact_dtype(values))
            continue
        values = values.to(exact_dtype(values))
        if valid is not None:
            neutral = torch.inf if rule == "min" else -torch.inf
            values = blank(values, valid.view(-1, *[1] * (values.ndim - 1)), neutral)
        parts[part] = _apply(rule, values)
    return Totals(parts, chunk.size if valid is None else valid.sum())


def _merge(totals: Sequence[Totals], rules: Rules) -> Totals:
    if len(totals) == 1:
        return totals[0]
    parts = {
        part: _apply(rule_of(rules, part), _cat(each.parts[part][None] for each in totals))
        for part in totals[0].parts
    }
    return Totals(parts, sum(each.scored for each in totals))


def _apply(rule: str, values: Tensor) -> Tensor:
    if rule == "min":
        return values.amin(0)
    return values.amax(0) if rule == "max" else values.sum(0)
