"""A result on its way to a file that is like its input: depth, alpha, no-data and coordinates."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from srforge import files
from srforge.data import FieldSpec
from srforge.errors import BadValueError
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.inference import geotiff
from srforge.inference.scene import Layer
from srforge.ops.resize import resize
from srforge.tiling import Window
from srforge.transform.geometry import Grid

JPEG_QUALITY = 95


class ResultFile:
    """Takes the pieces of one picture. The file appears when `stack` closes without an error.

    Args:
        name: Gives the path, from the suffix that would keep the pixels exactly.
        origins: The frames of each input that the picture comes from. The first sets the format.
        target: How the training target was read.
        threshold: Above this, a result of one channel is class 1.
        overwrite: Replace even files that SR-Forge did not write.
    """

    def __init__(
        self,
        name: Callable[[str], Path],
        origins: list[list[Layer]],
        grid: Grid,
        target: FieldSpec,
        threshold: float,
        stack: ExitStack,
        overwrite: bool,
    ) -> None:
        self._name, self._origins, self._grid, self._stack = name, origins, grid, stack
        self._like = like = origins[0][0]
        self._target, self._threshold, self._overwrite = target, threshold, overwrite
        self._classes = target.kind in ("labels", "mask")
        self._dtype, self._max_value = like.info.dtype, like.max_value
        if like.as_trained and target.kind == "image" and target.dtype:
            self._dtype, self._max_value = target.dtype, target.max_value
        self._nodata = like.info.nodata
        if self._nodata is not None and self._dtype != like.info.dtype:
            self._nodata = torch.nan if self._dtype.is_floating_point else 0
        self._alpha = like.info.alpha and like.channels != like.info.channels and not self._classes
        self._write: Callable[[Tensor, slice, slice], None] | None = None
        self.path = Path()

    def add(self, window: Window, piece: Tensor) -> None:
        """Store the `[C, H, W]` result for a window."""
        pixels = self._pixels(window, piece)
        if self._write is None:
            self._write = self._open(pixels, window)
        self._write(pixels, *window.slices(pixels.shape[1], pixels.shape[2]))

    def replaced_paths(self, window: Window, piece: Tensor) -> list[Path]:
        """What a result that starts with this piece would write or delete. Nothing is written."""
        return self._with_sidecars(self._info(self._pixels(window, piece), window).path)

    def _with_sidecars(self, path: Path) -> list[Path]:
        return [path, *(geotiff.sidecars(path) if self._like.geo else ())]

    def _pixels(self, window: Window, piece: Tensor) -> Tensor:
        if piece.ndim != 3:
            raise BadValueError(f"Cannot save a result of shape {list(piece.shape)} as an image.")
        piece = piece.cpu()
        pixels = self._labels(piece) if self._classes else self._values(piece)
        pixels = self._with_nodata(pixels, window)
        if self._alpha and len(pixels) in (1, 3):
            pixels = torch.cat([pixels, self._opacity(window, piece.shape[-1] // window.width)])
        return pixels

    def _values(self, piece: Tensor) -> Tensor:
        pixels = files.to_stored(piece.float(), self._dtype, self._max_value)
        was_grey = self._like.info.channels - self._like.info.alpha == 1 < self._like.channels
        return files.to_grey(pixels) if was_grey and len(pixels) == 3 else pixels

    def _labels(self, piece: Tensor) -> Tensor:
        """The most likely class, under the value that the training labels had for it."""
        if piece.is_floating_point() and piece.isnan().any():
            raise BadValueError(f"The model gave NaN for {self._like.info.path}.")
        stored = {new: int(old) for old, new in self._target.label_map.items()}
        if self._target.kind == "mask":
            stored = {1: 255}
        used = {stored.get(label, label) for label in range(max(2, len(piece)))}
        if not piece.is_floating_point() and len(piece) == 1:
            labels = piece.long()
        elif len(piece) == 1 or (self._target.channels or 1) > 1:
            labels = (piece > self._threshold).long()
        else:
            labels = piece.argmax(0, keepdim=True)
        small = min(used) >= 0 and max(used) <= 255 and len(used) < 256
        if self._nodata is not None:
            self._nodata = max(set(range(256 if small else 2**16)) - used)
        return files.to_labels(labels, stored).to(torch.uint8 if small else torch.int32)

    def _with_nodata(self, pixels: Tensor, window: Window) -> Tensor:
        """No-data where the input had it, and nowhere else."""
        if self._nodata is None and not pixels.is_floating_point():
            return pixels
        values = pixels.contiguous().numpy()
        if self._nodata is not None and not pixels.is_floating_point():
            top = self._nodata == torch.iinfo(pixels.dtype).max
            values[values == self._nodata] = self._nodata + (-1 if top else 1)
        for frames in self._origins:
            known = [frame.valid(window, frame.stored(window)) for frame in frames]
            masks = [valid for valid in known if valid is not None]
            if len(masks) < len(frames):
                continue
            valid = functools.reduce(torch.logical_or, masks)
            if len(valid) != len(pixels) or self._classes:
                valid = valid.any(0, keepdim=True).expand(len(pixels), -1, -1)
            if not valid.all():
                fine = functional.interpolate(
                    valid[None].byte(), pixels.shape[1:], mode="nearest-exact"
                )
                values[fine[0].numpy() == 0] = torch.nan if self._nodata is None else self._nodata
        return torch.from_numpy(values)

    def _opacity(self, window: Window, ratio: int) -> Tensor:
        """The input's alpha, enlarged with the two cells around the window that bicubic reads."""
        outer, inner = self._like.around(window, 2)
        pixels = self._like.stored(outer)
        alpha = resize(files.to_float(pixels[-1:]), ratio / self._like.ratio).clamp(0, 1)
        at = inner.slices(window.height * ratio, window.width * ratio)
        return files.to_stored(alpha[:, *at], self._dtype)

    def _same_bands(self, pixels: Tensor) -> bool:
        return len(pixels) == self._like.info.channels and not self._classes

    def _info(self, first: Tensor, window: Window) -> files.ImageInfo:
        like, channels, same_bands = self._like.info, len(first), self._same_bands(first)
        suffix = files.lossless_suffix(like.path.suffix, first.dtype, channels)
        photograph = like.photograph and (same_bands or channels in (1, 3))
        alpha = like.alpha and (same_bands or self._alpha) and channels in (2, 4)
        needs_tiff = (
            self._like.geo or self._nodata is not None or (channels in (2, 4) and not alpha)
        )
        if needs_tiff and files.SUFFIXES[suffix.lower()] != "TIFF" and suffix.lower() != ".npy":
            suffix = ".tif"
        return replace(
            like,
            path=self._name(suffix),
            height=self._grid.height * first.shape[1] // window.height,
            width=self._grid.width * first.shape[2] // window.width,
            channels=channels,
            dtype=first.dtype,
            nodata=self._nodata,
            alpha=alpha,
            photograph=photograph,
        )

    def _open(self, first: Tensor, window: Window) -> Callable[[Tensor, slice, slice], None]:
        info, like = self._info(first, window), self._like
        self.path = info.path
        refuse_overwriting(self._with_sidecars(self.path), self._overwrite)
        if not like.geo:
            return self._stack.enter_context(_collecting(info, self._overwrite))
        if files.SUFFIXES.get(self.path.suffix.lower()) != "TIFF":
            raise BadValueError(
                f"{self.path} could not keep the coordinates of {like.info.path}. Name a .tif file."
            )
        writing = geotiff.writing(info, like.geo, self._same_bands(first), self._overwrite)
        return self._stack.enter_context(writing)


@contextmanager
def _collecting(
    info: files.ImageInfo, overwrite: bool
) -> Iterator[Callable[[Tensor, slice, slice], None]]:
    """Gather the stored pixels, for formats that are encoded at once."""
    whole = torch.empty(info.height, info.width, info.channels, dtype=info.dtype).permute(2, 0, 1)

    def write(pixels: Tensor, rows: slice, columns: slice) -> None:
        whole[:, rows, columns] = pixels

    yield write
    quality = JPEG_QUALITY if files.SUFFIXES.get(info.path.suffix.lower()) == "JPEG" else None
    files.write_image(
        info.path,
        whole,
        nodata=info.nodata,
        alpha=info.alpha,
        quality=quality,
        writing=functools.partial(writing_result, overwrite=overwrite),
    )
