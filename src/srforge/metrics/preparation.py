"""How a protocol turns model outputs and stored pixels alike into the values that it scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import map_tensors
from srforge.errors import BadValueError
from srforge.files import full_scale, to_float, to_grey
from srforge.metrics.core.checks import Check, check_range, host_can_read
from srforge.metrics.core.masks import across_channels, fit_mask
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import LOWEST_UNIT_VALUE, Pair, check_unit_range, probe
from srforge.ops import color
from srforge.ops.masking import blank, per_sample
from srforge.ops.precision import exact_dtype, working_dtype


class Prepared(NamedTuple):
    """The inputs to score, checks on their values, and the images that must share their units."""

    inputs: dict[str, Any]
    checks: tuple[Check, ...] = ()
    pairs: tuple[Pair, ...] = ()


@dataclass(frozen=True)
class AsSaved:
    """Photographs as their files would hold them, from 0 to `levels`, cropped and made luma.

    With 0 levels the files are floating point: nothing is clamped or rounded, and white is 1.
    """

    protocol: str
    levels: int
    luma: str | None = None
    scale: int = 0

    @property
    def peak(self) -> int:
        return self.levels or 1

    def __call__(self, inputs: dict[str, Any]) -> Prepared:
        x, y, mask = inputs["x"], inputs["y"], inputs[MASK]
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.ndim == y.ndim == 4):
            raise BadValueError(
                f"The protocol {self.protocol} scores batches of images, [B, C, H, W], but got "
                f"{_shape(x)} and {_shape(y)}."
            )
        if x.shape[1] != y.shape[1] and (x.shape[1], y.shape[1]) != (3, 1):
            raise BadValueError(
                f"The prediction has {x.shape[1]} channel(s) and the target {y.shape[1]}. The "
                f"protocol {self.protocol} needs equal channels, or RGB against a grey target."
            )
        owner = f"the protocol {self.protocol}"
        mask = None if mask is None else fit_mask(mask, y.shape, owner)
        window = self._window(x, y)
        x, y, mask = x[window], y[window], None if mask is None else mask[window]
        checks, pairs = self._check_target(y, mask), self._pairs(x, y, mask)

        x, y = self._prediction(x), self._in_levels(y)
        if self.luma == "bt601":  # PyTorch papers read a grey file as RGB.
            x, y = _as_rgb(x), _as_rgb(y)
        if x.shape[1] != y.shape[1]:
            x = self._grey(x)
        if self.luma:
            x, y = (color.luma(image, self.peak, self.luma == "matlab") for image in (x, y))
            mask = None if mask is None else across_channels(mask)
        return Prepared({"x": x, "y": y, MASK: mask}, checks, pairs)

    def saved_as_grey(self, x: Tensor) -> Tensor:
        """An RGB prediction as a grey file would hold it, with white as 1."""
        return self._grey(self._prediction(x)) / self.peak

    def _window(self, x: Tensor, y: Tensor) -> tuple[Any, ...]:
        """The prediction's extent less the border, which also drops the target's excess."""
        border, slack = self.scale, max(self.scale - 1, 0)
        (height, width), (target_height, target_width) = x.shape[2:], y.shape[2:]
        if not (0 <= target_height - height <= slack and 0 <= target_width - width <= slack):
            allowed = f"may be up to {slack} pixels larger" if slack else "must have its size"
            raise BadValueError(
                f"The prediction is {width}x{height} and the target {target_width}x"
                f"{target_height}, but under the protocol {self.protocol} the target {allowed}. "
                "Check the scale and the pairing."
            )
        if min(height, width) < (smallest := 2 * border + 11):
            raise BadValueError(
                f"The protocol {self.protocol} needs images of at least {smallest}x{smallest} "
                f"pixels, but the prediction is {width}x{height}."
            )
        return ..., slice(border, height - border), slice(border, width - border)

    def _check_target(self, y: Tensor, mask: Tensor | None) -> tuple[Check, ...]:
        if not y.is_floating_point():
            return ()
        remedy = "Scale the images, or score with PSNR and SSIM and their data_range."
        checks = check_unit_range(y, mask, f"The protocol {self.protocol}", remedy)
        if self.luma != "bt601" or y.shape[1] != 1 or self.levels != 255:
            return checks
        message = (
            f"The protocol {self.protocol} takes one channel for a grey file and makes it luma, "
            "but this target is luma already: it lies between 8-bit levels, within 16..235. Score "
            "it under sr-y, which uses one channel as it is, or give the protocol the RGB images."
        )
        return checks + check_range(probe(y, mask), 0, 0, message, _is_luma)

    def _pairs(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Pair, ...]:
        """Clamping and rounding would hide from the metrics what scale a prediction was on."""
        if not x.is_floating_point() or x.requires_grad:
            return ()
        if x.is_cpu and host_can_read():
            low, high = map(float, x.aminmax())
            if low >= LOWEST_UNIT_VALUE and 1 / 16 < high < 2:
                return ()
        return (Pair(x, _unit(y, self.levels).expand_as(x), mask, self.levels),)

    def _prediction(self, x: Tensor) -> Tensor:
        if not self.levels or (not x.is_floating_point() and full_scale(x.dtype) == self.levels):
            return self._in_levels(x)
        return color.quantize(_unit(x, self.levels), self.levels).mul_(self.levels)

    def _in_levels(self, image: Tensor) -> Tensor:
        if not image.is_floating_point() and _stored_peak(image, self.levels) == self.peak:
            return image
        image = _unit(image, self.levels)
        return image if self.peak == 1 else image.to(working_dtype(image)) * self.peak

    def _grey(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return to_grey(x)
        grey = to_grey(x.to(exact_dtype(x)))
        if self.levels:
            grey = color.quantize(grey / self.levels, self.levels) * self.levels
        return grey.to(working_dtype(x))


@dataclass(frozen=True)
class UnitRange:
    """Measurements: stored integers are divided by their full scale, and nothing is rounded."""

    levels: int

    def __call__(self, inputs: dict[str, Any]) -> Prepared:
        return Prepared(_map_images(lambda image: _unit(image, self.levels), inputs))


@dataclass(frozen=True)
class Binarized:
    """Label maps: a stored integer is positive from half its full scale. Floats are left alone.

    Without `levels`, an image whose valid values are all 0 or 1 has a full scale of 1.
    """

    levels: int

    def __call__(self, inputs: dict[str, Any]) -> Prepared:
        mask = inputs[MASK]
        checks = () if self.levels else _check_two_classes(inputs["y"], mask)
        return Prepared(_map_images(lambda image: self._decide(image, mask), inputs), checks)

    def _decide(self, image: Tensor, mask: Tensor | None) -> Tensor:
        if image.is_floating_point() or image.dtype == torch.bool:
            return image
        peak = self.levels or (65535 if image.dtype == torch.uint16 else 255)
        if image.dtype != torch.uint8 or peak > 255:
            image = image.to(torch.int64)
        positive = image > (peak - 1) // 2
        if self.levels:
            return positive
        mask = None if mask is None else fit_mask(mask, image.shape, "the protocol binary")
        largest = per_sample(blank(image, mask)).amax(1).view(-1, *[1] * (image.ndim - 1))
        return positive | ((image == 1) & (largest == 1))


def _check_two_classes(y: Any, mask: Tensor | None) -> tuple[Check, ...]:
    if not isinstance(y, Tensor) or y.dtype == torch.bool or not y.ndim or not y.numel():
        return ()
    if y.is_cpu and host_can_read():
        found = {*probe(y).unique().tolist()}
        if found <= {0, 1} or found <= {0, 255}:
            return ()
    message = (
        "The protocol binary takes a target of yes and no, but this one holds class numbers, which "
        "would count as no. Set levels to 1 if every class but 0 means yes, or to 255 if only that "
        "value does, or give the dataset a label_map."
    )
    mask = None if mask is None else fit_mask(mask, y.shape, "the protocol binary")
    levels = probe(y, mask) * (255 if y.is_floating_point() else 1)
    return check_range(levels, 0, 0, message, _holds_classes)


def _holds_classes(levels: Tensor) -> Tensor:
    """1 where many values are small whole numbers, and none is as grey as soft edges would be."""
    small = (levels > 0.5) & (levels < 32) & ((levels - levels.round()).abs() < 1e-3)
    grey = ~small & (levels > 0) & (levels < 255)
    return ((small.sum(1) > 16) & (levels > 1.5).any(1) & ~grey.any(1)).float()


def _as_rgb(image: Tensor) -> Tensor:
    return image.expand(-1, 3, -1, -1) if image.shape[1] == 1 else image


def _is_luma(probes: Tensor) -> Tensor:
    """1 for values that no 8-bit grey file holds, and that keep to the limited range."""
    levels = probes * 255
    between = ((levels - levels.round()).abs() > 0.3).any(1)  # Half precision moves them less.
    return (between & ~((levels < 15.5) | (levels > 235.5)).any(1)).float()


def _stored_peak(image: Tensor, levels: int) -> float:
    """The integer that stands for 1. `levels` speaks only of files deeper than 8 bits."""
    if image.dtype.itemsize > 1 and levels > 255:
        return levels
    if image.dtype.itemsize > 2:
        raise BadValueError(
            f"A protocol cannot tell the range of {str(image.dtype)[6:]} images. Set levels to the "
            "value of white, such as 10000, or give it uint8, uint16 or float images."
        )
    return full_scale(image.dtype)


def _unit(image: Tensor, levels: int) -> Tensor:
    return image if image.is_floating_point() else to_float(image, _stored_peak(image, levels))


def _map_images(function: Callable[[Tensor], Tensor], inputs: dict[str, Any]) -> dict[str, Any]:
    return inputs | {name: map_tensors(function, inputs[name]) for name in ("x", "y")}


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
