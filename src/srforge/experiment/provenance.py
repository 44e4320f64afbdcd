"""The files behind a dataset, and a digest that shows whether they are still the same."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from srforge.dataset import Dataset, PatchedDataset
from srforge.dataset.base import View
from srforge.dataset.threads import read_ahead
from srforge.experiment.assembly import TRAINING, VALIDATION, Experiment


def sample_files(dataset: Any) -> Iterator[tuple[tuple[Path, ...], tuple[int, ...]]]:
    """The files of each sample, and which tile of them it is."""
    for index in range(len(dataset)) if isinstance(dataset, Dataset) else ():
        holder, tile = dataset, []
        while isinstance(holder, View):
            if isinstance(holder, PatchedDataset):
                tile.append(index)
            holder, index = holder._locate(index)
        if isinstance(holder, Dataset) and (files := holder.sources(index)):
            yield tuple(Path(file).absolute() for file in files), tuple(tile)


def data_digests(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """The size and a digest of both sets, which copying them to another machine does not change.

    Validation files count by their contents. Training files, which may be far more, count by their
    names and sizes.
    """
    digests = {}
    for path, stamp in (TRAINING, _size), (VALIDATION, _contents):
        dataset = experiment.dataset(path)
        named = dict.fromkeys(file for files, _ in sample_files(dataset) for file in files)
        files = [file for file in named if file.is_file()]
        digest = hashlib.sha256()
        for file, mark in zip(files, stamp(files), strict=True):
            digest.update(ascii((file.name, mark)).encode())
        digests[path[-1]] = {"samples": len(dataset), "files": f"sha256:{digest.hexdigest()[:24]}"}
    return digests


def _size(files: list[Path]) -> Iterator[object]:
    return (file.stat().st_size for file in files)


def _contents(files: list[Path]) -> Iterator[object]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return read_ahead(digest, files)
