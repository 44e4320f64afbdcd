"""The files behind a dataset, and a digest that shows whether they are still the same."""

import hashlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from srforge.config.builder import Builder
from srforge.config.source import KeyPath, dotted
from srforge.config.tree import at, is_object
from srforge.dataset import Dataset, PatchedDataset
from srforge.dataset.base import View
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.dataset.threads import read_ahead
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.parts import TRAINING, VALIDATION
from srforge.files import Box

_SAMPLES_READ = 8


def sample_files(dataset: Any) -> Iterator[tuple[tuple[Path, ...], tuple[int, ...], Box | None]]:
    """The files of each sample, which tile of them it is, and its window in the first."""
    for index in range(len(dataset)) if isinstance(dataset, Dataset) else ():
        holder, tile = dataset, []
        while isinstance(holder, View):
            if isinstance(holder, PatchedDataset):
                tile.append(index)
            holder, index = holder._locate(index)
        if isinstance(holder, Dataset) and (files := holder.sources(index)):
            window = holder.window(index) if isinstance(holder, FileDataset) else None
            yield tuple(Path(file).absolute() for file in files), tuple(tile), window


def file_datasets(builder: Builder) -> dict[KeyPath, Dataset]:
    """Each built node that is a dataset whose files are known."""
    return {
        path: built
        for path, built in builder.built.items()
        if isinstance(built, Dataset)
        and is_object(at(builder.tree, path))
        and any(sample_files(built))
    }


def data_digests(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """The size and a digest of the data that a run depends on, wherever it lies.

    Validation files count by their contents. Others, which may be far more, count by their names
    and sizes, and by the contents of a few samples.
    """
    splits = [experiment.dataset(path) for path in experiment.dataset_paths()]
    for dataset in splits:  # The list grows as the parts of views are found.
        splits += dataset.datasets if isinstance(dataset, View) else ()
    # Such as those that statistics are worked out from.
    others = {p: d for p, d in file_datasets(experiment.resolver).items() if d not in splits}
    datasets = {TRAINING: splits[0], VALIDATION: splits[1], **others}
    return {dotted(path): _digest(each, path == VALIDATION) for path, each in datasets.items()}


def _digest(dataset: Any, whole: bool) -> dict[str, Any]:
    samples = list(dict.fromkeys(files for files, *_ in sample_files(dataset)))
    chosen = samples if whole else samples[:: len(samples) // _SAMPLES_READ + 1]
    listed, read = (
        [file for file in dict.fromkeys(chain(*each)) if file.is_file()]
        for each in (samples, chosen)
    )
    marks = [(file.name, file.stat().st_size) for file in listed], list(_contents(read))
    digest = hashlib.sha256(ascii(marks).encode()).hexdigest()
    return {"samples": len(dataset), "files": f"sha256:{digest[:24]}"}


def _contents(files: list[Path]) -> Iterator[object]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return read_ahead(digest, files)
