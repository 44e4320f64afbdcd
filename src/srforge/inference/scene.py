"""The files of one sample, opened so that any window of them can be read."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from srforge import files
from srforge.data import Entry, FieldSpec
from srforge.dataset.staged import nested
from srforge.errors import BadFileError
from srforge.files.reader import verify_image
from srforge.inference.geotiff import open_georeferenced, read_mask, read_window, reads_alike
from srforge.inference.samples import Files
from srforge.metrics.fidelity import LARGEST_UNIT_VALUE
from srforge.ops.fill import FILL_PIXELS, continued
from srforge.tiling import Window
from srforge.transform.geometry import Grid


class Layer:
    """One file. A georeferenced image stays on disk; any other is decoded whole, as stored."""

    def __init__(self, path: Path, spec: FieldSpec, stack: ExitStack) -> None:
        self.spec, self.kind = spec, spec.kind
        self.info = files.probe(path, self.kind, max_pixels=sys.maxsize)
        self.geo = open_georeferenced(self.info, stack)
        windowed = self.geo and self.kind == "image" and reads_alike(self.geo, self.info)
        if windowed:
            verify_image(path)  # GDAL skips checksums, and only logs a damaged JPEG tile.
        raster = None if windowed else files.read_image(path, self.kind)
        self._pixels = raster.pixels if raster else None
        self._valid = raster.valid() if raster else None
        self.channels = files.matched_channels(self.info, spec.channels or self.info.channels)
        self.as_trained = spec.dtype in (None, self.info.dtype)
        self.max_value = spec.max_value if self.as_trained or self._same_range() else None
        self.ratio = 1

    def _same_range(self) -> bool:
        """A range such as 10000 holds for any wide integers, but 8-bit files still span 255."""
        trained = self.spec.dtype or self.info.dtype
        wide = all(t.itemsize > 1 and not t.is_floating_point for t in (trained, self.info.dtype))
        return wide and self.spec.max_value != files.full_scale(trained)

    def _check_units(self, image: Tensor) -> None:
        """Refuse values that nothing has scaled, for a model that learnt on scaled ones."""
        white = self.spec.max_value or 1
        if self.as_trained or white == 1 or files.full_scale(self.info.dtype, self.max_value) > 1:
            return
        stored = str(self.spec.dtype).removeprefix("torch.")
        if (image > LARGEST_UNIT_VALUE).sum() > image.numel() / 100:
            raise BadFileError(
                f"{self.info.path} holds values far above 1, but the model was trained on "
                f"{stored} files divided by {white:g}. Save it as {stored}, "
                f"or as floats divided by {white:g}."
            )

    def stored(self, window: Window) -> Tensor:
        """The file's own values `[C, H, W]`."""
        if self._pixels is None:
            return read_window(self.geo, *self._slices(window))
        return self._pixels[:, *self._slices(window)]

    def valid(self, window: Window, stored: Tensor) -> Tensor | None:
        """`Raster.valid` for a window and its stored values."""
        if self._pixels is not None:
            return None if self._valid is None else self._valid[:, *self._slices(window)]
        band = read_mask(self.geo, *self._slices(window)) if self.info.mask_band else None
        return files.valid_pixels(stored, self.info.nodata, band)

    def _slices(self, window: Window) -> tuple[slice, slice]:
        return window.slices(window.height * self.ratio, window.width * self.ratio)

    def around(self, window: Window, cells: int) -> tuple[Window, Window]:
        """A window with a border, and where the window lies in that."""
        top, left = max(0, window.top - cells), max(0, window.left - cells)
        bottom = min(self.info.height // self.ratio, window.top + window.height + cells)
        right = min(self.info.width // self.ratio, window.left + window.width + cells)
        outer = Window(top, left, bottom - top, right - left)
        return outer, window._replace(top=window.top - top, left=window.left - left)

    def read(self, window: Window) -> Tensor:
        """The values as a dataset gives them."""
        if self.kind == "mask":
            return self.stored(window)
        outer, inner = self.around(window, FILL_PIXELS)
        pixels = self.stored(outer)
        valid = self.valid(outer, pixels)
        values = pixels.long() if self.kind == "labels" else files.to_float(pixels, self.max_value)
        if valid is not None and not valid.all():
            values = values.masked_fill(~valid, 0)
            # A model that was trained or validated on zeros there must get them again.
            zeroed = bool(self.spec.dtype) if self.spec.nodata is None else self.spec.nodata
            if self.kind == "image" and not zeroed:
                values = continued(values, valid)
        values = values[:, *self._slices(inner)]
        if self.kind == "labels":
            return files.to_labels(values, self.spec.label_map)
        self._check_units(values)
        return files.match_channels(values, self.channels, self.info)


class Scene:
    """The inputs of one prediction, on the grid that they share."""

    def __init__(
        self, name: str, paths: Files, fields: Mapping[str, FieldSpec], stack: ExitStack
    ) -> None:
        self.name = name
        self.layers = {
            key: [Layer(path, fields[key[0]], stack) for path in frames]
            for key, frames in paths.items()
        }
        self._stacks = [key for key in paths if fields[key[0]].frames]
        self.frames = max(map(len, paths.values()))
        for key, (first, *others) in self.layers.items():
            for other in others:
                if key not in self._stacks or other.info.shape != first.info.shape:
                    raise BadFileError(
                        f"{first.info.path} and {other.info.path} both match the input "
                        f"{'.'.join(key)}, but are not frames of one stack. Move one away."
                    )
        every = [layer for frames in self.layers.values() for layer in frames]
        self.grid = Grid.of({str(layer.info.path): layer.info.shape[1:] for layer in every}, name)
        for layer in every:
            layer.ratio = self.grid.ratios[str(layer.info.path)]

    def read(self, window: Window) -> Entry:
        """A batch of one."""
        pictures = {}
        for key, layers in self.layers.items():
            frames = [layer.read(window) for layer in layers]
            pictures[key] = (torch.stack(frames, 1) if key in self._stacks else frames[0])[None]
        alphas = {"alphas": torch.ones(1, self.frames)} if self._stacks else {}
        return Entry({"name": [self.name]} | alphas | nested(pictures.items()))

    def origins(self, band: tuple[str, ...]) -> list[list[Layer]]:
        """The images that a result comes from: those of its own band, or else the finest."""
        images = {key: frames for key, frames in self.layers.items() if frames[0].kind == "image"}
        images = images or self.layers
        own = [frames for key, frames in images.items() if band and key[1:] == band]
        finest = max(frames[0].ratio for frames in images.values())
        return own or [frames for frames in images.values() if frames[0].ratio == finest]
