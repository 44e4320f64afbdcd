"""Per-channel means, deviations and percentiles."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from srforge.dataset.base import Samples
from srforge.dataset.stats.passes import add_moments
from srforge.dataset.stats.samples import choose, flat, walk
from srforge.errors import BadValueError


@dataclass(frozen=True)
class ChannelStats:
    """For each channel: the mean, the population deviation and the number of values."""

    mean: list[float]
    std: list[float]
    count: list[int]


@dataclass(frozen=True)
class ValueRange:
    """For each channel, the values at the lower and the upper of two percentiles."""

    low: list[float]
    high: list[float]
    percentiles: tuple[float, float]

    def bounds(self) -> tuple[float, float]:
        """The interval that spans the ranges of all channels."""
        return min(self.low), max(self.high)

    def data_range(self) -> float:
        """The width of `bounds()`, for the `data_range` of a metric."""
        low, high = self.bounds()
        return high - low


def channel_mean_std(
    dataset: Samples,
    field: str,
    *,
    channel_dim: int = 0,
    mask_field: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
) -> ChannelStats:
    """Each channel's mean and deviation over all its finite, unmasked values, in float64.

    >>> channel_mean_std([{"hr": np.array([[1.0, 3.0]])}], "hr")
    ChannelStats(mean=[2.0], std=[1.0], count=[2])
    """
    indices = choose(dataset, max_samples, seed)
    moments: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for channel, values in _usable(dataset, indices, field, channel_dim, mask_field):
        add_moments(flat(values), moments[channel])
    count, mean, squares = np.transpose([moments[channel] for channel in sorted(moments)])
    return ChannelStats(
        mean.tolist(), np.sqrt(squares / count).tolist(), count.astype(int).tolist()
    )


def value_range(
    dataset: Samples,
    field: str,
    percentiles: Sequence[float] = (1.0, 99.0),
    *,
    channel_dim: int = 0,
    mask_field: str | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    max_values: int = 1_000_000,
) -> ValueRange:
    """Two percentiles of each channel's finite, unmasked values, interpolated linearly.

    They come from about `max_values` values per channel, drawn equally from the entries.
    The percentiles 0 and 100 are the exact extremes.
    """
    is_pair = np.shape(percentiles) == (2,)
    if not is_pair or not 0 <= percentiles[0] < percentiles[1] <= 100:
        raise BadValueError(
            f"percentiles must be [low, high] with 0 ≤ low < high ≤ 100, not {percentiles!r}."
        ).at(None, "params.percentiles")
    if max_values < 1:
        raise BadValueError(f"max_values must be at least 1, not {max_values}.").at(
            None, "params.max_values"
        )
    lower, upper = map(float, percentiles)
    indices = choose(dataset, max_samples, seed)
    quota = math.ceil(max_values / max(len(indices), 1))
    generator = np.random.default_rng(seed)
    drawn: dict[int, list[np.ndarray]] = defaultdict(list)
    least: dict[int, float] = defaultdict(lambda: math.inf)
    most: dict[int, float] = defaultdict(lambda: -math.inf)
    for channel, values in _usable(dataset, indices, field, channel_dim, mask_field):
        least[channel] = min(least[channel], float(values.min()))
        most[channel] = max(most[channel], float(values.max()))
        if (lower, upper) == (0, 100):
            values = values[:1]
        elif values.size > quota:
            values = values[generator.choice(values.size, quota, replace=False, shuffle=False)]
        drawn[channel].append(values.astype(np.float64))
    low, high = [], []
    for channel in sorted(drawn):
        first, second = np.percentile(np.concatenate(drawn[channel]), (lower, upper)).tolist()
        low.append(least[channel] if lower == 0 else first)
        high.append(most[channel] if upper == 100 else second)
    return ValueRange(low, high, (lower, upper))


def _usable(
    dataset: Samples, indices: Sequence[int], field: str, channel_dim: int, mask_field: str | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each entry's finite, unmasked values, flat, by channel. Ends by refusing an empty channel."""
    channels, seen = None, set()
    for sample in walk(dataset, indices):
        array = sample.array(field)
        if array.ndim > 2 and not -array.ndim <= channel_dim < array.ndim:
            raise BadValueError(
                f"channel_dim={channel_dim} is no axis of {field!r}, of shape {list(array.shape)}."
            ).at(None, "params.channel_dim")
        axis = channel_dim % array.ndim if array.ndim > 2 else 0
        valid = sample.valid(field, mask_field, array.shape, axis)
        planes = _by_channel(array, axis)
        if channels not in (None, len(planes)):
            raise BadValueError(
                f"The field {field!r} has {len(planes)} channels in {sample}, but {channels} in "
                "earlier entries. Check channel_dim, or give all entries the same channels."
            ).at(None, "params.field")
        channels = len(planes)
        for channel, plane in enumerate(planes):
            values = np.ravel(plane if valid is None else plane[_by_channel(valid, axis)[channel]])
            if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                values = values[finite]
            if values.size:
                seen.add(channel)
                yield channel, values
    if empty := sorted(set(range(channels or 1)) - seen):
        raise BadValueError(
            f"Channel {empty[0]} of the field {field!r} has no usable value: the dataset is "
            "empty, or every value is masked or not finite."
        ).at(None, "params.field")


def _by_channel(array: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(array, axis, 0) if array.ndim > 2 else array[None]
