"""Validation and tests score a target in the units of its files, however it was normalised."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from srforge.config.source import dotted
from srforge.data import Entry, FieldSpec, named_tensors
from srforge.dataset.base import specs_of, transforms_of
from srforge.errors import UserError
from srforge.experiment.build.parts import Parts, Split
from srforge.files import to_grey
from srforge.metrics import Criterion, Metric, ScoringProtocol, metrics_in, traits_of
from srforge.transform.base import Transform
from srforge.transform.lineage import Lineage, UnknownUnitsError

Step = Callable[[Entry], Entry]

_WIDEST_NORMALISED = 10  # A larger data_range does not describe values of about 1.


class MixedUnitsError(UnknownUnitsError):
    """Some metrics want a target as it was normalised, and others as its files have it."""


@dataclass(frozen=True)
class Target:
    """A field that validation metrics compare predictions with, in one dataset."""

    parts: Parts
    split: Split
    field: str

    @property
    def metrics(self) -> list[Metric]:
        return [m for m in self.split.metrics if m.binding.fields().get("y") == self.field]

    @property
    def whites(self) -> dict[str, float]:
        """The range that each metric takes for granted; 0 if it takes none."""
        return {metric.name: traits_of(metric).white or 0 for metric in self.metrics}

    @property
    def predictions(self) -> list[str]:
        reads = [metric.binding.fields() for metric in self.metrics]
        return list(dict.fromkeys(r["x"] for r in reads if r.get("x", self.field) != self.field))

    @property
    def lineage(self) -> Lineage:
        steps = [*transforms_of(self.split.dataset), *self.split.postprocessing]
        return Lineage.of(self.field, steps)

    @property
    def stored(self) -> FieldSpec:
        return specs_of(self.split.dataset).get(self.lineage.source, FieldSpec())

    @property
    def scored(self) -> FieldSpec:
        return self.lineage.specs(self.stored)[-1]

    def rescalings(self) -> list[Transform]:
        """The steps that have taken it out of the units of its files."""
        if self.stored.kind != "image":
            return []
        return self.lineage.rescalings(self.parts.own_steps_keep_units)

    def kept(self) -> list[Transform]:
        """The first of the rescalings, in whose units the metrics mean to score."""
        steps = self.rescalings()
        # Where the files do not say what white is, a plain factor is how the config says it.
        factors = [] if _says_white(self.stored) else list(takewhile(lambda s: s.uniform, steps))
        normalised = [m for m in self.metrics if factors != steps and self._wants_normalised(m)]
        if normalised:
            self._refuse_mixed(normalised, steps)
        elif factors != steps and any(self.whites.values()) and self.span(factors) > 1:
            raise UnknownUnitsError(
                f"{factors[0].label} may say what white is in the files of {self.field!r}, or may "
                f"be part of the normalisation by {steps[len(factors)].label}. Let the dataset's "
                "max_value say what white is, and normalise with one Standardize."
            )
        kept = steps if normalised else factors
        span = self.span(kept) if self.stored.is_scaled else 0
        for name, white in self.whites.items():
            if span and white > max(1, _WIDEST_NORMALISED * span):
                raise UnknownUnitsError(
                    f"{name} has a data_range of {white:g}, but the files of {self.field!r} are "
                    f"divided by {self.stored.max_value:g} first, and black and white end up "
                    f"{span:.3g} apart. Leave it out; the dataset's max_value says what white is."
                )
        return kept

    def span(self, rescalings: Sequence[Transform]) -> float:
        """How far apart these steps take 0 and 1; 0 if they need more than a pixel to tell."""
        spec = self.scored
        ends = torch.tensor([0.0, 1.0]).expand(1, spec.channels or 1, 1, 2)
        entry = Entry([""], ends=dict.fromkeys(spec.bands, ends) or ends)
        with suppress(UserError):
            if all(step.reach == 0 for step in rescalings):
                for step in rescalings:
                    entry = _bound(step, ["ends"])(entry)
                return max(float(each.diff().abs().max()) for _, each in named_tensors(entry))
        return 0

    def _wants_normalised(self, metric: Metric) -> bool:
        white = self.whites[metric.name]
        stated = white not in (0, 1) and (self.stored.is_scaled or white <= _WIDEST_NORMALISED)
        # An uncertainty, say, is in the units in which it was learnt.
        others = {*self.parts.network.output_fields()[1:]} - {*self.predictions}
        return stated or not others.isdisjoint(metric.binding.fields().values())

    def _refuse_mixed(self, normalised: list[Metric], steps: list[Transform]) -> None:
        """After a plain factor L1 or SAM still mean something. After a shift they do not."""
        shifted = not all(step.uniform for step in steps)
        for other in self.metrics:
            if other not in normalised and (shifted or self.whites[other.name] == 1):
                raise MixedUnitsError(
                    f"{other.name} scores {self.field!r} in the units of its files, but "
                    f"{normalised[0].name} takes it as {steps[-1].label} leaves it, and one set of "
                    "validation metrics cannot have both. Give validation_metrics without one of "
                    "the two, or without a data_range."
                )


def _says_white(stored: FieldSpec) -> bool:
    """8-bit files do, and a max_value does. 16-bit files seldom use their whole range."""
    return stored.is_scaled and stored.max_value not in (2**15 - 1, 2**16 - 1)


def _targets(parts: Parts, split: Split) -> list[Target]:
    """The field of each `y`, unless that is optional and unbound."""
    bindings = [metric.binding for metric in split.metrics]
    read = [b for b in bindings if "y" in b.calls[0].inputs or "y" not in b.parameters.defaults]
    fields = dict.fromkeys(b.fields().get("y") for b in read)
    return [Target(parts, split, field) for field in fields if field]


def fit_protocols(parts: Parts, split: Split) -> None:
    """Have the protocols among the validation metrics round as the files of a dataset do."""
    for part in parts.validation_metrics.modules():
        if isinstance(part, ScoringProtocol):
            part.fit_to(Target(parts, split, metrics_in(part)[0].binding.fields()["y"]).scored)


def take_white_as_one(criterion: Criterion) -> None:
    """The metrics of edition 1 took a range of 1 for any float target, and stay what they were."""
    for part in criterion.modules():
        if isinstance(part, Metric) and traits_of(part).assumes_range:
            part.data_range = 1  # type: ignore[assignment]
        if hasattr(part, "_checks_range"):
            vars(part)["_checks_range"] = False


def scoring_steps(parts: Parts, split: Split, as_saved: bool = False) -> list[Step]:
    """What comes between postprocessing and the validation metrics.

    With `as_saved`, predictions are also clipped and rounded as `predict` saves them.
    """
    steps: list[Step] = []
    undone: dict[str, tuple[Target, list[Any]]] = {}
    back: list[Any]
    for target in _targets(parts, split):
        fields = [field for field in (target.field, *target.predictions) if field not in undone]
        try:
            rescalings = target.rescalings()
        except UnknownUnitsError as error:
            kept, back = [], _listed_way_back(target, error)
            steps += [_on_fields(back, target.predictions[0], fields)] if back else []
            known = bool(back)
        else:
            kept, known = target.kept(), True
            back = rescalings[len(kept) :]
            steps += _undoing(back, fields)
        for field in (target.field, *target.predictions):
            first, theirs = undone.setdefault(field, (target, back))
            if len(theirs) != len(back) or not all(map(Transform.same_as, theirs, back)):
                raise UnknownUnitsError(
                    f"{field!r} is compared with {first.field!r} and with {target.field!r}, which "
                    "are in different units. Give both targets the same transforms."
                )
        main = [field for field in target.predictions[:1] if field in fields]
        if as_saved and known and (saving := _saving(target, main, target.metrics)):
            steps += [*_undoing(kept, main), *saving, *(_bound(step, main) for step in kept)]
    # A result that is compared with nothing is saved like the model's input.
    result, inputs = parts.network.output_fields()[0], parts.network.input_fields()
    if as_saved and inputs and result not in undone:
        readers = [m for m in split.metrics if m.binding.fields().get("x") == result]
        steps += _saving(Target(parts, split, inputs[0]), [result] * bool(readers), readers)
    return steps


def units_caption(parts: Parts, split: Split) -> str:
    """Sentences, each with a leading space, on the units in which targets are scored."""
    caption = ""
    for target in _targets(parts, split):
        try:
            kept = target.kept()
        except MixedUnitsError:
            kept = target.rescalings()
        except UnknownUnitsError:
            continue
        white, stored = max(target.whites.values()), target.stored
        if shifts := [step.label for step in kept if not step.uniform]:
            caption += (
                f" {target.field} is scored in the normalised units that {shifts[-1]} leaves, "
                "not in those of its files."
            )
        elif stored.units and stored.reads_units:
            caption += f" {target.field} is scored with the scale and offset of its files."
        elif white and stored.dtype and (span := target.span(kept)):
            value = white * (stored.max_value or 1) / span
            caption += f" White is {value:.5g} in the files of {target.field}."
    return caption


def _listed_way_back(target: Target, error: UnknownUnitsError) -> list[Step]:
    """The config's own steps to the units of the files, if the metrics need and can use them."""
    if listed := target.parts.listed_way_back:
        plain = {*target.whites.values()} <= {0, 1}
        return listed() if target.stored.is_scaled and target.predictions and plain else []
    if unit := [name for name, white in target.whites.items() if white == 1]:
        raise UnknownUnitsError(
            f"{unit[0]} scores {target.field!r} in the units of its files, but in "
            f"{dotted(target.split.path)}, {error}. Or list the transforms that take a prediction "
            "back to those units under prediction_postprocessing in the config ([] for none)."
        )
    return []


