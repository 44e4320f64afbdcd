"""Which files make up each sample: the one finder of datasets, `score` and `predict`.

Files lie either in a place for each field, where they pair by name, or in a folder for each sample,
where a pattern picks those of each field.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.staged import Key, dotted
from srforge.dataset.threads import ask_disk
from srforge.errors import BadFileError
from srforge.files import is_image, list_folders, list_images, pair_by_name
from srforge.files.geo.sentinel2 import BANDS, band_files, band_of, is_product, product_of
from srforge.progress import with_progress

Files = Mapping[Key, Sequence[Path]]
"""The frames of each `(field,)` or `(field, band)` of one sample."""

Pattern = str | Sequence[str] | Mapping[str, str]
"""A file pattern, a list of bands, or a pattern for each band."""

Listing = dict[Path, Path]
"""Files or folders, each under a path whose stem is its sample's name."""

_SEPARATORS = "-_. "
DEEPEST = 6  # The most levels of folders that are searched, or that make up a name.


def images_in(folder: Path) -> Listing:
    """The images of a folder."""
    return {path: path for path in list_images(folder)}


def holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_image, folder.iterdir()))


def bands_in(folder: Path) -> list[Path]:
    """The images of a sample's folder or, of a Sentinel-2 product, a file for each band."""
    if not is_product(folder):
        return list_images(folder)
    return [path for band, path in band_files(folder).items() if band in BANDS]


def products_in(root: Path) -> dict[str, Path]:
    """The Sentinel-2 products at or below `root`, by their names without `.SAFE`."""
    found: dict[str, Path] = {}
    level = [root]
    for _ in range(DEEPEST):
        for folder in filter(is_product, level):
            name = named_after(Path(os.path.abspath(folder))).stem  # noqa: PTH100 (links stay)
            if found.setdefault(name, folder) != folder:
                raise BadFileError(f"{found[name]} and {folder} are one product. Remove one.")
        level = [child for f in level if not is_product(f) for child in list_folders(f)]
    return found


def named_after(folder: Path) -> Path:
    """A path whose stem is the folder's name. Pairing goes by stems, and a name may have a dot."""
    return folder if folder.suffix in ("", ".SAFE") else folder.with_name(f"{folder.name}.dir")


def samples_by_name(
    listings: Mapping[str, Listing], allow_missing: bool = False
) -> dict[str, Files]:
    """The samples that the listings of all fields share, under the names in the first."""
    return {
        name: {(field,): [listings[field][path]] for field, path in pair.items()}
        for name, pair in pair_by_name(listings, allow_missing).items()
    }


def sample_folders(root: Path, depth: int) -> dict[str, Path]:
    """The folders `depth` levels below the subfolders of `root`, named by their path from there."""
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


def samples_by_folder(
    folders: Mapping[str, Path], patterns: Mapping[str, Pattern], banded: Sequence[str] = ()
) -> dict[str, Files]:
    """The files that each field's pattern picks in each sample's folder.

    The matches of a plain pattern are frames or, for the fields in `banded`, bands.
    """
    found = ask_disk(lambda folder: _files_in(folder, patterns, banded), folders.values())
    samples = dict(zip(folders, with_progress(found, "Listing", len(folders)), strict=True))
    first = next(iter(samples))
    stacks = stacked_keys(list(samples.values()))
    for name, files in samples.items():
        if odd := files.keys() ^ samples[first].keys():
            raise BadFileError(
                f"{folders[name]} and {folders[first]} do not have the same bands: only one has "
                f"{', '.join(sorted(map(dotted, odd)))}. "
                "List the bands in mappings, or leave the folder out with exclude."
            ).at(None, "params.mappings")
        _check_frames(folders[name], {key: files[key] for key in files if key in stacks})
    return samples


def samples_below(root: Path, specs: Mapping[str, FieldSpec]) -> tuple[dict[str, Files], bool]:
    """Samples laid out as `specs` say, at any depth, and whether `root` is itself the only one."""
    patterns = {field: spec.pattern or spec.bands or "*" for field, spec in specs.items()}
    banded = [field for field, spec in specs.items() if spec.bands]
    try:
        return _laid_out(root, patterns, banded)
    except BadFileError:
        if len(banded) < len(specs) or not (products := products_in(root)):
            raise
    bands = {field: spec.bands for field, spec in specs.items()}
    return samples_by_folder(products, bands), is_product(root)


