"""Which files are scored against which."""

import glob
import logging
from collections.abc import Mapping
from pathlib import Path

from srforge.errors import BadFileError
from srforge.files import is_image, list_images, pair_by_name

log = logging.getLogger(__name__)

Sample = dict[str, Path]
"""For each source, an image file or a folder with a file for each band."""


def find_samples(sources: Mapping[str, str | Path], allow_missing: bool) -> dict[str, Sample]:
    """The samples that all sources share, under the names that the first gives them."""
    paths = {key: Path(source).expanduser() for key, source in sources.items()}
    first = next(iter(paths))
    if all(path.is_file() for path in paths.values()):
        return {paths[first].stem: paths}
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
        if allow_missing or "no partner" not in str(error):
            raise
        raise BadFileError(
            f"{error}\nTo score only those that pair, add --allow-missing."
        ) from None
    if left_out := len(listed[first]) - len(pairs):
        log.warning("%d of %d targets have no partner: left out.", left_out, len(listed[first]))
    return {name: {key: listed[key][p] for key, p in pair.items()} for name, pair in pairs.items()}


def band_files(sample: Sample, target: str) -> dict[str, Sample]:
    """The files of each band that is predicted."""
    bands = {
        key: {path.stem: path for path in list_images(folder)} for key, folder in sample.items()
    }
    wanted = next(files for key, files in bands.items() if key != target)
    for key, files in bands.items():
        if missing := [band for band in wanted if band not in files]:
            raise BadFileError(
                f"{sample[key]} has no file for the predicted band {missing[0]}. "
                "Give the bands the same names in every folder."
            )
    return {band: {key: files[band] for key, files in bands.items()} for band in wanted}


def _listed(source: Path) -> dict[Path, Path]:
    """The samples of a source, each under a path whose stem is its name."""
    if source.is_file():
        return {source: source}
    if not source.exists() and "*" in str(source):
        return _matches(source)
    if source.is_dir() and not any(map(is_image, source.iterdir())):
        folders = [p for p in source.iterdir() if p.is_dir() and not p.name.startswith(".")]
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
