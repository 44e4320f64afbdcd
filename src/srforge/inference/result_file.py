"""A result on its way to a file, stored as the field it stands for and placed as its input."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from srforge import files
from srforge.data import FieldSpec
from srforge.dataset.sources.reading import read_around
from srforge.dataset.staged import Key
from srforge.errors import BadFileError, BadValueError
from srforge.inference.destination import Destination
from srforge.inference.scene import Scene
from srforge.inference.transparency import is_transparent, opacity
from srforge.ops.resize import resize
from srforge.tiling import Window


class ResultFile:
    """Turns the pieces of one picture into stored pixels, and writes them.

    Args:
        destination: Gives the path, and any format and quality that the user has chosen.
        scene: The inputs. The first that the picture comes from gives it format, alpha and place.
        band: The picture's band, if it is one.
        target: The field that the picture stands for.
        threshold: Above this, a result of one channel is class 1.
    """

    def __init__(
        self,
        destination: Destination,
        scene: Scene,
        band: Key,
        target: FieldSpec,
        threshold: float,
    ) -> None:
        self._destination, self._scene, self._band = destination, scene, band
        self._threshold = threshold
        self._origins = scene.origins(band)
        self._key, (self._like, *_) = next(iter(self._origins.items()))
        info, read_as = self._like.info, scene.specs[self._key]
        self._classes = target.kind != "image"
        self._dtype, self._max_value = info.dtype, read_as.max_value_for(info.dtype)
        # An input of another type than in training gives a result of its own type.
        if read_as.dtype in (None, info.dtype) and not self._classes and target.dtype:
            self._dtype, self._max_value = target.dtype, target.max_value
        if self._dtype == torch.uint16 and info.photograph and info.nodata is None:
            chosen = files.SUFFIXES.get(destination.suffix or "")
            if chosen and chosen.lossy:  # Whoever asks for a JPEG has given up the depth.
                self._dtype, self._max_value = torch.uint8, None
        self._target, self._nodata = target, info.nodata
        if self._nodata is not None and self._dtype != info.dtype:
            self._nodata = torch.nan if self._dtype.is_floating_point else 0
        seen = read_as.channels or info.channels
        clear = seen != info.channels if info.alpha else is_transparent(self._like)
        self._alpha = clear and not self._classes
        self._grey = info.channels - info.alpha == 1 < seen
        self._write: Callable[..., None] | None = None
        self.path = Path()

    def add(self, window: Window, piece: Tensor, stack: ExitStack, overwrite: bool) -> None:
        """Store the `[C, H, W]` result for a window. The file appears if `stack` closes well."""
        pixels = self._pixels(window, piece)
        if self._write is None:
            info, same = self._info(pixels, window), self._same_bands(pixels)
            self._destination.claim(info.path, self._scene.name)
            place, quality = self._like.place, self._destination.quality
            file = files.create_image(
                info,
                place,
                legend=self._like.legend() if same else None,
                quality=quality,
                overwrite=overwrite,
            )
            self.path, self._write = info.path, stack.enter_context(file)
        self._write(pixels, *window.slices(*pixels.shape[1:]), self._mask(pixels, window))

    def _mask(self, pixels: Tensor, window: Window) -> Tensor | None:
        if not self._like.info.mask_band:
            return None
        valid = self._like.read(*self._scene.slices(self._key, window)).valid()
        assert valid is not None
        valid = valid.any(0)[None, None].byte()
        return functional.interpolate(valid, pixels.shape[1:], mode="nearest-exact")[0, 0] != 0

    def replaced_paths(self, window: Window, piece: Tensor) -> list[Path]:
        """What a result that starts with this piece would write or delete. Nothing is written."""
        path = self._info(self._pixels(window, piece), window).path
        return files.replaced_paths(path, self._like.place)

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
        return files.to_grey(pixels) if self._grey and len(pixels) == 3 else pixels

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
        for key, frames in self._origins.items():
            known = [frame.read(*self._scene.slices(key, window)).valid() for frame in frames]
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
        own = self._scene.ratios[self._key]
        raster, inner = read_around(self._like, self._scene.slices(self._key, window), 2 * own)
        alpha = resize(opacity(self._like, raster.pixels), ratio / own).clamp(0, 1)
        at = (slice(part.start * ratio // own, part.stop * ratio // own) for part in inner)
        return files.to_stored(alpha[:, *at], self._dtype)

    def _same_bands(self, pixels: Tensor) -> bool:
        return len(pixels) == self._like.info.channels and not self._classes

    def _info(self, first: Tensor, window: Window) -> files.ImageInfo:
        like, channels, same_bands = self._like.info, len(first), self._same_bands(first)
        grid, ratio = self._scene.grid, self._scene.ratios[self._key]
        if self._like.place and like.shape[1:] != (grid.height * ratio, grid.width * ratio):
            raise BadFileError(
                f"{like.path} covers more ground than the coarser inputs, so the result would be "
                f"misplaced. Crop it to {grid.width * ratio}×{grid.height * ratio}."
            )
        info = replace(
            like,
            height=grid.height * first.shape[1] // window.height,
            width=grid.width * first.shape[2] // window.width,
            channels=channels,
            dtype=first.dtype,
            nodata=self._nodata,
            alpha=((like.alpha and same_bands) or self._alpha) and channels in (2, 4),
            photograph=like.photograph and (same_bands or channels in (1, 3)),
        )
        same_colours = not self._classes and channels - info.alpha == like.channels - like.alpha
        factor = first.shape[2] / (window.width * ratio)
        info = replace(info, metadata=self._like.metadata.enlarged(factor, same_colours))
        suffix = files.fitting_suffix(info, self._like.place)
        return replace(info, path=self._destination.path(self._scene.name, self._band, suffix))
