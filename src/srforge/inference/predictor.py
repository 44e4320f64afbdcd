"""A model with the steps around it, run in tiles."""

import copy
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry, FieldSpec, as_batch, named_tensors
from srforge.dataset.staged import leaves, nested
from srforge.distributed import pick_device
from srforge.errors import BadValueError, one_of
from srforge.inference.runtimes import openvino
from srforge.inference.runtimes.choice import RUNTIMES, Runtime
from srforge.models import Model, as_model
from srforge.ops.precision import PRECISIONS
from srforge.tiling import Pictures, Reader, Tiler, Window, assembled, frame_count
from srforge.transform.geometry import Grid, crop, flip_rotate, map_pictures, spatial_sizes
from srforge.transform.pictures import is_kernel, turning

Step = Callable[[Entry], Entry]
_PLAIN = {bool, int, float, str}


class Predictor:
    """Runs a model on images of any size. Call it on a batched Entry or on a batch of images.

    >>> from srforge.models import Compact
    >>> Predictor(Compact(2), tile=16, device="cpu")(torch.rand(1, 3, 40, 30)).shape
    torch.Size([1, 3, 80, 60])

    Args:
        model: Any model or module. It is moved to `device`.
        specs: How the files of each field were read in training: a dataset's `specs()`.
        transforms: The steps before the model.
        postprocessing: The steps after it.
        inputs: The fields that the first step reads. By default, the model's inputs.
        output: The field to return. By default, the model's first output.
        target: The field of `specs` that the output stands for, which says if it is classes.
        tile: The side of a tile without its overlap, in pixels of the finest input. None chooses
            one that suits the model, and 0 runs whole images.
        self_ensemble: Average the results of all eight flips and turns.
        device: Where to run.
        precision: `fp32`, or `bf16` or `fp16` where the hardware and the model can use them.
        runtime: `auto` hands long jobs on a CPU to OpenVINO, if that is installed and faster.
            `torch` never does, and `openvino` does so at once.

    Attributes:
        threshold: The probability from which a saved map says yes, if it is known.
        logits: Whether the output is known as logits, though the model may not declare it.
        uncertainty: The output `s` and the `power` that make `exp(power · s)` its typical error.
    """

    def __init__(
        self,
        model: nn.Module,
        specs: Mapping[str, FieldSpec] | None = None,
        *,
        transforms: Sequence[Step] = (),
        postprocessing: Sequence[Step] = (),
        inputs: Sequence[str] | None = None,
        output: str | None = None,
        target: str | None = None,
        tile: int | None = None,
        self_ensemble: bool = False,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        runtime: str = "auto",
    ) -> None:
        one_of("Predictor", "precision", precision, PRECISIONS)
        one_of("Predictor", "runtime", runtime, RUNTIMES)
        if tile is not None and (not isinstance(tile, int) or tile < 0):
            raise BadValueError(f"The tile size must be a number of pixels, or 0, not {tile!r}.")
        self.device = pick_device(device)
        if runtime == "openvino":
            if self.device.type != "cpu":
                raise BadValueError("The runtime openvino runs on the CPU. Add --device cpu.")
            openvino.imported()
        self.model = as_model(model).predicting_part()
        self.model.to(self.device)
        self.specs = dict(specs or {})
        self.transforms, self.postprocessing = list(transforms), list(postprocessing)
        self.inputs = list(inputs or self.model.input_fields())
        self.output, self.target = output or self.model.output_fields()[0], target
        self.tile, self.self_ensemble = tile, self_ensemble
        self.precision, self.runtime = precision, runtime
        self.threshold: float | None = None
        self.logits = False
        self.uncertainty: tuple[str, float] | None = None
        self._learnt: _Learnt | None = None

    def __call__(self, batch: Entry | Tensor) -> Any:
        """The output, a tensor or a dict of bands, on the device that the input was on."""
        if not isinstance(batch, Entry):
            batch = Entry({self.inputs[0]: batch})
        grid, read = self._in_memory(batch, self.inputs)
        device = next(named_tensors(batch))[1].device
        pieces = self.pieces(grid, read, frame_count(batch), batch.batch_size)
        whole = assembled(pieces, grid.height, grid.width, device)
        return nested(whole.items())[self.output]

    def input_specs(self) -> dict[str, FieldSpec]:
        """What each input holds: as in training, or else as the model declares."""
        bound = {} if self.transforms else self.model.binding.fields()
        known = {field: self.model.input_spec(name) for name, field in bound.items()}
        known |= self._no_data_masks() | self.specs
        # The weights of frames come from counting them.
        return {field: known.get(field, FieldSpec()) for field in self.inputs if field != "alphas"}

    def file_fields(self) -> dict[str, FieldSpec]:
        """The inputs that have files of their own."""
        derived = self._no_data_masks().keys() - self.specs.keys()
        # Clouds show only in a mask, so they are looked up only for a model that reads it.
        return {
            field: replace(spec, clouds=spec.clouds and f"{field}_mask" in self.inputs)
            for field, spec in self.input_specs().items()
            if field not in derived
        }

    def gives_logits(self) -> bool:
        """Whether the output is known as logits, or is what the model declares so, unchanged."""
        kinds = dict(zip(self.model.output_fields(), self.model.output_kinds, strict=False))
        return self.logits or (kinds.get(self.output) == "logits" and not self.postprocessing)

    def recipe(self) -> dict[str, Any]:
        """All that decides a result, besides the input."""
        return {k: value for k, value in vars(self).items() if k not in ("runtime", "_learnt")}

    def for_files(self, dtypes: Collection[torch.dtype]) -> "Predictor":
        """The predictor for files of these types: itself, unless its model says otherwise."""
        if (model := self.model.for_files(dtypes)) is self.model:
            return self
        other = copy.copy(self)
        other.model, other._learnt = model, None
        return other

    @contextmanager
    def running(self) -> Iterator["_Learnt"]:
        """A block of calls in which neither the model nor the options change."""
        if (learnt := self._learnt) and learnt.in_use:
            yield learnt
            return
        options = self.model, self.device, self.tile, self.precision, self.runtime
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            if not learnt or learnt.options != options or learnt.is_stale():
                learnt = self._learnt = _Learnt(*options)
            learnt.in_use = True
            stack.callback(learnt.put_away)
            if not learnt.runtime.graphs:  # They hold their own weights.
                stack.enter_context(self.model.weights_fixed())
            yield learnt

    def takes_batches(self, read: Reader) -> bool:
        """Whether a sample of such inputs gives the same result in a batch as alone."""
        if not is_pointwise([*self.transforms, *self.postprocessing]):
            return False
        with self.running() as learnt:
            return learnt.tiler.probe(lambda w: self._prepared(read(w))).keeps_samples_apart

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_learnt": None}

    def _no_data_masks(self) -> dict[str, FieldSpec]:
        gaps = {f: spec for f, spec in self.specs.items() if spec.nodata and f in self.inputs}
        return {f"{field}_mask": replace(spec, kind="mask") for field, spec in gaps.items()}

    def pieces(
        self, grid: Grid, read: Reader, frames: int = 1, samples: int = 1, repeats: float = 1
    ) -> Iterator[tuple[Window, Pictures]]:
        """The output piece by piece, for inputs that `read` delivers window by window.

        Steps that look beyond single pixels need the whole image, and give a single piece.
        `repeats` is the number of such batches that are expected, this one included.
        """
        whole = Window(0, 0, grid.height, grid.width)
        sizes = frames, samples, repeats
        if is_pointwise([*self.transforms, *self.postprocessing]):
            for window, results in self._tiles(grid, lambda w: self._prepared(read(w)), *sizes):
                inputs = self._prepared(read(window)) if self.postprocessing else Entry()
                yield window, self._finished(inputs, results)
            return
        inputs = self._prepared(read(whole))
        grid, read = self._in_memory(inputs, self.model.input_fields())
        results = assembled(self._tiles(grid, read, *sizes), grid.height, grid.width, self.device)
        yield whole, self._finished(inputs, results)

    def _in_memory(self, batch: Entry, fields: Sequence[str]) -> tuple[Grid, Reader]:
        batch = as_batch(batch)
        optional = [field for field in self.model.binding.fields().values() if field in batch]
        images = [field for field in (*fields, *optional) if not is_kernel(field)]
        grid = Grid.of(spatial_sizes(batch, images), "the input")
        return grid, lambda window: crop(batch, grid, *window)

    def _tiles(
        self, grid: Grid, read: Reader, frames: int, samples: int, repeats: float
    ) -> Iterator[tuple[Window, Pictures]]:
        with self.running() as learnt:

            def compute(window: Window, count: int) -> Pictures:
                return self._results(learnt.runtime, read(window), count * repeats)

            yield from learnt.tiler.pieces(compute, grid, read, frames, samples)

    @torch.no_grad()
    def _prepared(self, batch: Entry) -> Entry:
        return through(self.transforms, batch.to(self.device))

    @torch.no_grad()
    def _finished(self, inputs: Entry, results: Pictures) -> Pictures:
        entry = through(self.postprocessing, Entry(inputs | nested(results.items())))
        return dict(leaves({self.output: entry[self.output]}))

    @torch.no_grad()
    def _results(self, runtime: Runtime, batch: Entry, count: float) -> Pictures:
        """The model's pictures for one tile."""
        if not self.self_ensemble:
            return runtime(batch, count)
        total: Pictures = {}
        for code in range(8):
            # Undoing a transposition swaps the roles of the two flips.
            back = {5: 6, 6: 5}.get(code, code)
            for key, each in runtime(_turned(batch, code), 4 * count - code % 4).items():
                total[key] = total.get(key, 0) + flip_rotate(each, back)
        return {key: picture / 8 for key, picture in total.items()}


