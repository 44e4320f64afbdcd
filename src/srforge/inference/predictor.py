"""A model with the steps around it, run in tiles."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry, FieldSpec, as_batch, map_tensors, named_tensors
from srforge.dataset.staged import leaves, nested
from srforge.distributed import pick_device
from srforge.errors import BadValueError
from srforge.models import as_model
from srforge.tiling import (
    Pictures,
    Tiling,
    Window,
    assembled,
    choose_tiling,
    frame_count,
    stitched,
)
from srforge.transform.geometry import Grid, crop, flip_rotate, map_pictures, spatial_sizes
from srforge.transform.pictures import is_kernel, turning

log = logging.getLogger(__name__)

Step = Callable[[Entry], Entry]
Reader = Callable[[Window], Entry]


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
    ) -> None:
        if tile is not None and (not isinstance(tile, int) or tile < 0):
            raise BadValueError(f"The tile size must be a number of pixels, or 0, not {tile!r}.")
        self.device = pick_device(device)
        self.model = as_model(model).predicting_part()
        self.model.to(self.device)
        self.specs = dict(specs or {})
        self.transforms, self.postprocessing = list(transforms), list(postprocessing)
        self.inputs = list(inputs or self.model.input_fields())
        self.output, self.target = output or self.model.output_fields()[0], target
        self.tile, self.self_ensemble = tile, self_ensemble
        self._warned = False

    def __call__(self, batch: Entry | Tensor) -> Any:
        """The output, a tensor or a dict of bands, on the device that the input was on."""
        if not isinstance(batch, Entry):
            batch = Entry({self.inputs[0]: batch})
        grid, read = self._in_memory(batch, self.inputs)
        device = next(named_tensors(batch))[1].device
        whole = assembled(
            self.pieces(grid, read, frame_count(batch)), grid.height, grid.width, device
        )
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
        """Whether the output is a result that the model declares as logits, unchanged."""
        kinds = dict(zip(self.model.output_fields(), self.model.output_kinds, strict=False))
        return kinds.get(self.output) == "logits" and not self.postprocessing

    def recipe(self) -> dict[str, Any]:
        """All that decides a result, besides the input."""
        return {name: value for name, value in vars(self).items() if name != "_warned"}

    def _no_data_masks(self) -> dict[str, FieldSpec]:
        gaps = {f: spec for f, spec in self.specs.items() if spec.nodata and f in self.inputs}
        return {f"{field}_mask": replace(spec, kind="mask") for field, spec in gaps.items()}

    def pieces(
        self, grid: Grid, read: Reader, frames: int = 1
    ) -> Iterator[tuple[Window, Pictures]]:
        """The output piece by piece, for inputs that `read` delivers window by window.

        Steps that look beyond single pixels need the whole image, and give a single piece.
        """
        whole = Window(0, 0, grid.height, grid.width)
        if is_pointwise(self.transforms) and is_pointwise(self.postprocessing):
            for window, results in self._tiles(grid, lambda w: self._prepared(read(w)), frames):
                inputs = self._prepared(read(window)) if self.postprocessing else Entry()
                yield window, self._finished(inputs, results)
            return
        inputs = self._prepared(read(whole))
        grid, read = self._in_memory(inputs, self.model.input_fields())
        results = assembled(self._tiles(grid, read, frames), grid.height, grid.width, self.device)
        yield whole, self._finished(inputs, results)

    def tiling(self, grid: Grid, frames: int = 1) -> Tiling:
        """The tiles for inputs on this grid."""
        return choose_tiling(self.model, grid, frames, self.device, self.tile)

    def _in_memory(self, batch: Entry, fields: Sequence[str]) -> tuple[Grid, Reader]:
        batch = as_batch(batch)
        optional = [field for field in self.model.binding.fields().values() if field in batch]
        images = [field for field in (*fields, *optional) if not is_kernel(field)]
        grid = Grid.of(spatial_sizes(batch, images), "the input")
        return grid, lambda window: crop(batch, grid, *window)

    def _tiles(self, grid: Grid, read: Reader, frames: int) -> Iterator[tuple[Window, Pictures]]:
        tiling = self.tiling(grid, frames)
        blended = tiling.fade and tiling.splits(max(grid.height, grid.width))
        if blended and self.tile is None and not self._warned:
            self._warned = True
            log.warning(
                "Large images are run in tiles to save memory. This model may look further than "
                "they overlap, so the result can differ from that of the whole image. For that "
                "result, use --tile 0 (tile=0 in Python)."
            )
        with self.model.weights_fixed():
            yield from stitched(lambda w: self._results(read(w)), grid.height, grid.width, tiling)

    @torch.no_grad()
    def _prepared(self, batch: Entry) -> Entry:
        return through(self.transforms, batch.to(self.device))

    @torch.no_grad()
    def _finished(self, inputs: Entry, results: Pictures) -> Pictures:
        entry = through(self.postprocessing, Entry(inputs | nested(results.items())))
        return dict(leaves({self.output: entry[self.output]}))

    @torch.no_grad()
    def _results(self, batch: Entry) -> Pictures:
        """The model's pictures for one tile."""
        with evaluating(self.model):
            total = self._turned(batch, 0)
            if not self.self_ensemble:
                return total
            for code in range(1, 8):
                total = {key: total[key] + each for key, each in self._turned(batch, code).items()}
        return {key: picture / 8 for key, picture in total.items()}

    def _turned(self, batch: Entry, code: int) -> Pictures:
        pictures = turning(spatial_sizes(batch))
        turned = map_pictures(lambda _, picture: flip_rotate(picture, code), batch, pictures)
        entry = self.model(map_tensors(self._laid_out, turned))
        results = leaves({field: entry[field] for field in self.model.output_fields()})
        # Undoing a transposition swaps the roles of the two flips.
        back = {5: 6, 6: 5}.get(code, code)
        return {k: flip_rotate(v, back) for k, v in results if getattr(v, "ndim", 0) >= 3}

    def _laid_out(self, tensor: Tensor) -> Tensor:
        last = tensor.ndim == 4 and self.model.any_layout
        # A copy, since a model that works in place would change the overlap of the next tile.
        return tensor.clone(memory_format=torch.channels_last if last else torch.contiguous_format)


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
    model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
