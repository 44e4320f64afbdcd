"""Real-ESRGAN's degradation model, and the random resizing in it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from srforge.data import Call
from srforge.data.growth import MAX_SCALE, Size
from srforge.errors import BadValueError
from srforge.ops.color import quantize
from srforge.transform.base import Link
from srforge.transform.data.blurs import RandomBlur, Sharpen, SincFilter
from srforge.transform.data.choice import RandomChoice, Steps, after
from srforge.transform.data.degradations import (
    Degradation,
    GaussianNoise,
    JpegCompression,
    PoissonNoise,
    Range,
    between,
    picked,
)

_METHODS = ("area", "bilinear", "bicubic")
_FACTORS = 0.01, 4


class _Reducing(Degradation):
    def _fitted(self, images: Tensor, option: str) -> tuple[Tensor, tuple[int, int]]:
        """The images without the rows and columns that a reduction leaves over, and its size."""
        scale, (height, width) = getattr(self, option), images.shape[-2:]
        fits = scale <= min(height, width)
        self._require(fits, option, f"no more than the sides of a {width}×{height} image")
        size = height // scale, width // scale
        return images[..., : size[0] * scale, : size[1] * scale], size

    def _require_scale(self, option: str) -> None:
        scale = getattr(self, option)
        whole = isinstance(scale, int) and 1 <= scale <= MAX_SCALE
        self._require(whole, option, f"a whole number from 1 to {MAX_SCALE}")


class RandomResize(_Reducing):
    """Resize by a random `factor`, and then to the first size over `reduce_by`, rounded down.

    Each of the two draws one of `methods`, which are PyTorch's, without antialiasing. `weights` are
    those of a factor above 1, below 1 and of exactly 1.
    """

    def __init__(
        self,
        factor: Range = (0.15, 1.5),
        reduce_by: int = 1,
        weights: Sequence[float] = (0.2, 0.7, 0.1),
        methods: Sequence[str] = _METHODS,
    ) -> None:
        self.factor, self.reduce_by, self.weights = factor, reduce_by, list(weights)
        self.methods = [methods] if isinstance(methods, str) else list(methods)
        known = self.methods and {*self.methods} <= {*_METHODS}
        self._require(known, "methods", f"some of {', '.join(_METHODS)}")
        self._require_scale("reduce_by")
        low, high = self._range("factor", *_FACTORS)
        self._require_weights("weights", self.weights, 3)
        self._spans = (max(low, 1), high), (low, min(high, 1)), (1, 1)
        within = high > 1, low < 1, low <= 1 <= high
        self._weights = [weight * each for weight, each in zip(weights, within, strict=True)]
        self._require(any(self._weights), "weights", "above 0 for some factor in the range")
        self.reach = math.ceil(4 / low) + reduce_by

    def grown(self, size: Size) -> Size:
        return size._replace(side=size.side * max(self._spans[0][1], 1))

    def near(self, images: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
        """Each `[C, H, W]` image at `size` times a factor of its own."""
        ways, shares = self._uniform(2, len(images))
        spans = (self._spans[way] for way in picked(self._weights, ways).tolist())
        factors = map(between, spans, shares.tolist())
        return self.to(images, [[max(1, int(side * f)) for side in size] for f in factors])

    def to(self, images: Sequence[Tensor], sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Each image at its size, by a method of its own."""
        methods = (self._uniform(len(images)) * len(self.methods)).long().tolist()
        return [
            image
            if image.shape[-2:] == tuple(size)
            else functional.interpolate(image[None], size, mode=self.methods[method])[0]
            for image, size, method in zip(images, sizes, methods, strict=True)
        ]

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        images, size = self._fitted(images, "reduce_by")
        resized = self.near(images.unbind(), images.shape[-2:])
        return torch.stack(self.to(resized, [size] * len(images)))


