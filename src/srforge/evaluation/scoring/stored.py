"""The files of one sample as tensors, in their stored types and without a copy where possible."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from srforge import files
from srforge.data import FieldSpec
from srforge.data.colours import IGNORED
from srforge.dataset.sources.baseline import bicubic
from srforge.dataset.sources.clouds import clear_pixels
from srforge.dataset.sources.units import has_diverged, is_far_above_one
from srforge.errors import BadFileError
from srforge.evaluation.results import BASELINE
from srforge.evaluation.scoring.label_maps import BinaryMaps, read_binary, read_classes
from srforge.evaluation.scoring.listing import LR, MASK, TARGET, FileSet, Sample
from srforge.evaluation.scoring.units import units_of
from srforge.files.geo.meaning import is_opacity, mostly_alpha
from srforge.files.geo.sentinel2 import product_of
from srforge.ops.color import luma

Reading = Literal["image", "classes", "binary"]

_FILES_SAMPLED = 8


@dataclass(frozen=True)
class Stored:
    """Batches of one image, or dicts of them by band."""

    target: Any
    valid: Any
    predictions: dict[str, Any]
    in_colour: dict[str, Tensor] = field(default_factory=dict)
    """The RGB predictions that were made grey, for protocols with a rule of their own."""


@dataclass
class SampleReader:
    """Decodes each file once. An input becomes the prediction of the bicubic baseline.

    `spec` holds the user's options. `makes_luma` says that a protocol converts to luma, and
    `all_bands` that one scores every band. `remarks` gathers sentences for the caption. `alpha`
    says whether the targets' last band is alpha, if their tags leave that in doubt, and `alone`
    that no file has a sidecar. `ignore` is the label that ignored colours are read as.
    """

    spec: FieldSpec
    scale: int | None
    maps: BinaryMaps
    makes_luma: bool
    all_bands: bool
    alpha: bool | None = None
    alone: bool = False
    ignore: int | None = None
    remarks: set[str] = field(default_factory=set)
    windows: dict[tuple[Path, ...], dict[Path, files.Box | None]] = field(default_factory=dict)

    def headers(self, paths: FileSet) -> dict[str, files.ImageInfo]:
        """The files' headers, cut to the ground that all cover. Later reads are cut likewise."""
        images: list[files.ImageFile] = []
        try:
            for path in paths.values():
                images += [files.open_image(path, alone=self.alone)]
            files.cut_to_overlap(images, first_leads=True)
            for image in images:
                image.check_size()
        finally:
            for image in images:
                image.close()
        infos = {key: image.info for key, image in zip(paths, images, strict=True)}
        if any(image.info.window for image in images):
            self.windows[*paths.values()] = {info.path: info.window for info in infos.values()}
            self.remarks.add("Rasters of different footprints are cut to their overlap.")
        return infos

    def settle_alpha(self, targets: Sequence[files.ImageInfo]) -> None:
        """Decide once, so that every image is scored on the same bands."""
        judged = [info.alpha for info in targets if info.alpha_judged]
        if self.all_bands and not judged:  # Files without coordinates pass for photographs.
            tagged = [info.path for info in targets if info.alpha]
            for path in tagged[:: len(tagged) // _FILES_SAMPLED + 1]:
                judged.append(is_opacity(files.read_image(path).pixels[-1].numpy()))
        self.alpha = mostly_alpha(judged)

    def read(self, sample: Sample, reading: Reading) -> Stored:
        bands = {band: self._read(paths, reading) for band, paths in sample.items()}
        if "" in bands:
            return bands[""]
        valid = None
        if any(each.valid is not None for each in bands.values()):
            valid = {band: _valid(each) for band, each in bands.items()}
        methods = next(iter(bands.values())).predictions
        predictions = {
            m: {band: each.predictions[m] for band, each in bands.items()} for m in methods
        }
        return Stored({band: each.target for band, each in bands.items()}, valid, predictions)

    def _read(self, paths: FileSet, reading: Reading) -> Stored:
        raster = partial(self._raster, paths)
        read: Any = {"classes": read_classes, "binary": read_binary}.get(reading)
        rasters = {k: read(p, raster) if read else raster(p) for k, p in paths.items() if k != MASK}
        units: dict[str, files.Units | None] = {}
        if reading == "image":
            if any(each.info.alpha for each in rasters.values()):
                rasters = self._with_like_bands(rasters)
            if self.spec.units or any(each.info.units for each in rasters.values()):
                units = units_of({key: each.info for key, each in rasters.items()}, self.spec)
        if any(units.values()):
            self.remarks.add("Files with a scale and an offset are scored in those units.")
            rasters = {key: self._in_units(each, units[key]) for key, each in rasters.items()}
        truth = rasters.pop(TARGET)
        target, valid = _colour(truth)
        if self.spec.clouds and truth.info.saturated and product_of(paths[TARGET]):
            with files.open_image(paths[TARGET], window=truth.info.window) as image:
                clear = clear_pixels(image, slice(None), slice(None))
            if clear is not None and valid is not None:
                self.remarks.add("Clouds and their shadows are masked by SCL.")
                valid &= clear
        if MASK in paths:
            mask = raster(paths[MASK], "mask").pixels
            if mask.shape[1:] != target.shape[1:] or len(mask) not in (1, len(target)):
                raise BadFileError(
                    f"The mask {paths[MASK]} has shape {list(mask.shape)}, but its target has "
                    f"{list(target.shape)}. Give it the target's size."
                )
            valid = mask if valid is None else valid & mask
        if reading == "binary":
            target = self.maps.target(target, valid, paths[TARGET])
        predictions, in_colour = {}, {}
        for key, source in rasters.items():
            path, pixels = paths[key], files.split_alpha(source.pixels, source.info)[0]
            if key == LR:
                pixels = self._enlarged(*_colour(source), target)
                if (own := units.get(key)) and own.fit(len(pixels)):
                    saved = FieldSpec("image", source.stored.dtype, units=own)
                    pixels = saved.decode(saved.encode(pixels))
            if reading == "binary":
                pixels = self.maps.prediction(pixels, valid, path, key)
            elif reading == "image":
                self._check_units(source, truth, may_diverge=key != LR)
                self._check_units(truth, source, may_diverge=False)
            if source.info.photograph and truth.info.photograph and len(pixels) != len(target):
                if key != LR and len(target) == 1:
                    in_colour[key] = pixels[None]
                elif key != LR and self.makes_luma:
                    self._refuse_luma(pixels, target, paths[TARGET], path)
                pixels = files.to_grey(pixels) if len(target) == 1 else pixels.expand(3, -1, -1)
            predictions[BASELINE if key == LR else key] = pixels[None]
        return Stored(target[None], None if valid is None else valid[None], predictions, in_colour)

    def _raster(self, paths: FileSet, path: Path, kind: files.Kind = "image") -> files.Raster:
        window = self.windows.get((*paths.values(),), {}).get(path) if self.windows else None
        nodata = None if kind == "mask" else self.spec.nodata_value
        with files.open_image(path, kind, nodata=nodata, window=window, alone=self.alone) as image:
            image.settle_alpha(self.alpha)
            if self.spec.colours:
                image.look_up_classes(self.spec.colours.classify)
            raster = image.read()
        looked_up = kind == "labels" and self.spec.colours and raster.pixels.dtype == torch.uint8
        if looked_up and self.ignore is not None:
            return replace(raster, pixels=files.to_labels(raster.pixels, {IGNORED: self.ignore}))
        return raster

    def _with_like_bands(self, rasters: dict[str, files.Raster]) -> dict[str, files.Raster]:
        """The target settles whether the last channel is alpha or a band."""
        truth = rasters[TARGET]
        alpha, channels = truth.info.alpha, truth.info.channels
        if self.all_bands and self.alpha is False:
            alpha = False
        if alpha:
            self.remarks.add("Alpha is not scored.")
        return {
            key: replace(each, info=replace(each.info, alpha=alpha, photograph=False))
            if each.info.channels == channels and each.info.alpha != alpha
            else each
            for key, each in rasters.items()
        }

    def _in_units(self, raster: files.Raster, units: files.Units | None) -> files.Raster:
        if not units:
            return replace(raster, pixels=self.as_float(raster.pixels))
        info = replace(raster.info, dtype=torch.float32)
        return replace(raster, pixels=units.decode(raster.pixels), info=info)

    def as_float(self, pixels: Tensor) -> Tensor:
        """Stored values with white as 1."""
        return files.to_float(pixels, self.spec.max_value_for(pixels.dtype))

    def _enlarged(self, pixels: Tensor, valid: Tensor | None, target: Tensor) -> Tensor:
        _, height, width = pixels.shape
        factor = max(self.scale or target.shape[1] // height, 1)
        return bicubic(
            pixels, valid, (factor * height, factor * width), pixels.dtype == torch.uint8
        )

    def _check_units(self, floats: files.Raster, other: files.Raster, may_diverge: bool) -> None:
        """Floats from 0 to 255, or to 10000, would be scored as if nearly all were white."""
        pixels, white = floats.pixels, self.spec.max_value_for(other.info.dtype)
        if not pixels.is_floating_point() or files.full_scale(other.info.dtype, white) == 1:
            return
        valid = None
        for each in floats.valid(), other.valid():
            if each is not None and each.shape == pixels.shape:
                valid = each if valid is None else valid & each
        if is_far_above_one(pixels, valid) and not (may_diverge and has_diverged(pixels, valid)):
            raise BadFileError(
                f"{floats.info.path} holds floats far above 1, but floats are scored with white "
                f"as 1 against the integers of {other.info.path}. Save both in one type, or "
                "divide it by the value of white."
            )

    def _refuse_luma(self, single: Tensor, target: Tensor, target_path: Path, path: Path) -> None:
        """One channel is taken for grey. Luma, which looks alike, would be converted twice."""
        x = self.as_float(single)[None]
        y = luma(self.as_float(target[:, : x.shape[2], : x.shape[3]])[None], 1, False)
        as_grey = luma(x.expand(-1, 3, -1, -1), 1, False)
        if x.shape == y.shape and (x - y).square().mean() < 0.8 * (as_grey - y).square().mean():
            raise BadFileError(
                f"{path} holds luma, not grey, so against the RGB of {target_path} the protocol "
                "would make it luma twice. Score it under sr-y against targets that are saved as "
                "luma too, or with `srforge test`."
            )


def _colour(raster: files.Raster) -> tuple[Tensor, Tensor | None]:
    """The pixels without alpha, and where they hold data."""
    pixels, valid = files.split_alpha(raster.pixels, raster.info)[0], raster.valid()
    return pixels, None if valid is None else valid[: len(pixels)]


def _valid(band: Stored) -> Tensor:
    return torch.ones(band.target.shape, dtype=torch.bool) if band.valid is None else band.valid
