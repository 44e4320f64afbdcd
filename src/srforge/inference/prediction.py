"""From files to files."""

import copy
import mimetypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.sources.finding import Files
from srforge.errors import BadFileError
from srforge.files import SUFFIXES, is_image, sidecars
from srforge.files.overwrite import InputFiles, is_foreign, refuse_overwriting
from srforge.inference.predictor import Predictor
from srforge.inference.result_file import ResultFile
from srforge.inference.samples import Source, find_samples
from srforge.inference.scene import Scene
from srforge.tiling import Pictures, Window


def predict(
    predictor: Predictor,
    source: Source,
    destination: str | Path,
    progress: Callable[[float, int], object] | None = None,
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Save the predictor's result for each sample of `source`, and return the files written.

    Results keep their input's bit depth, bands, alpha, no-data and coordinates. Each file appears
    whole or not at all, and no input is ever replaced.

    Args:
        predictor: The model and how to run it.
        source: An image or a folder of images. For a model of several images, a folder with a
            subfolder for each, or `{field: file or folder}`. For frames or bands, the folder of
            one sample or a folder above such folders.
        destination: A folder, or for one sample a file. Results are named after their inputs,
            in a format that holds them exactly. Bands become a folder with a file for each.
        progress: Called with the number of samples done, in fractions, and their total.
        overwrite: Replace even files that SR-Forge did not write, or that have changed since.
            Without it, any such file stops the call before anything is written.
    """
    fields = predictor.file_fields()
    samples, single = find_samples(source, fields)
    names = _Names(Path(destination).expanduser(), samples, single)
    logits = predictor.gives_logits()
    target = predictor.specs.get(predictor.target or "", FieldSpec("mask" if logits else "image"))

    def result_file(scene: Scene, band: tuple[str, ...]) -> ResultFile:
        path = partial(names.path, scene.name, band)
        return ResultFile(path, scene, band, target, threshold=0 if logits else 0.5)

    def replaced_paths(name: str) -> list[Path]:
        """Only the model's output decides a result's suffix and bands, so one tile is run."""
        with ExitStack() as stack:
            scene = Scene(name, samples[name], fields, stack)
            window, pieces = next(_pieces(predictor, scene))
            return [
                path
                for key, piece in pieces.items()
                for path in result_file(scene, key[1:]).replaced_paths(window, piece[0])
            ]

    if not single:  # A single sample's files are all checked at its first tile.
        at_risk = (name for name in samples if names.may_clash(name, samples[name], overwrite))
        refuse_overwriting((path for name in at_risk for path in replaced_paths(name)), overwrite)
    written = []
    for index, (name, paths) in enumerate(samples.items()):
        with ExitStack() as stack:
            scene = Scene(name, paths, fields, stack)
            results: dict[tuple[str, ...], ResultFile] = {}
            grid, done = scene.grid, 0
            for window, pieces in _pieces(predictor, scene):
                for key, piece in pieces.items():
                    if key not in results:
                        results[key] = result_file(scene, key[1:])
                    results[key].add(window, piece[0], stack, overwrite)
                done += window.height * window.width
                if progress:
                    progress(index + done / (grid.height * grid.width), len(samples))
        written += [result.path for result in results.values()]
    return written


def _pieces(predictor: Predictor, scene: Scene) -> Iterator[tuple[Window, Pictures]]:
    model = predictor.model.for_files({frames[0].info.dtype for frames in scene.images.values()})
    if model is not predictor.model:
        predictor = copy.copy(predictor)
        predictor.model = model
    return predictor.pieces(scene.grid, scene.read, scene.frames)


class _Names:
    """Where results go, which is never where an input lies."""

    def __init__(self, destination: Path, samples: dict[str, Files], single: bool) -> None:
        self._destination, self._single = destination, single
        kind = mimetypes.guess_type(destination.name)[0] or ""
        an_image = (is_image(destination) or kind.startswith("image/")) and not destination.is_dir()
        self._is_file = single and an_image
        inputs = [p for sample in samples.values() for frames in sample.values() for p in frames]
        self._inputs = InputFiles(inputs)
        if an_image and destination.suffix.lower() not in SUFFIXES:
            raise BadFileError(
                f"Cannot write {destination}. Name a folder, or one of {', '.join(SUFFIXES)}."
            )
        if self._is_file:
            self._inputs.refuse(destination)
        elif destination.is_file() or an_image:
            raise BadFileError(f"The results need a folder, but {destination} names a file.")
        elif destination in InputFiles({path.parent for path in inputs}):
            raise BadFileError(
                f"{destination} holds the inputs, which the results could replace. "
                "Name another folder."
            )

    def path(self, sample: str, band: tuple[str, ...], suffix: str) -> Path:
        if band and self._is_file:
            raise BadFileError(
                f"The model gives a file for each band, so name a folder, not {self._destination}."
            )
        if band and Path(band[0]).name != band[0]:
            raise BadFileError(f"The band {band[0]!r} cannot be the name of a file.")
        folder = self._destination / sample if band and not self._single else self._destination
        path = folder if self._is_file else folder / f"{band[0] if band else sample}{suffix}"
        self._inputs.refuse(path)
        return path

    def may_clash(self, sample: str, inputs: Files, overwrite: bool) -> bool:
        """Whether something that must stay has a name that the sample's results could get."""
        suffixes = {".png", ".tif", *(p.suffix for frames in inputs.values() for p in frames)}
        own = [self._destination / f"{sample}{suffix}" for suffix in suffixes]
        paths = [*own, *(sidecar for path in own for sidecar in sidecars(path))]
        if (folder := self._destination / sample).is_dir():
            paths += [path for path in folder.iterdir() if suffixes.intersection(path.suffixes)]
        return any(
            path in self._inputs or path.is_dir() or (not overwrite and is_foreign(path))
            for path in paths
            if os.path.lexists(path)
        )
