"""Transforms that change an image's size."""

import math
from collections.abc import Sequence

from torch import Tensor

from srforge.data.growth import MAX_SCALE, NOMINAL_SIDE, Size
from srforge.errors import BadValueError, one_of
from srforge.ops.resize import Edges, resize
from srforge.transform.base import DataTransform, Role, Use

MAX_SIDE = 16384
MAX_REDUCTION = 1024  # The kernel widens with it.


class _Resizing(DataTransform):
    random = False
    batched = True
    role = "prepare"
    keeps_units = True


class _Cropping(_Resizing):
    def role_in(self, use: Use) -> Role:
        # Before a reduction, it only makes the sizes fit.
        return "degrade" if use.before_degrading else "prepare"


class Resize(_Resizing):
    """MATLAB's bicubic resize, by `scale` (a number, or text such as `1/3`) or to `size`.

    `levels=255, edges="clamp"` reduces as the standard benchmarks' files were reduced.
    """

    def __init__(
        self,
        scale: float | str | None = None,
        size: int | Sequence[int] | None = None,
        levels: int | None = None,
        edges: Edges = "mirror",
    ) -> None:
        if (scale is None) == (size is None):
            raise BadValueError("Resize needs either a scale or a size.").at(self, "params")
        one_of("Resize", "edges", edges, ("mirror", "clamp"))
        try:
            above, slash, below = str(scale).partition("/")
            self.scale = None if scale is None else float(above) / float(below if slash else 1)
        except (ValueError, ArithmeticError) as error:
            raise BadValueError(
                f"The scale of Resize must be a number or a fraction such as 1/3, not {scale!r}."
            ).at(self, "params.scale") from error
        self.size = (size, size) if isinstance(size, int) else size and tuple(size)
        self.levels, self.edges = levels, edges
        self._require(levels is None or levels >= 1, "levels", "at least 1")
        if self.scale is None:
            fits = self.size and len(self.size) == 2 and all(0 < s <= MAX_SIDE for s in self.size)
            self._require(fits, "size", f"[height, width], each from 1 to {MAX_SIDE}")
        else:
            fits = 1 / MAX_REDUCTION <= self.scale <= MAX_SCALE
            self._require(fits, "scale", f"positive, from 1/{MAX_REDUCTION} to {MAX_SCALE}")
            self.reach = math.ceil(2 / min(self.scale, 1))

    def role_in(self, use: Use) -> Role:
        reduces = use.from_target if self.scale is None else self.scale < 1
        return "degrade" if reduces and not use.also_on_target else "prepare"

    def grown(self, size: Size) -> Size:
        side = max(self.size) / NOMINAL_SIDE if self.size else size.side * (self.scale or 1)
        # Sides are rounded up, so a reduction may save less than its scale says.
        return size._replace(side=max(side, 1))

    def transform(self, image: Tensor) -> Tensor:
        return resize(image, self.scale, size=self.size, levels=self.levels, edges=self.edges)


class CropBorder(_Cropping):
    """Remove `border` pixels from every side."""

    def __init__(self, border: int) -> None:
        self.border = border
        self._require(border >= 0, "border", "0 or more")

    def transform(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        fits = 2 * self.border < min(height, width)
        self._require(fits, "border", f"under half of each side of a {width}×{height} image")
        return image[..., self.border : height - self.border, self.border : width - self.border]


class MakeShapeDivisibleBy(_Cropping):
    """Crop the bottom and the right until both sides are multiples of `divisor`."""

    def __init__(self, divisor: int) -> None:
        self.divisor = divisor
        self._require(divisor >= 1, "divisor", "at least 1")

    def transform(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        fits = self.divisor <= min(height, width)
        self._require(fits, "divisor", f"no more than the sides of a {width}×{height} image")
        return image[..., : height - height % self.divisor, : width - width % self.divisor]
