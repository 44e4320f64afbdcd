"""The forms in which `predict` is given its inputs."""

from collections.abc import Mapping
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.sources.finding import (
    Files,
    holds_images,
    images_in,
    samples_below,
    samples_by_name,
)
from srforge.errors import BadFileError, BadValueError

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
        if not spec.pattern or not path.is_dir() or holds_images(path):
            return _paired({field: path})
    if stacked or all(spec.pattern for spec in fields.values()):
        if not path.is_dir():
            raise BadFileError(
                f"The model reads several files for each result, so give it a folder, not {path}."
            )
        return samples_below(path, fields)
    names = {field: spec.folder or field for field, spec in fields.items()}
    if not all((path / name).is_dir() for name in names.values()):
        raise BadFileError(
            f"The model reads {', '.join(fields)}, so {path} must hold the folders "
            f"{', '.join(names.values())}, with files of the same names in each."
        )
    return _paired({field: path / name for field, name in names.items()})


def _existing(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise BadFileError(f"The input {path} does not exist. Check the path.")
    return path


def _paired(paths: dict[str, Path]) -> tuple[dict[str, Files], bool]:
    if any(path.is_dir() for path in paths.values()):
        return samples_by_name({field: images_in(path) for field, path in paths.items()}), False
    return {next(iter(paths.values())).stem: {(f,): [path] for f, path in paths.items()}}, True
