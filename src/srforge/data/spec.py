"""`FieldSpec`: what a field holds, and how its files store it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from srforge.data.colours import ColourTable
from srforge.errors import BadFileError
from srforge.files import ImageInfo, Kind, Legend, Units, full_scale, to_float, to_stored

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
        classes: The name of each class, in order, and `colours` how its files show them.
        pattern: What picks its files in the folder of a sample.
        folder: The folder that holds a file for each sample: its name, and those above it that
            tell it from the folders of other fields.
        units: The scale and offset of its files, and `band_units` those of each band.
        reads_units: Whether values are read in units. If not, they are as `max_value` says.
        assumes_units: Whether `units` also hold for a file that gives none.
        given_units: Whether they do so even for a file of another type than `dtype`.
        nodata_value: The no-data value of a file that gives none.
        legend: The names, roles and palette of its files' bands.
        alpha: Whether a last band that is tagged as alpha is that, whatever its values suggest.
        clouds: Whether the clouds of a Sentinel-2 product are masked.
        bare: Whether its files are read without what GDAL or their product adds, such as masks.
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
    units: Units | None = None
    band_units: Mapping[str, Units] | None = None
    reads_units: bool = True
    assumes_units: bool = False
    given_units: bool = False
    nodata_value: float | None = None
    legend: Legend | None = None
    alpha: bool | None = None
    clouds: bool = False
    bare: bool = False
    classes: tuple[str, ...] | None = None
    colours: ColourTable | None = None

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

    def of_band(self, *band: str) -> "FieldSpec":
        """This for one band of a dict; without a band, as it is."""
        if not band or self.band_units is None:
            return self
        return replace(self, units=self.band_units.get(band[0]), band_units=None)

    def units_for(self, info: ImageInfo) -> Units | None:
        """The units in which a file is read. None leaves it to `max_value_for`.

        A file's own come first, unless a `max_value` says something else of its stored numbers.
        One such as 10000 only says that they are reflectances, which the file says better.
        """
        if not self.reads_units or self.kind != "image":
            return None
        if info.units is None:
            known = self.given_units or (self.assumes_units and self.dtype in (None, info.dtype))
            wide = info.dtype.itemsize > 1 and not info.dtype.is_floating_point
            scaled = self.dtype and self.dtype.itemsize > 1 and not self.dtype.is_floating_point
            return self.units if known or (self.assumes_units and wide and scaled) else None
        white = self.max_value_for(info.dtype)
        if white is None or self.units:
            return info.units
        if info.units.scale == (1,):
            return (
                Units.of(1 / white, [offset / white for offset in info.units.offset])
                if white > 1
                else None
            )
        decimal = white > 1 and math.log10(white).is_integer()
        gains = [abs(scale) * white for scale in info.units.scale]
        agree = all(0.1 <= g <= 10 if decimal else math.isclose(g, 1, rel_tol=1e-3) for g in gains)
        return info.units if agree else None

    def encode(self, image: Tensor) -> Tensor:
        """An image `[..., C, H, W]` as the files of this field store it."""
        assert self.dtype
        if not (self.units and self.reads_units):
            return to_stored(image, self.dtype, self.max_value)
        exact = image.double() if self.dtype.itemsize > 2 else image
        return to_stored(self.units.encode(exact), self.dtype, 1)

    def decode(self, stored: Tensor) -> Tensor:
        """The reverse of `encode`."""
        if self.units and self.reads_units:
            return self.units.decode(stored)
        return to_float(stored, self.max_value)

    def to_json(self) -> dict[str, Any]:
        """As a model file holds it."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        stored = {"dtype": str(self.dtype).removeprefix("torch.")} if self.dtype else {}
        label_map = {str(value): label for value, label in self.label_map.items()}
        known = {name: value for name, value in known.items() if value or name not in _FLAGS}
        known |= {name: _plain(known[name]) for name in known.keys() & _RECORDS}
        return known | stored | {"bands": list(self.bands), "label_map": label_map}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "FieldSpec":
        try:
            known = {f.name: saved[f.name] for f in fields(cls) if saved.get(f.name) is not None}
            known["label_map"] = {int(k): int(v) for k, v in known.get("label_map", {}).items()}
            lists = known.keys() & {"bands", "channel_names", "classes"}
            known |= {key: tuple(known[key]) for key in lists}
            if "dtype" in known:
                known["dtype"] = _DTYPES[known["dtype"]]
            if "units" in known:
                known["units"] = _units(known["units"])
            if "band_units" in known:
                known["band_units"] = {b: _units(each) for b, each in known["band_units"].items()}
            if "legend" in known:
                known["legend"] = _legend(Legend(**known["legend"]))
            if "colours" in known:
                known["colours"] = _colours(**known["colours"])
            # A model file that does not say so has learnt on the stored numbers.
            return cls(**{"reads_units": False, **known})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BadFileError(f"{saved!r:.200} does not describe a field.") from error


def _plain(value: Any) -> Any:
    value = value._asdict() if isinstance(value, Units | Legend | ColourTable) else value
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _legend(saved: Legend) -> Legend:
    names, measures = (tuple(n and str(n) for n in each) for each in (saved.names, saved.measures))
    palette = tuple(tuple(bytes(list(colour))) for colour in saved.palette)
    return Legend(names, tuple(map(str, saved.roles)), measures, palette)


def _colours(colours: list[int], ignored: list[int], ignores_others: bool) -> ColourTable:
    if not all(type(colour) is int and 0 <= colour < 1 << 24 for colour in (*colours, *ignored)):
        raise ValueError
    return ColourTable(tuple(colours), tuple(ignored), ignores_others)


def _units(saved: Mapping[str, Any]) -> Units:
    units = Units.of(saved["scale"], saved["offset"])
    if not all(units.scale) or not all(map(math.isfinite, units.scale + units.offset)):
        raise ValueError
    return units


_FLAGS = "assumes_units", "given_units", "clouds", "bare"
_RECORDS = {"units", "band_units", "legend", "colours"}
_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
