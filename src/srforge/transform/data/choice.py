"""A random choice among steps."""

import math
from collections.abc import Sequence
from copy import copy
from functools import reduce
from itertools import compress
from typing import Self

import torch
from torch import Tensor

from srforge.data.growth import Size
from srforge.errors import BadValueError
from srforge.transform.base import DataTransform
from srforge.transform.data.degradations import Degradation, picked

Steps = DataTransform | Sequence[DataTransform]


class RandomChoice(Degradation):
    """Each image takes one of `steps`, with chances in proportion to `weights`.

    A step is a transform of one image, a list of them to run in turn, or `[]` for none. All must
    give results of one shape. The `io` of the choice binds them.
    """

    def __init__(self, steps: Sequence[Steps], weights: Sequence[float] | None = None) -> None:
        self.steps = steps
        self._require(isinstance(steps, Sequence) and steps, "steps", "a list of transforms")
        self.steps = self._ways = [list(s) if isinstance(s, Sequence) else [s] for s in steps]
        every = [step for way in self._ways for step in way]
        for step in every:
            self._require(isinstance(step, DataTransform), "steps", "transforms of one field")
            calls = step.binding.calls
            if calls != copy(step).set_io({}).binding.calls or calls[0].outputs[1:]:
                raise BadValueError(
                    f"{step.label} is one of several steps that turn one image into one other, "
                    "so it takes no io and has one result. Give the io to the transform around it."
                ).at(step, "io")
        self.weights = [1.0] * len(steps) if weights is None else list(weights)
        self._require_weights("weights", self.weights, len(steps))
        if all(step.reach is not None for step in every):
            self.reach = max(sum(step.reach or 0 for step in way) for way in self._ways)
        self.block = math.lcm(*(step.block for step in every))
        self.batched = self.batched and all(step.batched for step in every)
        if not all(step.keeps_units or step.role in ("degrade", "augment") for step in every):
            self.role, self.keeps_units = None, False

    def drawing_from(self, generator: torch.Generator) -> Self:
        twin = super().drawing_from(generator)
        twin._ways = [[step.drawing_from(generator) for step in way] for way in self._ways]
        return twin

    def grown(self, size: Size) -> Size:
        ends = (reduce(lambda each, step: step.grown(each), way, size) for way in self._ways)
        return Size(*map(max, zip(size, *ends, strict=True)))

    def on_each(self, images: Sequence[Tensor]) -> list[Tensor]:
        choices = picked(self.weights, self._uniform(len(images))).tolist()
        results = list(images)
        for choice, way in enumerate(self._ways):
            results = after(way, results, [each == choice for each in choices])
        return results

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        results = self.on_each(images.unbind())
        if len(shapes := {tuple(each.shape) for each in results}) > 1:
            raise BadValueError(
                f"The steps of RandomChoice must give results of one shape, not {sorted(shapes)}. "
                "Change the size before or after the choice."
            ).at(self, "params.steps")
        return torch.stack(results)


def after(
    steps: Sequence[DataTransform], images: Sequence[Tensor], chosen: Sequence[bool]
) -> list[Tensor]:
    """The images, once the steps have run on the chosen ones."""
    part = list(compress(images, chosen))
    for step in steps if part else ():
        if isinstance(step, Degradation) and step.batched:
            part = step.on_each(part)
        else:  # It may draw once for all that it is given, or work in place.
            part = [step(image.clone()) for image in part]
    done = iter(part)
    return [next(done) if taken else image for image, taken in zip(images, chosen, strict=True)]
