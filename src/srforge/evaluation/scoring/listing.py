"""Which files are scored against which."""

import glob
import logging
from collections.abc import Mapping
from pathlib import Path

from srforge.dataset.sources.sample_folders import band_files as files_of_band
from srforge.errors import BadFileError
from srforge.files import is_image, list_folders, list_images, pair_by_name

log = logging.getLogger(__name__)

TARGET, MASK, LR = "the targets", "the masks", "the inputs"

Sample = dict[str, Path]
"""For each source, an image file or a folder with a file for each band."""


def find_samples(
    sources: Mapping[str, str | Path], allow_missing: bool
) -> tuple[dict[str, Sample], list[str]]:
    """The samples that all sources share, by the targets' names, and what that leaves out."""
    paths = {key: Path(source).expanduser() for key, source in sources.items()}
    first = next(iter(paths))
    if all(path.is_file() for path in paths.values()):
        return {paths[first].stem: paths}, []
    listed = {key: _listed(path) for key, path in paths.items()}
    if len({next(iter(each.values())).is_dir() for each in listed.values()}) > 1:
        folders = next(k for k, each in listed.items() if next(iter(each.values())).is_dir())
        raise BadFileError(
            f"{paths[folders]} holds folders, not images. Name the folder that holds the images "
            f"or, for one file of each folder, a pattern such as '{paths[folders]}/*/HR.png'."
        )
    try:
        pairs = pair_by_name(listed, allow_missing)
    except BadFileError as error:
        pair_by_name(listed, True)  # This raises too, unless leaving some out would help.
        raise BadFileError(
            f"{error}\nTo score only those that pair, add --allow-missing."
        ) from None
    samples = {n: {key: listed[key][p] for key, p in pair.items()} for n, pair in pairs.items()}
    omissions = []
    if left_out := len(listed[first]) - len(pairs):
        omissions.append(f"{left_out} of {len(listed[first])} targets have no partner: left out.")
    if bands := _unscored_bands(samples):
        omissions.append(f"Not predicted, and left out: the bands {', '.join(bands)}.")
    for omission in omissions:
        log.warning("%s", omission)
    return samples, omissions


def file_sets(sample: Sample) -> list[Sample]:
    """The files that are scored against each other: one set, or one for each band."""
    return list(band_files(sample).values()) if sample[TARGET].is_dir() else [sample]


def band_files(sample: Sample) -> dict[str, Sample]:
    """The files of each band that is predicted."""
    listed = {key: list_images(folder) for key, folder in sample.items()}
    methods = [key for key in sample if key not in (TARGET, MASK, LR)]
    return {
        band: {key: _band_file(band, images, sample[methods[0]]) for key, images in listed.items()}
        for band in _band_names(listed[methods[0]])
    }


def _unscored_bands(samples: Mapping[str, Sample]) -> list[str]:
    """The targets' bands that nothing predicts. Every prediction must have the same bands."""
    first = next(iter(samples.values()))
    if not first[TARGET].is_dir():
        return []
    scored = band_files(first)
    folders = [f for s in samples.values() for k, f in s.items() if k not in (TARGET, MASK, LR)]
    for folder in folders:
        images = list_images(folder)
        used = {_band_file(band, images, folders[0]) for band in scored}
        if extra := [image for image in images if image not in used]:
            raise BadFileError(
                f"{extra[0]} is a band that {folders[0]} lacks, so their scores would not be "
                "alike. Give every prediction the same bands."
            )
    used = {files[TARGET] for files in scored.values()}
    return _band_names([path for path in list_images(first[TARGET]) if path not in used])


def _band_names(images: list[Path]) -> list[str]:
    return [path.stem.removeprefix(f"{path.parent.name}_") for path in images]


def _band_file(band: str, images: list[Path], predicted_in: Path) -> Path:
    try:
        return files_of_band("", band, images)[0]
    except BadFileError:
        raise BadFileError(
            f"{images[0].parent} has no file, or several, for the band {band} that is predicted "
            f"in {predicted_in}. Give each band one file, with the same name in every folder."
        ) from None


def _listed(source: Path) -> dict[Path, Path]:
    """The samples of a source, each under a path whose stem is its name."""
    if source.is_file():
        return {source: source}
    if not source.exists() and "*" in str(source):
        return _matches(source)
    if source.is_dir() and not any(map(is_image, source.iterdir())):
        folders = list_folders(source)
        if folders:
            return {_named_after(folder): folder for folder in folders}
    return {path: path for path in list_images(source)}


def _matches(pattern: Path) -> dict[Path, Path]:
    files = [Path(name) for name in glob.glob(str(pattern)) if is_image(name)]  # noqa: PTH207
    if not files:
        raise BadFileError(f"No image matches {pattern}. Check the pattern.")
    if "*" in pattern.name:
        return {path: path for path in files}
    return {_named_after(path.parent): path for path in files}


def _named_after(folder: Path) -> Path:
    # Pairing goes by stems, which would lose the end of a name that has a dot.
    return folder.with_name(f"{folder.name}.dir") if folder.suffix else folder
