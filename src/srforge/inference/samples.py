"""Which files make up each input of a prediction."""

import glob
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset import LazyDataset, LazyMultiSpectralDataset
from srforge.errors import BadFileError, BadValueError
from srforge.files import is_image, list_folders, list_images, pair_by_name

Files = Mapping[tuple[str, ...], Sequence[Path]]
"""The frames of each `(field,)` or `(field, band)`."""

Source = str | Path | Mapping[str, str | Path]


def find_samples(source: Source, fields: Mapping[str, FieldSpec]) -> tuple[dict[str, Files], bool]:
    """The files of each sample by its name, and whether `source` is itself a single sample."""
    if isinstance(source, Mapping):
        if source.keys() != fields.keys():
            raise BadValueError(
                f"The model needs a path for each of {', '.join(fields)}, "
                f"but got {', '.join(source)}."
            )
        return _paired({field: _existing(source[field]) for field in fields})
    path = _existing(source)
    stacked = any(spec.frames or spec.bands for spec in fields.values())
    if len(fields) == 1 and not stacked:
        ((field, spec),) = fields.items()
        if not spec.pattern or not path.is_dir() or _holds_images(path):
            return _paired({field: path})
    if stacked or all(spec.pattern for spec in fields.values()):
        return _sample_folders(path, fields)
    folders = {field: path / (spec.folder or field) for field, spec in fields.items()}
    if not all(folder.is_dir() for folder in folders.values()):
        names = ", ".join(folder.name for folder in folders.values())
        raise BadFileError(
            f"The model reads {', '.join(fields)}, so {path} must hold the folders {names}, "
            "with files of the same names in each."
        )
    return _paired(folders)


def _existing(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise BadFileError(f"The input {path} does not exist. Check the path.")
    return path


def _holds_images(folder: Path) -> bool:
    return any(is_image(child) for child in folder.iterdir())


def _paired(paths: dict[str, Path]) -> tuple[dict[str, Files], bool]:
    first = next(iter(paths.values()))
    if not any(path.is_dir() for path in paths.values()):
        return {first.stem: {(field,): [path] for field, path in paths.items()}}, True
    listed = {field: list_images(folder) for field, folder in paths.items()}
    stem, count = Counter(path.stem for path in next(iter(listed.values()))).most_common(1)[0]
    if count > 1:
        raise BadFileError(
            f"{first} holds {count} images named {stem}, whose results would collide. Rename one."
        )
    pairs = pair_by_name(listed).items()
    return {stem: {(f,): [path] for f, path in pair.items()} for stem, pair in pairs}, False


def _sample_folders(root: Path, fields: Mapping[str, FieldSpec]) -> tuple[dict[str, Files], bool]:
    """Samples laid out as in training: `root` is one sample's folder, or lies above such."""
    if not root.is_dir():
        raise BadFileError(
            f"The model reads several files for each result, so give it a folder, not {root}."
        )
    mappings = {f: spec.pattern or spec.bands or "*" for f, spec in fields.items()}
    banded = any(spec.bands for spec in fields.values())
    layout = LazyMultiSpectralDataset if banded else LazyDataset
    first = next(iter(mappings.values()))
    inner = first.rpartition("/")[0] if isinstance(first, str) else ""
    depth, folder = -1, root
    while not ((folder / inner).is_dir() and _holds_images(folder / inner)):
        children = list_folders(folder)
        if not children:
            raise BadFileError(f"{folder} holds no images. Name the folder of the samples.")
        depth, folder = depth + 1, children[0]
    if depth < 0:
        root = root.resolve()
        dataset = layout(root.parent, mappings, include=glob.escape(root.name))
    else:
        dataset = layout(root, mappings, depth)
    return dict(zip(dataset.names, dataset.files, strict=True)), depth < 0
