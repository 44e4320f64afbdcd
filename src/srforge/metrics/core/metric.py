"""`Metric`: the one class for losses and scores."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from srforge.data import Bindable, Binding, batch_size_of, named_tensors
from srforge.errors import BadTypeError, BadValueError, did_you_mean, one_of
from srforge.metrics.core.checks import Check
from srforge.metrics.core.criterion import Criterion, fields_of_call
from srforge.metrics.core.inputs import (
    band_dicts,
    check_batched,
    join_bands,
    prepare,
    scale_integers,
    split_bands,
)
from srforge.metrics.core.masks import check_weights, fit_mask, mask_for_map, sum_and_count
from srforge.metrics.core.memo import Memo, SharedFields, once
from srforge.metrics.core.metric_entry import POOLED_RULES, MetricEntry, mean_of_parts
from srforge.metrics.core.scores import MetricScores
from srforge.metrics.core.stages import Measurement, note_support, run_stages
from srforge.metrics.core.traits import MASK, Inputs, Traits, constructor_options
from srforge.metrics.core.units import Pair, check_same_units
from srforge.ops.masking import valid_count, weigh
from srforge.ops.precision import divide_or_zero, working_dtype
from srforge.torch_internals import is_any_autocast_enabled


def _not_written(self: "Metric", *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{type(self).__name__} does not write this stage.")


def _is_collated(fields: Mapping[str, Any]) -> bool:
    """A batch has a list of names, where a sample has one name."""
    return isinstance(fields.get("name"), list)


class Metric(Bindable, Criterion):
    """Compares fields of an entry and returns `MetricScores`. A loss is a metric with a weight.

    A subclass sets `best_min` and writes `pointwise` (a value per element) or `calculate_score`
    (a value per sample), whose parameters are its inputs; and `finalize`, if the value of an
    epoch is not a mean. Masks, bands, number formats and pooling are handled here.
    """

    best_min: Any
    differentiable: Any = True
    aggregations: Any = None
    aggregation_note: str = ""
    reductions: Any = None
    uses_reduction: bool = False
    cap: Any = None
    """The score that stands in for infinity at a perfect match, if the metric has one."""
    white: Any = None
    """The span from black to white in float images, if the score takes one for granted."""
    task: Any = "image"
    """What it scores: an `image`, a `binary` map of two classes, or a map of `classes`."""
    labels: tuple[str, ...] = ()
    """Inputs that hold class indices: they keep their type, and need not have the shape of `x`."""

    pointwise: Callable[..., Tensor] = _not_written
    calculate_score: Callable[..., Any] = _not_written
    measure: Callable[..., Measurement] = _not_written
    """A shortcut from settled inputs, still in their own types, to the result."""
    maths: ClassVar[tuple[str, ...]] = ("pointwise", "calculate_score", "reduce", "check_values")
    """The methods that `measure` stands for. Overriding one of them switches it off."""
    declares_inputs: ClassVar[bool] = False
    """Whether instances call `declare_inputs`, so that the scoring method may take `**inputs`."""
    traits: ClassVar[Traits]
    masked_value: float = 0.5
    """What `pointwise` sees under a zero mask: harmless to a logarithm or a quotient."""
    scales_integers: bool = False
    """Whether integer images are divided by their type's maximum before they are scored."""
    columns: Any = ()
    """The names of parts that `measure` returns as one tensor: see `MetricEntry`."""
    preparation: Any = None
    """What a protocol does to the inputs first. It returns a `preparation.Prepared`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.traits = Traits.of(cls, Metric)

    def __init__(
        self,
        *,
        weight: float = 1.0,
        name: str | None = None,
        reduction: str = "mean",
        aggregate: str | None = None,
        **unknown: Any,
    ) -> None:
        kind = type(self).__name__
        for option in unknown:
            options = constructor_options(type(self))
            raise BadTypeError(
                f"{kind} has no option {option!r}.{did_you_mean(option, options)} "
                f"It accepts {', '.join(options)}."
            ).at(None, f"params.{option}")
        traits = getattr(self, "traits", None)
        if traits is None or traits.inputs is None or not hasattr(type(self), "best_min"):
            raise BadTypeError(
                f"{kind} must define best_min (True if lower is better) and write pointwise or "
                "calculate_score."
            )
        super().__init__(weight)
        self.name = kind if name is None else name
        self.aggregate = self._choose_aggregate(aggregate)
        self.reduction = self._choose_reduction(reduction)
        self.declare_inputs(traits.inputs)
        self._reported_bands: set[str] = set()

    @property
    def name(self) -> str:
        """The label of the score."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str) or name in ("", "total", "raw"):
            raise BadValueError(
                f"{type(self).__name__} cannot be named {name!r}. Choose text other than 'total' "
                "and 'raw', which summaries use."
            ).at(None, "params.name")
        self._name = name

    def declare_inputs(self, inputs: Inputs) -> None:
        """Set the inputs, for a metric that learns them only when it is built."""
        self.inputs = inputs
        self.binding = Binding(self.name, "metric", inputs.parameters)

    def terms(self) -> Iterator[tuple["Metric", float]]:
        yield self, self._weight

    def reduce(self, score_map: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply the mask and `reduction` to a map."""
        mask = mask_for_map(mask, score_map, self._name)
        if self.reduction == "none":
            note_support(None if mask is None else valid_count(mask, mask), decisive=False)
            return weigh(score_map.to(working_dtype(score_map)), mask)
        if mask is None and self.reduction == "mean" and score_map.ndim > 1:
            note_support(None, decisive=False)
            return score_map.mean(tuple(range(1, score_map.ndim)), dtype=working_dtype(score_map))
        parts = sum_and_count(score_map, mask)
        note_support(parts["count"], decisive=False)
        return parts["sum"] if self.reduction == "sum" else divide_or_zero(*parts.values())

    def finalize(self, raw: Any) -> Any:
        """Turn the parts, collapsed by `reductions`, into one number. Not called under macro."""
        return mean_of_parts(raw)

    def settle(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Check the shapes of one band's inputs, and give the mask the axes of the first."""
        x, y = inputs.get("x"), inputs.get("y")
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            if x.shape != y.shape and "y" not in self.labels:
                raise BadValueError(
                    f"{self._name} needs x and y of one shape, but x is {list(x.shape)} and y is "
                    f"{list(y.shape)}. Check the bound fields, the scale and the channels."
                ).at(self, "io")
        else:
            x = self._first_tensor(inputs)
        if not x.ndim or not x.numel():
            raise BadValueError(
                f"{self._name} needs a batch, [B, ...], with at least one value, but got shape "
                f"{list(x.shape)}."
            ).at(self, "io")
        mask = inputs.get(MASK)
        if mask is None:
            return inputs
        return inputs | {MASK: fit_mask(mask, x.shape, self._name)}

    def check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        """Checks on the range of the inputs, with masked values replaced: see `check_range`."""
        return ()

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        """Whether one image would score otherwise if its channels were taken for a batch."""
        return False

    def pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        """Those of the settled inputs that must be in the same units."""
        return ()

    def in_one_unit(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs, with `x` or `y` scaled where their types say how."""
        return scale_integers(inputs) if self.scales_integers else inputs

    def gather_bands(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """For a metric that spans bands: a chance to join the common bands into tensors."""
        return inputs

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        """Score an entry, fields given as keywords, or all inputs given in order."""
        if args or "entry" in keywords:
            inputs, fields, memo = self._read(args, keywords)
        else:
            inputs, fields, memo = self.binding.read(keywords, self), keywords, None
        x = inputs.get("x")
        unclear = x is not None and (type(x) is not Tensor or x.ndim < 4)
        if unclear and self.needs_batch_axis(inputs) and not _is_collated(fields):
            check_batched(self._name, inputs)
        scores = MetricScores()
        if self._weight == 0 and torch.is_grad_enabled():
            with torch.no_grad():
                scores.metrics[self._name] = self._entry(inputs, fields, memo)
        else:
            scores.metrics[self._name] = self._entry(inputs, fields, memo)
        return scores

    def score(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        """The result for one band, or for all bands at once. Wrappers call this on their base."""
        if is_any_autocast_enabled():
            device = next(named_tensors(inputs))[1].device.type
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return Metric.score(self, inputs, memo)
        if self.preparation is not None:
            return self._prepare_and_score(inputs, memo)
        if inputs.get(MASK) is None and not self.inputs.whole:
            return self.score_settled(self.settle(inputs), memo)
        return self._score(inputs, memo)

    def score_settled(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        """The result for settled tensors. `memo` is shared by the members of a combiner."""
        if self.traits.measure:
            return self.measure(**inputs)
        return self.score_by_stages(inputs)

    def score_by_stages(self, inputs: dict[str, Any]) -> Measurement:
        """The result of `pointwise` or `calculate_score` for settled tensors."""
        return run_stages(self, self._prepared(inputs))._replace(pairs=self.pairs(inputs))

    def _read(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[dict[str, Any], Mapping[str, Any], Memo]:
        fields = fields_of_call(self._name, args, keywords)
        if type(fields) is SharedFields:
            return self.binding.read(fields, self), fields, fields.memo
        names = self.binding.parameters.names
        if args and len(names) == 1 and type(fields) is dict:  # It may be one band dict.
            fields = fields if self.binding.fields()[names[0]] in fields else None
        if fields is not None:
            return self.binding.read(fields, self), fields, None
        if len(args) != len(names):
            raise BadTypeError(
                f"{self._name} takes {len(names)} positional inputs ({', '.join(names)}), but got "
                f"{len(args)}. Pass None for an optional one, or use keywords or an Entry."
            )
        return dict(zip(names, args, strict=True)), {}, None

    def _entry(self, inputs: dict[str, Any], fields: Mapping[str, Any], memo: Memo) -> MetricEntry:
        banded = band_dicts(inputs)
        by_band = bool(banded) and not self.inputs.whole
        if by_band:
            raw, support, checks, pairs = self._score_bands(self._split(inputs, banded), memo)
        else:
            raw, support, checks, pairs = self.score(inputs, memo)
        if pairs and not self._judges_a_network(inputs, fields):
            checks += tuple(check for pair in pairs for check in check_same_units(pair, self._name))
        if self.aggregate == "macro":
            return MetricEntry(raw, self.best_min, self._weight, support=support, checks=checks)
        rules = self.reductions
        if rules is None and not self.traits.calculate_score:
            rules = POOLED_RULES
        size = None if (columns := self.columns) else batch_size_of(inputs)
        return MetricEntry(
            raw,
            self.best_min,
            self._weight,
            self.finalize,
            rules,
            self.aggregate,
            by_band,
            support=support,
            size=size,
            checks=checks,
            columns=columns,
        )

    def _judges_a_network(self, inputs: dict[str, Any], fields: Mapping[str, Any]) -> bool:
        """Whether `x` is a network's output, which may be on any scale and must stop no run.

        It then has a gradient, or comes in a batch of named samples or beside the network's input.
        """
        read = self.binding.fields().values()
        others = {field: value for field, value in fields.items() if field not in read}
        return (
            _is_collated(fields)
            or len(list(named_tensors(others))) > 0
            or any(x.requires_grad for _, x in named_tensors({"x": inputs.get("x")}))
        )

    def _score_bands(self, split: dict[str, dict[str, Any]], memo: Memo) -> tuple[Any, ...]:
        results = {band: self.score(inputs, memo) for band, inputs in split.items()}
        raw = {band: result.raw for band, result in results.items()}
        support = {band: result.support for band, result in results.items()}
        checks = tuple(check for result in results.values() for check in result.checks)
        return raw, support, checks, tuple(p for result in results.values() for p in result.pairs)

    def _prepare_and_score(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        prepared = once(memo, self.preparation, inputs, lambda: self.preparation(inputs))
        raw, support, checks, pairs = self._score(prepared.inputs, memo)
        return Measurement(raw, support, prepared.checks + checks, prepared.pairs or pairs)

    def _score(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        if self.inputs.whole:
            if banded := self._whole_dicts(inputs):
                inputs = self.gather_bands(join_bands(self._split(inputs, banded), banded))
            if banded := band_dicts(inputs):
                return self._score_whole(inputs, banded)
        result, mask = self.score_settled(self.settle(inputs), memo), inputs.get(MASK)
        if mask is None or not mask.is_floating_point():
            return result
        checks = once(memo, "mask range", {MASK: mask}, lambda: check_weights(mask, self._name))
        return result._replace(checks=checks + result.checks)

    def _score_whole(self, inputs: dict[str, Any], banded: list[str]) -> Measurement:
        split = {band: self.settle(each) for band, each in self._split(inputs, banded).items()}
        if self.traits.measure:
            result = self.measure(**join_bands(split, banded))
        else:
            prepared = {band: self._prepared(each) for band, each in split.items()}
            result = run_stages(self, join_bands(prepared, banded))
            result = result._replace(pairs=sum(map(self.pairs, split.values()), ()))
        checks = result.checks
        for _, mask in named_tensors({MASK: inputs.get(MASK)}):
            checks += check_weights(mask, self._name) if mask.is_floating_point() else ()
        return result._replace(checks=checks)

    def _prepared(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return prepare(inputs, self.labels, self.masked_value, not self.traits.calculate_score)

    def _split(self, inputs: dict[str, Any], banded: list[str]) -> dict[str, dict[str, Any]]:
        split, unmatched = split_bands(inputs, banded, self._name)
        if not self._reported_bands.issuperset(unmatched):
            self._reported_bands.update(unmatched)
            message = f"{self._name} skips bands that not every input has: {', '.join(unmatched)}."
            warnings.warn(message, stacklevel=2)
        return split

    def _whole_dicts(self, inputs: dict[str, Any]) -> list[str]:
        for name, required in self.inputs.whole.items():
            if required and inputs[name] is not None and not isinstance(inputs[name], dict):
                raise BadTypeError(
                    f"{self._name} needs a dict of bands for {name!r}, not a "
                    f"{type(inputs[name]).__name__}."
                ).at(self, "io")
        return band_dicts(inputs)

    def _first_tensor(self, inputs: dict[str, Any]) -> Tensor:
        tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
        for name, value in inputs.items():
            optional = value is None and name in self.binding.parameters.defaults
            if not (isinstance(value, Tensor) or optional) and (name in ("x", "y") or not tensors):
                raise BadTypeError(
                    f"{self._name} needs a tensor or a dict of tensors for {name!r}, not a "
                    f"{type(value).__name__}."
                ).at(self, "io")
        return tensors[0]

    def _choose_aggregate(self, aggregate: str | None) -> str:
        supported = self.aggregations or self.traits.aggregations
        if aggregate is None or aggregate in supported:
            return aggregate or supported[0]
        reason = did_you_mean(aggregate, supported).strip()
        if supported == ("custom",):
            reason = "It has its own rule for an epoch, so leave aggregate unset."
        elif aggregate in ("macro", "micro"):
            finished = "It reports a finished value per image and defines no pooled form."
            reason = finished if aggregate == "micro" else "It defines no value per image."
        raise BadValueError(
            f"{type(self).__name__} does not support aggregate={aggregate!r}. "
            f"Supported: {', '.join(map(repr, supported))}.\n"
            f"{reason} {self.aggregation_note}".strip()
        ).at(None, "params.aggregate")

    def _choose_reduction(self, reduction: str) -> str:
        kind = type(self).__name__
        one_of(kind, "reduction", reduction, ("mean", "sum", "none"))
        if reduction != "mean" and self.traits.calculate_score and not self.uses_reduction:
            raise BadTypeError(
                f"{kind} has no per-pixel map to which reduction={reduction!r} could apply. "
                "Supported: 'mean'."
            ).at(None, "params.reduction")
        if reduction != "mean" and self.aggregate == "micro":
            raise BadValueError(
                f"{kind} cannot combine aggregate='micro', which is a pooled mean, with "
                f"reduction={reduction!r}. Use reduction='mean' or aggregate='macro'."
            ).at(None, "params.reduction")
        return reduction
