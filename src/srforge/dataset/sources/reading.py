"""How the files of one field become a tensor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from srforge.dataset.staged import Coding
from srforge.errors import BadTypeError, BadValueError, check_positive, check_whole, did_you_mean
from srforge.files import full_scale, match_channels, read_image, to_labels


@dataclass(frozen=True)
class Read:
    """Stored pixels, their coding, and where they hold data (None: everywhere)."""

    pixels: Tensor
    coding: Coding
    valid: Tensor | None

    def mask(self) -> Tensor:
        """True where there is data."""
        return torch.ones(self.pixels.shape, dtype=torch.bool) if self.valid is None else self.valid


@dataclass(frozen=True)
class FieldReader:
    """The options of one field."""

    kind: Literal["image", "mask", "labels"]
    max_value: float | None = None
    label_map: Mapping[int, int] | None = None
    channels: int | None = None
    always_mask: bool = False

    def read(self, path: Path, channels: int) -> Read:
        """One file as `[channels, H, W]`, with 0 in place of no-data."""
        raster = read_image(path, self.kind)
        pixels = raster.pixels
        if self.kind == "mask":
            return Read(pixels, Coding(torch.bool), None)
        if (valid := raster.valid()) is not None:
            zero = np.zeros((), pixels.numpy().dtype)
            pixels = torch.from_numpy(np.where(valid.numpy(), pixels.numpy(), zero))
            valid = match_channels(valid.expand_as(pixels), channels, raster.info)
        if self.kind == "image":
            coding = Coding(torch.float32, full_scale(pixels.dtype, self.max_value))
            return Read(match_channels(pixels, channels, raster.info), coding, valid)
        labels = to_labels(pixels, self.label_map)
        small = labels.to(torch.uint8)
        return Read(
            small if torch.equal(small.long(), labels) else labels, Coding(torch.int64), valid
        )

    def read_frames(self, paths: Sequence[Path], channels: int, frames: int) -> Read:
        """Several files as `[channels, frames, H, W]`, padded with frames of zeros."""
        reads = [self.read(path, channels) for path in paths]
        images, coding = [read.pixels for read in reads], reads[0].coding
        if len({(read.pixels.dtype, read.coding) for read in reads}) > 1:
            images = [read.coding.decode(read.pixels) for read in reads]
            coding = Coding(images[0].dtype)
        valid = [read.mask() for read in reads]
        return Read(_padded(images, frames), coding, _padded(valid, frames))


def _padded(images: list[Tensor], frames: int) -> Tensor:
    return torch.stack(images + [torch.zeros_like(images[0])] * (frames - len(images)), dim=1)


def field_readers(
    fields: Collection[str],
    masks: Sequence[str] | str,
    labels: Sequence[str] | str,
    label_map: Mapping[int, int] | None,
    max_value: float | Mapping[str, float] | None,
    channels: int | Mapping[str, int] | None,
    always_mask: Sequence[str] | str,
) -> dict[str, FieldReader]:
    """A reader for each field, from the options that all folder datasets share."""
    masks, labels = _named("masks", masks, fields), _named("labels", labels, fields)
    always_mask = _named("always_mask", always_mask, [f for f in fields if f not in masks])
    if both := set(masks) & set(labels):
        raise BadValueError(f"The field {both.pop()!r} cannot be in both masks and labels.").at(
            None, "params.labels"
        )
    if label_map is not None:
        if not labels:
            raise BadValueError(
                "label_map applies to the fields named in labels, but there are none. "
                "Add labels: [<field>]."
            ).at(None, "params.label_map")
        label_map = _integer_map(label_map)
    images = [field for field in fields if field not in masks and field not in labels]
    peaks = _per_field("max_value", max_value, images)
    counts = _per_field("channels", channels, images)
    for peak in peaks.values():
        check_positive("A dataset", "max_value", peak)
    for count in counts.values():
        check_whole("A dataset", "channels", count, 1)
    readers = {field: FieldReader("mask") for field in masks}
    readers |= {field: FieldReader("labels", label_map=label_map) for field in labels}
    readers |= {f: FieldReader("image", peaks.get(f), channels=counts.get(f)) for f in images}
    for field in always_mask:
        readers[field] = replace(readers[field], always_mask=True)
    return readers


def _named(option: str, given: Collection[str] | None, fields: Collection[str]) -> list[str]:
    """The fields that an option lists, which must be among `fields`."""
    names = [given] if isinstance(given, str) else list(given or ())
    for name in names:
        if name not in fields:
            raise BadValueError(
                f"{option} names the field {name!r}, but it can apply only to "
                f"{', '.join(fields)}.{did_you_mean(name, fields)}"
            ).at(None, f"params.{option}")
    return names


def _per_field(option: str, value: float | Mapping | None, fields: list[str]) -> dict:
    given = value if isinstance(value, Mapping) else dict.fromkeys(fields, value)
    _named(option, given, fields)
    return {field: number for field, number in given.items() if number is not None}


def _integer_map(label_map: Mapping[int, int]) -> dict[int, int]:
    try:
        # Keys are text after a round trip through JSON.
        return {int(str(stored)): int(str(label)) for stored, label in label_map.items()}
    except (AttributeError, ValueError):
        raise BadTypeError(
            f"label_map must map integers to integers, as {{255: 1}} does, not {label_map!r}."
        ).at(None, "params.label_map") from None
