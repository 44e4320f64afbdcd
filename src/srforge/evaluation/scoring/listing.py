"""Which files are scored against which."""

import logging
from collections.abc import Mapping
from pathlib import Path

from srforge.dataset.sources.finding import (
    Listing,
    band_file,
    band_name,
    bands_in,
    holds_images,
    samples_by_name,
)
from srforge.errors import BadFileError
from srforge.evaluation.scoring.places import holds_bands, holds_files, images_at, named_like
from srforge.files import NoPartnerError, list_images
from srforge.files.folders import image_folders
from srforge.files.geo.sentinel2 import is_product, product_of

log = logging.getLogger(__name__)

TARGET, MASK, LR = "the targets", "the masks", "the inputs"
GIVEN = TARGET, MASK, LR

FileSet = dict[str, Path]
"""The file of each source: those that are scored against each other."""

Sample = dict[str, FileSet]
"""The files of each band, or under "" those of a sample without bands."""


def find_samples(
    sources: Mapping[str, str | Path], allow_missing: bool
) -> tuple[dict[str, Sample], list[str]]:
    """The samples that all sources share, by the targets' names, and what that leaves out."""
    paths = {key: Path(source).expanduser() for key, source in sources.items()}
    if all(path.is_file() for path in paths.values()):
        return {paths[TARGET].stem: {"": paths}}, []
    samples, omissions = dict[str, Sample](), list[str]()
    for folder in _mirrored(paths):
        if folder.parts and not all(holds_images(path / folder) for path in paths.values()):
            if not allow_missing:
                raise BadFileError(
                    f"The images of {paths[TARGET] / folder} have no partners. To score only "
                    "those that pair, add --allow-missing."
                )
            omissions.append(f"{paths[TARGET] / folder} has no partner: left out.")
            continue
        found, left_out = _paired({k: path / folder for k, path in paths.items()}, allow_missing)
        samples |= {"/".join((*folder.parts, name)): sample for name, sample in found.items()}
        omissions += [f"{folder}: {each}" if folder.parts else each for each in left_out]
    for omission in omissions:
        log.warning("%s", omission)
    return samples, omissions


def _mirrored(paths: Mapping[str, Path]) -> list[Path]:
    """The folders of a tree of images that `predict` has mirrored; otherwise only the top."""
    predicted, target = next(p for k, p in paths.items() if k not in GIVEN), paths[TARGET]
    if not all(path.is_dir() and not is_product(path) for path in paths.values()):
        return [Path()]
    folders = list(image_folders(predicted, target))
    if not all(holds_images(target / folder) for folder in folders) or len(folders) < 2:
        return [Path()]

    def bands(root: Path) -> list[frozenset[str]]:
        return [frozenset(map(band_name, list_images(root / each))) for each in folders]

    # The folders of samples have bands in common, even where one lacks some by mistake.
    own = bands(predicted)
    alike = len(set(own)) == 1 or (frozenset.intersection(*own) and own != bands(target))
    if alike and Path() not in folders:
        return [Path()]
    return list(image_folders(target, predicted))


def _paired(paths: Mapping[str, Path], allow_missing: bool) -> tuple[dict[str, Sample], list[str]]:
    listed = _listed(paths)
    banded = [paths[key] for key, each in listed.items() if next(iter(each.values())).is_dir()]
    if 0 < len(banded) < len(paths):
        raise BadFileError(
            f"{banded[0]} holds folders, not images. Name the folder that holds the images "
            f"or, for one file of each folder, a pattern such as '{banded[0]}/*/HR.png'."
        )
    try:
        found = samples_by_name(listed, allow_missing)
    except NoPartnerError as error:
        samples_by_name(listed, True)  # This raises too, unless leaving some out would help.
        hint = "To score only those that pair, add --allow-missing."
        raise BadFileError(f"{error}\n{hint}") from None
    places = {name: {key[0]: files[key][0] for key in files} for name, files in found.items()}
    samples, omissions = {name: {"": files} for name, files in places.items()}, []
    if left_out := len(listed[TARGET]) - len(found):
        omissions.append(f"{left_out} of {len(listed[TARGET])} targets have no partner: left out.")
    if banded:
        first = next(iter(places.values()))
        predicted = next(folder for key, folder in first.items() if key not in GIVEN)
        bands = list(map(band_name, bands_in(predicted)))
        samples = {name: _by_band(folders, bands, predicted) for name, folders in places.items()}
        scored = {files[TARGET] for files in next(iter(samples.values())).values()}
        if others := [band_name(path) for path in bands_in(first[TARGET]) if path not in scored]:
            omissions.append(f"Not predicted, and left out: the bands {', '.join(others)}.")
    return samples, omissions


def each_alone(samples: Mapping[str, Sample], source: str) -> dict[str, Sample]:
    """A source's files as their own targets, so that no other's form or no-data affects them."""

    def alone(files: FileSet) -> FileSet:
        own = {key: files[key] for key in (source, MASK) if key in files}
        return {TARGET: files[TARGET if source == LR else source], **own}

    return {name: {band: alone(s[band]) for band in s} for name, s in samples.items()}


def path_of(sample: Sample, source: str) -> Path:
    """The file of a source, or its folder of bands."""
    band, files = next(iter(sample.items()))
    return (product_of(files[source]) or files[source].parent) if band else files[source]


def _listed(paths: Mapping[str, Path]) -> dict[str, Listing]:
    """What each source holds, under the names that suit those of the first prediction."""
    if any(map(is_product, paths.values())) and all(map(holds_bands, paths.values())):
        name = Path(paths[TARGET].resolve().name)  # Each place is one sample, whatever its name.
        return {key: {name: path} for key, path in paths.items()}
    listed = {key: images_at(path) for key, path in paths.items()}
    first = next(each for key, each in listed.items() if key not in GIVEN)
    if all(map(holds_files, listed.values())):
        return listed
    names = {key.stem for key in named_like(first, ())}
    return {key: named_like(each, names) for key, each in listed.items()}


def _by_band(folders: Mapping[str, Path], bands: list[str], predicted: Path) -> Sample:
    """Each folder's files of the `bands` in `predicted`, of which no prediction may have more."""
    sample: Sample = {band: {} for band in bands}
    for source, folder in folders.items():
        images = bands_in(folder)
        for band in bands:
            sample[band][source] = band_file(band, images)
        used = {files[source] for files in sample.values()}
        if source not in GIVEN and (extra := [p for p in images if p not in used]):
            raise BadFileError(
                f"{extra[0]} is a band that {predicted} lacks, so their scores would not be "
                "alike. Give every prediction the same bands."
            )
    return sample
