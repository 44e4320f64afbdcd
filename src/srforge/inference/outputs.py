"""What is made of a model's output: classes, their probabilities, or its uncertainty."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, FieldSpec
from srforge.errors import BadValueError, one_of
from srforge.inference.predictor import Predictor
from srforge.transform.lineage import Lineage

SAVED = ("classes", "probabilities", "uncertainty")


@dataclass(frozen=True)
class Stored:
    """How an output goes to a file.

    `target` is the field that it stands for, and a channel says yes from `cut` up. `measures` are
    the names of its bands if it is no picture or map of classes, but numbers to keep as floats.
    """

    target: FieldSpec
    cut: float = 0.5
    measures: tuple[str, ...] | None = None


def saving(
    predictor: Predictor, save: str | None, threshold: float | None
) -> tuple[Predictor, Stored]:
    """A predictor that gives what is to be saved, and how that is stored."""
    one_of("predict", "save", save or SAVED[0], SAVED)
    given = predictor
    if threshold is not None or save in SAVED[1:]:
        predictor = undecided(predictor)
    logits = predictor.gives_logits()
    kind: Any = "mask" if logits or predictor is not given else "image"
    target = predictor.specs.get(predictor.target or "", FieldSpec(kind))
    if target.kind == "image" and save and predictor.threshold is not None:
        target = FieldSpec("mask")  # Its labels were read as images, and scored as yes or no.
    of_classes = target.kind != "image"
    if threshold is not None and not (of_classes and save in (None, "classes")):
        raise BadValueError(
            "A threshold decides a map of classes, and none is saved. Leave it out."
        )
    if save and not of_classes and save != "uncertainty":
        raise BadValueError(f"This model gives an image, so it has no {save}. Leave --save out.")
    if save in (None, "classes"):
        return _deciding(predictor, target, threshold)
    names = target.classes or () if save == "probabilities" else ()
    other, steps = copy.copy(predictor), predictor.postprocessing
    if of_classes:
        apart = (target.channels or 1) > 1
        last = _Probabilities(predictor.output, logits, apart, entropy=save == "uncertainty")
        other.postprocessing = [*steps, last]
    elif predictor.uncertainty:
        rescalings = Lineage.of(predictor.output, steps).rescalings()
        other.postprocessing = [_Spread(predictor.output, *predictor.uncertainty, rescalings)]
    else:
        raise BadValueError(
            "This model states no uncertainty. That takes one trained with UncertaintyLoss, as in "
            "`srforge init uncertainty`."
        )
    return other, Stored(FieldSpec("image", torch.float32), measures=names)


def undecided(predictor: Predictor) -> Predictor:
    """Itself or, if a step cuts its output into yes and no, a copy that stops before that."""
    steps, earlier = predictor.postprocessing, predictor
    for at in reversed(range(len(steps))):
        rest = Lineage.of(predictor.output, steps[at:])
        if rest.steps and rest.steps[0] is steps[at] and rest.steps[0].decides:
            earlier = copy.copy(predictor)
            earlier.postprocessing, earlier.output, earlier.logits = steps[:at], rest.source, False
    return earlier


def _deciding(
    predictor: Predictor, target: FieldSpec, given: float | None
) -> tuple[Predictor, Stored]:
    cut = next(each for each in (given, predictor.threshold, 0.5) if each is not None)
    # Only a metric's own threshold shows that an output may have another range.
    free = not 0 <= (predictor.threshold or 0) <= 1 and math.isfinite(cut)
    if not (0 <= cut <= 1 or free):
        raise BadValueError(f"The threshold is a probability, from 0 to 1, not {cut}.")
    if predictor.gives_logits():
        cut = torch.tensor(cut, dtype=torch.float64).logit().item()
    if given is not None and (target.channels or 1) == 1:
        predictor = copy.copy(predictor)
        predictor.logits = predictor.gives_logits()
        predictor.postprocessing = [*predictor.postprocessing, _OneChannel(predictor.output)]
    return predictor, Stored(target, cut)


@dataclass(frozen=True)
class _Step:
    """The last step after a model, which replaces a field or each of its bands."""

    field: str
    reach = 0

    def __call__(self, entry: Entry) -> Entry:
        given = self.source(entry)
        if isinstance(given, Mapping):
            made: Any = {band: self.made(each, band) for band, each in given.items()}
        else:
            made = self.made(given, None)
        return Entry(entry | {self.field: made})

    def source(self, entry: Entry) -> Any:
        return entry[self.field]

    def made(self, output: Tensor, band: str | None) -> Tensor:
        raise NotImplementedError


class _OneChannel(_Step):
    def made(self, output: Tensor, band: str | None) -> Tensor:
        if output.shape[1] > 1:
            raise BadValueError(
                f"A threshold cuts one channel, but the model gives {output.shape[1]}, of which "
                "the likeliest is the class. Leave it out."
            )
        return output


@dataclass(frozen=True)
class _Probabilities(_Step):
    """Or their `entropy`, from 0 to 1. Channels that are `apart` each say yes or no."""

    logits: bool
    apart: bool
    entropy: bool

    def made(self, output: Tensor, band: str | None) -> Tensor:
        p, apart = output.float(), self.apart or output.shape[1] == 1
        if self.logits:
            p = p.sigmoid() if apart else p.softmax(1)
        elif ((p < -1e-3) | (p > 1 + 1e-3)).any():
            raise BadValueError(
                f"The output {self.field!r} leaves [0, 1], so it holds no probabilities. If it "
                'holds logits, give the model\'s class output_kinds = ("logits",).'
            )
        p, entr = p.clamp(0, 1), torch.special.entr
        if not self.entropy:
            return p
        if apart:
            return (entr(p) + entr(1 - p)) / math.log(2)
        return entr(p).sum(1, keepdim=True) / math.log(p.shape[1])


@dataclass(frozen=True)
class _Spread(_Step):
    """`exp(power · log_var)`, scaled as the output is on its way to the units of its files."""

    log_var: str
    power: float
    rescalings: list[Any]

    def source(self, entry: Entry) -> Any:
        return entry[self.log_var]

    def made(self, output: Tensor, band: str | None) -> Tensor:
        spread = (output.float() * self.power).exp()
        ends = [torch.zeros_like(spread), spread]
        for step in self.rescalings:
            scale = step if band is None else step.for_band(band)
            ends = [scale.transform(end) for end in ends]
        return (ends[1] - ends[0]).abs()