def _laid_out(
    root: Path, patterns: Mapping[str, Pattern], banded: Sequence[str]
) -> tuple[dict[str, Files], bool]:
    first = next(iter(patterns.values()))
    first = next(iter(first.values())) if isinstance(first, Mapping) else first
    inner = first.rpartition("/")[0] if isinstance(first, str) else ""
    level, folder, failure = 0, root, None
    while True:
        if is_product(folder) and not inner:
            raise BadFileError(f"{folder} is a product, but the model does not read its bands.")
        if holds_images(folder / inner):
            try:
                _files_in(folder, patterns, banded)
                break
            except BadFileError as error:  # A stray picture may lie above the samples.
                failure = error
        if not (children := list_folders(folder)):
            raise failure or BadFileError(
                f"{folder / inner} holds no images. Name the folder of the samples."
            )
        level, folder = level + 1, children[0]
    folders = sample_folders(root, level - 1) if level else {root.resolve().name: root.resolve()}
    return samples_by_folder(folders, patterns, banded), not level


def stacked_keys(samples: Sequence[Files]) -> set[Key]:
    """The fields and bands of which some sample has several frames."""
    return {key for files in samples for key, paths in files.items() if len(paths) > 1}


def band_name(path: Path) -> str:
    """A file's stem, without the name of its folder."""
    if product_of(path) and (band := band_of(path)):
        return band
    return path.stem.removeprefix(f"{path.parent.name}_")


def band_file(band: str, images: list[Path]) -> Path:
    """The one image that is named like `B02.tif` or `scene_B02_10m.jp2`."""
    word = re.compile(rf"(?:^|[{_SEPARATORS}]){re.escape(band)}(?:$|[{_SEPARATORS}])")
    found = [p for p in images if p.stem == band] or [p for p in images if word.search(p.stem)]
    if len(found) != 1:
        raise BadFileError(
            f"{images[0].parent} has no file, or several, for the band {band} among "
            f"{', '.join(path.name for path in (found or images)[:15])}. Give each band one file "
            "with the band in its name. In mappings, {band: pattern} picks other files."
        )
    return found[0]


def _files_in(folder: Path, patterns: Mapping[str, Pattern], banded: Sequence[str]) -> Files:
    files: dict[Key, list[Path]] = {}
    listed = cache(_images)
    for field, pattern in patterns.items():
        try:
            if isinstance(pattern, Mapping):
                for band, each in pattern.items():
                    files[field, band] = _matches(folder, each, field, listed)
            elif not isinstance(pattern, str):
                images = _layers(folder) or _matches(folder, "*", field, listed)
                files |= {(field, band): [band_file(band, images)] for band in pattern}
            elif field in banded:
                for path in _matches(folder, pattern, field, listed):
                    files.setdefault((field, band_name(folder / path.name)), []).append(path)
            else:
                files[field,] = _matches(folder, pattern, field, listed)
        except BadFileError as error:
            raise error.at(None, f"params.mappings.{field}") from None
    return files


def _layers(folder: Path) -> list[Path]:
    return list(band_files(folder).values()) if is_product(folder) else []


def _images(folder: Path) -> list[Path]:
    try:
        return list_images(folder)
    except BadFileError:
        return []


def _matches(
    folder: Path, pattern: str, field: str, listed: Callable[[Path], list[Path]]
) -> list[Path]:
    """The images whose name or stem fits `pattern`, which may start with a subfolder."""
    subfolder, _, wanted = pattern.rpartition("/")
    images = listed(folder / subfolder if subfolder else folder)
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
    )


def _fits(name: str, pattern: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    spellings = (name, f"{stem}.{suffix.lower()}", stem)
    return pattern in spellings or any(fnmatchcase(each, pattern) for each in spellings)


def _check_frames(folder: Path, stacks: Files) -> None:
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


def _slip(first: Sequence[Path], second: Sequence[Path]) -> tuple[Path, Path] | None:
    """The first two frames whose numbers differ, in stacks that are otherwise numbered alike."""
    alike = [
        re.findall("[0-9]+", a.stem) == re.findall("[0-9]+", b.stem)
        for a, b in zip(first, second, strict=True)
    ]
    if all(alike) or not any(alike):
        return None
    return first[alike.index(False)], second[alike.index(False)]
