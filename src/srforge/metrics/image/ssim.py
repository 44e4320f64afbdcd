"""Structural similarity, at one scale and at five."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.errors import BadValueError, check_whole
from srforge.metrics.core.checks import Check
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.units import check_steps
from srforge.metrics.fidelity import FidelityMetric
from srforge.ops.masking import blank, weights
from srforge.ops.precision import divide_or_zero, promote
from srforge.ops.primitive import Reduced, as_planes, run
from srforge.ops.ssim import Similarity

_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WINDOW = 11
_FAR, _TOO_FAR = 16, 100


def _at_any_level(similarity: Similarity, x: Tensor, y: Tensor, mask: Tensor | None) -> Reduced:
    """Kernels take an offset out of each tile, but not a step that dwarfs the range."""
    result = run(similarity, x, y, mask)
    peaks = result.extremes
    if type(peaks) is tuple and -peaks[1] > _FAR * similarity.data_range:
        value, count, _ = run(similarity, x.double(), y.double(), mask)
        return Reduced(value.float(), count, peaks)
    return result


def _check_digits(
    owner: str, result: Reduced, y: Tensor, mask: Tensor | None, data_range: float
) -> tuple[Check, ...]:
    """Where the host cannot see such a step in time to turn to float64, it is refused."""
    if result.value.dtype == torch.float64 or y.dtype == torch.uint8:
        return ()
    message = (
        f"{owner} would lose its digits here, since the target has steps of over {_TOO_FAR} times "
        "its data_range. Mask any no-data, correct data_range, or pass float64."
    )
    return check_steps(y, mask, _TOO_FAR * data_range, message)


class SSIM(FidelityMetric):
    """Structural similarity (Wang et al. 2004), from −1 to 1.

    Per channel, `(2μxμy + C1)(2σxy + C2) / ((μx² + μy² + C1)(σx² + σy² + C2))` in a Gaussian
    window with σ = 1.5, where `C1 = (0.01·data_range)²` and `C2 = (0.03·data_range)²`. The score
    is the mean over channels and over the windows that lie wholly inside the image and the mask.

    >>> image = torch.rand(1, 3, 16, 16)
    >>> SSIM()(x=image, y=image)["SSIM"].raw
    tensor([1.])
    """

    def __init__(
        self,
        window_size: int = _WINDOW,
        data_range: float | None = None,
        luma: str | None = None,
        crop_border: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_range, luma, crop_border, **kwargs)
        check_whole("SSIM", "window_size", window_size, minimum=3)
        if window_size % 2 == 0:
            raise BadValueError(
                f"SSIM needs an odd window_size, so that a window has a centre, not {window_size}."
            ).at(None, "params.window_size")
        self.window_size = window_size

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        given = x, y, y_mask
        x, y, mask, data_range = self._framed(x, y, y_mask, self.window_size)
        result = _at_any_level(Similarity(self.window_size, data_range), x, y, mask)
        checks, pairs = self._check_units(result.extremes, data_range, *given)
        if type(result.extremes) is not tuple:
            checks += _check_digits(self._name, result, y, mask, data_range)
        return Measurement(result.value, result.count, checks, pairs)


class MSSSIM(FidelityMetric):
    """Multi-scale SSIM (Wang et al. 2003), from 0 to 1, for images of 161 pixels a side or more.

    Per channel, the weighted product of SSIM's structure term at four scales and of SSIM at the
    fifth, with 2×2 averaging between them; it is 0 if any term is negative. The score is the mean
    over the channels that have a valid window at the coarsest scale.
    """

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        coarsest, given = len(_SCALE_WEIGHTS) - 1, (x, y, y_mask)
        x, y, mask, data_range = self._framed(x, y, y_mask, (_WINDOW - 1) * 2**coarsest + 1)
        x, y, mask = as_planes(x, y, mask)
        results = []
        for scale in range(coarsest + 1):
            if scale:
                x, y = (F.avg_pool2d(image, 2, ceil_mode=True) for image in promote(x, y))
                if mask is not None:
                    mask = -F.max_pool2d(-weights(mask, x.dtype), 2, ceil_mode=True)
            similarity = Similarity(_WINDOW, data_range, scale < coarsest, per_channel=True)
            results.append(_at_any_level(similarity, x, y, mask))

        terms = torch.stack([result.value for result in results])
        vanishes = terms <= 0
        logs = terms.masked_fill(vanishes, 1).log()
        weighted = [weight * log for weight, log in zip(_SCALE_WEIGHTS, logs, strict=True)]
        channels = (sum(weighted[1:], weighted[0]).exp() * ~vanishes.any(0)).view(len(x), -1)
        checks, pairs = self._check_units(results[0].extremes, data_range, *given)
        if type(results[0].extremes) is not tuple:
            checks += _check_digits(self._name, results[0], *given[1:], data_range)
        if results[-1].count is None:
            return Measurement(channels.mean(1), None, checks, pairs)
        scored = results[-1].count.view(len(x), -1) > 0
        count = scored.sum(1)
        value = divide_or_zero(blank(channels, scored).sum(1), count)
        return Measurement(value, count, checks, pairs)
