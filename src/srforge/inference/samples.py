"""The forms in which `predict` is given its inputs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.sources.finding import (
    Files,
    band_name,
    bands_in,
    holds_images,
    images_in,
    products_in,
    samples_below,
    samples_by_name,
)
from srforge.errors import BadFileError, BadValueError
from srforge.files.folders import image_folders, natural_key
from srforge.files.geo.sentinel2 import is_product

Source = str | Path | Mapping[str, str | Path]

TWIN = "//"
"""Parts the name of a sample from what tells it from another of that name, as a.jpg from a.png."""


def find_samples(
    source: Source, fields: Mapping[str, FieldSpec], results: Path
) -> tuple[dict[str, Files], bool]:
    """The files of each sample by its name, and whether `source` is itself a single sample.

    A name starts with the subfolders that the sample lies in. The folder `results` is passed over.
    """
    if isinstance(source, Mapping):
        if source.keys() != fields.keys():
            raise BadValueError(
                f"The model needs a path for each of {', '.join(fields)}, "
                f"but got {', '.join(source)}."
            )
        return _paired({field: _existing(source[field]) for field in fields}, results)
    path = _existing(source)
    stacked = any(spec.frames or spec.bands for spec in fields.values())
    if len(fields) == 1 and not stacked:
        ((field, spec),) = fields.items()
        above = path.is_dir() and (is_product(path) or not holds_images(path))
        if above and (products := products_in(path)):
            return {
                f"{name}/" * (product != path) + band_name(file): {(field,): [file]}
                for name, product in products.items()
                for file in bands_in(product)
            }, False
        if not spec.pattern or not path.is_dir() or holds_images(path):
            return _paired({field: path}, results)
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
    return _paired({field: path / name for field, name in names.items()}, results)


def _existing(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise BadFileError(f"The input {path} does not exist. Check the path.")
    return path


def _paired(paths: dict[str, Path], results: Path) -> tuple[dict[str, Files], bool]:
    if not any(path.is_dir() for path in paths.values()):
        return {next(iter(paths.values())).stem: {(f,): [p] for f, p in paths.items()}}, True
    samples: dict[str, Files] = {}
    below = (each for root in paths.values() for each in image_folders(root, results))
    for folder in dict.fromkeys(below) or [Path()]:
        listed = {field: images_in(root / folder) for field, root in paths.items()}
        found = samples_by_name(listed) if len(paths) > 1 else _each_alone(*listed.popitem())
        samples |= {"".join(f"{part}/" for part in folder.parts) + n: found[n] for n in found}
    return samples, False


def _each_alone(field: str, images: Iterable[Path]) -> dict[str, Files]:
    """Among files of one stem, those whose result would get their own name come first."""
    samples: dict[str, Files] = {}
    for path in sorted(images, key=lambda p: (natural_key(p.stem), p.suffix != ".png")):
        name = f"{path.stem}{TWIN}{path.suffix}" if path.stem in samples else path.stem
        samples[name] = {(field,): [path]}
    return samples
