"""One band of one sample, ready to be drawn in any window."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from srforge.evaluation.report.painters import Painter, painter_for
from srforge.evaluation.results import Bands, Evaluation, View
from srforge.ops import shift_search
from srforge.ops.error_sums import SQUARED, MeanError

_CHANNELS = 16  # That are shown of a hyperspectral image.


class Box(NamedTuple):
    """A part of an image, in the target's pixels."""

    x: int
    y: int
    width: int
    height: int

    def of(self, image: Tensor) -> Tensor:
        return image[..., self.y : self.y + self.height, self.x : self.x + self.width]


class Layer(NamedTuple):
    """A picture, and its place as x, y, width and height in the target's pixels."""

    role: Literal["target", "method", "errors", "input"]
    name: str
    picture: Image.Image
    place: tuple[float, ...]


def scenes_of(evaluation: Evaluation, name: str) -> Iterator["Scene"]:
    """A scene for each band of an image, and for each channel if it is neither grey nor RGB."""
    if (view := evaluation.view(name)) is None:
        return
    view = replace(view, predictions={m: view.predictions[m] for m in evaluation.results})
    for band, image in next(iter(view.predictions.values())).items():
        channels = len(view.target.get(band, image))
        if channels != 2:
            yield Scene(view, band, band or "channels 1-3" * (channels > 3))
        if channels not in (1, 3):
            for index in range(0, channels, math.ceil(channels / _CHANNELS)):
                label = f"{band} channel {index + 1}".strip()
                yield Scene(_channel(view, band, index, channels), band, label)


