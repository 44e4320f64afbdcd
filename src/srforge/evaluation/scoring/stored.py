"""The files of one sample as tensors, in their stored types and without a copy where possible."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from srforge import files
from srforge.errors import BadFileError
from srforge.evaluation.results import BASELINE
from srforge.evaluation.scoring.label_maps import BinaryMaps, read_binary, read_classes
from srforge.evaluation.scoring.listing import LR, MASK, TARGET, Sample, band_files
from srforge.metrics.fidelity import LARGEST_UNIT_VALUE
from srforge.ops.fill import continued
from srforge.ops.resize import resize

Reading = Literal["image", "classes", "yes or no"]


@dataclass(frozen=True)
class Stored:
    """Batches of one image, or dicts of them by band."""

    target: Any
    valid: Any
    predictions: dict[str, Any]
    in_colour: dict[str, Tensor] = field(default_factory=dict)
    """The RGB predictions that were made grey, for protocols with a rule of their own."""


def read_sample(
    sample: Sample, reading: Reading, scale: int | None, max_value: int | None, maps: BinaryMaps
) -> Stored:
    """Decode each file once. An input becomes the prediction of the bicubic baseline."""
    how = reading, scale, max_value, maps
    if not sample[TARGET].is_dir():
        return _read(sample, *how)
    bands = {band: _read(each, *how) for band, each in band_files(sample).items()}
    valid = None
    if any(each.valid is not None for each in bands.values()):
        valid = {
            band: torch.ones(each.target.shape, dtype=torch.bool)
            if each.valid is None
            else each.valid
            for band, each in bands.items()
        }
    methods = next(iter(bands.values())).predictions
    return Stored(
        {band: each.target for band, each in bands.items()},
        valid,
        {name: {band: each.predictions[name] for band, each in bands.items()} for name in methods},
    )


def _read(
    sample: Sample, reading: Reading, scale: int | None, max_value: int | None, maps: BinaryMaps
) -> Stored:
    read: Any = {"classes": read_classes, "yes or no": read_binary}.get(reading, files.read_image)
    raster = read(sample[TARGET])
    target, valid = _colour(raster), raster.valid()
    if valid is not None:
        valid = valid[: len(target)]
    if MASK in sample:
        mask = files.read_image(sample[MASK], "mask").pixels
        if mask.shape[1:] != target.shape[1:] or len(mask) not in (1, len(target)):
            raise BadFileError(
                f"The mask {sample[MASK]} has shape {list(mask.shape)}, but its target has "
                f"{list(target.shape)}. Give it the target's size."
            )
        valid = mask if valid is None else valid & mask
    if reading == "yes or no":
        target = maps.target(target, valid, sample[TARGET])
    predictions, in_colour = {}, {}
    for key, path in sample.items():
        if key in (TARGET, MASK):
            continue
        source = read(path)
        pixels = _colour(source)
        if key == LR:
            pixels = _enlarged(source, scale or target.shape[1] // pixels.shape[1])
        if reading == "yes or no":
            pixels = maps.prediction(pixels, valid, path, key)
        elif reading == "image":
            _check_units(source, raster, max_value)
            _check_units(raster, source, max_value)
        if source.info.photograph and raster.info.photograph and len(pixels) != len(target):
            if len(target) == 1 and key != LR:
                in_colour[key] = pixels[None]
            pixels = files.to_grey(pixels) if len(target) == 1 else pixels.expand(3, -1, -1)
        predictions[BASELINE if key == LR else key] = pixels[None]
    return Stored(target[None], None if valid is None else valid[None], predictions, in_colour)


def _colour(raster: files.Raster) -> Tensor:
    return files.split_alpha(raster.pixels, raster.info)[0]


def _check_units(floats: files.Raster, other: files.Raster, max_value: int | None) -> None:
    """Floats from 0 to 255, or to 10000, would be scored as if nearly all of them were white."""
    pixels = floats.pixels
    if not pixels.is_floating_point() or files.full_scale(other.info.dtype, max_value) == 1:
        return
    large = pixels > LARGEST_UNIT_VALUE
    for valid in floats.valid(), other.valid():
        if valid is not None and valid.shape == large.shape:
            large &= valid
    if large.sum() > large.numel() / 100:
        raise BadFileError(
            f"{floats.info.path} holds floats far above 1, but floats are scored with white "
            f"as 1 against the integers of {other.info.path}. Save both in one type, or "
            "divide it by the value of white."
        )


def _enlarged(source: files.Raster, scale: int) -> Tensor:
    """As `srforge predict bicubic` does: 8 bits are rounded after each axis, others once."""
    pixels, valid = _colour(source), source.valid()
    if valid is None and pixels.dtype == torch.uint8:
        return resize(pixels, max(scale, 1))
    image = files.to_float(pixels)
    if valid is not None:
        image = continued(image, valid[: len(image)].expand_as(image))
    levels = 255 if pixels.dtype == torch.uint8 else None
    return files.to_stored(resize(image, max(scale, 1), levels=levels), pixels.dtype)