class _Learnt:
    """What trials have shown of a model. It is kept from call to call while the weights stay."""

    def __init__(
        self, model: Model, device: torch.device, tile: int | None, precision: str, runtime: str
    ) -> None:
        self.options, self.in_use = (model, device, tile, precision, runtime), False
        self.tiler = Tiler(model, device, tile)
        self.runtime = Runtime(model, device, precision, runtime)
        self._checksum: int | None = None

    def is_stale(self) -> bool:
        return self._checksum is not None and self._checksum != _checksum(self.tiler.model)

    def put_away(self) -> None:
        self.in_use = False
        self.runtime.release_memory()
        if self.tiler.device.type != "cpu":  # Trying again is faster than fetching the weights.
            self.tiler.probes.clear()
        elif self._checksum is None and (self.tiler.probes or self.runtime.graphs):
            self._checksum = _checksum(self.tiler.model)


def _checksum(model: nn.Module) -> int:
    """Of its weights and its layers' plain options. A version would miss a change to `.data`."""
    parts = list(model.modules())
    options = [v for part in parts for v in vars(part).values() if type(v) in _PLAIN]
    total = zlib.crc32(repr((options, [id(type(part)) for part in parts])).encode())
    for tensor in (*model.parameters(), *model.buffers()):
        total = zlib.crc32(tensor.detach().flatten().contiguous().view(torch.uint8).numpy(), total)
    return total


def _turned(batch: Entry, code: int) -> Entry:
    pictures = turning(spatial_sizes(batch))
    return map_pictures(lambda _, picture: flip_rotate(picture, code), batch, pictures)


def is_pointwise(steps: Iterable[Step]) -> bool:
    """Whether each pixel's result depends on that pixel alone."""
    return all(getattr(step, "reach", None) == 0 for step in steps)


def through(steps: Iterable[Step], entry: Entry) -> Entry:
    """The entry after each step in turn."""
    for step in steps:
        entry = step(entry)
    return entry


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode for a block. Parts that were frozen in it stay so afterwards."""
    modes = [(part, part.training) for part in model.modules()]
    if not any(training for _, training in modes):
        yield
        return
    model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
