"""A region of each scene, in windows that are read as samples of their own."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise, product
from numbers import Real
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.reading import open_sample
from srforge.dataset.staged import dotted
from srforge.errors import BadValueError, check_whole
from srforge.files import Box
from srforge.transform.geometry import grid_of
from srforge.transform.pictures import is_kernel

WINDOW = 1536

# Cuts fall on multiples of this many cells, so that a window can be reduced by 2, 3, 4 or 6.
_STEP, _SMALL_STEP = 12, 2
_LEAST_STEPS = 20

Windows = Mapping[Path, Box]


@dataclass(frozen=True)
class Region:
    """The dataset options `region`, `gap` and `window`."""

    shares: Sequence[float] | None = None
    gap: int = 0
    window: int | None = None

    def __post_init__(self) -> None:
        check_whole("A dataset", "gap", self.gap, 0)
        if self.window is not None:
            check_whole("A dataset", "window", self.window, 1)
        if (shares := self.shares) is None:
            if self.gap:
                raise BadValueError("A gap lies between regions. Give a region too.").at(
                    None, "params.gap"
                )
            return
        four = isinstance(shares, Sequence) and [isinstance(s, Real) for s in shares] == [True] * 4
        if not four or not all(0 <= shares[k] < shares[k + 2] <= 1 for k in (0, 1)):
            raise BadValueError(
                "region must be [left, top, right, bottom] in shares of a scene, as [0, 0, 0.8, 1] "
                f"is its left 80%, not {shares!r}."
            ).at(None, "params.region")

    def windows(
        self, name: str, files: Files, specs: Mapping[str, FieldSpec]
    ) -> dict[str, Windows]:
        """The samples that a scene gives, each with the window of every file that is cut."""
        if self.shares is None and self.window is None:
            return {name: {}}
        with ExitStack() as stack:
            images = open_sample(files, specs, stack).items()
            infos = [i.info for key, each in images for i in each if not is_kernel(dotted(key))]
        grid = grid_of({str(info.path): info.shape[1:] for info in infos}, name)
        left, top, right, bottom = self.shares or (0, 0, 1, 1)
        rows = self._spans(top, bottom, grid.height, grid.finest, name)
        columns = self._spans(left, right, grid.width, grid.finest, name)
        samples: dict[str, Windows] = {}
        for (row, (y0, y1)), (column, (x0, x1)) in product(enumerate(rows), enumerate(columns)):
            boxes = {}
            for info in infos:
                r, (down, across, *_) = grid.ratios[str(info.path)], info.window or (0, 0)
                boxes[info.path] = down + y0 * r, across + x0 * r, (y1 - y0) * r, (x1 - x0) * r
            samples[name if len(rows) == len(columns) == 1 else f"{name}_{row}_{column}"] = boxes
        return samples

    def _spans(
        self, low: float, high: float, cells: int, finest: int, name: str
    ) -> list[tuple[int, int]]:
        """Nearly equal parts of one side. Each edge inside the scene gives up half of the gap."""
        most = (self.window or WINDOW) // finest
        step = _STEP if cells >= _LEAST_STEPS * _STEP and most >= _STEP else _SMALL_STEP
        margin = self.gap / 2 / finest
        start = math.ceil(round(low * cells + margin, 6) / step) * step if low else 0
        stop = math.floor(round(high * cells - margin, 6) / step) * step if high < 1 else cells
        if stop <= start:
            raise BadValueError(
                f"Nothing is left of {name}, whose side is {cells * finest} pixels, in the region "
                f"{self.shares} with a gap of {self.gap}. Widen the region, or narrow the gap."
            ).at(None, "params.region")
        steps = math.ceil((stop - start) / step)
        count = math.ceil(steps / max(1, most // step))
        return list(pairwise([*(start + k * steps // count * step for k in range(count)), stop]))
