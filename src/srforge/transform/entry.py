"""Transforms of whole entries: their fields, bands, frames and geometry."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, FieldSpec, map_tensors
from srforge.errors import BadValueError, MissingFieldError, did_you_mean
from srforge.transform.base import EntryTransform, Link
from srforge.transform.geometry import Sizes, crop, grid_of, is_batch, patch_sides, spatial_sizes
from srforge.transform.pictures import sizes_to_cut, trimmed, turned, without_kernels

__all__ = [
    "ChooseClearestImages",
    "CopyFields",
    "RandomCrop",
    "RandomFlipRotate",
    "RemoveFields",
    "RenameFields",
    "SelectBands",
    "StackBands",
]


class _Rearrangement(EntryTransform):
    random = False
    reach: int | None = 0
    batched = True
    role = "prepare"
    keeps_units = True

    def _read(self, entry: Entry, field: str, option: str) -> Any:
        try:
            return entry[field]
        except MissingFieldError as error:
            raise MissingFieldError(f"{type(self).__name__}: {error}").at(
                self, f"params.{option}"
            ) from None


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class _FieldMapping(_Rearrangement):
    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = dict(mapping)
        self._require(len({*mapping.values()}) == len(mapping), "mapping", "one to one")

    def links(self) -> list[Link]:
        return [Link(new, (old,), changes=False) for old, new in self.mapping.items()]


class RenameFields(_FieldMapping):
    """Rename fields, `{old: new}`, all at once. A field that stays is never overwritten."""

    def transform(self, entry: Entry) -> Entry:
        for old, new in self.mapping.items():
            self._read(entry, old, "mapping")
            if new in entry and new not in self.mapping:
                raise BadValueError(
                    f"RenameFields would lose the field {new!r} by renaming {old!r} to it. "
                    "Drop it first with RemoveFields."
                ).at(self, "params.mapping")
        return Entry({self.mapping.get(field, field): value for field, value in entry.items()})


class CopyFields(_FieldMapping):
    """Copy fields, `{source: copy}`. Changing a copy in place leaves its source alone."""

    def transform(self, entry: Entry) -> Entry:
        copies = {new: self._read(entry, old, "mapping") for old, new in self.mapping.items()}
        entry.update(map_tensors(Tensor.clone, copies))
        return entry


class RemoveFields(_Rearrangement):
    """Drop fields."""

    def __init__(self, fields: str | Sequence[str]) -> None:
        self.fields = _names(fields)

    def links(self) -> list[Link]:
        return []

    def transform(self, entry: Entry) -> Entry:
        for field in self.fields:
            self._read(entry, field, "fields")
        return Entry({field: value for field, value in entry.items() if field not in self.fields})


class SelectBands(_Rearrangement):
    """Keep the listed bands of a field, in that order, there or in the field `output`.

    A dict of masks in `<field>_mask` follows its bands.
    """

    def __init__(self, field: str, bands: str | Sequence[str], output: str | None = None) -> None:
        self.field, self.output = field, output or field
        self.bands: list[str] | None = None if bands is None else _names(bands)
        self._require(self.bands != [], "bands", "one or more names")

    def links(self) -> list[Link]:
        return [Link(self.output + end, (self.field + end,), picture=True) for end in ("", "_mask")]

    def options_for(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {"field": names.get(self.output, self.output), "output": None}

    def written(self, spec: FieldSpec) -> FieldSpec:
        return replace(spec, bands=tuple(self.bands or spec.bands))

    def transform(self, entry: Entry) -> Entry:
        held = self._read(entry, self.field, "field")
        self._require(isinstance(held, Mapping), "field", "a field that holds a dict of bands")
        bands = self.bands or list(held)
        for band in bands:
            if band not in held:
                raise MissingFieldError(
                    f"The field {self.field!r} has no band {band!r}; it holds "
                    f"{', '.join(map(str, held))}.{did_you_mean(band, held)}"
                ).at(self, "params.bands")
        batch = is_batch(entry)
        entry[self.output] = self._join({band: held[band] for band in bands}, batch)
        masks = entry.get(f"{self.field}_mask")
        if isinstance(masks, Mapping):
            masks = {
                band: masks[band]
                if band in masks
                else torch.ones_like(held[band], dtype=torch.bool)
                for band in bands
            }
            entry[f"{self.output}_mask"] = self._join(masks, batch)
        return entry

    def _join(self, bands: dict[str, Tensor], batch: bool) -> Any:
        return bands


class StackBands(SelectBands):
    """Join bands of one size (all, unless listed) as the channels of one tensor."""

    def __init__(
        self, field: str, bands: Sequence[str] | None = None, output: str | None = None
    ) -> None:
        super().__init__(field, bands, output)  # type: ignore[arg-type]

    def written(self, spec: FieldSpec) -> FieldSpec:
        names = tuple(self.bands or spec.bands or ["every band"])
        return replace(spec, bands=(), channels=None, channel_names=names)

    def _join(self, bands: dict[str, Tensor], batch: bool) -> Tensor:
        if len({band.shape[-2:] for band in bands.values()}) > 1:
            sizes = ", ".join(f"{n} is {b.shape[-1]}×{b.shape[-2]}" for n, b in bands.items())
            raise BadValueError(
                f"StackBands needs bands of one size, but {sizes}. List only those of one "
                "resolution, or Resize the others first."
            ).at(self, "params.bands")
        planes = [b.unsqueeze(-3) if b.ndim == 2 + batch else b for b in bands.values()]
        return torch.cat(planes, int(batch))


class ChooseClearestImages(_Rearrangement):
    """Keep the `count` frames with the most clear pixels in `masks`, clearest first.

    `frames` names one or more `[C, T, H, W]` stacks. The masks and the field `alphas`, which marks
    padding with 0, follow them. Ties keep their order, and padding comes last.
    """

    reach = None

    def __init__(
        self,
        count: int,
        frames: str | Sequence[str] = "lrs",
        masks: str = "qms",
        alphas: str = "alphas",
    ) -> None:
        self.count, self.frames, self.masks, self.alphas = count, _names(frames), masks, alphas
        self._require(count >= 1, "count", "at least 1")

    def links(self) -> list[Link]:
        return [Link(field, (field, self.masks)) for field in self.frames]

    def options_for(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {"frames": list(names.values())}

    def transform(self, entry: Entry) -> Entry:
        masks = self._read(entry, self.masks, "masks")
        self._require(getattr(masks, "ndim", 0) in (4, 5), "masks", "a [C, T, H, W] field")
        clear = (masks != 0).sum((-4, -2, -1))
        if self.alphas in entry:
            clear = clear.masked_fill(entry[self.alphas] == 0, -1)
        order = clear.argsort(dim=-1, descending=True, stable=True)[..., : self.count]

        def choose(stack: Tensor) -> Tensor:
            fits = stack.ndim == masks.ndim and stack.shape[-3] == masks.shape[-3]
            self._require(fits, "frames", f"stacks of {masks.shape[-3]} frames, like the masks")
            if stack.ndim == 4:
                return stack[:, order]
            return torch.stack([each[:, kept] for each, kept in zip(stack, order, strict=True)])

        validity = [name for field in self.frames if (name := f"{field}_mask") in entry]
        for field in dict.fromkeys([*self.frames, *validity, self.masks]):
            entry[field] = map_tensors(choose, self._read(entry, field, "frames"))
        if self.alphas in entry:
            entry[self.alphas] = entry[self.alphas].gather(-1, order)
        return entry


class RandomGeometry(EntryTransform):
    """Moves every picture of a sample together; each sample of a batch has its own draw."""

    role = "augment"
    moves_pictures = True  # So a dataset tells it which fields are images.

    def __init__(self, fields: Sequence[str] | None) -> None:
        self.fields = None if fields is None else _names(fields)

    def __call__(self, entry: Mapping[str, Any], images: Collection[str] = ()) -> Entry:
        """`images` are the fields that the dataset knows to be images."""
        if self.fields is None:
            try:
                sizes_to_cut(entry, images, is_batch(entry))
            except BadValueError as error:
                raise BadValueError(f"{error} Or list the images in fields.").at(self) from None
        return super().__call__(entry)

    def transform(self, entry: Entry) -> Entry:
        masks = [mask for field in self.fields or () if (mask := f"{field}_mask") in entry]
        sizes = spatial_sizes(entry, None if self.fields is None else [*self.fields, *masks])
        if not is_batch(entry):
            return self._move(entry, sizes, in_batch=False)
        fields = [f for f in entry if any(n == f or n.startswith(f"{f}.") for n in sizes)]
        samples = Entry({field: entry[field] for field in fields}).unbatch()
        entry.update(Entry.collate([self._move(each, sizes, in_batch=True) for each in samples]))
        return entry

    def _move(self, sample: Entry, sizes: Sizes, in_batch: bool) -> Entry:
        raise NotImplementedError


class RandomCrop(RandomGeometry):
    """Cut the same random window from every picture, or from those that `fields` lists.

    `size`, a side or `[height, width]`, counts pixels of the finest picture.
    """

    def __init__(self, size: int | Sequence[int], fields: Sequence[str] | None = None) -> None:
        super().__init__(fields)
        self.size, self._sides = size, patch_sides(size, "size")

    @property
    def only_cuts(self) -> bool:
        """Whether it can run on pixels in their stored type. A subclass may well read them."""
        return type(self) is RandomCrop

    def _move(self, sample: Entry, sizes: Sizes, in_batch: bool) -> Entry:
        owner = sample.name or "the entry"
        try:
            grid = grid_of(sizes if self.fields else without_kernels(sizes), owner)
            height, width = grid.cells(self._sides, owner, "size")
        except BadValueError as error:
            raise error.at(self, "params.size") from None
        top = int(torch.randint(grid.height - height + 1, ()))
        left = int(torch.randint(grid.width - width + 1, ()))
        return crop(sample, grid, top, left, height, width)


class RandomFlipRotate(RandomGeometry):
    """Give every picture and blur kernel the same one of the eight flips and quarter turns.

    `rotate=False` leaves only the flips, as does a batch of pictures that are not square.
    """

    def __init__(self, rotate: bool = True, fields: Sequence[str] | None = None) -> None:
        super().__init__(fields)
        self.rotate = rotate

    def _move(self, sample: Entry, sizes: Sizes, in_batch: bool) -> Entry:
        with suppress(BadValueError):  # Unrelated sizes may be for a later step to resize.
            sample = trimmed(sample, sizes)
        return turned(sample, sizes, int(torch.randint(8 if self.rotate else 4, ())), in_batch)
