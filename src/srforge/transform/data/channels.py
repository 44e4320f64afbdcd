"""Transforms that treat channels differently."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from srforge.data import FieldSpec
from srforge.data.spec import LUMA
from srforge.errors import BadValueError
from srforge.ops.color import luma
from srforge.ops.precision import working_dtype
from srforge.transform.base import DataTransform
from srforge.transform.data.values import Pointwise


class SelectChannels(Pointwise):
    """Keep the listed channels, counted from 0, in the listed order."""

    per_frame = True

    def __init__(self, channels: int | Sequence[int]) -> None:
        self.channels = [channels] if isinstance(channels, int) else list(channels)
        whole = all(isinstance(channel, int) for channel in self.channels)
        self._require(self.channels and whole, "channels", "one or more whole numbers")

    def written(self, spec: FieldSpec) -> FieldSpec:
        names = tuple(f"{spec.channel_names or 'channel'}[{index}]" for index in self.channels)
        return replace(spec, channels=len(names), channel_names=names)

    def transform(self, image: Tensor) -> Tensor:
        count = image.shape[-3]
        present = all(-count <= channel < count for channel in self.channels)
        self._require(present, "channels", f"below {count} for shape {list(image.shape)}")
        return torch.stack([image.select(-3, channel) for channel in self.channels], -3)


class ToLuma(Pointwise):
    """BT.601 limited-range luma of RGB, `rounded` to 8 bits if asked. Grey stays as it is."""

    per_frame = True

    def __init__(self, data_range: float = 1.0, rounded: bool = False) -> None:
        self.data_range, self.rounded = data_range, rounded
        self._require(data_range > 0, "data_range", "positive")

    def written(self, spec: FieldSpec) -> FieldSpec:
        return spec if spec.channels == 1 else replace(spec, channels=1, channel_names=LUMA)

    def transform(self, image: Tensor) -> Tensor:
        return luma(image, self.data_range, self.rounded)


class _WithStatistics(Pointwise):
    per_frame = True
    keeps_units = False

    def __init__(self, stats: Any = None, mean: Any = None, std: Any = None) -> None:
        if (stats is None) == (mean is None and std is None):
            raise BadValueError(f"{type(self).__name__} needs either stats, or mean and std.")
        self._bands: dict[str, _WithStatistics] = {}
        self._tensors: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}
        if isinstance(stats, Mapping) and not {"mean", "std"} & stats.keys():
            self._bands = self.bands = {band: type(self)(each) for band, each in stats.items()}
            return
        if isinstance(stats, Mapping):
            mean, std = stats.get("mean"), stats.get("std")
        elif stats is not None:
            mean, std = getattr(stats, "mean", None), getattr(stats, "std", None)
        try:
            means, stds = (torch.as_tensor(v, dtype=torch.float64).flatten() for v in (mean, std))
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadValueError(
                f"{type(self).__name__} needs a mean and a std, each a number or a list with one "
                f"for each channel, not {mean!r} and {std!r}."
            ).at(self, "params") from error
        self.mean, self.std = means.tolist(), stds.tolist()
        self._require(means.isfinite().all(), "mean", "finite")
        self._require(stds.isfinite().all() and (stds > 0).all(), "std", "positive")

    def _stats(self) -> dict[str, Any]:
        if self._bands:
            return {band: each._stats() for band, each in self._bands.items()}
        return {"mean": self.mean, "std": self.std}

    def _effect(self) -> object:
        return type(self), self._stats()

    def for_band(self, band: str) -> DataTransform:
        if self._bands and band not in self._bands:
            raise self._needs_bands(f"the band {band!r}")
        return self._bands.get(band, self)

    def _needs_bands(self, found: str) -> Exception:
        return BadValueError(
            f"{type(self).__name__} has statistics for the bands {', '.join(self._bands)}, but was "
            f"given {found}. Compute them from the field that it reads."
        ).at(self, "params.stats")

    def _moments(self, image: Tensor) -> tuple[Tensor, Tensor]:
        if not hasattr(self, "mean"):
            raise self._needs_bands("a single tensor")
        channels = image.shape[-3] if image.ndim > 2 else 1
        for option in ("mean", "std"):
            fits = len(getattr(self, option)) in (1, channels)
            self._require(fits, option, f"one value, or one for each of {channels} channels")
        # Kept, because a copy to the GPU cannot be part of a CUDA graph.
        device, dtype = key = image.device, working_dtype(image)
        if key in self._tensors:
            return self._tensors[key]
        with torch.inference_mode(False):
            mean, std = (
                torch.tensor(v, dtype=dtype, device=device).view((-1, 1, 1) if v[1:] else ())
                for v in (self.mean, self.std)
            )
        if not torch.compiler.is_compiling():
            self._tensors[key] = mean, std
        return mean, std


class Standardize(_WithStatistics):
    """`(image - mean) / std` for each channel.

    `stats` is the result of `dataset.stats.channel_mean_std`, a mapping with `mean` and `std`, or
    one of those for each band.
    """

    def inverse(self) -> DataTransform:
        return Destandardize(self._stats())

    def transform(self, image: Tensor) -> Tensor:
        mean, std = self._moments(image)
        return (image.to(mean.dtype) - mean) / std


class Destandardize(_WithStatistics):
    """`image × std + mean` for each channel: the reverse of `Standardize` with the same options."""

    def inverse(self) -> DataTransform:
        return Standardize(self._stats())

    def transform(self, image: Tensor) -> Tensor:
        mean, std = self._moments(image)
        return torch.addcmul(mean, image.to(mean.dtype), std)
