"""The fastest way to run a model whose result agrees with PyTorch's in float32."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from srforge.data import Entry
from srforge.dataset.staged import leaves
from srforge.inference.runtimes import pytorch
from srforge.inference.runtimes.openvino import Graph, is_installed
from srforge.models import Model
from srforge.tiling import Pictures
from srforge.tiling.memory import holds_much
from srforge.tiling.probe import inputs_of
from srforge.tiling.tiles import SMALL_PIXELS
from srforge.torch_internals import is_tracer_imported
from srforge.transform.geometry import Grid, crop
from srforge.transform.pictures import picture_sizes

log = logging.getLogger(__name__)

RUNTIMES = ("auto", "torch", "openvino")

SETUP_SECONDS, SETUP_SECONDS_PER_LAYER, IMPORT_SECONDS = 0.5, 0.008, 2.0
"""What compiling a model is expected to take, until that has been measured."""
PAYBACK = 5
"""OpenVINO is tried on a job that takes this many times as long as its set-up."""
LEAST_GAIN = 0.05
"""The share of the time that it must save."""
_TRIAL_SIDE, _MOST_GRAPHS, _CHECKED_REPEATS = 64, 9, 16
# For values up to 1: the largest difference in float32, and the typical one in half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


class Runtime:
    """Runs a model that is in eval mode, for as long as its weights stay the same."""

    def __init__(self, model: Model, device: torch.device, precision: str, choice: str) -> None:
        self.precision = pytorch.usable_precision(model, device, precision)
        self.graphs: dict[object, Graph] = {}
        self._model, self._in_torch = model, partial(pytorch.run, model, device=device)
        self._always, self._half_untried = choice == "openvino", self.precision != "fp32"
        # Without weights there is little to gain, and bicubic must round exactly as MATLAB does.
        self._may_compile = (
            choice != "torch" and device.type == "cpu" and any(True for _ in model.parameters())
        )
        self._spent, self._calls = defaultdict[object, float](float), Counter[object]()
        self._rate = self._gain = self._setup = 0.0  # Seconds a pixel, a share, and seconds.
        self._last_shape: object = None

    def __call__(self, batch: Entry, count: float = 1) -> Pictures:
        """The pictures for a batch. `count` batches of its shape are expected, itself included."""
        if self._half_untried:
            self._try_half(batch)
        results = self._fastest(batch, count)
        if self.precision == "fp32" or not any(map(_is_blank, results.values())):
            return results
        exact = self._in_torch(batch)
        if not _agree(results, exact):
            self._leave_half()
        return exact

    def release_memory(self) -> None:
        """Free what the graphs hold for their next calls, if that may be much."""
        if self.graphs and holds_much():
            for graph in self.graphs.values():
                graph.release_memory()

    def _try_half(self, batch: Entry) -> None:
        try:
            exact = self._in_torch(part := self._part(batch))
        except Exception:  # Some models take only their own size.
            exact = self._in_torch(part := batch)
        self._half_untried = False
        with suppress(RuntimeError):  # An operation has no kernel for it, or mixes types.
            if _agree(self._in_torch(part, precision=self.precision), exact):
                return
        self._leave_half()

    def _leave_half(self) -> None:
        log.warning("This model fails in %s, so it is run in float32 instead.", self.precision)
        self.precision = "fp32"
        self.graphs.clear()

    def _fastest(self, batch: Entry, count: float) -> Pictures:
        shape, pixels = self._shape(batch), self._pixels(batch)
        if shape != self._last_shape:
            self._last_shape = shape
            self.release_memory()
        try:
            if self._may_compile and shape not in self.graphs:
                self._consider(batch, count)
            if graph := self.graphs.get(shape):
                results = graph(batch)
                if all(each.sum().isfinite() for each in results.values()):
                    return results
        except Exception as error:  # Tracers and runtimes fail in many ways.
            log.log(
                logging.WARNING if self._always else logging.DEBUG,
                "PyTorch runs this model, since OpenVINO cannot: %.200s",
                str(error).strip().partition("\n")[0],
            )
            self._may_compile, self.graphs = False, {}
        results, seconds = _timed(partial(self._in_torch, batch, precision=self.precision))
        self._spent[shape] += seconds
        self._calls[shape] += 1
        # A first call also builds kernels, so it says little of the next ones.
        if self._calls.total() > 1 or seconds > SETUP_SECONDS:
            self._rate = seconds / pixels
        return results

    def _consider(self, batch: Entry, count: float) -> None:
        """Compile for this shape if the time that it has taken and will take repays the set-up."""
        shape, pixels = self._shape(batch), self._pixels(batch)
        if self._always:
            self._compile(batch, checked=True)
            return
        installed = self._gain or is_installed()
        if installed and not self._rate and pixels > SMALL_PIXELS and count == 1:
            part = self._part(batch)
            self._rate = _best(partial(self._in_torch, part, precision=self.precision))
            self._rate /= self._pixels(part)
        seconds = self._spent[shape] + count * self._rate * pixels
        if not self._gain:
            setup = SETUP_SECONDS + SETUP_SECONDS_PER_LAYER * len([*self._model.modules()])
            # A large input is tried on a part of it, which takes a second set-up.
            trial = batch if 4 * self._rate * pixels < setup else self._part(batch)
            setup *= 1 if trial is batch else 2
            if seconds < PAYBACK * (setup + IMPORT_SECONDS * (not is_tracer_imported())):
                return
            if not installed:
                log.info("Long jobs on a CPU may be faster after: pip install openvino")
                self._may_compile = False
                return
            self._try(trial)
        if self._gain and shape not in self.graphs and seconds * self._gain > self._setup:
            self._compile(batch, checked=count + self._calls[shape] >= _CHECKED_REPEATS)

    def _try(self, batch: Entry) -> None:
        graph = self._compile(batch, checked=True)
        theirs = _best(partial(graph, batch))
        gain = 1 - theirs / _best(partial(self._in_torch, batch, precision=self.precision))
        log.debug("OpenVINO saves %.0f%%, after %.1f s of set-up.", 100 * gain, self._setup)
        if gain >= LEAST_GAIN:
            self._gain = gain
        else:
            self._may_compile, self.graphs = False, {}

    def _compile(self, batch: Entry, checked: bool) -> Graph:
        graph, self._setup = _timed(partial(Graph, self._model, batch, self.precision))
        if checked and not _agree(graph(batch), self._in_torch(batch), self.precision == "fp32"):
            raise ArithmeticError("its result differs.")
        if len(self.graphs) >= _MOST_GRAPHS:
            del self.graphs[oldest := next(iter(self.graphs))]
            self._spent[oldest] = 0
        self.graphs[self._shape(batch)] = graph
        return graph

    def _shape(self, batch: Entry) -> object:
        inputs = leaves(inputs_of(self._model, batch))
        return tuple((k, v.shape, v.dtype) if isinstance(v, Tensor) else k for k, v in inputs)

    def _pixels(self, batch: Entry) -> int:
        sizes = picture_sizes(inputs_of(self._model, batch), batch=True).values()
        return max(map(math.prod, sizes), default=1) * batch.batch_size

    def _part(self, batch: Entry) -> Entry:
        """The middle of the first sample, at a size that is padded as the whole is."""
        grid = Grid.of(picture_sizes(inputs_of(self._model, batch), batch=True))
        side = math.lcm(32, self._model.size_multiple)
        least = side * math.ceil(_TRIAL_SIDE / grid.finest / side)
        height, width = (min(each, least + each % side) for each in (grid.height, grid.width))
        top, left = (grid.height - height) // 2, (grid.width - width) // 2
        return Entry.collate(crop(batch, grid, top, left, height, width).unbatch()[:1])


def _timed[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def _best(function: Callable[[], object]) -> float:
    return min(_timed(function)[1] for _ in range(2))


def _is_blank(picture: Tensor) -> bool:
    """Whether a sample is flat, black or not finite, as after an overflow."""
    axes = tuple(range(1, picture.ndim))
    low, high = picture.amin(axes).float(), picture.amax(axes).float()
    return not bool(((high - low).isfinite() & (low < high) & (high > 0.5 / 255)).all())


def _agree(actual: Pictures, expected: Pictures, closely: bool = False) -> bool:
    for key, picture in expected.items():
        gap, size = (actual[key].float() - picture.float()).abs(), picture.float().abs().max()
        error = gap.max() / _TOLERANCE if closely else gap.square().mean().sqrt() / _HALF_TOLERANCE
        if actual[key].shape != picture.shape or not error <= size.clamp(min=1):
            return False
    return True
