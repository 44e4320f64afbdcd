"""From the files of a sample, whole or by windows, to the fields that a model is given."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srforge import files
from srforge.data import FieldSpec
from srforge.data.colours import IGNORED
from srforge.dataset.sources.clouds import classification_of, clear_pixels
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.units import is_far_above_one
from srforge.dataset.staged import Coding, Key, Staged, dotted, nested
from srforge.errors import BadFileError, BadValueError
from srforge.files.geo.sentinel2 import metadata_of
from srforge.files.place import world_files
from srforge.ops.fill import FILL_PIXELS, continued
from srforge.transform.pictures import is_kernel

Slices = tuple[slice, slice]
"""The rows and the columns of a window."""

_WHOLE = slice(None), slice(None)
_DECODED = Coding(torch.float32)


@dataclass(frozen=True)
class Read:
    """Stored pixels, their coding, and where they hold data (None: everywhere)."""

    pixels: Tensor
    coding: Coding
    valid: Tensor | None

    def mask(self) -> Tensor:
        """True where there is data."""
        return torch.ones(self.pixels.shape, dtype=torch.bool) if self.valid is None else self.valid


def open_field(
    path: Path, spec: FieldSpec, window: files.Box | None = None, alone: bool = False
) -> files.ImageFile:
    """One file of a field, or a window of it."""
    image = files.open_image(
        path, spec.kind, nodata=spec.nodata_value, window=window, bare=spec.bare, alone=alone
    )
    if spec.alpha or (spec.alpha is False and spec.channels in (None, image.info.channels)):
        image.settle_alpha(spec.alpha)
    if spec.colours:
        image.look_up_classes(spec.colours.classify)
    return image


def companions(path: Path, spec: FieldSpec) -> list[Path]:
    """The other files that bear on how one is read."""
    found = [*files.sidecars(path), *map(Path, world_files(path)), metadata_of(path)]
    found += [classification_of(path)] if spec.clouds else []
    return [each for each in found if each and each.exists()]


def open_sample(
    paths: Files, fields: Mapping[str, FieldSpec], stack: ExitStack
) -> dict[Key, list[files.ImageFile]]:
    """The files of a sample, cut to the ground that they share. `stack` closes them."""
    images = {
        key: [stack.enter_context(open_field(path, fields[key[0]])) for path in frames]
        for key, frames in paths.items()
    }
    align(images)
    return images


def align(images: Mapping[Key, Sequence[files.ImageFile]]) -> None:
    """Compare the footprints of a sample's pictures. A stack's first frame says if it has any."""
    for frames in images.values():
        if frames[0].may_be_placed():
            break
    else:
        return
    pictures = [frames for key, frames in images.items() if not is_kernel(dotted(key))]
    stacked = [image for frames in pictures if len(frames) > 1 for image in frames]
    files.cut_to_overlap([image for frames in pictures for image in frames], stacked)


def read_field(image: files.ImageFile, spec: FieldSpec, window: Slices = _WHOLE) -> Read:
    """A window `[channels, H, W]` of one file of a field.

    No-data is read as 0. For a model that never met such zeros, the image is continued instead.
    Clouds keep their values, and are only masked.
    """
    raster, info = image.read(*window), image.info
    pixels, channels = raster.pixels, spec.channels or info.channels
    if spec.kind == "mask":
        return Read(pixels, Coding(torch.bool), None)
    coding = Coding(torch.float32, files.full_scale(info.dtype, spec.max_value_for(info.dtype)))
    if units := spec.units_for(info):
        if not units.fit(info.channels):
            raise BadFileError(
                f"{info.path} has {info.channels} bands, but there are {len(units.scale)} scales "
                "and offsets for it. Give one for all bands, or one for each."
            )
        coding = Coding(torch.float32, None, units)
    if (valid := raster.valid()) is not None:
        zeroed = bool(spec.dtype) if spec.nodata is None else spec.nodata
        if spec.colours:  # Like the colours that are no class.
            pixels = pixels.masked_fill(~valid, IGNORED)
        elif zeroed or spec.kind != "image":
            pixels, coding = _zeroed(pixels, valid, coding, info.nodata)
        elif not valid.all():
            pixels, coding = _continued(image, window, coding), _DECODED if units else coding
        valid = valid.expand_as(pixels)
    if spec.clouds and (clear := clear_pixels(image, *window)) is not None:
        valid = (clear if valid is None else valid & clear).expand_as(pixels)
    if spec.kind == "labels":
        labels = files.to_labels(pixels, spec.label_map)
        small = labels.to(torch.uint8)
        fits = torch.equal(small.long(), labels)
        return Read(small if fits else labels, Coding(torch.int64), valid)
    if coding.max_value == 1 and spec.dtype not in (None, info.dtype):
        _check_unscaled(pixels, valid, spec, info)
    if coding.units and len(coding.units.scale) > 1 and (spec.frames or channels != len(pixels)):
        pixels, coding = coding.decode(pixels), _DECODED
    valid = None if valid is None else files.match_channels(valid, channels, info)
    return Read(files.match_channels(pixels, channels, info), coding, valid)


def read_around(image: files.ImageFile, window: Slices, border: int) -> tuple[files.Raster, Slices]:
    """A window with as much of a border as the file has, and where the window lies in that."""
    spans = [
        part.indices(side)[:2] for part, side in zip(window, image.info.shape[1:], strict=True)
    ]
    outer = [slice(max(0, start - border), stop + border) for start, stop in spans]
    rows, columns = (
        slice(min(start, border), min(start, border) + stop - start) for start, stop in spans
    )
    return image.read(*outer), (rows, columns)


def staged_sample(
    name: str, reads: Mapping[Key, Sequence[Read]], specs: Mapping[Key, FieldSpec], frames: int
) -> Staged:
    """The entry of one sample, with stacks of `frames`, their `alphas`, and masks of no-data."""
    values: dict[Key, Any] = {("name",): name}
    codings: dict[Key, Coding] = {}
    valid: dict[Key, Tensor] = {}
    for key, each in reads.items():
        spec = specs[key]
        if spec.frames:
            values["alphas",] = (torch.arange(frames) < len(each)).float()
        read = _stacked(each, frames, bool(spec.nodata)) if spec.frames else each[0]
        values[key], codings[key] = read.pixels, read.coding
        if spec.nodata:
            valid[key] = read.mask()
    entry = nested(values.items())
    entry.update(nested(_joined_mask(key, mask, values) for key, mask in valid.items()))
    return Staged(entry, codings)


def _zeroed(
    pixels: Tensor, valid: Tensor, coding: Coding, nodata: float | None
) -> tuple[Tensor, Coding]:
    """Stored pixels, and a coding under which their gaps are 0."""
    fill = 0.0
    if coding.units and any(coding.units.offset):
        if nodata is None or pixels.itemsize > 2 or pixels.is_floating_point():
            pixels, coding = coding.decode(pixels), _DECODED
        else:
            fill, coding = nodata, replace(coding, gap=nodata)
    values = pixels.numpy()
    return torch.from_numpy(np.where(valid.numpy(), values, values.dtype.type(fill))), coding


def _continued(image: files.ImageFile, window: Slices, coding: Coding) -> Tensor:
    """The gaps filled from the pixels around them. These are floats, which no coding divides."""
    raster, inner = read_around(image, window, FILL_PIXELS)
    valid = raster.valid()
    assert valid is not None
    return continued(coding.decode(raster.pixels), valid.expand_as(raster.pixels))[:, *inner]


def _check_unscaled(
    pixels: Tensor, valid: Tensor | None, spec: FieldSpec, info: files.ImageInfo
) -> None:
    """Refuse values that nothing has scaled, for a model that learnt on scaled ones."""
    if spec.is_scaled and is_far_above_one(pixels.float(), valid):
        stored = str(spec.dtype).removeprefix("torch.")
        raise BadFileError(
            f"{info.path} holds values far above 1, but the model was trained on {stored} files "
            f"divided by {spec.max_value:g}. Save it as {stored}, or as floats divided by "
            f"{spec.max_value:g}."
        )


def _stacked(reads: Sequence[Read], frames: int, masked: bool) -> Read:
    """`[channels, frames, H, W]`, padded with frames of zeros."""

    def padded(images: list[Tensor]) -> Tensor:
        return torch.stack(images + [torch.zeros_like(images[0])] * (frames - len(images)), dim=1)

    images, coding = [read.pixels for read in reads], reads[0].coding
    if len({(read.pixels.dtype, read.coding) for read in reads}) > 1 or coding.units:
        images = [read.coding.decode(read.pixels) for read in reads]
        coding = Coding(images[0].dtype)
    return Read(padded(images), coding, padded([r.mask() for r in reads]) if masked else None)


def _joined_mask(of: Key, mask: Tensor, values: Mapping[Key, Any]) -> tuple[Key, Tensor]:
    """The `<field>_mask` of a field with no-data, joined with any mask of that name."""
    key = (f"{of[0]}_mask", *of[1:])
    given = values.get(key, values.get(key[:1]))
    if given is not None and given.shape[-2:] != mask.shape[-2:]:
        raise BadValueError(
            f"The field {key[0]!r} has another size than {dotted(of)!r}, whose no-data it must "
            "hold too. Give it another name."
        )
    return key, mask if given is None else mask & (given != 0)
