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
from srforge.files.raster import RGB
from srforge.inference.destination import Destination
from srforge.inference.outputs import Stored
from srforge.inference.result_form import avoid, has_bare_nan, legend_for, nodata_for, stored_like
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
        stored: What the picture stands for.
        overwrite: Replace even a file that is not an unchanged result.
    """

    def __init__(
        self,
        destination: Destination,
        scene: Scene,
        band: Key,
        stored: Stored,
        overwrite: bool,
    ) -> None:
        self._destination, self._scene, self._band = destination, scene, band
        target, self._cut, self._overwrite = stored.target, stored.cut, overwrite
        self._measures = stored.measures
        self._origins = scene.origins(band)
        self._key, (self._like, *_) = next(iter(self._origins.items()))
        info, read_as = self._like.info, scene.specs[self._key]
        self._classes = target.kind != "image"
        self._target = target.of_band(*band)
        self._is_picture = not self._classes and stored.measures is None
        self._form = stored_like(info, read_as, self._target) if self._is_picture else target
        if self._form.dtype == torch.uint16 and info.photograph and info.nodata is None:
            chosen = files.SUFFIXES.get(destination.suffix or "")
            if chosen and chosen.lossy and not self._form.units:  # A JPEG gives up the depth.
                self._form = FieldSpec("image", torch.uint8)
        # Integers cannot hold NaN, so they need a no-data value for it from the first piece on.
        whole = self._classes or not (self._form.dtype or info.dtype).is_floating_point
        self._sources = [
            replace(image.info, nodata=torch.nan) if whole and has_bare_nan(image) else image.info
            for frames in self._origins.values()
            for image in frames
        ]
        self._nodata: float | None = None
        seen = read_as.channels or info.channels
        self._alpha = _alpha_kind(self._like, seen) if self._is_picture else "none"
        self._grey = self._is_picture and info.channels - info.alpha == 1 < seen
        self._write: Callable[..., None] | None = None
        self.path = Path()

    def add(self, window: Window, piece: Tensor, stack: ExitStack) -> None:
        """Store the `[C, H, W]` result for a window. The file appears if `stack` closes well."""
        pixels, valid = self._pixels(window, piece)
        if self._write is None:
            info, destination = self._info(pixels, window), self._destination
            destination.claim(info.path, self._scene.name)
            file = files.create_image(
                info,
                self._like.place,
                legend=self._legend(info),
                cog=destination.cog,
                quality=destination.quality,
                overwrite=self._overwrite,
            )
            self.path, self._write = info.path, stack.enter_context(file)
        anywhere = None if valid is None else valid.any(0)
        self._write(pixels, *window.slices(*pixels.shape[1:]), anywhere)

    def replaced_paths(self, window: Window, piece: Tensor) -> list[Path]:
        """What a result that starts with this piece would write or delete. Nothing is written."""
        info = self._info(self._pixels(window, piece)[0], window)
        return files.replaced_paths(info, self._like.place, self._destination.cog)

    def _pixels(self, window: Window, piece: Tensor) -> tuple[Tensor, Tensor | None]:
        """The stored pixels, with no-data where the input had it and nowhere else, and the rest."""
        if piece.ndim != 3:
            raise BadValueError(f"Cannot save a result of shape {list(piece.shape)} as an image.")
        piece, footprint = piece.cpu(), self._alpha == "footprint"
        if footprint and len(piece) == self._like.info.channels:
            piece = piece[:-1]
        pixels = (self._labels(piece) if self._classes else self._values(piece)).contiguous()
        valid, fill = self._valid(window, pixels), self._nodata
        if fill is not None:
            avoid(pixels.numpy(), fill)
        if valid is not None and (fill is not None or pixels.is_floating_point()):
            pixels.numpy()[~valid.expand_as(pixels).numpy()] = torch.nan if fill is None else fill
        if footprint or (self._alpha == "opacity" and len(pixels) in (1, 3)):
            pixels = torch.cat([pixels, self._opacity(window, pixels)])
        return pixels, valid

    def _values(self, piece: Tensor) -> Tensor:
        if (units := self._form.units) and not units.fit(len(piece)):
            if self._alpha in ("footprint", "opacity") and units.fit(len(piece) + 1):
                units = files.Units(units.scale[:-1], units.offset[:-1])
                self._form = replace(self._form, units=units)
            else:  # The scales are those of other bands.
                plain = FieldSpec("image", torch.float32) if self._form.reads_units else self._form
                self._form = replace(plain, units=None)
        pixels = self._form.encode(piece.float())
        self._nodata = nodata_for(pixels.dtype, self._marked())
        if not self._is_picture and self._nodata is not None:
            self._nodata = torch.nan  # The input's may be 0, which is a probability.
        return files.to_grey(pixels) if self._grey and len(pixels) == 3 else pixels

    def _marked(self) -> files.ImageInfo:
        """The first source whose no-data value a result can take. A palette's index is none."""
        marked = (each for each in self._sources if each.nodata is not None and not each.indexed)
        return next(marked, replace(self._like.info, nodata=None))

    def _labels(self, piece: Tensor) -> Tensor:
        """The most likely class, under the value that the training labels had for it."""
        if piece.is_floating_point() and piece.isnan().any():
            raise BadValueError(f"The model gave NaN for {self._like.info.path}.")
        stored = {new: int(old) for old, new in self._target.label_map.items()}
        stored = self._palette_numbers() or stored
        if self._target.kind == "mask":
            stored = {1: 255}
        used = {stored.get(label, label) for label in range(max(2, len(piece)))}
        if not piece.is_floating_point() and len(piece) == 1:
            labels = piece.long()
        elif len(piece) == 1 or (self._target.channels or 1) > 1:
            labels = (piece >= self._cut).long()
        else:
            labels = piece.argmax(0, keepdim=True)
        if (colours := self._colours()) is not None:
            if len(labels) > 1 or max(used) >= len(colours):
                raise BadValueError(
                    f"The model gives {len(piece)} classes, but its labels have {len(colours)} "
                    "colours. Train it with as many classes as they have."
                )
            used, labels = {*colours.flatten().tolist()}, colours[labels[0]].permute(2, 0, 1)
        small = min(used) >= 0 and max(used) <= 255 and len(used) < 256
        if self._marked().nodata is not None:
            self._nodata = max(set(range(256 if small else 2**16)) - used)
        return files.to_labels(labels, stored).to(torch.uint8 if small else torch.int32)

    def _palette_numbers(self) -> dict[int, int]:
        """Each class's place in the labels' palette, if that has them all and the file keeps it."""
        table, legend = self._target.colours, self._target.legend or files.Legend()
        palette = [tuple(colour[:3]) for colour in legend.palette]
        keeps = self._destination.suffix in (None, ".png") or self._like.place
        if not (table and keeps and {*table.palette} <= {*palette}):
            return {}
        return dict(enumerate(map(palette.index, table.palette)))

    def _colours(self) -> Tensor | None:
        """`[classes, 3 or 1]`, if the labels' files held colours or shades, and not numbers."""
        table, legend = self._target.colours, self._target.legend or files.Legend()
        if table is None or legend.palette or not (legend.roles == RGB or table.is_grey):
            return None
        return torch.tensor(table.palette)[:, : 3 if legend.roles == RGB else 1]

    def _valid(self, window: Window, pixels: Tensor) -> Tensor | None:
        """Where every input has data in some frame, at the size of `pixels`. None is everywhere."""
        joined = None
        marks = any(s.nodata is not None or s.mask_band or s.alpha_masks for s in self._sources)
        for key, frames in self._origins.items() if marks or pixels.is_floating_point() else ():
            known = [frame.read(*self._scene.slices(key, window)).valid() for frame in frames]
            masks = [valid for valid in known if valid is not None]
            if (
                len(masks) < len(frames)
                or (valid := functools.reduce(torch.logical_or, masks)).all()
            ):
                continue
            if len(valid) != len(pixels) or not self._is_picture:
                valid = valid.any(0, keepdim=True)
            fine = _nearest(valid.byte(), pixels) != 0
            joined = fine if joined is None else joined & fine
        return joined

    def _opacity(self, window: Window, pixels: Tensor) -> Tensor:
        """The input's alpha, enlarged with the two cells around the window that bicubic reads."""
        if self._alpha == "footprint":  # A footprint stays what it is.
            alpha = self._like.read(*self._scene.slices(self._key, window)).pixels[-1:]
            if alpha.dtype == pixels.dtype:
                return _nearest(alpha.double(), pixels).to(alpha.dtype)
            return files.to_stored(_nearest(files.to_float(alpha), pixels), pixels.dtype)
        own, ratio = self._scene.ratios[self._key], pixels.shape[-1] // window.width
        raster, inner = read_around(self._like, self._scene.slices(self._key, window), 2 * own)
        alpha = resize(opacity(self._like, raster.pixels), ratio / own).clamp(0, 1)
        at = (slice(part.start * ratio // own, part.stop * ratio // own) for part in inner)
        return files.to_stored(alpha[:, *at], pixels.dtype)

    def _legend(self, info: files.ImageInfo) -> files.Legend:
        if self._classes:
            if self._colours() is not None:
                return files.Legend(roles=RGB * (info.channels == 3), classes=True)
            palette = self._target.legend.palette if self._target.legend else ()
            if (
                self._target.colours
                and (palette or self._like.place)
                and not self._palette_numbers()
            ):
                palette = self._target.colours.palette
            fits = info.channels == 1 and (self._target.kind == "labels" or bool(self._like.place))
            return files.Legend(palette=palette * fits, classes=True)
        if self._measures is not None:
            return files.Legend(names=self._measures * (len(self._measures) == info.channels))
        own = self._like.legend() if self._key[1:] == self._band else files.Legend()
        read_as = self._scene.specs[self._key]
        legend = legend_for(own, read_as, self._target, info.channels - info.alpha)
        unnamed = self._band and info.channels == 1 and not any(legend.names)
        return legend._replace(names=self._band) if unnamed else legend

    def _same_bands(self, pixels: Tensor) -> bool:
        return len(pixels) == self._like.info.channels and self._is_picture

    def _info(self, first: Tensor, window: Window) -> files.ImageInfo:
        like, channels, same_bands = self._like.info, len(first), self._same_bands(first)
        grid, ratio = self._scene.grid, self._scene.ratios[self._key]
        if self._like.place and like.shape[1:] != (grid.height * ratio, grid.width * ratio):
            raise BadFileError(
                f"{like.path} covers more ground than the coarser inputs, so the result would be "
                f"misplaced. Crop it to {grid.width * ratio}×{grid.height * ratio}."
            )
        alpha_masks = self._alpha == "footprint"
        alpha = self._alpha == "opacity" or (self._alpha == "learnt" and same_bands)
        # A mask band marks the gaps that neither a no-data value nor alpha can.
        by_alpha = alpha_masks and first.dtype == like.dtype
        unmarked = (
            each.mask_band
            or (each.alpha_masks and not by_alpha)
            or (each.indexed and each.nodata is not None)
            for each in self._sources
        )
        info = replace(
            like,
            height=grid.height * first.shape[1] // window.height,
            width=grid.width * first.shape[2] // window.width,
            channels=channels,
            dtype=first.dtype,
            nodata=self._nodata,
            alpha=alpha_masks or (alpha and channels in (2, 4)),
            alpha_masks=alpha_masks,
            mask_band=any(unmarked),
            units=None if self._classes else self._form.units,
            photograph=like.photograph and (same_bands or channels in (1, 3)),
        )
        if self._measures is not None:
            info = replace(info, photograph=False)
        same_colours = self._is_picture and channels - info.alpha == like.channels - like.alpha
        factor = first.shape[2] / (window.width * ratio)
        info = replace(info, metadata=self._like.metadata.enlarged(factor, same_colours))
        if self._target.colours and not self._like.place:  # Only a PNG keeps a palette then.
            info = replace(info, path=info.path.with_suffix(".png"))
        suffix = files.fitting_suffix(info, self._like.place)
        return replace(info, path=self._destination.path(self._scene.name, self._band, suffix))


def _alpha_kind(image: files.ImageFile, channels_read: int) -> str:
    """A result's alpha is `none`, the input's `footprint` or `opacity`, or `learnt`."""
    if not image.info.alpha:
        return "opacity" if is_transparent(image) else "none"
    if image.info.alpha_masks:
        return "footprint"
    return "learnt" if channels_read == image.info.channels else "opacity"


def _nearest(image: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(image[None], like.shape[1:], mode="nearest-exact")[0]
