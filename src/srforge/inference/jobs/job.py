"""The order of a job's steps: open, read ahead, compute in batches, and write behind."""

import errno
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, cycle, pairwise
from pathlib import Path

import torch

from srforge.data import Entry, FieldSpec
from srforge.dataset.sources.finding import Files
from srforge.errors import UserError, is_out_of_memory
from srforge.files.overwrite import OverwriteError
from srforge.inference.destination import Destination
from srforge.inference.finished import Finished
from srforge.inference.jobs.sample import Sample, Transfers
from srforge.inference.outputs import Stored
from srforge.inference.predictor import Predictor
from srforge.inference.result_file import ResultFile
from srforge.inference.scene import Scene
from srforge.tiling import Pictures, Window

BATCH_PIXELS, GPU_BATCH_PIXELS = 256 * 256, 1024 * 1024
"""Samples of one size are joined up to so many pixels, counting every frame."""
UNWRITTEN_BYTES = 1 << 30
"""How far the model may run ahead of the writing."""
_MOST_THREADS = 16
_OPEN_FILES = 32  # In each of the stages.

Outcome = list[Path] | Exception


class Job:
    """Saves results.

    Attributes:
        outcomes: The result files of each sample that is done, or its error.
        kept: The samples whose files were left as an earlier call had made them.
    """

    def __init__(
        self,
        predictor: Predictor,
        fields: Mapping[str, FieldSpec],
        stored: Stored,
        destination: Destination,
        overwrite: bool,
    ) -> None:
        self.predictor, self.destination, self.overwrite = predictor, destination, overwrite
        bands = any(spec.bands for spec in fields.values())
        recipe = predictor.recipe(), destination.recipe(bands), fields, stored
        self._stored = stored
        self._fields, self._finished = fields, Finished(destination.folder, recipe)
        self.outcomes: dict[str, Outcome] = {}
        self.kept: set[str] = set()
        self._unsaved: dict[str, Sample] = {}
        self._saving: deque[tuple[Sample, Future[list[Path]]]] = deque()
        self._transfers, self._stack = Transfers(predictor.device), ExitStack()
        self._predictors: dict[object, Predictor] = {}
        self._batched: dict[object, bool] = {}
        self._kinds, self._total = Counter[object](), 0

    def run(self, rounds: Sequence[Mapping[str, Files]]) -> Generator[float, None, None]:
        """Save each round of samples before the next, and yield how many are computed so far."""
        self._total = sum(map(len, rounds))
        # Threads that set filters of warnings do not take them back in order.
        with warnings.catch_warnings(), self._stack as stack:
            stack.enter_context(
                stack.enter_context(self.predictor.running()).tiler.keeping_memory()
            )
            count = min(max(2, torch.get_num_threads()), _MOST_THREADS)
            thread = partial(ThreadPoolExecutor, 1, initializer=self._transfers.start_thread)
            threads = cycle([stack.enter_context(thread()) for _ in range(count)])
            try:
                for samples in rounds:
                    opened = (self._opened(*each, next(threads)) for each in samples.items())
                    # A batch is being read by the time that the one before it is computed.
                    for batch, _ in pairwise(chain(self._batches(filter(None, opened)), [[]])):
                        for share in self._computed(batch):
                            yield len(self.outcomes) + len(self._saving) + share
                        self._collect(keep_going=True)
                    self._collect(keep_going=False)
            finally:
                for sample in self._unsaved.values():
                    sample.close(CancelledError())
        yield self._total

    def replaced_paths(self, name: str, paths: Files) -> list[Path]:
        """Only the model's output decides a result's suffix and bands, so one tile is run."""
        with ExitStack() as stack:
            try:
                scene = Scene(name, paths, self._fields, stack)
                if self._earlier(self._finished.key(name, paths, self._fields)):
                    return []
                predictor = self.predictor.for_files(scene.types())
                window, pieces = next(predictor.pieces(scene.grid, scene.read, scene.frames))
            except UserError:
                return []  # `run` meets this again, and writes nothing.
            return [
                path
                for key, piece in pieces.items()
                for path in self._result_file(scene, key[1:]).replaced_paths(window, piece[0])
            ]

    def _opened(self, name: str, paths: Files, thread: Executor) -> Sample | None:
        """None if there is nothing to compute."""
        try:
            with ExitStack() as stack:
                scene = Scene(name, paths, self._fields, stack)
                key = self._finished.key(name, paths, self._fields)
                if not (kept := self._earlier(key)):
                    steps = partial(self._result_file, scene), partial(self._finished.add, key)
                    sample = Sample(scene, stack.pop_all(), thread, self._transfers, *steps)
                    self._unsaved[name] = sample
                    self._kinds[sample.kind] += 1
                    return sample
            for path in kept:
                self.destination.claim(path, name)
            self.outcomes[name] = kept
            self.kept.add(name)
        except Exception as error:
            self._failed(name, error)
        return None

    def _batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """Small samples of one size together, even if others lie between, unless tiles are set."""
        most = BATCH_PIXELS if self.predictor.device.type == "cpu" else GPU_BATCH_PIXELS
        waiting: dict[object, list[Sample]] = {}
        for sample in samples:
            sample.read_ahead(in_tiles=bool(self.predictor.tile))
            kind = sample.kind, frozenset(sample.scene.types())
            waiting.setdefault(kind, []).append(sample)
            if self.predictor.tile is not None or (len(waiting[kind]) + 1) * sample.pixels > most:
                yield waiting.pop(kind)
            while sum(s.file_count for each in waiting.values() for s in each) >= _OPEN_FILES:
                yield waiting.pop(next(iter(waiting)))
        yield from waiting.values()

    def _computed(self, batch: list[Sample]) -> Iterator[float]:
        """Hand each sample its results, and yield the share that is done of a large one."""
        pieces = None
        if len(batch) > 1:
            with suppress(Exception):  # Each is then tried alone, and fails alone.
                if self._takes_batches(batch[0]):
                    pieces = list(self._pieces(batch))
        for index, sample in enumerate(batch):
            grid, done, failure = sample.scene.grid, 0, None
            own = self._pieces([sample]) if pieces is None else (each for each in pieces)
            try:
                with closing(own):
                    for window, pictures in own:
                        at = 0 if pieces is None else index
                        sample.add(window, {key: each[at] for key, each in pictures.items()})
                        done += window.height * window.width
                        yield done / (grid.height * grid.width)
            except Exception as error:
                failure = error
            self._saving.append((sample, sample.close(failure)))
            del self._unsaved[sample.scene.name]
            if failure:
                self._collect(keep_going=False)

    def _pieces(self, batch: list[Sample]) -> Generator[tuple[Window, Pictures], None, None]:
        def read(window: Window) -> Entry:
            first, *others = (sample.read(window) for sample in batch)
            return Entry.collate([e.unbatch()[0] for e in (first, *others)]) if others else first

        # Samples that are still to be opened are taken to be like those that have been.
        alike = (self._kinds[batch[0].kind] - 1) / self._kinds.total()
        left = self._total - len(self.outcomes) - len(self._saving) - len(batch)
        scene, repeats = batch[0].scene, 1 + alike * left / len(batch)
        predictor = self._predictor_for(scene)
        yield from predictor.pieces(scene.grid, read, scene.frames, len(batch), repeats)

    def _takes_batches(self, sample: Sample) -> bool:
        predictor = self._predictor_for(sample.scene)
        kind = predictor, tuple(part[:2] for part in sample.kind)
        if kind not in self._batched:
            self._batched[kind] = predictor.takes_batches(sample.read)
        return self._batched[kind]

    def _predictor_for(self, scene: Scene) -> Predictor:
        if (types := frozenset(scene.types())) not in self._predictors:
            self._predictors[types] = self.predictor.for_files(types)
            self._stack.enter_context(self._predictors[types].running())
        return self._predictors[types]

    def _collect(self, keep_going: bool) -> None:
        """Note what has been saved. Wait for the rest, or for as much as holds up the model."""
        while self._saving:
            sample, saved = self._saving[0]
            heavy = sum(each.result_bytes for each, _ in self._saving) > UNWRITTEN_BYTES
            many = sum(each.file_count for each, _ in self._saving) > _OPEN_FILES
            if keep_going and not saved.done() and (len(self._saving) == 1 or not (heavy or many)):
                return
            self._saving.popleft()
            try:
                self.outcomes[sample.scene.name] = saved.result()
            except Exception as error:
                self._failed(sample.scene.name, error)

    def _failed(self, name: str, error: Exception) -> None:
        if self.destination.sample_count == 1 or not _spares_the_others(error):
            raise error
        self.outcomes[name] = error.with_traceback(None)  # Its frames would hold the image.

    def _earlier(self, key: str) -> list[Path]:
        return [] if self.overwrite else self._finished.results(key)

    def _result_file(self, scene: Scene, band: tuple[str, ...]) -> ResultFile:
        return ResultFile(self.destination, scene, band, self._stored, self.overwrite)


def _spares_the_others(error: Exception) -> bool:
    """Whether it may be one sample's own trouble, unlike a full disk or a fault in the code."""
    cause = error.__cause__ or error
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return False
    if isinstance(error, OverwriteError):
        return False
    return isinstance(error, UserError | OSError) or is_out_of_memory(error)
