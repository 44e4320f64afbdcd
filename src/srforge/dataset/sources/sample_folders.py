"""Datasets with a folder for each sample: frame stacks, and a file for each band."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from srforge.data.colours import Classes, Ignored
from srforge.dataset.base import Transforms
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.dataset.sources.finding import Pattern, sample_folders, samples_by_folder
from srforge.dataset.sources.options import (
    NumbersByField,
    Patterns,
    field_specs,
    selected,
    with_classes,
    with_meaning,
)
from srforge.dataset.sources.windows import Region
from srforge.errors import BadTypeError, check_whole


class LazyDataset(FileDataset):
    """One sample for each folder that lies `depth` levels below the subfolders of `root`.

    `mappings` gives each field a file pattern such as `LR*.png`. A pattern with several matches
    makes a stack `[C, T, H, W]`, in natural order. Stacks are padded with zeros to the longest in
    the dataset, and the field `alphas`, `[T]`, is 1 for real frames. A sample is named by its path
    below `root`, with `_` between the folders. The other options are those of `ImageFolders`.
    """

    def __init__(
        self,
        root: str | Path,
        mappings: Mapping[str, Pattern],
        depth: int = 0,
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
        if not isinstance(mappings, Mapping) or not mappings:
            raise BadTypeError(
                "mappings must map fields to file patterns, as {lrs: 'LR*.png', hr: HR.png} "
                f"does, not {mappings!r}."
            ).at(None, "params.mappings")
        check_whole("A dataset", "depth", depth, 0)
        specs = field_specs(mappings, masks, labels, label_map, max_value, channels, always_mask)
        specs = with_classes(specs, classes, ignore_colours)
        specs = with_meaning(specs, value_scale, value_offset, nodata)
        patterns = {field: self._checked(field, pattern) for field, pattern in mappings.items()}
        specs = {field: replace(spec, pattern=patterns[field]) for field, spec in specs.items()}
        folders = sample_folders(Path(root).expanduser(), depth)
        folders = {name: folders[name] for name in selected(folders, include, exclude)}
        banded = [field for field, pattern in patterns.items() if self._gives_bands(pattern)]
        samples = samples_by_folder(folders, patterns, banded)
        super().__init__(
            samples, specs, aligned, transforms, cache_dir, Region(region, gap, window)
        )

    def _checked(self, field: str, pattern: Pattern) -> Pattern:
        if not isinstance(pattern, str):
            raise BadTypeError(
                f"The field {field!r} needs one file pattern, such as 'LR*.png', not {pattern!r}. "
                "For a dict of bands, use LazyMultiSpectralDataset."
            ).at(None, f"params.mappings.{field}")
        return pattern

    def _gives_bands(self, pattern: Pattern) -> bool:
        return False


class LazyMultiSpectralDataset(LazyDataset):
    """A `LazyDataset` with a file for each band, whose fields are `{band: tensor}`.

    A field of `mappings` is one of:

    - a list of bands, `[B02, B03]`, whose files are named `B02.tif` or like `scene_B02_10m.jp2`;
    - `{band: pattern}`, such as `{red: "*B04.tif"}`;
    - a pattern, `"B*.tif"`: each match is a band, named by its stem without the folder's name;
    - one file name without wildcards, such as `label.png`, which gives a plain tensor.
    """

    def _checked(self, field: str, pattern: Pattern) -> Pattern:
        if isinstance(pattern, str):
            return pattern
        if isinstance(pattern, Mapping) and pattern:
            return {str(band): str(each) for band, each in pattern.items()}
        if isinstance(pattern, Sequence) and pattern:
            return list(map(str, pattern))
        raise BadTypeError(
            f"The field {field!r} needs a list of bands, a pattern or {{band: pattern}}, "
            f"not {pattern!r}."
        ).at(None, f"params.mappings.{field}")

    def _gives_bands(self, pattern: Pattern) -> bool:
        return not isinstance(pattern, str) or any(wildcard in pattern for wildcard in "*?[")
