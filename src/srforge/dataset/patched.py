"""`PatchedDataset`: every sample cut into a fixed grid of tiles."""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from srforge.data import Entry
from srforge.dataset.base import Samples, Transforms, View, check_samples, is_fixed, stage
from srforge.dataset.batching.draws import seeded
from srforge.dataset.staged import Staged, dotted, leaves
from srforge.dataset.threads import read_ahead
from srforge.errors import BadTypeError, BadValueError, UserError, did_you_mean
from srforge.progress import with_progress
from srforge.transform.geometry import Grid, grid_of, patch_sides

Size = int | Sequence[int]


class PatchedDataset(View):
    """Tiles that do not overlap, row by row, named `<sample>_<row>_<column>`.

    `field_sizes` gives the tile of one field or more: a side, `[height, width]`, or `{band: side}`.
    One side for a dict of bands is that of its finest band. Every other spatial field is cut at
    its own resolution. Rows and columns that fill no whole tile are left out.
    """

    def __init__(
        self,
        dataset: Samples,
        field_sizes: Mapping[str, Size | Mapping[str, Size]],
        transforms: Transforms = None,
    ) -> None:
        check_samples("PatchedDataset", dataset)
        super().__init__([dataset], transforms)
        if not isinstance(field_sizes, Mapping) or not field_sizes:
            raise BadTypeError(
                f"field_sizes must map fields to tile sizes, as {{hr: 96}} does, "
                f"not {field_sizes!r}."
            ).at(None, "params.field_sizes")
        self.field_sizes = {
            dotted(k): patch_sides(v, "field_sizes") for k, v in leaves(field_sizes)
        }
        # Tiles are cut from finished samples, so the source's random transforms count too.
        self.random = self.random or not is_fixed(dataset)
        self._last: tuple[int, Staged] | None = None

    @cached_property
    def _starts(self) -> list[int]:
        """The index of each sample's first tile. Every sample is read once, for its size."""

        def count(index: int) -> int:
            grid, (height, width) = self._tile(self._whole(index), index)
            return (grid.height // height) * (grid.width // width)

        indices = range(len(self.datasets[0]))
        with seeded(0, 0):
            counted = (map if self.random else read_ahead)(count, indices)
            counts = list(with_progress(counted, "Counting tiles", len(indices)))
        return [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[Samples, int]:
        return self.datasets[0], bisect.bisect_right(self._starts, index) - 1

    def _identity(self, index: int) -> object:
        return index - self._starts[self._locate(index)[1]], super()._identity(index)

    def read_as_rgb(self, fields: Collection[str]) -> None:
        super().read_as_rgb(fields)
        self._last = None

    def problems(self) -> list[UserError]:
        return list(itertools.chain(*self._asked("problems")))

    def load(self, index: int) -> Entry:
        return self._cut(index).decoded()

    def _start(self, index: int) -> Staged:
        return self._cut(index)

    def _whole(self, index: int) -> Staged:
        if (last := self._last) is not None and last[0] == index:
            return last[1]
        staged = stage(self.datasets[0], index, self.field_sizes)
        if self.random:
            return staged.transformed()
        self._last = index, staged  # Tiles are mostly read in order.
        return staged

    def _cut(self, index: int) -> Staged:
        _, source = self._locate(index)
        staged = self._whole(source)
        grid, (height, width) = self._tile(staged, source)
        rows, columns = grid.height // height, grid.width // width
        if rows * columns != self._starts[source + 1] - self._starts[source]:
            raise BadValueError(
                f"The size of sample {source} changes from one reading to the next, so it has no "
                "fixed grid. Give the random transforms to PatchedDataset, not to its dataset."
            ).at(self)
        row, column = divmod(index - self._starts[source], columns)
        tile = staged.cropped(grid, row * height, column * width, height, width)
        tile.entry["name"] = f"{staged.entry.get('name') or source}_{row}_{column}"
        return tile

    def _tile(self, staged: Staged, index: int) -> tuple[Grid, tuple[int, int]]:
        """A sample's grid, and the size of a tile in its cells."""
        sample = staged.entry.get("name") or f"sample {index}"
        try:
            sizes = staged.sizes_to_cut()
            grid, tiles = grid_of(sizes, sample), set()
            for name, size in self.field_sizes.items():
                ratios = [r for each, r in grid.ratios.items() if f"{each}.".startswith(f"{name}.")]
                if not ratios:
                    raise BadValueError(
                        f"field_sizes names {name!r}, but the images of {sample} are "
                        f"{', '.join(sizes)}.{did_you_mean(name, sizes)}"
                    )
                tiles.add(grid.cells(size, sample, f"field_sizes.{name}", max(ratios)))
            if len(tiles) > 1:
                listed = ", ".join(f"{name} is {w}×{h}" for name, (h, w) in sizes.items())
                raise BadValueError(
                    f"The field_sizes cover different areas of {sample}, where {listed}. "
                    "Give them in those ratios, or give only one."
                )
        except UserError as error:
            raise error.at(self, "params.field_sizes") from None
        return grid, tiles.pop()
