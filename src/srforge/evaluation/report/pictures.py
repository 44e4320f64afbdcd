"""The pictures that the report shows of one sample, as data URLs of a bounded size."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from srforge.evaluation.results import View
from srforge.files import to_stored

_CROP, _CLASS_CROP, _OVERVIEW = 80, 256, 320
_HEAT = ["#000004", "#51127c", "#b73779", "#fc8961", "#fcfdbf"]
_CLASSES = ["#14181f", "#ffffff", "#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#cc79a7"]
_OUTCOMES = ["#14181f", "#3d9bff", "#ff6a3d", "#ffffff"]  # Neither, missed, false alarm, found.
_MASKED = 0.45

Panel = tuple[str, str]
"""A label and a data URL."""


@dataclass(frozen=True)
class Pictures:
    """Two panels for the slider, an overview of the whole sample, and further panels.

    `width` is the overview's in a square, and `box` the zoom's place in it, both in percent.
    """

    left: Panel
    right: Panel
    overview: Panel
    width: float
    box: tuple[float, ...]
    panels: list[Panel]
    legend: str
    heat: bool


def draw(view: View, method: str, rival: str | None) -> Pictures:
    """`method` beside `rival`, or else the target, zoomed in where their errors are largest."""
    shown = {name: view.predictions[name] for name in (rival, method) if name in view.predictions}
    if view.classes:
        shown = {name: _decided(image) for name, image in shown.items()}
    target = _decided(view.target) if view.classes else view.target
    errors = {name: _error(image, target, view) for name, image in shown.items()}
    squared = torch.stack(list(errors.values())).square_().sum(0)
    rows, columns = _hardest(squared, _CLASS_CROP if view.classes else _CROP)
    valid = None if view.valid is None else view.valid[rows, columns]

    def crop(label: str, image: Tensor, paint: Callable[[Tensor], Tensor]) -> Panel:
        return label, _url(_greyed(paint(image[..., rows, columns]), valid), "PNG")

    paint = _labels if view.classes else _tones(target, view.valid)
    made = [crop(name, image, paint) for name, image in shown.items()]
    truth = crop("target", target, paint)
    left, right = made if len(made) == 2 else (truth, made[0])
    panels, whole = [truth], paint(_thinned(target))
    if view.classes:
        binary = max(float(each.max()) for each in [target, *shown.values()]) <= 1
        for name, image in shown.items():
            outcome = target + 2 * image if binary else 2 * errors[name][None]
            panels.append(crop(f"errors of {name}", outcome, lambda o: _palette(o, _OUTCOMES)))
        legend = "Orange: false alarm. Blue: missed." if binary else "Orange: the wrong class."
        inputs = {name: _tones(image, None)(image) for name, image in view.inputs.items()}
        if len(inputs) == 2:
            left, right = ((n, _url(i[:, rows, columns], "JPEG")) for n, i in inputs.items())
            panels.insert(1, made[-1])
        whole = next(map(_thinned, reversed(inputs.values())), whole)
    else:
        top = max(float(error[rows, columns].quantile(0.995)) for error in errors.values())
        for name, error in errors.items():
            panels.append(crop(f"error of {name}", error / (top or 1), _heat))
        legend = f"Absolute error from 0 to {top:.3g}"
    height, width = target.shape[1:]
    box = columns.start / width, rows.start / height, columns.stop / width, rows.stop / height
    overview = f"{width}×{height}" + (f", band {view.band}" if view.band else "")
    return Pictures(
        left,
        right,
        (
            overview,
            _url(_greyed(whole, None if view.valid is None else _thinned(view.valid)), "JPEG"),
        ),
        round(100 * min(1, width / height), 2),
        tuple(round(100 * x, 2) for x in (box[0], box[1], box[2] - box[0], box[3] - box[1])),
        panels,
        legend,
        not view.classes,
    )


def _thinned(image: Tensor) -> Tensor:
    """Enough pixels for a smooth overview."""
    step = max(1, max(image.shape[-2:]) // (4 * _OVERVIEW))
    return image[..., ::step, ::step]


def _decided(image: Tensor) -> Tensor:
    """Probabilities become 0 or 1, and class numbers stay."""
    return (image.nan_to_num() + 0.5).floor()


def _error(image: Tensor, target: Tensor, view: View) -> Tensor:
    error = (image != target).float() if view.classes else (image - target).abs_()
    error = error.mean(0).nan_to_num_(0, 0, 0)
    return error if view.valid is None else error * view.valid


def _hardest(error: Tensor, side: int) -> tuple[slice, slice]:
    side = min(side, *error.shape)
    cell = max(1, side // 8)
    coarse = functional.avg_pool2d(error[None], cell)
    means = functional.avg_pool2d(coarse, side // cell, 1)[0]
    corner = divmod(int(means.argmax()), means.shape[1])
    top, left = (min(cell * at, size - side) for at, size in zip(corner, error.shape, strict=True))
    return slice(top, top + side), slice(left, left + side)


def _tones(target: Tensor, valid: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Photographs are shown as they are. Measurements are stretched to the target's range."""
    channels = 3 if len(target) >= 3 else 1
    step = max(1, max(target.shape[1:]) // 256)
    some = target[:channels, ::step, ::step]
    some = some.flatten() if valid is None else some[:, valid[::step, ::step]].flatten()
    some = some[some.isfinite()]
    low, high = 0.0, 1.0
    if len(some) and not torch.allclose(to_stored(some, torch.uint8) / 255, some, atol=1e-6):
        low, high = some.quantile(torch.tensor([0.005, 0.995])).tolist()
    return lambda image: ((image[:channels] - low) / (high - low or 1)).expand(3, -1, -1)


def _colours(codes: list[str]) -> Tensor:
    return torch.tensor([list(bytes.fromhex(code[1:])) for code in codes]).T / 255


def _palette(labels: Tensor, codes: list[str]) -> Tensor:
    return _colours(codes)[:, labels[0].long() % len(codes)]


def _labels(labels: Tensor) -> Tensor:
    return _palette(labels, _CLASSES)


def _heat(error: Tensor) -> Tensor:
    ramp = functional.interpolate(_colours(_HEAT)[None], 64, mode="linear", align_corners=True)
    return ramp[0][:, (error.clamp(0, 1) * 63).long()]


def _greyed(picture: Tensor, valid: Tensor | None) -> Tensor:
    return picture if valid is None else torch.where(valid, picture, _MASKED)


def _url(picture: Tensor, kind: str) -> str:
    from PIL import Image

    pixels = to_stored(picture.nan_to_num(), torch.uint8).permute(1, 2, 0).contiguous()
    image, file = Image.fromarray(pixels.numpy()), io.BytesIO()
    image.thumbnail((_OVERVIEW, _OVERVIEW))
    image.save(file, kind, quality=85)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
