"""What a model needs for tiles, found by trying it on small pictures of noise."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from srforge.data import Entry, map_tensors
from srforge.dataset.staged import leaves
from srforge.models import Model
from srforge.tiling.memory import Watcher
from srforge.tiling.stitching import Pictures
from srforge.transform.geometry import map_pictures
from srforge.transform.pictures import picture_sizes

log = logging.getLogger(__name__)

# Differences between results, as shares of their largest value.
_NOTICEABLE, _ROUNDING = 1e-6, 2e-5
_BAND = 16
_STRIDES = (1, 2, 4, 8, 16, 32, 3, 12, 7, 5)


class Reach(NamedTuple):
    """Lengths in pixels of the finest input.

    No result depends on what lies more than `pixels` away, and with these weights nothing beyond
    `noticeable` shows. Tiles must start at multiples of `step`.
    """

    pixels: int
    noticeable: int
    step: int


class Probe:
    """Tries a model that is in eval mode. `cell` is a batch, cut to a single cell of its grid."""

    def __init__(self, model: Model, cell: Entry) -> None:
        self._model, self._cell = model, map_tensors(lambda t: t[:1] if t.ndim else t, cell)
        if isinstance(alphas := self._cell.get("alphas"), Tensor):
            # Later inputs may have less padding, and more frames are fused in more layers.
            self._cell = Entry(self._cell | {"alphas": torch.ones_like(alphas)})
        sizes = picture_sizes(inputs_of(model, cell), batch=True)
        self._ratios = {name: height for name, (height, _) in sizes.items()}
        self._finest = max(self._ratios.values(), default=1)
        self._unit = math.lcm(model.size_multiple, self._finest)
        self._reach: Reach | None = None
        self._tried = -1

    @cached_property
    def bytes_per_pixel(self) -> float:
        """The memory of a call, for each pixel of the finest input. 0 if it cannot be tried."""
        side = self._rounded(64)
        with suppress(Exception), _aside(self._model), Watcher() as watcher:
            self._run(self._noise(side, side))
            return watcher.peak / side**2
        return 0

    @cached_property
    def keeps_samples_apart(self) -> bool:
        """Whether a sample's result is the same in any batch."""
        with suppress(Exception), _aside(self._model):
            one = self._noise(*[self._rounded(32)] * 2)
            other = self._mapped(lambda t: 3 * t + 1 if t.is_floating_point() else t, one)
            both = self._run(Entry.collate(one.unbatch() + other.unbatch()))
            alone = enumerate(map(self._run, (one, other)))
            return all(_agree(both[key][i : i + 1], each[key]) for i, each in alone for key in each)
        return False

    def reach(self, limit: int) -> Reach | None:
        """None if tiles could change the result, or if it looks further than about `limit`."""
        if self._reach is None and limit > self._tried and limit >= (self._model.reach or 0):
            self._tried = limit
            # Some networks take only multiples of their stride.
            for thickness, rest in (8, 1), (64, 0):
                try:
                    with _aside(self._model):
                        self._reach = self._measured(limit, self._rounded(thickness), rest)
                    return self._reach
                except Exception as error:  # A model can refuse a picture in any way.
                    log.debug("The model fails on a strip of %d pixels: %s", thickness, error)
            if (declared := self._model.reach) is not None:
                self._reach = Reach(declared, declared, self._unit)
        return self._reach

    def _measured(self, limit: int, thickness: int, rest: int) -> Reach | None:
        """On a wide strip and on a tall one, each made longer until the reach fits in it."""
        room, found = max(48, 2 * self._unit, (self._model.reach or 0) + _BAND), []
        for axis in -1, -2:
            while True:
                length = self._rounded(64 * math.ceil((2 * room + _BAND) / 64))
                length += rest * self._finest
                strip = self._noise(*((thickness, length) if axis == -1 else (length, thickness)))
                with Watcher(strip) as watcher:
                    whole = self._run(strip)
                if any(each.shape[axis] % (length // self._finest) for each in whole.values()):
                    return None  # Its tiles could not be joined.
                # How far such a model looks depends on the image.
                if watcher.looks_up and self._model.reach is None:
                    return None
                if spread := self._spread(strip, whole, axis, length, watcher.gaps[axis]):
                    break
                if room >= limit:
                    return None
                room = min(3 * room, limit + _BAND)
            if not (step := self._step(strip, whole, axis, length, spread[0])):
                return None
            found.append((*spread, step))
        pixels, noticeable, steps = zip(*found, strict=True)
        step = math.lcm(*steps)
        # With a stride, some pixels look further than those that were tried.
        farthest = max(max(pixels) + step - self._finest, self._model.reach or 0)
        return Reach(farthest, max(noticeable), step)

    def _spread(
        self, strip: Entry, whole: Pictures, axis: int, length: int, gap: float
    ) -> tuple[int, int] | None:
        """How far a band across the middle acts, and how far that shows. None is to the ends."""
        start, width = self._rounded(length // 2 - _BAND // 2), self._rounded(_BAND)

        def distance(shift: float) -> int | None:
            def shifted(picture: Tensor) -> Tensor:
                picture = picture.clone()
                band = _part(picture, axis, start, start + width, length)
                if band.is_floating_point():
                    band.add_(shift)
                elif not math.isnan(shift):  # A mask that changed could hide the NaN.
                    band.copy_(band == 0)
                return picture

            first, last = start, start + width
            for key, result in self._run(self._mapped(shifted, strip)).items():
                lines = _differ(result, whole[key], _NOTICEABLE).movedim(axis, 0).flatten(1).any(1)
                if len(at := lines.nonzero()):
                    first = min(first, int(at[0]) * length // len(lines))
                    last = max(last, math.ceil((int(at[-1]) + 1) * length / len(lines)))
            # A dilated kernel passes over pixels, so an untouched end must be of some width.
            if min(first, length - last) < _BAND // 2 + gap * length:
                return None
            return max(start - first, last - start - width)

        if (noticeable := distance(1)) is None:
            return None
        # NaN passes through every weight, however small, even one of 0.
        pixels = distance(math.nan) if self._model.reach is None else self._model.reach
        return None if pixels is None else (max(pixels, noticeable), noticeable)

    def _step(self, strip: Entry, whole: Pictures, axis: int, length: int, reach: int) -> int:
        """The least that can be cut off either end with no effect beyond the reach, or 0."""

        def agrees(start: int, stop: int) -> bool:
            cut = self._mapped(lambda t: _part(t, axis, start, stop, length), strip)
            size, margin = stop - start, self._finest * math.ceil(reach / self._finest) + step
            inner = (margin, size) if start else (0, size - margin)
            return all(
                _agree(
                    _part(result, axis, *inner, size),
                    _part(whole[key], axis, inner[0] + start, inner[1] + start, length),
                )
                for key, result in self._run(cut).items()
            )

        for step in (self._unit * stride for stride in _STRIDES):
            with suppress(Exception):  # It may refuse a size that its stride does not divide.
                if 2 * step + reach < length and agrees(step, length) and agrees(0, length - step):
                    return step
        return 0

    def _rounded(self, pixels: int) -> int:
        return math.ceil(pixels / self._unit) * self._unit

    def _mapped(self, function: Callable[[Tensor], Tensor], entry: Entry) -> Entry:
        return map_pictures(lambda _, picture: function(picture), entry, self._ratios)

    def _noise(self, height: int, width: int) -> Entry:
        """Noise on a slope, in which every pixel of a mask is valid."""
        generator = torch.Generator().manual_seed(0)

        def picture(cell: Tensor) -> Tensor:
            rows, columns = (side * cell.shape[-1] // self._finest for side in (height, width))
            noise = torch.rand(*cell.shape[:-2], rows, columns, generator=generator)
            slope = torch.linspace(0, 0.2, columns) + torch.linspace(0, 0.2, rows)[:, None]
            if cell.is_floating_point():
                return (0.6 * noise + slope).to(cell)
            return (noise >= (0 if cell.dtype == torch.bool else 0.5)).to(cell)

        return self._mapped(picture, self._cell | {"name": [""]})

    def _run(self, entry: Entry) -> Pictures:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return pictures_from(self._model, entry)


def inputs_of(model: Model, batch: Entry) -> Entry:
    """The fields of a batch that the model reads."""
    return Entry({f: batch[f] for f in model.binding.fields().values() if f in batch})


def pictures_from(model: Model, batch: Entry, channels_last: bool = True) -> Pictures:
    """Those of the model's results for a batch that are pictures."""

    # A model that works in place would change the next tile's margin.
    def copied(tensor: Tensor) -> Tensor:
        last = tensor.ndim == 4 and model.any_layout and channels_last
        return tensor.clone(memory_format=torch.channels_last if last else torch.contiguous_format)

    entry = model(map_tensors(copied, batch))
    results = leaves({field: entry[field] for field in model.output_fields()})
    return {key: value for key, value in results if getattr(value, "ndim", 0) >= 3}


@contextmanager
def _aside(model: Model) -> Iterator[None]:
    """Trials draw none of a run's random numbers, and leave no NaN in a model's statistics."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), model.weights_fixed():
        try:
            yield
        finally:
            for name, buffer in model.named_buffers():
                values = before.get(name, buffer)
                if values.shape == buffer.shape and not torch.equal(values, buffer):
                    buffer.copy_(values)


def _part(picture: Tensor, axis: int, start: int, stop: int, length: int) -> Tensor:
    first, last = (at * picture.shape[axis] // length for at in (start, stop))
    return picture.narrow(axis, first, last - first)


def _differ(actual: Tensor, expected: Tensor, share: float) -> Tensor:
    expected = expected.float()
    return ~((actual.float() - expected).abs() <= share * expected.abs().max())


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and not _differ(actual, expected, _ROUNDING).any()
