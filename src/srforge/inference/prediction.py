"""From files to files."""

import copy
import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.options import Numbers, assuming
from srforge.errors import BadFileError, UserError, is_out_of_memory
from srforge.files.overwrite import OverwriteError, refuse_overwriting
from srforge.inference.archive import by_own_folders, is_archive, write_archive
from srforge.inference.destination import Destination
from srforge.inference.finished import Finished
from srforge.inference.predictor import Predictor
from srforge.inference.result_file import ResultFile
from srforge.inference.samples import Source, find_samples
from srforge.inference.scene import Scene
from srforge.tiling import Pictures, Window


class Results(list[Path]):
    """The result files. `kept` of them were left as an earlier call had made them."""

    kept = 0


class UnfinishedError(BadFileError):
    """Some samples have no result. `failures` has the error of each, and `results` the others'."""

    failures: Mapping[str, Exception] = {}
    results = Results()


def predict(
    predictor: Predictor,
    source: Source,
    destination: str | Path,
    progress: Callable[[float, int], object] | None = None,
    *,
    format: str | None = None,
    quality: int | None = None,
    cog: bool = False,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    overwrite: bool = False,
) -> Results:
    """Save the predictor's result for each sample of `source`, and return the result files.

    Results keep their input's bit depth, bands, alpha, no-data, coordinates and metadata. Each file
    appears whole or not at all, and no input is ever replaced. A sample that fails does not stop
    the others: `UnfinishedError` lists them all at the end. One that is already done is skipped.

    Args:
        predictor: The model and how to run it.
        source: An image or a tree of folders of images. For a model of several images, a folder
            with a subfolder for each, or `{field: file or folder}`. For frames or bands, the
            folder of one sample or a folder above such folders.
        destination: A folder, or for one sample a file. Results are named after their inputs.
            Bands become a folder with a file for each. A `.zip` file gets all results, or none.
        progress: Called with the number of samples done, in fractions, and their total.
        format: A suffix such as `jpg`. By default, a format that holds the result exactly.
        quality: From 1 to 100, for `jpg` (95) and `webp` (without loss).
        cog: Write Cloud Optimized GeoTIFFs.
        value_scale, value_offset, nodata: What the numbers mean in images that do not say so,
            where that is not what they meant in training.
        overwrite: Do every sample again, and replace even files that SR-Forge did not write, or
            that have changed since. Without it, such a file stops the call before anything is
            written.
    """
    path = Path(destination).expanduser()
    fields = {
        field: assuming(spec, value_scale, value_offset, nodata) if spec.kind == "image" else spec
        for field, spec in predictor.file_fields().items()
    }
    samples, single = find_samples(source, fields, path)
    samples = by_own_folders(samples) if is_archive(path) else samples

    def save_in(place: Path) -> Results:
        where = Destination(place, samples, single, format, quality, cog)
        return _save(_Job(predictor, fields, where, overwrite), samples, single, progress)

    if not is_archive(path):
        return save_in(path)
    write_archive(path, save_in, overwrite)
    return Results([path])


def _save(
    job: "_Job",
    samples: Mapping[str, Files],
    single: bool,
    progress: Callable[[float, int], object] | None,
) -> Results:
    overwrite = job.overwrite
    if not single:  # A single sample's files are all checked at its first tile.
        at_risk = (name for name in samples if job.destination.may_clash(name, overwrite))
        clashes = (path for name in at_risk for path in job.replaced_paths(name, samples[name]))
        refuse_overwriting(clashes, overwrite)
    failures: dict[str, Exception] = {}
    report = progress or (lambda done, total: None)
    for index, (name, paths) in enumerate(samples.items()):
        try:
            for share in job.run(name, paths):
                report(index + share, len(samples))
        except Exception as error:
            if len(samples) == 1 or not _spares_the_others(error):
                raise
            failures[name] = error.with_traceback(None)  # Its frames would hold the image.
            report(index + 1, len(samples))
    if failures:
        raise _unfinished(failures, samples, job.results)
    return job.results


