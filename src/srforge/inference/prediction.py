"""From files to files."""

import copy
import mimetypes
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from srforge.errors import BadFileError
from srforge.files import SUFFIXES, is_image
from srforge.inference.predictor import Predictor
from srforge.inference.result_file import ResultFile
from srforge.inference.samples import Files, Source, find_samples
from srforge.inference.scene import Scene
from srforge.models import Bicubic, ChangeUNet


def predict(
    predictor: Predictor,
    source: Source,
    destination: str | Path,
    progress: Callable[[float, int], object] | None = None,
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
    """
    fields = predictor.file_fields()
    samples, single = find_samples(source, fields)
    names = _Names(Path(destination).expanduser(), samples, single)
    written = []
    for index, (name, paths) in enumerate(samples.items()):
        with ExitStack() as stack:
            scene = Scene(name, paths, fields, stack)
            results: dict[tuple[str, ...], ResultFile] = {}
            grid, done = scene.grid, 0
            for window, pieces in _suited(predictor, scene).pieces(grid, scene.read, scene.frames):
                for key, piece in pieces.items():
                    if key not in results:
                        path = partial(names.path, name, key[1:])
                        results[key] = _result_file(predictor, scene, key[1:], path, stack)
                    results[key].add(window, piece[0])
                done += window.height * window.width
                if progress:
                    progress(index + done / (grid.height * grid.width), len(samples))
        written += [result.path for result in results.values()]
    return written


def _suited(predictor: Predictor, scene: Scene) -> Predictor:
    """On 8-bit files, the bicubic baseline rounds after each axis as MATLAB does."""
    model = predictor.model
    dtypes = {frames[0].info.dtype for frames in scene.layers.values()}
    if not isinstance(model, Bicubic) or model.levels or dtypes != {torch.uint8}:
        return predictor
    predictor = copy.copy(predictor)
    predictor.model = Bicubic(model.scale, levels=255)
    predictor.model.binding = model.binding
    return predictor


def _result_file(
    predictor: Predictor, scene: Scene, band: tuple[str, ...], path: Any, stack: ExitStack
) -> ResultFile:
    target = predictor.scaling.get(predictor.target or "", {})
    logits = isinstance(predictor.model, ChangeUNet) and not predictor.postprocessing
    if logits and not target:
        target = {"kind": "mask"}
    return ResultFile(path, scene.origins(band), scene.grid, target, 0 if logits else 0.5, stack)


class _Names:
    """Where results go, which is never where an input lies."""

    def __init__(self, destination: Path, samples: dict[str, Files], single: bool) -> None:
        self._destination, self._single = destination, single
        kind = mimetypes.guess_type(destination.name)[0] or ""
        an_image = (is_image(destination) or kind.startswith("image/")) and not destination.is_dir()
        self._is_file = single and an_image
        inputs = [p for sample in samples.values() for frames in sample.values() for p in frames]
        self._inputs = {_identity(path) for path in inputs} - {None}
        if an_image and destination.suffix.lower() not in SUFFIXES:
            raise BadFileError(
                f"Cannot write {destination}. Name a folder, or one of {', '.join(SUFFIXES)}."
            )
        if self._is_file:
            self._checked(destination)
        elif destination.is_file() or an_image:
            raise BadFileError(f"The results need a folder, but {destination} names a file.")
        elif _identity(destination) in {_identity(p) or 0 for p in {i.parent for i in inputs}}:
            raise BadFileError(
                f"{destination} holds the inputs, which the results could replace. "
                "Name another folder."
            )

    def path(self, sample: str, band: tuple[str, ...], suffix: str) -> Path:
        if not band:
            own = self._destination / f"{sample}{suffix}"
            return self._checked(self._destination if self._is_file else own)
        if self._is_file:
            raise BadFileError(
                f"The model gives a file for each band, so name a folder, not {self._destination}."
            )
        if Path(band[0]).name != band[0]:
            raise BadFileError(f"The band {band[0]!r} cannot be the name of a file.")
        folder = self._destination if self._single else self._destination / sample
        return self._checked(folder / f"{band[0]}{suffix}")

    def _checked(self, path: Path) -> Path:
        if _identity(path) in self._inputs:
            raise BadFileError(f"{path} is an input, so it will not be replaced. Name another.")
        return path


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name and link of one file."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
