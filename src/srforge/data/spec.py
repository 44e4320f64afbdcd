"""`FieldSpec`: what a field holds, and how its files store it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from srforge.errors import BadFileError
from srforge.files import Kind, full_scale

LUMA = ("luma",)


@dataclass(frozen=True)
class FieldSpec:
    """What is known of a field. None stands for what is not.

    Attributes:
        kind: An `image`, a `mask` or `labels`.
        dtype: The type in which its files store it.
        max_value: The stored value that is read as 1.
        channels: The number of channels, of each frame or band.
        channel_names: What the channels are, once a transform has chosen or mixed them.
        frames: Whether it is a stack of frames.
        bands: The keys, if it is a dict of bands.
        band_ratios: The pixels of each band along one pixel of the coarsest.
        nodata: Whether its files have no-data, which is read as 0.
        label_map: The class of each stored value that is not its own class.
        pattern: What picks its files in the folder of a sample.
        folder: The folder that holds a file for each sample: its name, and those above it that
            tell it from the folders of other fields.
    """

    kind: Kind = "image"
    dtype: torch.dtype | None = None
    max_value: float | None = None
    channels: int | None = None
    channel_names: tuple[str, ...] | None = None
    frames: bool = False
    bands: tuple[str, ...] = ()
    nodata: bool | None = None
    label_map: Mapping[int, int] = field(default_factory=dict)
    pattern: Any = None
    folder: str | None = None
    band_ratios: Mapping[str, int] | None = None

    @property
    def is_scaled(self) -> bool:
        """Whether reading brings white to 1."""
        return self.max_value not in (None, 1)

    def max_value_for(self, dtype: torch.dtype) -> float | None:
        """The `max_value` for a file of any type. None leaves it to the type.

        A range such as 10000 holds for all wide integers, but 8-bit files still span 255.

        >>> [FieldSpec(max_value=10000).max_value_for(t) for t in (torch.int16, torch.uint8)]
        [10000, None]
        """
        if dtype == self.dtype or self.max_value is None:
            return self.max_value
        if self.dtype is None:
            holds = dtype.itemsize > 1 or self.max_value <= 255
        else:
            wide = min(dtype.itemsize, self.dtype.itemsize) > 1
            holds = wide and self.max_value != full_scale(self.dtype)
        return self.max_value if holds else None

    def to_json(self) -> dict[str, Any]:
        """As a model file holds it."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        stored = {"dtype": str(self.dtype).removeprefix("torch.")} if self.dtype else {}
        label_map = {str(value): label for value, label in self.label_map.items()}
        return known | stored | {"bands": list(self.bands), "label_map": label_map}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "FieldSpec":
        try:
            known = {f.name: saved[f.name] for f in fields(cls) if saved.get(f.name) is not None}
            known["label_map"] = {int(k): int(v) for k, v in known.get("label_map", {}).items()}
            known |= {key: tuple(known[key]) for key in known.keys() & {"bands", "channel_names"}}
            if "dtype" in known:
                known["dtype"] = _DTYPES[known["dtype"]]
            return cls(**known)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BadFileError(f"{saved!r:.200} does not describe a field.") from error


_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
