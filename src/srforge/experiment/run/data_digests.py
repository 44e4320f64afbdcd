"""The files behind a dataset, and a digest that shows whether they are still the same."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from stat import S_ISREG
from typing import Any

from srforge.config.builder import Builder
from srforge.config.source import KeyPath, dotted
from srforge.config.tree import at, is_object
from srforge.dataset import Dataset, PatchedDataset
from srforge.dataset.base import View
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.dataset.threads import ask_disk, read_ahead
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.parts import TRAINING, VALIDATION
from srforge.experiment.run.skipped import sha256
from srforge.files import Box
from srforge.progress import with_progress

_SAMPLES_READ = 8


def sample_files(dataset: Any) -> Iterator[tuple[tuple[str, ...], tuple[int, ...], Box | None]]:
    """The files of each sample, which tile of them it is, and its window in the first."""
    here = str(Path.cwd())  # Text, since making paths would take longer than reading headers.
    for index in range(len(dataset)) if isinstance(dataset, Dataset) else ():
        holder, tile = dataset, []
        while isinstance(holder, View):
            if isinstance(holder, PatchedDataset):
                tile.append(index)
            holder, index = holder._locate(index)
        if isinstance(holder, Dataset) and (files := holder.sources(index)):
            window = holder.window(index) if isinstance(holder, FileDataset) else None
            paths = tuple(os.path.join(here, file) for file in files)  # noqa: PTH118
            yield paths, tuple(tile), window


def file_datasets(builder: Builder) -> dict[KeyPath, Dataset]:
    """Each built node that is a dataset whose files are known."""
    return {
        path: built
        for path, built in builder.built.items()
        if isinstance(built, Dataset)
        and is_object(at(builder.tree, path))
        and any(sample_files(built))
    }


def data_digests(
    experiment: Experiment, former: Mapping[str, Any] | None = None
) -> dict[str, dict[str, Any]]:
    """The size and a digest of the data that a run depends on, wherever it lies.

    Validation files count by their contents. Others, which may be far more, count by their names
    and sizes, and by the contents of a few samples. Files in `former` count as it describes them.
    """
    splits = [experiment.dataset(path) for path in experiment.dataset_paths()]
    for dataset in splits:  # The list grows as the parts of views are found.
        splits += dataset.datasets if isinstance(dataset, View) else ()
    # Such as those that statistics are worked out from.
    others = {p: d for p, d in file_datasets(experiment.resolver).items() if d not in splits}
    datasets = {TRAINING: splits[0], VALIDATION: splits[1], **others}
    return {
        dotted(path): _digest(each, path == VALIDATION, former or {})
        for path, each in datasets.items()
    }


def _digest(dataset: Any, whole: bool, former: Mapping[str, Any]) -> dict[str, Any]:
    def name_and_size(file: str) -> tuple[str, int] | None:
        with suppress(OSError, ValueError):
            if S_ISREG((status := os.stat(file)).st_mode):  # noqa: PTH116
                size = former[file]["size"] if file in former else status.st_size
                return os.path.basename(file), size  # noqa: PTH119
        return None

    samples = list(dict.fromkeys(files for files, *_ in sample_files(dataset)))
    chosen = samples if whole else samples[:: len(samples) // _SAMPLES_READ + 1]
    listed = list(dict.fromkeys(chain(*samples)))
    read = list(filter(os.path.isfile, dict.fromkeys(chain(*chosen))))
    sizes = with_progress(ask_disk(name_and_size, listed), "Noting file sizes", len(listed))
    hashes = read_ahead(lambda f: former[f]["sha256"] if f in former else sha256(f), read)
    marks = list(filter(None, sizes)), list(with_progress(hashes, "Noting contents", len(read)))
    digest = hashlib.sha256(ascii(marks).encode()).hexdigest()
    return {"samples": len(dataset), "files": f"sha256:{digest[:24]}"}
