"""Datasets with a folder for each sample: frame stacks, and a file for each band."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

from srforge.dataset.base import Transforms
from srforge.dataset.sources.file_dataset import FileDataset, Patterns, selected
from srforge.dataset.sources.reading import field_readers
from srforge.dataset.staged import Key, dotted
from srforge.errors import BadFileError, BadTypeError, check_whole
from srforge.files import list_folders, list_images

Bands = str | Sequence[str] | Mapping[str, str]
Finder = Callable[[str], list[Path]]

_SEPARATORS = "-_. "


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
        mappings: Mapping[str, Bands],
        depth: int = 0,
        masks: Sequence[str] = (),
        labels: Sequence[str] = (),
        *,
        label_map: Mapping[int, int] | None = None,
        max_value: float | Mapping[str, float] | None = None,
        channels: int | Mapping[str, int] | None = None,
        always_mask: Sequence[str] = (),
        include: Patterns = None,
        exclude: Patterns = None,
        aligned: bool = True,
        transforms: Transforms = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        if not isinstance(mappings, Mapping) or not mappings:
            raise BadTypeError(
                "mappings must map fields to file patterns, as {lrs: 'LR*.png', hr: HR.png} "
                f"does, not {mappings!r}."
            ).at(None, "params.mappings")
        readers = field_readers(
            mappings, masks, labels, label_map, max_value, channels, always_mask
        )
        folders = _sample_folders(Path(root).expanduser(), depth)
        samples = {}
        for name in selected(folders, include, exclude):
            listing = cache(_images)
            files: dict[Key, list[Path]] = {}
            for field, spec in mappings.items():
                find = partial(_matches, folders[name], field, listing)
                files |= self._find(field, spec, find, folders[name])
            samples[name] = files
        super().__init__(samples, readers, aligned, transforms, cache_dir)
        for name, files in samples.items():
            _check_bands(folders[name], files, folders[self.names[0]], self.files[0])
            _check_frames(folders[name], {k: v for k, v in files.items() if k in self._stacks})

    def _find(self, field: str, spec: Bands, find: Finder, folder: Path) -> dict[Key, list[Path]]:
        """The files of one field in one sample's folder."""
        if not isinstance(spec, str):
            raise BadTypeError(
                f"The field {field!r} needs one file pattern, such as 'LR*.png', not {spec!r}. "
                "For a dict of bands, use LazyMultiSpectralDataset."
            ).at(None, f"params.mappings.{field}")
        return {(field,): find(spec)}


class LazyMultiSpectralDataset(LazyDataset):
    """A `LazyDataset` with a file for each band, whose fields are `{band: tensor}`.

    A field of `mappings` is one of:

    - a list of bands, `[B02, B03]`, whose files are named `B02.tif` or like `scene_B02_10m.jp2`;
    - `{band: pattern}`, such as `{red: "*B04.tif"}`;
    - a pattern, `"B*.tif"`: each match is a band, named by its stem without the folder's name;
    - one file name without wildcards, such as `label.png`, which gives a plain tensor.
    """

    def _find(self, field: str, spec: Bands, find: Finder, folder: Path) -> dict[Key, list[Path]]:
        if isinstance(spec, Mapping) and spec:
            return {(field, str(band)): find(str(pattern)) for band, pattern in spec.items()}
        if isinstance(spec, str):
            if not set(spec) & set("*?["):
                return {(field,): find(spec)}
            bands: dict[Key, list[Path]] = {}
            for path in find(spec):
                band = path.stem.removeprefix(f"{folder.name}_")
                bands.setdefault((field, band), []).append(path)
            return bands
        if isinstance(spec, Sequence) and spec:
            return {(field, str(band)): band_files(field, str(band), find("*")) for band in spec}
        raise BadTypeError(
            f"The field {field!r} needs a list of bands, a pattern or {{band: pattern}}, "
            f"not {spec!r}."
        ).at(None, f"params.mappings.{field}")


