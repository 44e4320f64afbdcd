"""Blur, noise and compression, to make realistic inputs from clean images."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from srforge.data.entry import upload
from srforge.errors import BadValueError
from srforge.files import to_float
from srforge.ops.color import round_half_up
from srforge.ops.degrade.filters import filtered_on_cpu
from srforge.ops.degrade.jpeg import like_libjpeg, through_libjpeg
from srforge.ops.degrade.poisson import QUANTILES, shot_noise
from srforge.ops.precision import working_dtype
from srforge.ops.resize import mirrored
from srforge.transform.base import DataTransform, Role

Range = float | Sequence[float]

_SMALL = 20_000  # Values.


def between[Shares: (float, Tensor)](bounds: Sequence[float], shares: Shares) -> Shares:
    """The values at these shares of the way from one bound to the other."""
    return bounds[0] + shares * (bounds[1] - bounds[0])


def picked(weights: Sequence[float], draws: Tensor) -> Tensor:
    """The index of a weight for each draw from [0, 1)."""
    ends = torch.tensor(list(accumulate(weights)), dtype=torch.float64)
    return (draws[:, None] >= ends / ends[-1]).sum(1)


class Degradation(DataTransform):
    """Each image, frame or band draws its own strength."""

    per_frame = True
    batched = True
    role: Role | None = "degrade"
    keeps_units = True
    probability: float = 1.0

    def _range(self, option: str, lowest: float, highest: float) -> tuple[float, float]:
        given = getattr(self, option)
        bounds = list(given) if isinstance(given, Sequence) else [given, given]
        numbers = len(bounds) == 2 and all(isinstance(bound, int | float) for bound in bounds)
        self._require(
            numbers and lowest <= bounds[0] <= bounds[1] <= highest,
            option,
            f"a number or a range [low, high], from {lowest} to {highest}",
        )
        return bounds[0], bounds[1]

    def _set_strength(self, option: str, probability: float, lowest: float, highest: float) -> None:
        self._low, self._high = self._range(option, lowest, highest)
        self.probability = probability
        self._require(0 <= probability <= 1, "probability", "from 0 to 1")
        self.random = self._low < self._high or probability < 1

    def _require_weights(self, option: str, weights: Sequence[float], count: int) -> None:
        numbers = all(isinstance(each, int | float) and 0 <= each < math.inf for each in weights)
        fits = numbers and len(weights) == count and any(weights)
        self._require(fits, option, f"{count} weights of 0 or more, not all 0")

    def _require_image(self, image: Tensor) -> None:
        if not image.is_floating_point() or image.ndim < 3:
            raise BadValueError(
                f"{type(self).__name__} needs a floating-point [C, H, W] image, not {image.dtype} "
                f"{list(image.shape)}. ToFloat converts integers."
            ).at(self, "io.inputs")

    def _require_unit_range(self, images: Tensor) -> None:
        # Noise may overshoot a little, but an image on another scale would come out white.
        # Training does not wait for the GPU to tell: it has tried a patch on the CPU.
        if (images.is_cpu or self.generator is None) and not images.mean() <= 2:
            raise BadValueError(
                f"{type(self).__name__} needs values in [0, 1], but the image's mean is "
                f"{images.mean():.4g}. Scale it first with Divide."
            ).at(self, "io.inputs")

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=self.generator)

    def _strengths(self, draws: Tensor, images: Tensor) -> Tensor:
        strengths = between((self._low, self._high), draws).to(images.dtype)
        return upload(strengths.view(-1, 1, 1, 1), images.device)

    def _for_each_value(self, draw: Callable[..., Tensor], like: Tensor) -> Tensor:
        """Random numbers for an image. Given a generator, its own device makes them."""
        if like.is_cpu or self.generator is None:
            return upload(draw(like.shape, generator=self.generator), like.device)
        seed = int(torch.randint(2**62, (), generator=self.generator))
        generator = torch.Generator(like.device).manual_seed(seed)
        return draw(like.shape, generator=generator, device=like.device)

    def transform(self, image: Tensor) -> Tensor:
        self._require_image(image)
        images = image.reshape(-1, *image.shape[-3:]).to(working_dtype(image))
        # A transform that is cached must not use up random numbers only when the cache is cold.
        shape = 2, len(images)
        draws = self._uniform(*shape) if self.random else torch.zeros(shape, dtype=torch.float64)
        degraded = self._degrade(images, draws[0])
        if self.probability < 1:
            chosen = upload(draws[1] < self.probability, image.device)
            degraded = torch.where(chosen[:, None, None, None], degraded, images)
        return degraded.reshape(*image.shape[:-3], *degraded.shape[1:]).to(image.dtype)

    def on_each(self, images: Sequence[Tensor]) -> list[Tensor]:
        """`transform` of one or more `[C, H, W]` images in float32 or float64, of any sizes."""
        alone = [image.is_cpu and image.numel() > _SMALL for image in images]
        others = [image for image, large in zip(images, alone, strict=True) if not large]
        done = iter(self._padded(others) if others else ())
        return [self.transform(i) if a else next(done) for i, a in zip(images, alone, strict=True)]

    def _padded(self, images: Sequence[Tensor]) -> list[Tensor]:
        """The same in one call: on a GPU, or for small images, calls cost more than padding."""
        sizes = [image.shape[1:] for image in images]
        if len(set(sizes)) == 1:
            return list(self.transform(torch.stack(list(images))))
        height, width = map(max, zip(*sizes, strict=True))
        margins = [(0, width - w, 0, height - h) for h, w in sizes]
        padded = map(partial(functional.pad, mode="replicate"), images, margins)
        done = self.transform(torch.stack(list(padded)))
        return [image[:, :h, :w] for image, (h, w) in zip(done, sizes, strict=True)]

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        """Degrade `[N, C, H, W]`; `draws` places each image in the range, from 0 up to 1."""
        raise NotImplementedError


class GaussianBlur(Degradation):
    """Blur by `sigma` pixels, a number or a range to draw from. Edges are mirrored.

    The kernel reaches three times the largest sigma each way.
    """

    reach: int

    def __init__(self, sigma: Range, probability: float = 1.0) -> None:
        self.sigma = sigma
        self._set_strength("sigma", probability, 0, 100)
        self.reach = math.ceil(3 * self._high)

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        sigmas = between((self._low, self._high), draws).clamp(min=1e-6)
        offsets = torch.arange(-self.reach, self.reach + 1)
        taps = (-0.5 * (offsets / sigmas[:, None]) ** 2).softmax(1)
        if self.generator and images.is_cpu and not images.requires_grad:
            # Faster on a batch, but it rounds otherwise than runs that go sample by sample did.
            widths = [(0, 0), *[(self.reach, self.reach)] * 2]
            mirrors = [torch.from_numpy(np.pad(e, widths, "symmetric")) for e in images.numpy()]
            inside = slice(self.reach, -self.reach or None)
            blurred = filtered_on_cpu(mirrors, taps[:, None] * taps[..., None])
            return torch.stack([each[:, inside, inside] for each in blurred])
        taps = upload(taps.repeat_interleave(images.shape[1], 0).to(images.dtype), images.device)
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

    def __init__(self, sigma: Range, probability: float = 1.0, grey: bool = False) -> None:
        self.sigma, self.grey = sigma, grey
        self._set_strength("sigma", probability, 0, math.inf)
        self.random = True

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        noise = self._for_each_value(torch.randn, images[:, :1] if self.grey else images)
        return torch.addcmul(images, noise.to(images.dtype), self._strengths(draws, images))


class PoissonNoise(Degradation):
    """Add `scale` times the shot noise of an image in [0, 1], which grows with its brightness.

    As in Real-ESRGAN, white is as many photons as the image has 8-bit levels, rounded up to a power
    of two. `grey` adds the noise of its brightness to every channel. The result is not clipped.
    """

    reach = 0

    def __init__(self, scale: Range, probability: float = 1.0, grey: bool = False) -> None:
        self.scale, self.grey = scale, grey
        self._set_strength("scale", probability, 0, math.inf)
        self.random = True

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        self._require_unit_range(images)
        light = images
        if self.grey and images.shape[1] == 3:
            red, green, blue = images.split(1, 1)
            light = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        elif self.grey:
            light = images.mean(1, keepdim=True)
        quantiles = self._for_each_value(partial(torch.randint, QUANTILES), light)
        noise = shot_noise(light, quantiles).to(images.dtype)
        return torch.addcmul(images, noise, self._strengths(draws, images))


class JpegCompression(Degradation):
    """Save a grey or RGB image in [0, 1] as a real JPEG (chroma at half size) and read it back.

    `quality` is from 1 to 100, or a range that includes both ends. Gradients pass straight through.
    """

    reach = block = 16

    def __init__(self, quality: int | Sequence[int], probability: float = 1.0) -> None:
        self.quality = quality
        self._set_strength("quality", probability, 1, 100)

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        if images.shape[1] not in (1, 3):
            raise BadValueError(
                f"JpegCompression needs 1 or 3 channels, not {images.shape[1]}. "
                "Choose them with SelectChannels, or leave it out: for RealWorldDegradation, "
                "with jpeg: [] and second_jpeg: []."
            ).at(self, "io.inputs")
        self._require_unit_range(images)
        qualities = (self._low + draws * (self._high - self._low + 1)).long()
        pixels = round_half_up(images.detach() * 255, 255).to(torch.uint8)
        if images.is_cpu or images.is_mps:  # Apple's GPUs lack float64.
            pixels = through_libjpeg(pixels, qualities.tolist())
        else:
            pixels = like_libjpeg(pixels, upload(qualities, images.device))
        result = to_float(pixels).to(images)
        return result + (images - images.detach()) if images.requires_grad else result
