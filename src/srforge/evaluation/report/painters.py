"""How each kind of picture, and its errors, become colours.

A new kind is a subclass of `Painter` and a line in `painter_for`. The page and the figure know
only what a painter gives them.
"""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from srforge.evaluation.results import View
from srforge.files import to_stored

_HEAT = ["#000004", "#51127c", "#b73779", "#fc8961", "#fcfdbf"]
_HEAT_LEVELS = 32
_CLASSES = ["#14181f", "#ffffff", "#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#cc79a7"]
_MOST_COLOURS = 255  # The last of a picture's palette is for transparency.
_OUTCOMES = {
    "background": "#14181f",
    "missed": "#3d9bff",
    "false alarm": "#ff6a3d",
    "found": "#ffffff",
}


class Swatch(NamedTuple):
    """An entry of the legend. Several colours are a gradient."""

    colours: Sequence[str]
    label: str


class Painter:
    """Photographs as they are, and measurements stretched to the range of `reference`.

    Images are `[C, H, W]` floats. Where a `[H, W]` mask is false, a picture is transparent.
    """

    crop = 80
    """The side of the first crop."""
    opens_on_errors = False

    def __init__(self, reference: Tensor, valid: Tensor | None = None) -> None:
        self.low, self.high, self.top = 0.0, 1.0, 0.0
        step = max(1, max(reference.shape[1:]) // 256)
        some = reference[:3, ::step, ::step]
        some = some if valid is None else some[:, valid[::step, ::step]]
        some = some[some.isfinite()]
        self.stretched = not torch.allclose(to_stored(some, torch.uint8) / 255, some, atol=1e-6)
        if self.stretched:
            self.low, self.high = some.quantile(torch.tensor([0.005, 0.995])).tolist()

    def picture(self, image: Tensor, mask: Tensor | None) -> Image.Image:
        tones = (image[: 3 if len(image) >= 3 else 1] - self.low) / (self.high - self.low or 1)
        planes = to_stored(tones.nan_to_num(), torch.uint8)
        if mask is not None and not mask.all():
            planes = torch.cat([planes * mask, mask[None].byte() * 255])
        return Image.fromarray(planes.permute(1, 2, 0).squeeze(2).contiguous().numpy())

    def error(self, image: Tensor, target: Tensor) -> Tensor:
        """How wrong each pixel is, as `[H, W]`."""
        return (image - target).abs_().mean(0)

    def fit_errors(self, errors: Sequence[Tensor]) -> None:
        """One scale for all methods. It is the median's, so that a diverged one does not set it."""
        tops = sorted(float(error.quantile(0.995)) for error in errors)
        self.top = tops[len(tops) // 2] or tops[-1]

    def errors(self, image: Tensor, target: Tensor, mask: Tensor | None) -> Image.Image:
        share = (self.error(image, target) / (self.top or 1)).nan_to_num(1).clamp(0, 1)
        ramp = functional.interpolate(
            _colours(_HEAT).T[None].float(), _HEAT_LEVELS, mode="linear", align_corners=True
        )
        return _indexed((share * (_HEAT_LEVELS - 1)).round(), ramp[0].T.round(), mask)

    def legend(self) -> list[Swatch]:
        """What the colours of the pictures mean."""
        values = Swatch(["#000000", "#ffffff"], f"values from {self.low:.3g} to {self.high:.3g}")
        return [values] * self.stretched

    def error_legend(self) -> list[Swatch]:
        return [Swatch(_HEAT, f"absolute error from 0 to {self.top:.3g}")]


class ClassPainter(Painter):
    """Maps of class numbers, in the colours of `palette` as far as that goes."""

    crop = 256
    opens_on_errors = True

    def __init__(
        self, classes: Sequence[int], names: Sequence[str], palette: Sequence[Sequence[int]]
    ) -> None:
        self.classes, self.names = classes, dict(enumerate(names))
        own = [f"#{bytes(colour[:3]).hex()}" for colour in palette]
        self.colours = [*own, *map(_class_colour, range(len(own), _MOST_COLOURS))][:_MOST_COLOURS]

    def picture(self, image: Tensor, mask: Tensor | None) -> Image.Image:
        return _indexed(_decided(image) % _MOST_COLOURS, _colours(self.colours), mask)

    def error(self, image: Tensor, target: Tensor) -> Tensor:
        return (_decided(image) != _decided(target)).float()

    def errors(self, image: Tensor, target: Tensor, mask: Tensor | None) -> Image.Image:
        return _indexed(2 * self.error(image, target), _colours([*_OUTCOMES.values()]), mask)

    def legend(self) -> list[Swatch]:
        named = {n: name for n, name in self.names.items() if name != str(n)}
        labels = {n: named.get(n, f"class {n}") for n in self.classes[:40]}
        return [Swatch([self.colours[n % _MOST_COLOURS]], label) for n, label in labels.items()]

    def error_legend(self) -> list[Swatch]:
        return [Swatch([_OUTCOMES["false alarm"]], "the wrong class")]


class BinaryPainter(ClassPainter):
    """Maps of yes and no, or the probability of yes."""

    def errors(self, image: Tensor, target: Tensor, mask: Tensor | None) -> Image.Image:
        outcomes = _decided(target) + 2 * _decided(image)
        return _indexed(outcomes.clamp(0, 3), _colours([*_OUTCOMES.values()]), mask)

    def legend(self) -> list[Swatch]:
        return []

    def error_legend(self) -> list[Swatch]:
        return [Swatch([colour], label) for label, colour in reversed(_OUTCOMES.items())]


def painter_for(view: View, images: Sequence[Tensor], valid: Tensor | None) -> Painter:
    """The painter of `images`, of which the first is the target."""
    if not view.classes:
        return Painter(images[0], valid)
    maps = (_decided(image) if valid is None else _decided(image)[valid] for image in images)
    present = sorted({int(number) for each in maps for number in each.unique()})
    if set(present) <= {0, 1} and not view.lead.classes:
        return BinaryPainter(present, (), ())
    return ClassPainter(present, view.lead.classes, view.palette)


def _class_colour(number: int) -> str:
    if number < len(_CLASSES):
        return _CLASSES[number]
    rgb = colorsys.hsv_to_rgb(number * 0.618 % 1, 0.45 + 0.25 * (number % 3), 0.9 - number % 2 / 4)
    return f"#{bytes(round(255 * value) for value in rgb).hex()}"


def _decided(image: Tensor) -> Tensor:
    """Probabilities become 0 or 1, and class numbers stay."""
    return (image[0].nan_to_num(0, 0, 0) + 0.5).floor()


def _colours(codes: Sequence[str]) -> Tensor:
    return torch.tensor([list(bytes.fromhex(code[1:])) for code in codes])


def _indexed(indices: Tensor, colours: Tensor, mask: Tensor | None) -> Image.Image:
    clear = len(colours)
    picture = Image.fromarray(
        (indices if mask is None else indices.where(mask, clear)).byte().numpy()
    )
    picture.putpalette([*colours.long().flatten().tolist(), 0, 0, 0])
    picture.info["transparency"] = clear
    return picture
