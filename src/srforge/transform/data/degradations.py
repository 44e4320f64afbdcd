"""Blur, noise and compression, to make realistic inputs from clean images."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from srforge.errors import BadValueError
from srforge.files import to_float, to_stored
from srforge.ops.precision import working_dtype
from srforge.ops.resize import mirrored
from srforge.transform.base import DataTransform


class Degradation(DataTransform):
    """Each image, frame or band draws its own strength, from PyTorch's default CPU generator."""

    per_frame = True
    role = "degrade"
    keeps_units = True

    def _set_strength(self, option: str, probability: float, lowest: float, highest: float) -> None:
        given = getattr(self, option)
        bounds = list(given) if isinstance(given, Sequence) else [given, given]
        numbers = len(bounds) == 2 and all(isinstance(bound, int | float) for bound in bounds)
        self._require(
            numbers and lowest <= bounds[0] <= bounds[1] <= highest,
            option,
            f"a number or a range [low, high], from {lowest} to {highest}",
        )
        self.probability = probability
        self._require(0 <= probability <= 1, "probability", "from 0 to 1")
        self._low, self._high = bounds
        self.random = self._low < self._high or probability < 1

    def transform(self, image: Tensor) -> Tensor:
        if not image.is_floating_point() or image.ndim < 3:
            raise BadValueError(
                f"{type(self).__name__} needs a floating-point [C, H, W] image, not {image.dtype} "
                f"{list(image.shape)}. ToFloat converts integers."
            ).at(self, "io.inputs")
        images = image.reshape(-1, *image.shape[-3:]).to(working_dtype(image))
        # A transform that is cached must not use up random numbers only when the cache is cold.
        draws = (torch.rand if self.random else torch.zeros)(2, len(images), dtype=torch.float64)
        degraded = self._degrade(images, draws[0])
        if self.probability < 1:
            chosen = (draws[1] < self.probability).to(image.device)
            degraded = torch.where(chosen[:, None, None, None], degraded, images)
        return degraded.reshape(image.shape).to(image.dtype)

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        """Degrade `[N, C, H, W]`; `draws` places each image in the range, from 0 up to 1."""
        raise NotImplementedError


class GaussianBlur(Degradation):
    """Blur by `sigma` pixels, a number or a range to draw from. Edges are mirrored.

    The kernel reaches three times the largest sigma each way.
    """

    reach: int

    def __init__(self, sigma: float | Sequence[float], probability: float = 1.0) -> None:
        self.sigma = sigma
        self._set_strength("sigma", probability, 0, 100)
        self.reach = math.ceil(3 * self._high)

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        sigmas = (self._low + draws * (self._high - self._low)).clamp(min=1e-6)
        offsets = torch.arange(-self.reach, self.reach + 1)
        taps = (-0.5 * (offsets / sigmas[:, None]) ** 2).softmax(1)
        taps = taps.repeat_interleave(images.shape[1], 0).to(images)
        planes = images.flatten(0, 1)[None]
        with torch.autocast(images.device.type, enabled=False):
            for axis, kernels in ((-1, taps[:, None, None, :]), (-2, taps[:, None, :, None])):
                side = planes.shape[axis]
                sources = torch.arange(-self.reach, side + self.reach, device=images.device)
                padded = planes.index_select(axis, mirrored(sources, side))
                planes = functional.conv2d(padded, kernels, groups=len(taps))
        return planes.reshape(images.shape)


class GaussianNoise(Degradation):
    """Add noise of standard deviation `sigma`, a number or a range, in the image's own units.

    `grey` adds the same noise to every channel. The result is not clipped.
    """

    reach = 0

    def __init__(
        self, sigma: float | Sequence[float], probability: float = 1.0, grey: bool = False
    ) -> None:
        self.sigma, self.grey = sigma, grey
        self._set_strength("sigma", probability, 0, math.inf)
        self.random = True

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        sigmas = self._low + draws * (self._high - self._low)
        noise = torch.randn(images[:, :1].shape if self.grey else images.shape)
        return torch.addcmul(images, noise.to(images), sigmas.to(images)[:, None, None, None])


class JpegCompression(Degradation):
    """Save a grey or RGB image in [0, 1] as a real JPEG (chroma at half size) and read it back.

    `quality` is from 1 to 100, or a range that includes both ends. Gradients pass straight through.
    """

    reach = 16

    def __init__(self, quality: int | Sequence[int], probability: float = 1.0) -> None:
        self.quality = quality
        self._set_strength("quality", probability, 1, 100)

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        import imagecodecs

        if images.shape[1] not in (1, 3):
            raise BadValueError(
                f"JpegCompression needs 1 or 3 channels, not {images.shape[1]}. "
                "Choose them with SelectChannels."
            ).at(self, "io.inputs")
        # Noise may overshoot a little, but an image on another scale would come out white.
        if images.mean() > 2:
            raise BadValueError(
                "JpegCompression needs values in [0, 1], but the image's mean is "
                f"{images.mean():.4g}. Scale it first with Divide."
            ).at(self, "io.inputs")
        qualities = (self._low + draws * (self._high - self._low + 1)).long().tolist()
        pixels = to_stored(images, torch.uint8).cpu().numpy().transpose(0, 2, 3, 1).copy()
        decoded = [
            np.atleast_3d(imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(each, level=quality)))
            for each, quality in zip(pixels, qualities, strict=True)
        ]
        planes = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).contiguous()
        result = to_float(planes).to(images)
        return result + (images - images.detach()) if images.requires_grad else result