class Scene:
    """The target, the predictions and the inputs, as the metric that ranks compares them."""

    def __init__(self, view: View, band: str, name: str) -> None:
        self.name, self.border, self.aligned = name, view.lead.border, view.lead.aligns
        made = {method: bands[band] for method, bands in view.predictions.items()}
        images = [*([view.target[band]] if view.target else []), *made.values()]
        self.height, self.width = (min(image.shape[axis] for image in images) for axis in (1, 2))
        self.whole = whole = Box(0, 0, self.width, self.height)
        self.target = whole.of(images[0]) if view.target else None
        self.valid = whole.of(view.valid[band]) if band in view.valid else None
        self.predictions = {
            method: self._aligned(whole.of(image)) for method, image in made.items()
        }
        self.reference = whole.of(images[0])
        self.painter = painter_for(view, [whole.of(i) for i in images], self.valid)
        self.scored = torch.zeros(self.height, self.width, dtype=torch.bool)
        inner = self._inner()
        inner.of(self.scored)[:] = True if self.valid is None else inner.of(self.valid)
        self.inputs: dict[str, tuple[Tensor, float, Painter]] = {}
        for label, bands in view.inputs.items():
            if (image := bands.get(band)) is not None and (scale := self._scale(image)):
                # Channels that a grey image was folded into are no colours.
                grey = len(self.reference) == 1 and len(image) != 3 and not view.classes
                image = image[:1] if grey else image
                self.inputs[label] = image, scale, self._input_painter(image, view.classes)

    def hardest(self) -> Box:
        """The square inside the scored area with the largest errors, or else differences."""
        inner = self._inner()
        error = sum(self._error(method, inner).square_() for method in self.predictions)
        side = min(self.painter.crop, inner.width, inner.height)
        cell = max(1, side // 8)
        coarse = functional.avg_pool2d(torch.as_tensor(error)[None], cell)
        means = functional.avg_pool2d(coarse, side // cell, 1)[0]
        row, column = divmod(int(means.argmax()), means.shape[1])
        left, top = min(cell * column, inner.width - side), min(cell * row, inner.height - side)
        return Box(inner.x + left, inner.y + top, side, side)

    def around(self, box: Box, pixels: float) -> Box:
        """The squarest window of about so many pixels that holds `box`."""
        side = max(int(math.sqrt(pixels)), box.width, box.height)
        height = min(max(side, int(pixels / self.width)), self.height)
        width = min(max(side, int(pixels / height)), self.width)
        x = min(max(box.x + (box.width - width) // 2, 0), self.width - width)
        y = min(max(box.y + (box.height - height) // 2, 0), self.height - height)
        return Box(x, y, width, height)

    def fit_errors(self, box: Box) -> None:
        """Scale the colours of the errors to those in `box`."""
        step = max(box.width, box.height) // 512 + 1
        self.painter.fit_errors([self._error(m, box)[::step, ::step] for m in self.predictions])

    def layers(self, box: Box) -> Iterator[Layer]:
        """Every picture of a window, pixel for pixel."""
        valid = None if self.valid is None else box.of(self.valid)
        paint = self.painter
        if self.target is not None:
            yield Layer("target", "target", paint.picture(box.of(self.target), valid), box)
        for method, image in self.predictions.items():
            yield Layer("method", method, paint.picture(box.of(image), valid), box)
            if self.target is not None:
                errors = paint.errors(box.of(image), box.of(self.target), box.of(self.scored))
                yield Layer("errors", method, errors, box)
        for label, (image, scale, painter) in self.inputs.items():
            x, y = int(box.x / scale), int(box.y / scale)
            right, bottom = (
                math.ceil(end / scale) for end in (box.x + box.width, box.y + box.height)
            )
            part = image[:, y:bottom, x:right]
            place = tuple(scale * length for length in (x, y, part.shape[2], part.shape[1]))
            yield Layer("input", label, painter.picture(part, ~part.isnan().any(0)), place)

    def overview(self, side: int) -> Image.Image:
        """The whole target, reduced to fit a square. Of a map, the last input says more."""
        image, painter, valid = self.reference, self.painter, self.valid
        if painter.opens_on_errors and self.inputs:
            (image, _, painter), valid = list(self.inputs.values())[-1], None
        step = max(1, max(image.shape[1:]) // (3 * side))
        picture = painter.picture(
            image[:, ::step, ::step], None if valid is None else valid[::step, ::step]
        ).convert("RGBA")
        picture.thumbnail((side, side))
        return picture

    def _inner(self) -> Box:
        border = self.border if 2 * self.border < min(self.width, self.height) else 0
        return Box(border, border, self.width - 2 * border, self.height - 2 * border)

    def _error(self, method: str, box: Box) -> Tensor:
        image, reference = box.of(self.predictions[method]), box.of(self.reference)
        if self.target is None and len(self.predictions) == 1:  # The most detail, then.
            reference = functional.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
        return self.painter.error(image, reference).nan_to_num_(0, 0, 0).mul_(box.of(self.scored))

    def _aligned(self, image: Tensor) -> Tensor:
        """Without the shift and the difference in brightness that the metric forgives."""
        if not self.aligned or self.target is None:
            return image
        mask = None if self.valid is None else self.valid[None, None]
        costs = shift_search.shift_costs(
            MeanError(SQUARED), image[None], self.target[None], mask, self.border, True
        )
        top, left = list(shift_search.shifts(self.border))[int(shift_search.best_shift(*costs))]
        image = functional.pad(image, [self.border] * 4, mode="replicate")
        image = shift_search.window(
            image, self.border, 2 * self.border - top, 2 * self.border - left
        )
        gap = self.target - image
        gap = gap.flatten(1) if self.valid is None else gap[:, self.valid]
        return image + gap.nanmean(1).nan_to_num()[:, None, None]

    def _scale(self, image: Tensor) -> float | None:
        """The target's pixels along one of an input, if that shows the same ground."""
        height, width = image.shape[1:]
        for scale in round(self.width / width), self.width / width:
            if max(abs(scale * width - self.width), abs(scale * height - self.height)) < max(
                scale, 1
            ):
                return scale
        return None

    def _input_painter(self, image: Tensor, classes: bool) -> Painter:
        """The target's tones, unless the input is in other units or its brightness is free."""
        own, ours = Painter(image), self.painter
        if classes or self.aligned:
            return own
        slack = (ours.high - ours.low) / 4
        inside = ours.low - slack <= own.low and own.high <= ours.high + slack
        return ours if inside and own.high - own.low > slack else own


def _channel(view: View, band: str, index: int, channels: int) -> View:
    def one(bands: Bands) -> Bands:
        fits = band in bands and len(bands[band]) == channels
        return {band: bands[band][index : index + 1]} if fits else {}

    return replace(
        view,
        target=one(view.target),
        predictions={method: one(bands) for method, bands in view.predictions.items()},
        inputs={label: one(bands) for label, bands in view.inputs.items()},
    )