def _saving(like: Target, fields: list[str], metrics: Iterable[Metric]) -> list[Step]:
    """What a file does to these predictions, if they are pictures `like` a field."""
    usual, source = like.scored, like.lineage.source
    if usual.kind != "image" or usual.dtype is None or usual.dtype.is_floating_point:
        return []
    if any(metric.labels or traits_of(metric).logits for metric in metrics):
        return []

    def save(entry: Entry) -> Entry:
        spec = entry.get(f"{source}_stored", [usual])[0]

        def saved(image: Any, spec: FieldSpec) -> Any:
            if isinstance(image, Mapping):
                return {band: saved(each, spec.of_band(band)) for band, each in image.items()}
            if spec.units and not spec.units.fit(image.shape[1]):
                return image
            pixels = spec.encode(image.nan_to_num())
            if entry.get(f"{source}_grey") and pixels.shape[1] == 3:
                pixels = to_grey(pixels).expand_as(pixels)
            return torch.where(image.isnan(), image, spec.decode(pixels))

        return Entry(entry | {field: saved(entry[field], spec) for field in fields})

    return [save] if fields else []


def _undoing(rescalings: Sequence[Transform], fields: list[str]) -> list[Step]:
    return [_bound(step.inverse(), fields) for step in reversed(rescalings) if fields]


def _bound(step: Any, fields: list[str]) -> Step:
    first = step.binding.parameters.names[0]
    return copy.copy(step).set_io({"inputs": [{first: field} for field in fields]})


def _on_fields(steps: list[Step], bound_to: str, fields: list[str]) -> Step:
    """Run steps that are bound to one field on each of several."""

    def run(entry: Entry) -> Entry:
        results = Entry(entry)
        for field in fields:
            passing = Entry(entry | {bound_to: entry[field]})
            for step in steps:
                passing = step(passing)
            results[field] = passing[bound_to]
        return results

    return run
