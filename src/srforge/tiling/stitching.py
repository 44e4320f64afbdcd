"""Overlapping tiles, and how their results are joined without seams."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from srforge.errors import BadValueError


class Window(NamedTuple):
    """A rectangle in cells of the grid that all the inputs share."""

    top: int
    left: int
    height: int
    width: int

    def slices(self, rows: int, columns: int) -> tuple[slice, slice]:
        """Where it lies in a picture that has this many rows and columns inside it."""
        top, left = self.top * rows // self.height, self.left * columns // self.width
        return slice(top, top + rows), slice(left, left + columns)


class Tiling(NamedTuple):
    """Lengths in cells.

    Each tile is computed with `margin` more on every side, which is then cut off. Within `fade` of
    a boundary, which is at most half a tile and no more than the margin, the tiles are blended.
    The tile and the margin are multiples of `step`, the model's stride.
    """

    tile: int
    margin: int
    fade: int = 0
    step: int = 1

    def splits(self, length: int) -> bool:
        """Whether a side of this length gets more than one tile."""
        return length > self.tile + self.margin


class _Span(NamedTuple):
    seen: range  # What the model is shown.
    kept: range  # What is kept of its result, which starts and ends with the blended cells.
    fade_in: int
    fade_out: int


Pictures = dict[tuple[str, ...], Tensor]
"""Tensors under `(field,)` or `(field, band)`."""


def stitched(
    compute: Callable[[Window, int], Pictures], height: int, width: int, tiling: Tiling
) -> Iterator[tuple[Window, Pictures]]:
    """Finished pieces that cover the grid once, row by row.

    `compute` gets a window, and how many of its size are left, this one included. Beside the
    current tile, only the strips that are still to be blended are held.
    """
    rows, columns = _spans(height, tiling), _spans(width, tiling)
    if len(rows) == len(columns) == 1:
        whole = Window(0, 0, height, width)
        yield whole, compute(whole, 1)
        return
    waiting: dict[object, Tensor] = {}
    left = Counter((len(row.seen), len(column.seen)) for row in rows for column in columns)
    for row in rows:
        for column in columns:
            seen = Window(row.seen.start, column.seen.start, len(row.seen), len(column.seen))
            pieces = {}
            for key, picture in compute(seen, left[seen.height, seen.width]).items():
                picture = _finish(picture, -1, column, waiting, key)
                pieces[key] = _finish(picture, -2, row, waiting, (key, column.kept.start))
            left[seen.height, seen.width] -= 1
            tall, wide = (len(span.kept) - span.fade_out for span in (row, column))
            yield Window(row.kept.start, column.kept.start, tall, wide), pieces


def assembled(
    pieces: Iterable[tuple[Window, Pictures]], height: int, width: int, device: torch.device
) -> Pictures:
    """The whole pictures, from pieces that cover a grid of this size."""
    whole: Pictures = {}
    for window, pictures in pieces:
        if (window.height, window.width) == (height, width):
            whole = {key: picture.to(device) for key, picture in pictures.items()}
            continue
        for key, piece in pictures.items():
            *lead, rows, columns = piece.shape
            if key not in whole:
                size = height * rows // window.height, width * columns // window.width
                whole[key] = piece.new_empty(*lead, *size, device=device)
            whole[key][..., *window.slices(rows, columns)] = piece
    return whole


def _spans(length: int, tiling: Tiling) -> list[_Span]:
    tile, margin, fade, step = tiling
    # A remainder that the margin would cover anyway joins the last tile.
    edges = [0, *range(tile, length - margin, tile), length]
    return [
        _Span(
            # With the image's own remainder, so that a flipped tile is aligned too.
            range(max(0, start - margin), min(length, stop + margin + length % step)),
            range(max(0, start - fade), min(length, stop + fade)),
            2 * fade if start else 0,
            2 * fade if stop < length else 0,
        )
        for start, stop in pairwise(edges)
    ]


def _finish(
    picture: Tensor, axis: int, span: _Span, waiting: dict[object, Tensor], key: object
) -> Tensor:
    """Along one axis: cut the margins, blend with the last tile, and leave a strip for the next."""
    ratio, rest = divmod(picture.shape[axis], len(span.seen))
    if rest or not ratio:
        raise BadValueError(
            f"The model's result is not a whole multiple of its input's size ({len(span.seen)} "
            f"became {picture.shape[axis]}), so tiles cannot be joined. Use a tile size of 0."
        )
    offset = (span.kept.start - span.seen.start) * ratio
    picture = picture.narrow(axis, offset, len(span.kept) * ratio)
    head, tail = span.fade_in * ratio, span.fade_out * ratio
    if not head + tail:
        return picture
    first, middle, last = picture.split([head, picture.shape[axis] - head - tail, tail], axis)
    if head and picture.is_floating_point():
        ramp = (torch.arange(head, device=picture.device, dtype=picture.dtype) + 0.5) / head
        first = waiting[key].lerp(first, ramp if axis == -1 else ramp[:, None])
    waiting[key] = last.clone()
    return torch.cat([first, middle], axis)