def _sample_folders(root: Path, depth: int) -> dict[str, Path]:
    check_whole("A dataset", "depth", depth, 0)
    folders = [root]
    for level in range(depth + 1):
        try:
            folders = [child for folder in folders for child in list_folders(folder)]
        except BadFileError as error:
            raise error.at(None, "params.root") from None
        if not folders:
            raise BadFileError(
                f"{root} has no folders at depth {level}, where each sample needs one of its own. "
                "Name the folder above the samples' folders as root, or lower depth."
            ).at(None, "params.depth" if level else "params.root")
    named: dict[str, Path] = {}
    for folder in folders:
        name = "_".join(folder.parts[-depth - 1 :])
        if named.setdefault(name, folder) != folder:
            raise BadFileError(
                f"{named[name]} and {folder} would both be named {name}. Rename one."
            ).at(None, "params.root")
    return named


def _images(folder: Path) -> list[Path]:
    try:
        return list_images(folder)
    except BadFileError:
        return []


def _matches(
    folder: Path, field: str, listing: Callable[[Path], list[Path]], pattern: str
) -> list[Path]:
    """The images whose name or stem fits `pattern`, which may start with a subfolder."""
    subfolder, _, wanted = pattern.rpartition("/")
    images = listing(folder / subfolder if subfolder else folder)
    if found := [path for path in images if _fits(path.name, wanted)]:
        return found
    held = ", ".join(path.name for path in images[:4]) + (", ..." if len(images) > 4 else "")
    remedy = (
        f"It holds {held}. Correct the pattern, or leave the folder out with exclude."
        if images
        else "It holds no images. If the samples lie in its subfolders, raise depth."
    )
    raise BadFileError(
        f"No image in {folder / subfolder} matches {wanted!r}, for the field {field!r}. {remedy}"
    ).at(None, f"params.mappings.{field}")


def _fits(name: str, pattern: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    spellings = (name, f"{stem}.{suffix.lower()}", stem)
    return pattern in spellings or any(fnmatchcase(each, pattern) for each in spellings)


def band_files(field: str, band: str, images: list[Path]) -> list[Path]:
    word = re.compile(rf"(?:^|[{_SEPARATORS}]){re.escape(band)}(?:$|[{_SEPARATORS}])")
    found = [p for p in images if p.stem == band] or [p for p in images if word.search(p.stem)]
    if len(found) != 1:
        raise BadFileError(
            f"{images[0].parent} must hold one file for the band {band!r}, but it has "
            f"{len(found)} among {', '.join(path.name for path in (found or images)[:15])}. "
            "Correct the band's name, or give it a pattern with {band: pattern}."
        ).at(None, f"params.mappings.{field}")
    return found


def _check_bands(folder: Path, files: Mapping, first_folder: Path, first: Mapping) -> None:
    if files.keys() != first.keys():
        raise BadFileError(
            f"{folder} and {first_folder} do not have the same bands: only one has "
            f"{', '.join(sorted(map(dotted, files.keys() ^ first.keys())))}. "
            "List the bands in mappings, or leave the folder out with exclude."
        ).at(None, "params.mappings")


def _check_frames(folder: Path, stacks: Mapping[Key, list[Path]]) -> None:
    """Stacks pair frame by frame, so a missing file would shift every later mask."""
    if len(stacks) < 2:
        return
    (first_key, first), *others = stacks.items()
    for key, paths in others:
        if len(paths) != len(first):
            found = f"{len(first)} frames of {dotted(first_key)} but {len(paths)} of {dotted(key)}"
        elif slip := _slip(first, paths):
            found = f"{slip[0].name} where the matching frame is {slip[1].name}"
        else:
            continue
        raise BadFileError(
            f"{folder} has {found}. The stacks of a sample must match frame by frame: add the "
            "missing file or remove its partner."
        ).at(None, "params.mappings")


def _slip(first: list[Path], second: list[Path]) -> tuple[Path, Path] | None:
    """The first two frames whose numbers differ, in stacks that are otherwise numbered alike."""
    alike = [
        re.findall("[0-9]+", a.stem) == re.findall("[0-9]+", b.stem)
        for a, b in zip(first, second, strict=True)
    ]
    if all(alike) or not any(alike):
        return None
    return first[alike.index(False)], second[alike.index(False)]
