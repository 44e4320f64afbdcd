"""The options that PSNR, SSIM and MS-SSIM share: the peak value, luma and a cropped border."""

from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, check_positive, check_whole, one_of
from srforge.metrics.core.checks import Check
from srforge.metrics.core.inputs import check_size
from srforge.metrics.core.masks import across_channels
from srforge.metrics.core.metric import KernelScore
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import (
    LARGEST_UNIT_VALUE,
    LOWEST_UNIT_VALUE,
    Pair,
    check_unit_range,
    like_peaks,
)
from srforge.ops import color

_BLACK = 16 / 255  # Of limited-range luma.
_REMEDY = (
    "Scale the images to [0, 1], or score with a data_range: the span of the possible values, such "
    "as 2, 255 or 10000."
)


class FidelityMetric(KernelScore, kernel=True):
    """A score that is relative to the range of the data, where higher is better.

    `data_range` unset means 255 for a uint8 target and 1 for a float one. `luma` is None,
    `"matlab"` (BT.601, rounded to 8-bit levels) or `"bt601"` (unrounded). `crop_border` pixels
    are removed from every side first.
    """

    best_min = False

    def __init__(
        self,
        data_range: float | None = None,
        luma: str | None = None,
        crop_border: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        kind = type(self).__name__
        one_of(kind, "luma", luma, (None, "matlab", "bt601"))
        if data_range is not None:
            check_positive(kind, "data_range", data_range)
        check_whole(kind, "crop_border", crop_border, minimum=0)
        self.data_range, self.luma, self.crop_border = data_range, luma, crop_border

    def _instance_traits(self) -> dict[str, Any]:
        white = {"white": self.data_range or 1, "assumes_range": self.data_range is None}
        return white | {"border": self.crop_border}

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return bool(self.luma) or inputs.get(MASK) is not None

    def _unit_pairs(self, inputs: dict[str, Any]) -> tuple[Pair, ...]:
        data_range = self.data_range or (255 if inputs["y"].dtype is torch.uint8 else None)
        return (Pair(inputs["x"], inputs["y"], inputs.get(MASK), data_range),)

    def _in_one_unit(self, inputs: dict[str, Any]) -> dict[str, Any]:
        x = inputs["x"]
        if self.data_range or not inputs["y"].is_floating_point() or x.is_floating_point():
            return inputs
        if x.dtype == torch.uint8:
            return inputs | {"x": x / 255}
        if x.itemsize == 2:
            raise BadValueError(
                f"{self.name} cannot tell the range of a {str(x.dtype)[6:]} prediction against a "
                "float target. Divide it by the value of white, such as 10000 or 65535, or set "
                "data_range if both are on that scale."
            ).at(self, "params")
        return inputs

    def _run_stages(self, inputs: dict[str, Any]) -> Measurement:
        inputs = self._in_one_unit(inputs)
        # A subclass's own maths gets floats, whose type no longer tells the range.
        if self.data_range is None and (peak := self._range_of(inputs["y"])) != 1:
            inputs = inputs | {name: inputs[name] / peak for name in ("x", "y")}
        return super()._run_stages(inputs)

    def _framed(
        self, x: Tensor, y: Tensor, mask: Tensor | None, smallest: int
    ) -> tuple[Tensor, Tensor, Tensor | None, float]:
        """The images and the mask as they are to be scored, and their range."""
        if x.dtype is not y.dtype:
            x = self._in_one_unit({"x": x, "y": y})["x"]
        data_range = float(self.data_range or (1 if y.is_floating_point() else self._range_of(y)))
        border = self.crop_border
        if smallest > 1 or border:
            check_size(self._name, x, smallest + 2 * border)
        if border:
            inner = (..., slice(border, -border), slice(border, -border))
            x, y, mask = x[inner], y[inner], None if mask is None else mask[inner]
        if self.luma and x.ndim > 3:
            x, y = self._luma(x, data_range), self._luma(y, data_range)
            mask = None if mask is None else across_channels(mask)
        return x, y, mask, data_range

    def _check_units(
        self, peaks: Any, data_range: float, x: Tensor, y: Tensor, mask: Tensor | None
    ) -> tuple[tuple[Check, ...], tuple[Pair, ...]]:
        """The checks and the pairs of a `Measurement`, given a primitive's extremes."""
        assumed = self.data_range is None and data_range == 1
        black, lowest = (data_range * _BLACK, 0) if self.luma else (0, LOWEST_UNIT_VALUE)
        if like_peaks(peaks, black) and not (
            assumed and (peaks[0] > LARGEST_UNIT_VALUE or peaks[2] < lowest)
        ):
            return (), ()
        checks = check_unit_range(y, mask, self._name, _REMEDY, peaks) if assumed else ()
        return checks, self._unit_pairs(self._in_one_unit({"x": x, "y": y, MASK: mask}))

    def _check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        return () if self.data_range else check_target(self.name, inputs["y"], inputs.get(MASK))

    def _luma(self, image: Tensor, data_range: float) -> Tensor:
        if image.ndim > 4 and image.shape[-3] == 3:
            raise BadValueError(
                f"{self.name} cannot tell colours from frames in shape {list(image.shape)}. For "
                "luma, fold the frames into the batch: [B · T, 3, H, W]."
            ).at(self, "params.luma")
        try:
            return color.luma(image, data_range, self.luma == "matlab", axis=1)
        except BadValueError as error:
            raise BadValueError(f"{self.name}: {error}").at(self, "params.luma") from None

    def _range_of(self, y: Tensor) -> float:
        if y.is_floating_point():
            return 1.0
        if y.dtype == torch.uint8:
            return 255.0
        raise BadValueError(
            f"{self.name} cannot tell the range of a {str(y.dtype)[6:]} target. Set data_range to "
            "the largest possible value, such as 10000 or 65535."
        ).at(self, "params")


def check_target(owner: str, y: Tensor, mask: Tensor | None) -> tuple[Check, ...]:
    """Refuse a target, or a single sample of it, that is not on the scale assumed for floats."""
    return check_unit_range(y if y.ndim > 3 else y[None], mask, owner, _REMEDY)
