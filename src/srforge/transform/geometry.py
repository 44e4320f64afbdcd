"""How the pixels of an entry's pictures line up across resolutions."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, named_tensors
from srforge.errors import BadValueError

Sizes = Mapping[str, tuple[int, int]]

# 100 and 49 pixels are a mistake, not a scale of 100/49.
_LARGEST_DENOMINATOR = 10


def is_batch(entry: Mapping[str, Any]) -> bool:
    """Whether an entry is a batch, which four axes alone do not tell from a frame stack.

    A batch has a list of names. Without a name, its tensors all start with the same length.
    """
    if (name := entry.get("name")) is not None:
        return isinstance(name, list | tuple) or getattr(name, "ndim", 0) > 0
    shapes = [tensor.shape for _, tensor in named_tensors(entry) if tensor.ndim]
    return any(len(shape) > 3 for shape in shapes) and all(s[0] == shapes[0][0] for s in shapes)


def spatial_sizes(
    entry: Mapping[str, Any], fields: Collection[str] | None = None
) -> dict[str, tuple[int, int]]:
    """The height and width of each tensor with two or more axes per sample, in all or some fields.

    Their names are `field` or `field.band`.
    """
    axes = 3 if is_batch(entry) else 2
    chosen = entry if fields is None else {field: entry[field] for field in fields}
    return {n: (t.shape[-2], t.shape[-1]) for n, t in named_tensors(chosen) if t.ndim >= axes}


@dataclass(frozen=True)
class Grid:
    """The finest grid whose cells hold whole pixels of every picture.

    >>> Grid.of({"lr": (20, 30), "hr": (60, 90)})
    Grid(height=20, width=30, ratios={'lr': 1, 'hr': 3})
    """

    height: int
    width: int
    ratios: dict[str, int]
    """Pixels along one side of a cell."""

    @classmethod
    def of(cls, sizes: Mapping[str, Sequence[int]], owner: str = "the entry") -> "Grid":
        """The grid of pictures that cover just the same ground. `owner` is named in errors."""
        if not sizes:
            raise BadValueError(f"There is no image in {owner}.")
        height, width = max(sizes.values(), key=lambda size: size[0])
        if any(h * width != w * height or not h * w for h, w in sizes.values()):
            raise _out_of_line(sizes, owner)
        cell = math.lcm(*(Fraction(h, height).denominator for h, _ in sizes.values()))
        ratios = {name: h * cell // height for name, (h, _) in sizes.items()}
        return cls(height // cell, width // cell, ratios)

    @property
    def finest(self) -> int:
        """Pixels along one side of a cell in the picture with the most."""
        return max(self.ratios.values())

    def covers(self, sizes: Sizes) -> bool:
        """Whether no picture has pixels left over."""
        return all(sizes[n] == (self.height * r, self.width * r) for n, r in self.ratios.items())

    def cells(
        self, patch: tuple[int, int], owner: object, option: str, ratio: int | None = None
    ) -> tuple[int, int]:
        """The cells of a patch, which counts pixels of the finest picture or of one of `ratio`."""
        ratio = ratio or self.finest
        for side in patch:
            if side % ratio:
                shown = ", ".join(f"{name} {each}" for name, each in self.ratios.items())
                raise BadValueError(
                    f"A patch of {side} pixels does not cover whole pixels of every field of "
                    f"{owner} (their resolutions relate as {shown}). Use a multiple of {ratio}, "
                    f"like {max(1, round(side / ratio)) * ratio}."
                )
        height, width = self.height * ratio, self.width * ratio
        if patch[0] > height or patch[1] > width:
            most = min(height, width) if patch[0] == patch[1] else [height, width]
            raise BadValueError(
                f"{owner} is {width}×{height}, too small for a patch of {patch[1]}×{patch[0]}. "
                f"Lower {option} to {most} or less, or leave the sample out with the dataset's "
                "exclude option."
            )
        return patch[0] // ratio, patch[1] // ratio


def grid_of(sizes: Sizes, owner: object = "the sample") -> Grid:
    """The grid that every crop and flip goes by.

    A picture `r` times finer than the coarsest may have `r - 1` pixels left over from a reduction.

    >>> grid_of({"hr": (256, 512), "lr": (85, 170)})
    Grid(height=85, width=170, ratios={'hr': 3, 'lr': 1})
    """
    height, width = min(sizes.values(), default=(0, 0))
    if height and width:
        ratios = {name: min(h // height, w // width) for name, (h, w) in sizes.items()}
        if all(
            r and (sizes[n][0] // r, sizes[n][1] // r) == (height, width) for n, r in ratios.items()
        ):
            return Grid(height, width, ratios)
    grid = Grid.of(sizes, str(owner))
    if min(grid.ratios.values()) > _LARGEST_DENOMINATOR:
        raise _out_of_line(sizes, owner)
    return grid


def _out_of_line(sizes: Mapping[str, Sequence[int]], owner: object) -> BadValueError:
    listed = ", ".join(f"{name} is {w}×{h}" for name, (h, w) in sizes.items())
    return BadValueError(
        f"In {owner}, {listed}, so their pixels do not line up. Crop them to sizes that differ by "
        "one scale."
    )


def patch_sides(size: int | Sequence[int], option: str) -> tuple[int, int]:
    """The height and width that an option gives as one side or as two."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise BadValueError(
            f"{option} needs a positive whole number or [height, width], not {size!r}."
        ).at(None, f"params.{option}")
    return sides[0], sides[1]


def map_pictures(
    function: Callable[[str, Tensor], Tensor], entry: Mapping[str, Any], names: Collection[str]
) -> Entry:
    """A new entry with `function(name, tensor)` in place of each named picture."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: visit(f"{name}.{key}", item) for key, item in value.items()}
        return function(name, value) if name in names else value

    return Entry({field: visit(field, value) for field, value in entry.items()})


def crop(
    entry: Mapping[str, Any], grid: Grid, top: int, left: int, height: int, width: int
) -> Entry:
    """Views of the same window, given in cells, of every picture of the grid."""

    def cut(name: str, picture: Tensor) -> Tensor:
        ratio = grid.ratios[name]
        return picture.narrow(-2, top * ratio, height * ratio).narrow(
            -1, left * ratio, width * ratio
        )

    return map_pictures(cut, entry, grid.ratios)


def flip_rotate(picture: Tensor, code: int) -> Tensor:
    """One of eight symmetries: bit 1 reverses the columns, 2 the rows, and 4 then transposes."""
    if picture.dtype == torch.uint16:  # `flip` has no kernel for it.
        return flip_rotate(picture.view(torch.int16), code).view(torch.uint16)
    if axes := [axis for axis, bit in ((-1, 1), (-2, 2)) if code & bit]:
        picture = picture.flip(axes)
    return picture.mT if code & 4 else picture
