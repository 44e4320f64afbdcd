"""`Metric`: the one class for losses and scores."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from srforge.data import Bindable, Binding, batch_size_of, named_tensors
from srforge.errors import BadValueError, check_whole, one_of
from srforge.metrics.core import bands
from srforge.metrics.core.calls import Memo, SharedFields, once, read_call
from srforge.metrics.core.checks import Check
from srforge.metrics.core.criterion import Criterion
from srforge.metrics.core.inputs import check_batched, first_tensor, prepare
from srforge.metrics.core.masks import check_weights, fit_mask, mask_for_map, sum_and_count
from srforge.metrics.core.metric_entry import MetricEntry
from srforge.metrics.core.scores import MetricScores
from srforge.metrics.core.signature import Inputs, Stages, check_options
from srforge.metrics.core.stages import MaskedScoring, Measurement, check_map, check_rows
from srforge.metrics.core.tally import POOLED_RULES, mean_of_parts
from srforge.metrics.core.traits import MASK, TASKS, Traits
from srforge.metrics.core.units import Pair, check_same_units
from srforge.ops.error_sums import MeanError
from srforge.ops.masking import valid_count, weigh
from srforge.ops.precision import divide_or_zero, working_dtype
from srforge.torch_internals import is_any_autocast_enabled


class Metric(Bindable, Criterion):
    """Compares fields of an entry and returns `MetricScores`. A loss is a metric with a weight.

    A subclass sets `best_min` and writes `pointwise` (a value per element) or `calculate_score`
    (a value per sample), whose parameters are its inputs; and `finalize`, if the value of an
    epoch is not a mean. Masks, bands, number formats and pooling are handled here.

    Its class keywords are its `Traits`. With the keyword `kernel`, the method `_measure` stands for
    the maths and the methods that it lists, until a subclass overrides any of them.
    """

    best_min: Any
    differentiable: Any = True
    aggregations: Any = None
    aggregation_note: str = ""
    reductions: Any = None
    uses_reduction: bool = False
    labels: tuple[str, ...] = ()
    """Inputs that hold class indices: they keep their type, and need not have the shape of `x`."""
    masked_value: float = 0.5
    """What `pointwise` sees under a zero mask: harmless to a logarithm or a quotient."""

    pointwise: Callable[..., Tensor]
    calculate_score: Callable[..., Any]
    _measure: Callable[..., Measurement]
    """The kernel: from fitted inputs, still in their own types, straight to the result."""
    _class_traits: ClassVar[Traits] = Traits()
    _stages: ClassVar[Stages] = Stages()
    _part_columns: Any = ()
    _ideal: float | None = None
    """The names of parts that the kernel returns as one tensor: see `MetricEntry`."""

    def __init_subclass__(
        cls, kernel: bool | tuple[str, ...] = False, any_inputs: bool = False, **traits: Any
    ) -> None:
        """With `any_inputs`, instances call `_declare_inputs`, and a method may take `**inputs`."""
        declared = {name: traits.pop(name) for name in traits.keys() & vars(Traits()).keys()}
        super().__init_subclass__(**traits)
        cls._class_traits = replace(cls._class_traits, **declared)
        one_of(cls.__name__, "task", cls._class_traits.task, TASKS)
        check_whole(cls.__name__, "decimals", cls._class_traits.decimals, minimum=0)
        cls._stages = cls._stages.of_subclass(cls, Metric, kernel, any_inputs)

    def __init__(
        self,
        *,
        weight: float = 1.0,
        name: str | None = None,
        reduction: str = "mean",
        aggregate: str | None = None,
        **unknown: Any,
    ) -> None:
        inputs = check_options(type(self), self._stages, unknown)
        super().__init__(weight)
        self.name = type(self).__name__ if name is None else name
        self.aggregate = self._stages.choose_aggregate(self, aggregate)
        self.reduction = self._stages.choose_reduction(self, reduction)
        self._declare_inputs(inputs)
        self._masked_scoring = MaskedScoring()
        self._skipped_bands: set[str] = set()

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

    def reduce(self, score_map: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply the mask and `reduction` to a map."""
        mask, count = mask_for_map(mask, score_map, self._name), None
        if self.reduction == "none":
            count = None if mask is None else valid_count(mask, mask)
            scores = weigh(score_map.to(working_dtype(score_map)), mask)
        elif mask is None and self.reduction == "mean" and score_map.ndim > 1:
            scores = score_map.mean(tuple(range(1, score_map.ndim)), dtype=working_dtype(score_map))
        else:
            total, count = sum_and_count(score_map, mask).values()
            scores = total if self.reduction == "sum" else divide_or_zero(total, count)
        self._masked_scoring.note(count, decisive=False)
        return scores

    def finalize(self, raw: Any) -> Any:
        """Turn the parts, collapsed by `reductions`, into one number. Not called under macro."""
        return mean_of_parts(raw)

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        """Whether one image would score otherwise if its channels were taken for a batch."""
        return False

    # The pipeline: a call, each of its bands, and the stages that the class writes.

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        """Score an entry, fields given as keywords, or all inputs given in order."""
        if self._weight == 0 and torch.is_grad_enabled():
            with torch.no_grad():
                return Metric.forward(self, *args, **keywords)
        fields: Mapping[str, Any] = keywords
        if args or "entry" in keywords:
            inputs, fields = read_call(self, self._name, args, keywords)
        else:
            inputs = self.binding.read(keywords, self)
        if is_any_autocast_enabled():
            for _, tensor in named_tensors(inputs):
                if torch.is_autocast_enabled(device := tensor.device.type):
                    with torch.autocast(device, enabled=False):
                        return Metric.forward(self, *args, **keywords)
        memo = fields.memo if type(fields) is SharedFields else None

        x, names = inputs.get("x"), fields.get("name")
        unclear = x is not None and (type(x) is not Tensor or x.ndim < 4)
        if unclear and self.needs_batch_axis(inputs):
            check_batched(self._name, inputs, names)
        if self._whole_inputs:
            bands.require_dicts(self, self._name, inputs, self._whole_inputs)
        banded = bands.band_dicts(inputs)
        if banded:
            inputs = bands.common_bands(inputs, banded, self._name, self._skipped_bands)
        by_band = bool(banded) and not self._whole_inputs

        raw, support = {}, {}
        checks: tuple[Check, ...] = ()
        for band, each in bands.split(inputs, banded).items() if by_band else [(None, inputs)]:
            raw[band], support[band], found, pairs = self._score_band(each, memo)
            checks += found + check_same_units(pairs, each, names, self._name) if pairs else found

        results = (raw, support) if by_band else (raw[None], support[None])
        scores = MetricScores()
        scores.metrics[self._name] = self._make_entry(results, checks, inputs, by_band)
        return scores

    def _score_band(self, inputs: dict[str, Any], memo: Memo) -> Measurement:
        """The result for one band, or for all bands at once. Wrappers call this on their base."""
        if self._whole_inputs and bands.band_dicts(inputs):
            fitted = bands.each_band(self._fit_inputs, self._stack_bands(inputs))
        else:
            fitted = self._fit_inputs(inputs)
        result = self._measure(**fitted) if self._stages.kernel else self._run_stages(fitted)
        mask = inputs.get(MASK)
        if mask is None or (type(mask) is Tensor and not mask.is_floating_point()):
            return result
        checks = once(memo, "mask range", {MASK: mask}, lambda: check_weights(mask, self._name))
        return result._replace(checks=checks + result.checks)

    def _run_stages(self, fitted: dict[str, Any]) -> Measurement:
        """The result of `calculate_score`, or else of `pointwise`."""
        by_element = not self._stages.calculate_score
        hiding = self.labels, self.masked_value, by_element
        if self._whole_inputs and bands.band_dicts(fitted):
            inputs = bands.each_band(lambda band: prepare(band, *hiding), fitted)
            pairs = sum(map(self._unit_pairs, bands.split(fitted).values()), ())
        else:
            inputs, pairs = prepare(fitted, *hiding), self._unit_pairs(fitted)
        checks = self._check_values(inputs)
        masks = [mask for _, mask in named_tensors({MASK: inputs.get(MASK)})]
        if not by_element and masks:
            raw, support = self._masked_scoring.run(self._checked_score, inputs, masks)
            return Measurement(raw, support, checks, pairs)
        if not by_element:
            return Measurement(self._checked_score(inputs), None, checks, pairs)

        score_map = self.pointwise(**{name: v for name, v in inputs.items() if name != MASK})
        check_map(f"{type(self).__name__}.pointwise", score_map, inputs)
        mask = None
        for each in masks:  # Of all bands, if they made one map.
            valid: Any = mask_for_map(each, score_map, self._name)
            mask = valid if mask is None else torch.minimum(mask, valid)
        raw = (self.reduce if self.aggregate == "macro" else sum_and_count)(score_map, mask)
        return Measurement(raw, None if mask is None else valid_count(mask, mask), checks, pairs)

    def _checked_score(self, inputs: dict[str, Any]) -> Any:
        raw, macro = self.calculate_score(**inputs), self.aggregate == "macro"
        where = f"{type(self).__name__}.calculate_score"
        for part in raw.values() if isinstance(raw, dict) and not macro else [raw]:
            check_rows(where, part, inputs, one_number=macro and self.reduction != "none")
        return raw

    def _make_entry(
        self, results: Any, checks: Any, inputs: dict[str, Any], by_band: bool
    ) -> MetricEntry:
        raw, support = results
        if self.aggregate == "macro":
            return MetricEntry(raw, self.best_min, self._weight, support=support, checks=checks)
        rules, columns = self.reductions, self._part_columns
        if rules is None and not self._stages.calculate_score:
            rules = POOLED_RULES
        size = None if columns else batch_size_of(inputs)
        how = self.best_min, self._weight, self.finalize, rules, self.aggregate, by_band
        return MetricEntry(
            raw, *how, support=support, size=size, checks=checks, columns=columns, ideal=self._ideal
        )

    # The steps that built-in metrics adjust.

    def _instance_traits(self) -> dict[str, Any]:
        """The traits that depend on its options."""
        return {}

    def _declare_inputs(self, inputs: Inputs) -> None:
        """Set the inputs, also of a metric that learns them only when it is built."""
        self._whole_inputs = inputs.whole
        self.binding = Binding(self._name, "metric", inputs.parameters)

    def _stack_bands(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """For a metric that spans bands: a chance to join them into tensors."""
        return inputs

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Check the shapes of one band's inputs, and give the mask the axes of the first."""
        x, y, mask = inputs.get("x"), inputs.get("y"), inputs.get(MASK)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            x = first_tensor(self, self._name, inputs)
        elif x.shape != y.shape and "y" not in self.labels:
            raise BadValueError(
                f"{self._name} needs x and y of one shape, but x is {list(x.shape)} and y is "
                f"{list(y.shape)}. Check the bound fields, the scale and the channels."
            ).at(self, "io")
        if not x.ndim or not x.numel():
            raise BadValueError(
                f"{self._name} needs a batch, [B, ...], with at least one value, but got shape "
                f"{list(x.shape)}."
            ).at(self, "io")
        return inputs if mask is None else inputs | {MASK: fit_mask(mask, x.shape, self._name)}

    def _in_one_unit(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs, with `x` or `y` scaled where their types say how."""
        return inputs

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        """Those of the fitted inputs that must be in the same units."""
        return ()

    def _check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        """Checks on the range of the inputs, with masked values replaced: see `check_range`."""
        return ()

    def _ranking_error(self) -> MeanError | None:
        """An error whose mean orders images as this metric's kernel does, if there is one."""
        return None


class KernelScore(Metric, kernel=True):
    """A metric whose maths is its `_measure`. A subclass reaches it through `calculate_score`."""

    def calculate_score(self, x: Any, y: Any, y_mask: Any = None) -> Any:
        result = self._measure(x, y, y_mask)
        self._masked_scoring.note(result.support, decisive=True)
        return result.raw


def traits_of(metric: Metric) -> Traits:
    """What a metric declares, by its class and by its options.

    >>> from srforge.metrics import PSNR
    >>> traits_of(PSNR()).unit, traits_of(PSNR(data_range=255)).white
    ('dB', 255)
    """
    return replace(metric._class_traits, **metric._instance_traits())
