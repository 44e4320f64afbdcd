"""`ImageFolders`: a folder for each field, with files that pair by name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from srforge.data import Entry, FieldSpec
from srforge.data.colours import Classes, Ignored
from srforge.dataset.base import Transforms
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.dataset.sources.finding import images_in, samples_by_name
from srforge.dataset.sources.options import (
    NumbersByField,
    Patterns,
    field_specs,
    selected,
    with_classes,
    with_meaning,
)
from srforge.dataset.sources.windows import Region
from srforge.dataset.staged import Coding, Key, Staged
from srforge.errors import BadFileError, BadTypeError, BadValueError, UserError, check_whole
from srforge.ops.resize import resize
from srforge.transform.geometry import Grid, crop
from srforge.transform.pictures import picture_sizes


class ImageFolders(FileDataset):
    """One sample for each name that the `{field: folder}` of `folders` share.

    With `hr` and a `scale` but no `lr` folder, `hr` is cropped to a multiple of the scale and `lr`
    is its MATLAB-bicubic reduction, rounded as the files of the standard benchmarks are.

    Args:
        masks: Fields read as booleans, true where the file is not zero.
        labels: Fields read as int64 classes, with `label_map` applied.
        classes: Their names in order or, for labels in colour, `{name: colour}`.
        ignore_colours: Colours that are read as the label 255, or True for all that are no class.
        max_value: The stored integer that stands for 1, or one for each field.
        channels: 3 repeats grey and drops alpha. By default only a mixed folder is converted.
        always_mask: Fields that get a `<field>_mask` even if no file has no-data.
        include, exclude: Patterns such as `train_*` that choose samples by name.
        allow_missing: Leave out the names that some folder lacks, instead of refusing them.
        aligned: False accepts fields of unrelated sizes and places, for transforms to resize.
        value_scale, value_offset, nodata: What the numbers mean in files that do not say so.
        region: The part of each scene to use, as shares: `[left, top, right, bottom]`.
        gap: The pixels of the finest field that are left out between neighbouring regions.
        window: Scenes are read as samples of at most this side: 1536 for a region, unless given.
    """

    def __init__(
        self,
        folders: Mapping[str, str | Path],
        scale: int | None = None,
        masks: Sequence[str] = (),
        labels: Sequence[str] = (),
        *,
        label_map: Mapping[int, int] | None = None,
        classes: Classes = None,
        ignore_colours: Ignored = False,
        max_value: float | Mapping[str, float] | None = None,
        channels: int | Mapping[str, int] | None = None,
        always_mask: Sequence[str] = (),
        include: Patterns = None,
        exclude: Patterns = None,
        allow_missing: bool = False,
        aligned: bool = True,
        value_scale: NumbersByField = None,
        value_offset: NumbersByField = None,
        nodata: float | Mapping[str, float] | None = None,
        region: Sequence[float] | None = None,
        gap: int = 0,
        window: int | None = None,
        transforms: Transforms = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        _check_options(folders, scale)
        self.scale = scale
        specs = field_specs(folders, masks, labels, label_map, max_value, channels, always_mask)
        specs = with_classes(specs, classes, ignore_colours)
        specs = with_meaning(specs, value_scale, value_offset, nodata)
        paths, listed = [Path(folder) for folder in folders.values()], {}
        for field, path in zip(folders, paths, strict=True):
            specs[field] = replace(specs[field], folder=_telling_end(path, paths))
            try:
                listed[field] = images_in(path.expanduser())
            except UserError as error:
                raise error.at(None, f"params.folders.{field}") from None
        try:
            found = samples_by_name(listed, allow_missing)
        except UserError as error:
            raise error.at(None, "params.folders") from None
        samples = {name: found[name] for name in selected(found, include, exclude)}
        super().__init__(
            samples, specs, aligned, transforms, cache_dir, Region(region, gap, window)
        )

    @property
    def _makes_lr(self) -> bool:
        return self.scale is not None and "lr" not in self._options

    def _prescribed_ratios(self) -> dict[Key, int]:
        return {} if self.scale is None or self._makes_lr else {("hr",): self.scale, ("lr",): 1}

    def _read(self, index: int) -> Staged:
        staged = super()._read(index)
        if self.scale is None or not self._makes_lr:
            return staged
        sizes = picture_sizes(staged.entry)
        if min(sizes["hr"]) < self.scale:
            raise BadFileError(
                f"{self.files[index][('hr',)][0]} is smaller than the scale, {self.scale}. "
                "Remove it."
            ).at(self)
        entry = _whole_cells(staged.entry, sizes, self.scale)
        hr, coding = entry["hr"], staged.codings[("hr",)]
        if coding.units or hr.dtype not in (torch.uint8, torch.uint16):
            hr, coding = coding.decode(hr), Coding(torch.float32)
        size = hr.shape[-2] // self.scale, hr.shape[-1] // self.scale
        entry["lr"] = resize(hr, size=size, edges="clamp")
        return Staged(entry, {**staged.codings, ("lr",): coding})

    def specs(self) -> dict[str, FieldSpec]:
        specs = super().specs()
        return (
            specs | {"lr": replace(specs["hr"], folder=None)} if self._makes_lr and specs else specs
        )


def _telling_end(folder: Path, folders: Sequence[Path]) -> str:
    """A folder's name, with as many of those above it as tell it from the other folders."""
    end = Path(folder.name)
    for above in folder.parents:
        if not any(f != folder and f.parts[-len(end.parts) :] == end.parts for f in folders):
            break
        end = end if above.name in ("", "..") else above.name / end
    return end.as_posix()


def _whole_cells(entry: Entry, sizes: dict[str, tuple[int, int]], scale: int) -> Entry:
    """The entry cropped at the bottom and right, so that `scale` divides the sides of `hr`."""
    grid = Grid.of(sizes)
    step = scale // math.gcd(scale, grid.ratios["hr"])
    return crop(entry, grid, 0, 0, grid.height - grid.height % step, grid.width - grid.width % step)


def _check_options(folders: Mapping[str, str | Path], scale: int | None) -> None:
    paths = folders.values() if isinstance(folders, Mapping) else ()
    if not paths or not all(isinstance(path, str | Path) for path in paths):
        raise BadTypeError(
            f"folders must map fields to folders, as {{hr: data/hr, lr: data/lr}} does, not "
            f"{folders!r}."
        ).at(None, "params.folders")
    if scale is None:
        return
    check_whole("ImageFolders", "scale", scale, 1)
    if "hr" not in folders:
        raise BadValueError(
            f"scale relates the fields hr and lr, but the folders are {', '.join(folders)}. "
            "Name the large images hr, or leave scale out."
        ).at(None, "params.scale")
