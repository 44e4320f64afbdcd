"""The files of one sample, opened so that any window of them can be read."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch

from srforge.data import Entry, FieldSpec, map_tensors
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.reading import Read, Slices, open_sample, read_field, staged_sample
from srforge.dataset.staged import Key, dotted
from srforge.errors import BadFileError, BadValueError
from srforge.files import ImageFile, match_channels, matched_channels
from srforge.inference.transparency import is_transparent, visible_pixels
from srforge.tiling import Window
from srforge.transform.geometry import Grid, grid_of
from srforge.transform.pictures import is_kernel


class Scene:
    """The inputs of one prediction, on the grid that they share. `stack` closes their files."""

    def __init__(
        self, name: str, paths: Files, fields: Mapping[str, FieldSpec], stack: ExitStack
    ) -> None:
        self.name, self.frames = name, max(map(len, paths.values()))
        self.specs = {key: fields[key[0]].of_band(*key[1:]) for key in paths}
        self.images = open_sample(paths, fields, stack)
        for key, (first, *others) in self.images.items():
            matched_channels(first.info, self.specs[key].channels or first.info.channels)
            if (count := first.metadata.pictures) > 1:
                raise BadFileError(
                    f"{first.info.path} holds {count} pictures. Save each as a file of its own."
                )
            for other in others:
                if not self.specs[key].frames or other.info.shape != first.info.shape:
                    raise BadFileError(
                        f"{first.info.path} and {other.info.path} both match the input "
                        f"{dotted(key)}, but are not frames of one stack. Move one away."
                    )
        pictures = [key for key in paths if not is_kernel(dotted(key))] or list(paths)
        sizes = {str(paths[key][0]): self.images[key][0].info.shape[1:] for key in pictures}
        try:
            self.grid = grid_of(sizes, name)
        except BadValueError:  # With `aligned: false`, a model has learnt on any ratio of sizes.
            self.grid = Grid.of(sizes, name)
        self.ratios = {key: self.grid.ratios[str(paths[key][0])] for key in pictures}

    def types(self) -> set[torch.dtype]:
        """Those of its files. To a model, one with a scale and an offset holds floats."""
        infos = {key: frames[0].info for key, frames in self.images.items()}
        return {torch.float32 if self.specs[k].units_for(i) else i.dtype for k, i in infos.items()}

    def slices(self, key: Key, window: Window) -> Slices:
        """Where a window lies in the files of one field or band. A kernel is never cut."""
        if (ratio := self.ratios.get(key)) is None:
            return slice(None), slice(None)
        return window.slices(window.height * ratio, window.width * ratio)

    def read(self, window: Window) -> Entry:
        """A batch of one, as a dataset of these files would give it."""
        reads = {
            key: [self._read(image, key, self.slices(key, window)) for image in frames]
            for key, frames in self.images.items()
        }
        sample = staged_sample(self.name, reads, self.specs, self.frames).decoded()
        return Entry(map_tensors(lambda tensor: tensor[None], sample) | {"name": [self.name]})

    def _read(self, image: ImageFile, key: Key, window: Slices) -> Read:
        spec = self.specs[key]
        read = read_field(image, spec, window)
        learnt_alpha = spec.dtype and image.info.alpha and spec.channels == image.info.channels
        if spec.kind != "image" or learnt_alpha or not is_transparent(image):
            return read
        if (pixels := visible_pixels(image, window, read.coding.max_value)) is None:
            return read
        return replace(read, pixels=match_channels(pixels, len(read.pixels), image.info))

    def origins(self, band: Key) -> dict[Key, list[ImageFile]]:
        """The images that a result comes from: those of its own band, or else the finest."""
        keys = [key for key in self.ratios if self.specs[key].kind == "image"] or list(self.ratios)
        finest = max(self.ratios[key] for key in keys)
        own = [key for key in keys if band and key[1:] == band]
        return {k: self.images[k] for k in own or keys if own or self.ratios[k] == finest}