class RealWorldDegradation(_Reducing):
    """Real-ESRGAN's second-order model (Wang et al. 2021): `lr` from `hr`, `scale` times smaller.

    A grey or RGB image in [0, 1] is blurred, resized, given noise and compressed, all twice, and
    made to ring. Each image draws its own steps and strengths. A part that is left out has the
    published settings; give a transform or a list of them to replace it, or `[]` to skip it.

    With `sharpen`, the image is sharpened first, and that is the second result. It replaces the
    input, unless `io.outputs` names both.

    >>> RealWorldDegradation(4)({"name": "baby", "hr": torch.rand(3, 64, 96)}).lr.shape
    torch.Size([3, 16, 24])
    """

    def __init__(
        self,
        scale: int,
        sharpen: bool = False,
        blur: Steps | None = None,
        resize: Range = (0.15, 1.5),
        noise: Steps | None = None,
        jpeg: Steps | None = None,
        second_blur: Steps | None = None,
        second_resize: Range = (0.3, 1.2),
        second_noise: Steps | None = None,
        second_jpeg: Steps | None = None,
        ringing: Steps | None = None,
    ) -> None:
        self.scale, self.sharpen = scale, sharpen
        self.resize, self.second_resize = resize, second_resize
        self._require_scale("scale")
        self._resizes = [
            RandomResize(self._range("resize", *_FACTORS)),
            RandomResize(self._range("second_resize", *_FACTORS), weights=(0.3, 0.4, 0.3)),
        ]
        parts = {
            "blur": (blur, _blur(3.0, 1.0)),
            "noise": (noise, _noise(30, 3.0)),
            "jpeg": (jpeg, JpegCompression((30, 95))),
            "second_blur": (second_blur, _blur(1.5, 0.8)),
            "second_noise": (second_noise, _noise(25, 2.5)),
            "second_jpeg": (second_jpeg, JpegCompression((30, 95))),
            "ringing": (ringing, RandomChoice([SincFilter(), []], [0.8, 0.2])),
            "sharpen": (None, Sharpen()),
        }
        self._parts = {
            name: published if given is None else RandomChoice([given])
            for name, (given, published) in parts.items()
        }
        self.batched = self.batched and all(part.batched for part in self._parts.values())
        # The rarest draws reach across a whole patch, so no margin is exact. A patch lies anywhere
        # in the block's room, and may touch the edge of what is degraded, as Real-ESRGAN's do.
        self.reach, self.block = 0, 8 * scale
        self.set_io({})

    def set_io(self, io: Mapping[str, Any]) -> Self:
        if isinstance(io, Mapping) and not isinstance(io.get("inputs"), Sequence):
            io = {"inputs": {"image": "hr"}, "outputs": "lr", **io}
        super().set_io(io)
        self.binding.calls = tuple(
            Call(call.inputs, (*call.outputs, *{*call.inputs.values()} - {*call.outputs}))
            if self.sharpen and not call.outputs[1:]
            else call
            for call in self.binding.calls
        )
        return self

    def links(self) -> list[Link]:
        return [link._replace(picture=True) for link in super().links()]

    def grown(self, size: Size) -> Size:
        for part in (*self._resizes, *self._parts.values()):
            size = part.grown(size)
        return size

    def drawing_from(self, generator: torch.Generator) -> Self:
        copy = super().drawing_from(generator)
        copy._resizes = [each.drawing_from(generator) for each in self._resizes]
        copy._parts = {name: part.drawing_from(generator) for name, part in self._parts.items()}
        return copy

    def transform(self, image: Tensor) -> Tensor | tuple[Tensor, Tensor]:  # type: ignore[override]
        self._require_image(image)
        self._require_unit_range(image)
        # With a generator, the parts make their noise on the GPU and never wait for it.
        step = (
            self if image.is_cpu else self.drawing_from(self.generator or torch.default_generator)
        )
        if not self.sharpen:
            return Degradation.transform(step, image)
        target = step._parts["sharpen"].transform(image)
        return Degradation.transform(step, target), target

    def _degrade(self, images: Tensor, draws: Tensor) -> Tensor:
        images, size = self._fitted(images, "scale")
        (first, second), jpeg_last = self._resizes, (draws < 0.5).tolist()
        each = first.near(self._part("blur", images.unbind()), images.shape[-2:])
        each = self._part("second_blur", self._part("jpeg", self._noisy("noise", each)))
        each = self._noisy("second_noise", second.near(each, size))
        each = self._part("second_jpeg", each, [not last for last in jpeg_last])
        each = self._part("ringing", second.to(each, [size] * len(each)))
        return quantize(torch.stack(self._part("second_jpeg", each, jpeg_last)))

    def _noisy(self, name: str, images: Sequence[Tensor]) -> list[Tensor]:
        return [image.clamp(0, 1) for image in self._part(name, images)]

    def _part(
        self, name: str, images: Sequence[Tensor], chosen: Sequence[bool] | None = None
    ) -> list[Tensor]:
        """The images, which may differ in size, after a part has run on all or the chosen ones."""
        results = after([self._parts[name]], images, chosen or [True] * len(images))
        if [each.shape for each in results] != [each.shape for each in images]:
            raise BadValueError(
                f"The {name} of RealWorldDegradation must keep the shape of an image. "
                "Its options resize and second_resize change sizes."
            ).at(self, f"params.{name}")
        return results


def _blur(sigma: float, share: float) -> RandomChoice:
    steps: list[Steps] = [RandomBlur((0.2, sigma)), SincFilter(wide_cutoff=(math.pi / 5, math.pi))]
    return RandomChoice([*steps, []], [0.9 * share, 0.1 * share, 1 - share])


def _noise(levels: int, scale: float) -> RandomChoice:
    gaussian = [GaussianNoise((1 / 255, levels / 255), grey=grey) for grey in (False, True)]
    poisson = [PoissonNoise((0.05, scale), grey=grey) for grey in (False, True)]
    return RandomChoice([*gaussian, *poisson], [0.3, 0.2, 0.3, 0.2])
