"""What a dataset holds: shapes, types, extremes and mask coverage."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from srforge.dataset.base import Samples
from srforge.dataset.staged import dotted, leaves
from srforge.dataset.stats.samples import as_array, choose, nonzero, walk
from srforge.errors import BadValueError

logger = logging.getLogger(__name__)


@dataclass
class FieldSummary:
    """One field or band across entries. `min` and `max` are those of its finite values."""

    entries: int = 0
    kind: str = "tensor"
    shapes: dict[str, int] = dataclasses.field(default_factory=dict)
    dtypes: dict[str, int] = dataclasses.field(default_factory=dict)
    elements: int = 0
    non_finite: int = 0
    min: float | None = None
    max: float | None = None
    constant_entries: int = 0

    @property
    def non_finite_share(self) -> float:
        """The share of all elements that are NaN or infinite."""
        return self.non_finite / self.elements if self.elements else 0.0

    def problems(self) -> list[str]:
        """A phrase for each thing that deserves a look before training."""
        share = f"{100 * self.non_finite_share:.3g}%"
        checks = [
            (self.non_finite, f"{self.non_finite} non-finite values ({share})"),
            (self.constant_entries, f"{self.constant_entries} of {self.entries} entries constant"),
            (len(self.shapes) > 1, f"mixed shapes: {_commonest(self.shapes)}"),
            (len(self.dtypes) > 1, f"mixed dtypes: {_commonest(self.dtypes)}"),
        ]
        return [text for found, text in checks if found]

    def __str__(self) -> str:
        if not self.shapes:
            return f"{self.entries} entries of {self.kind}"
        span = "" if self.min is None else f"; from {self.min:g} to {self.max:g}"
        return f"{self.entries} entries; {_commonest(self.shapes)}; {_commonest(self.dtypes)}{span}"

    def _add(self, value: Any) -> None:
        self.entries += 1
        numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not (numeric or isinstance(value, Tensor)):
            self.kind = type(value).__name__
            return
        shape, dtype = str(tuple(value.shape)), str(value.dtype).removeprefix("torch.")
        self.shapes[shape] = self.shapes.get(shape, 0) + 1
        self.dtypes[dtype] = self.dtypes.get(dtype, 0) + 1
        values = as_array(value)
        self.elements += values.size
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            finite = values[np.isfinite(values)]
            self.non_finite += values.size - finite.size
            if not finite.size:
                return
            low, high = float(finite.min()), float(finite.max())
        self.constant_entries += low == high and values.size > 1
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)


def _commonest(counts: dict[str, int], shown: int = 3) -> str:
    listed = ", ".join(f"{text} in {count}" for text, count in Counter(counts).most_common(shown))
    return listed + (f" and {len(counts) - shown} more" if len(counts) > shown else "")


def field_report(
    dataset: Samples,
    fields: Sequence[str] | None = None,
    *,
    max_samples: int | None = None,
    seed: int = 0,
    log: bool = True,
) -> dict[str, FieldSummary]:
    """A summary of each field, and of each band as `field.band`.

    With `log`, each summary is logged: as a warning if it has problems, else as information.
    """
    fields = [fields] if isinstance(fields, str) else fields
    report: dict[str, FieldSummary] = {}
    for sample in walk(dataset, choose(dataset, max_samples, seed)):
        chosen = sample.entry if fields is None else {f: sample.get(f, "fields") for f in fields}
        for key, value in leaves(chosen):
            report.setdefault(dotted(key), FieldSummary())._add(value)
    if log:
        for name, summary in report.items():
            problems = summary.problems()
            level = logging.WARNING if problems else logging.INFO
            logger.log(level, "%s: %s", name, "; ".join([str(summary), *problems]))
    return report


def mask_coverage(dataset: Samples, mask_field: str) -> list[float]:
    """For each entry, the share of the mask's elements that are not zero."""
    masks = (sample.array(mask_field, "mask_field") for sample in walk(dataset))
    return [int(np.count_nonzero(nonzero(mask))) / max(mask.size, 1) for mask in masks]


def indices_with_coverage(dataset: Samples, mask_field: str, minimum: float = 0.5) -> list[int]:
    """The indices of the entries whose mask covers at least `minimum`, for `SubsetDataset`."""
    if not 0 <= minimum <= 1:
        raise BadValueError(f"minimum is a share from 0 to 1, not {minimum}.").at(
            None, "params.minimum"
        )
    return [i for i, share in enumerate(mask_coverage(dataset, mask_field)) if share >= minimum]


@dataclass(frozen=True)
class SpatialSizes:
    """`(height, width)` pairs, the extremes taken per axis, and the entries of each `"HxW"`."""

    smallest: tuple[int, int]
    largest: tuple[int, int]
    most_common: tuple[int, int]
    counts: dict[str, int]


def spatial_sizes(
    dataset: Samples, field: str, *, max_samples: int | None = None, seed: int = 0
) -> SpatialSizes:
    """The sizes of the last two axes of `field`. No patch can be larger than `smallest`."""
    sizes: Counter[tuple[int, int]] = Counter()
    for sample in walk(dataset, choose(dataset, max_samples, seed)):
        shape = sample.array(field).shape
        if len(shape) < 2:
            raise BadValueError(
                f"The field {field!r} of {sample} has shape {list(shape)}: no height and width."
            ).at(None, "params.field")
        sizes[shape[-2], shape[-1]] += 1
    if not sizes:
        raise BadValueError("The dataset is empty, so it has no sizes.").at(None, "params.dataset")
    heights, widths = zip(*sizes, strict=True)
    return SpatialSizes(
        smallest=(min(heights), min(widths)),
        largest=(max(heights), max(widths)),
        most_common=sizes.most_common(1)[0][0],
        counts={f"{height}x{width}": count for (height, width), count in sizes.most_common()},
    )