class _Job:
    def __init__(
        self,
        predictor: Predictor,
        fields: Mapping[str, FieldSpec],
        destination: Destination,
        overwrite: bool,
    ) -> None:
        self.predictor, self.destination, self.overwrite = predictor, destination, overwrite
        self.fields, self.results = fields, Results()
        bands = any(spec.bands for spec in fields.values())
        recipe = predictor.recipe(), destination.recipe(bands), fields
        self.finished = Finished(destination.folder, recipe)

    def run(self, name: str, paths: Files) -> Iterator[float]:
        """Save one sample's results, and yield the share that is done."""
        with ExitStack() as stack:
            scene = Scene(name, paths, self.fields, stack)
            key = self.finished.key(name, paths, self.fields)
            if kept := self._kept(key):
                for path in kept:
                    self.destination.claim(path, name)
                self.results += kept
                self.results.kept += len(kept)
                yield 1
                return
            files: dict[tuple[str, ...], ResultFile] = {}
            done = 0
            for window, pieces in self._pieces(scene):
                for field, piece in pieces.items():
                    if field not in files:
                        files[field] = self._result_file(scene, field[1:])
                    files[field].add(window, piece[0], stack, self.overwrite)
                done += window.height * window.width
                yield done / (scene.grid.height * scene.grid.width)
        written = [file.path for file in files.values()]
        self.finished.add(key, written)
        self.results += written

    def replaced_paths(self, name: str, paths: Files) -> list[Path]:
        """Only the model's output decides a result's suffix and bands, so one tile is run."""
        with ExitStack() as stack:
            try:
                scene = Scene(name, paths, self.fields, stack)
                if self._kept(self.finished.key(name, paths, self.fields)):
                    return []
                window, pieces = next(self._pieces(scene))
            except UserError:
                return []  # `run` meets this again, and writes nothing.
            return [
                path
                for key, piece in pieces.items()
                for path in self._result_file(scene, key[1:]).replaced_paths(window, piece[0])
            ]

    def _kept(self, key: str) -> list[Path]:
        return [] if self.overwrite else self.finished.results(key)

    def _result_file(self, scene: Scene, band: tuple[str, ...]) -> ResultFile:
        logits = self.predictor.gives_logits()
        unknown = FieldSpec("mask" if logits else "image")
        target = self.predictor.specs.get(self.predictor.target or "", unknown)
        return ResultFile(self.destination, scene, band, target, threshold=0 if logits else 0.5)

    def _pieces(self, scene: Scene) -> Iterator[tuple[Window, Pictures]]:
        predictor = self.predictor
        model = predictor.model.for_files(scene.types())
        if model is not predictor.model:
            predictor = copy.copy(predictor)
            predictor.model = model
        return predictor.pieces(scene.grid, scene.read, scene.frames)


def _spares_the_others(error: Exception) -> bool:
    """Whether it may be one sample's own trouble, unlike a full disk or a fault in the code."""
    cause = error.__cause__ or error
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return False
    if isinstance(error, OverwriteError):
        return False
    return isinstance(error, UserError | OSError) or is_out_of_memory(error)


def _unfinished(
    failures: Mapping[str, Exception], samples: Mapping[str, Files], results: Results
) -> UnfinishedError:
    lines = [f"{len(failures)} of {len(samples)} have no result:"]
    for name, failure in failures.items():
        path = next(iter(samples[name].values()))[0]
        problem = "Out of memory. Lower --tile." if is_out_of_memory(failure) else str(failure)
        lines.append(f"  {problem}" if str(path) in problem else f"  {path}: {problem}")
    if results:
        lines.append("The others are done, and the same command again does only what is missing.")
    error = UnfinishedError("\n".join(lines))
    error.failures, error.results = failures, results
    return error
