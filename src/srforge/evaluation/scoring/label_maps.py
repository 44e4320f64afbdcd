"""Files as maps of classes or of yes and no, and the maps that would be misread."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from srforge import files
from srforge.errors import BadFileError

_FEW_CLASSES = 32  # Class numbers mostly end below this, and probabilities hardly do.
_LOOKED_AT = 16
_REMEDY = (
    "These metrics take maps of yes and no. If every class but 0 means yes, add --max-value 1; if "
    "only 255 does, --max-value 255. Leave out pixels to ignore with --mask."
)


def read_classes(path: Path, read: Callable[..., files.Raster] = files.read_image) -> files.Raster:
    """Class indices as int64. Several bands of floats are probabilities, and stay as they are."""
    raster = read(path, "labels")
    pixels, valid = raster.pixels, raster.valid()
    if pixels.is_floating_point() and (len(pixels) > 1 or (pixels.nan_to_num().frac() != 0).any()):
        return raster
    if valid is not None and pixels.is_floating_point():
        pixels = pixels.nan_to_num(-1)
    return replace(raster, pixels=pixels.long())


def read_binary(path: Path, read: Callable[..., files.Raster] = files.read_image) -> files.Raster:
    """A map as it is stored. A JPEG can hold no classes, but its noise does not hide yes or no."""
    try:
        return read(path, "labels")
    except BadFileError:
        if _may_hold_labels(path):
            raise
    raster = read(path)
    grey = files.to_grey(raster.pixels) if len(raster.pixels) == 3 else raster.pixels
    return replace(raster, pixels=(grey >= 128).to(torch.uint8) * 255)


def _may_hold_labels(path: Path) -> bool:
    try:
        return bool(files.probe(path, "labels"))
    except BadFileError:
        return False


class BinaryMaps:
    """Turns stored maps into the probability of yes, and refuses those that hold classes.

    `yes` is the stored value of certainty, if the user gave it.
    """

    def __init__(self, yes: int | None, paths_of: Callable[[str], Sequence[Path]]) -> None:
        self.yes, self.paths_of = yes, paths_of
        self._graded = functools.cache(self._is_graded)
        self._confident = functools.cache(self._is_confident)

    def target(self, pixels: Tensor, valid: Tensor | None, path: Path) -> Tensor:
        values, full = _scored(pixels, valid), _full(pixels)
        largest = float(values.max())
        if pixels.is_floating_point():
            if self.yes != 1 and largest >= 2 and ((values > 0) & (values < largest)).any():
                raise BadFileError(
                    f"{path} holds floats of several values up to {largest:g}, which are no "
                    "probabilities. Save a map from 0 to 1 or, if every class but 0 means yes, add "
                    "--max-value 1."
                )
        elif not self.yes and largest > 1:
            if largest <= full // 2:
                raise BadFileError(
                    f"The largest value in {path} is {largest:g}, so nothing in it would count as "
                    f"positive. {_REMEDY}"
                )
            if _holds_classes(values, full):
                raise _classes(path, values)
        return self._probability(pixels, 1 if largest <= 1 else full)

    def prediction(self, pixels: Tensor, valid: Tensor | None, path: Path, method: str) -> Tensor:
        """It may be faint, so the method's other files tell what a map of small values is."""
        if self.yes or pixels.is_floating_point():
            return self._probability(pixels, 1)
        values, full = _scored(pixels, valid), _full(pixels)
        largest = int(values.max())
        if largest == 255 < full and not self._confident(method, 256):
            raise BadFileError(
                f"The largest value in {path} is 255, so nothing in it would count as positive. "
                f"{_REMEDY}"
            )
        if 1 < largest < _FEW_CLASSES and not self._confident(method, _FEW_CLASSES):
            raise _classes(path, values)
        if largest == full:
            others = _between(values, 0, full)
            many = len(others) > values.numel() / 100
            if many and others.max() < _FEW_CLASSES and not self._graded(method):
                raise _classes(path, values)
        return self._probability(pixels, 1 if largest == 1 and not self._graded(method) else full)

    def _probability(self, pixels: Tensor, yes: int) -> Tensor:
        if pixels.is_floating_point():
            return pixels
        yes = self.yes or yes
        # Bytes of 0 and 1 are counted several times as fast as floats.
        if pixels.dtype == torch.uint8 and yes <= 255 and not _has_between(pixels, yes):
            return pixels != 0
        return files.to_float(pixels, yes).clamp_(0, 1)

    def _is_graded(self, method: str) -> bool:
        """Whether some of its files show that a method gives probabilities."""
        paths = self.paths_of(method)
        maps = (read_binary(p).pixels for p in paths[:: -(-len(paths) // _LOOKED_AT)])
        return any(len(_between(_scored(m, None), _FEW_CLASSES - 1, _full(m))) for m in maps)

    def _is_confident(self, method: str, least: int) -> bool:
        maps = (read_binary(path).pixels for path in self.paths_of(method))
        return any(_scored(pixels, None).max() >= least for pixels in maps)


def _holds_classes(values: Tensor, full: int) -> bool:
    """Whether what lies below half looks like classes. A soft mask shows one of the signs at most.

    Blur and noise leave values on both sides of half, and leave no areas of one value.
    """
    if values.dtype == torch.uint8 and not _has_between(values, full):
        return False
    faint = (values > 0) & (values <= full // 2)
    if not faint.any():
        return False
    levels = values.unique()
    one_sided = (levels > full // 2).sum() == 1
    small = values[faint].min() < _FEW_CLASSES / 2
    even = faint & (values == values.roll(1, -1)) & (values == values.roll(1, -2))
    flat = 2 < len(levels) <= 2 * _FEW_CLASSES and even.sum() > 0.75 * faint.sum()
    return int(one_sided) + int(small) + int(flat) >= 2


def _classes(path: Path, values: Tensor) -> BadFileError:
    levels = [str(level) for level in values.unique().tolist()]
    shown = ", ".join(levels if len(levels) <= 8 else [*levels[:6], "...", levels[-1]])
    return BadFileError(f"{path} holds {shown}, so it is unclear what is positive. {_REMEDY}")


def _full(pixels: Tensor) -> int:
    return 65535 if pixels.dtype == torch.uint16 else 255


def _scored(pixels: Tensor, valid: Tensor | None) -> Tensor:
    """The values with 0 where nothing is scored, in a type that every operation takes."""
    if pixels.dtype != torch.uint8:
        pixels = pixels.nan_to_num() if pixels.is_floating_point() else pixels.long()
    fits = valid is not None and valid.shape in (pixels.shape, pixels[:1].shape)
    return pixels * valid if fits and valid is not None else pixels


def _has_between(values: Tensor, yes: int) -> bool:
    """Whether any byte lies between 0 and `yes`. Less 1, a 0 wraps around to 255."""
    return int((values - 1).min()) < yes - 1


def _between(values: Tensor, low: int, high: int) -> Tensor:
    if values.dtype == torch.uint8 and not _has_between(values, high):
        return values.new_empty(0)
    return values[(values > low) & (values < high)]
