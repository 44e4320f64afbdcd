"""The options that PSNR, SSIM and MS-SSIM share: the peak value, luma and a cropped border."""

import math
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, check_positive, check_whole, one_of
from srforge.metrics.checks import Check, check_range
from srforge.metrics.inputs import check_size
from srforge.metrics.masks import across_channels
from srforge.metrics.metric import Metric
from srforge.metrics.stages import Measurement
from srforge.metrics.traits import MASK
from srforge.ops import color
from srforge.ops.masking import blank

# Float images overshoot 1 a little; values beyond this are on another scale.
LARGEST_UNIT_VALUE = 10.0


class FidelityMetric(Metric):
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

    def score_by_stages(self, inputs: dict[str, Any]) -> Measurement:
        # A subclass's own maths gets floats, whose type no longer tells the range.
        if self.data_range is None and (peak := self._range_of(inputs["y"])) != 1:
            inputs = inputs | {name: inputs[name] / peak for name in ("x", "y")}
        return super().score_by_stages(inputs)

    def frame(
        self, x: Tensor, y: Tensor, mask: Tensor | None, smallest: int
    ) -> tuple[Tensor, Tensor, Tensor | None, float]:
        """The images and the mask as they are to be scored, and their range."""
        data_range = float(self.data_range or self._range_of(y))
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

    def check_peak(self, peaks: Tensor | tuple[float, ...], data_range: float) -> tuple[Check, ...]:
        """Refuse a target that is plainly not on the scale which was assumed for it."""
        if self.data_range is not None or data_range != 1:
            return ()
        if type(peaks) is tuple and max(peaks) <= LARGEST_UNIT_VALUE:
            return ()
        message = (
            f"{self._name} assumes float images in [0, 1], but the target has values above 10. "
            "Set data_range to the largest possible value, such as 255 or 10000."
        )
        return check_range(peaks, -math.inf, LARGEST_UNIT_VALUE, message)

    def check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        return self.check_peak(blank(inputs["y"].detach(), inputs.get(MASK)).amax(), 1)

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
