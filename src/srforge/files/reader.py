"""The one reader of image files."""

import os
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from srforge.errors import BadFileError, BadValueError, one_of
from srforge.files.formats import format_of
from srforge.files.formats.base import unreadable
from srforge.files.geo.meaning import meaning_in_gdal, with_alpha
from srforge.files.geo.sentinel2 import meaning_in_product
from srforge.files.metadata import Metadata
from srforge.files.pixels import (
    classified,
    decoded,
    info_of,
    numpy_and_torch_types,
    raster_of,
    upright,
)
from srforge.files.place import (
    Place,
    has_sidecar,
    has_world_file,
    is_placed,
    open_dataset,
    using_gdal,
    window_of,
)
from srforge.files.raster import RGB, Box, Classify, ImageInfo, Kind, Legend, Raster, storable

MAX_PIXELS = 2**30
"""The most values (height × width × channels) that are decoded at once, unless it is raised."""

_ALL = slice(None)
_verified: set[tuple[int, ...]] = set()  # A large scene is opened again for each of its windows.


class ImageFile:
    """An open file, of which only the header has been read. `open_image` gives one."""

    def __init__(
        self,
        path: Path,
        kind: Kind,
        max_pixels: int | None,
        nodata: float | None,
        bare: bool,
        alone: bool,
    ) -> None:
        if kind != "image":
            one_of("The image reader", "kind", kind, ("image", "mask", "labels"))
        self._kind, self._limit = kind, _limit() if max_pixels is None else max_pixels
        self._whole: Raster | None = None
        self._opened: Any = None
        self._classify: Classify | None = None
        try:
            # A given size spares asking if it is a terminal.
            self._file = open(str(path), "rb", buffering=4096)  # noqa: PTH123, SIM115
        except OSError as error:
            raise BadFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        try:
            self._format = format_of(self._file)
            self._header = self._format.read_header(self._file)
            if kind == "labels" and self._header.label_palette is not None:
                self._header = self._header._replace(palette=self._header.label_palette)
            self.info = info_of(path, self._header, kind)
            self.full_size = self.info.height, self.info.width
            self._looks_beside = self._format.in_gdal and not alone
            self._has_sidecar = self._looks_beside and has_sidecar(path)
            if not bare and (found := self._meaning(nodata)):
                self.info = replace(self.info, **found)
        except Exception as error:
            self.close()
            raise unreadable(path, error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()
        if self._opened:
            self._opened.close()

    @property
    def _dataset(self) -> Any:
        self._opened = self._opened or open_dataset(self.info.path)
        return self._opened

    def _meaning(self, nodata: float | None) -> dict[str, Any]:
        """What GDAL says of the values. Where it is silent, a product does, and then the caller."""
        header, info = self._header, self.info
        found = meaning_in_product(info.path) if self._format.windows else {}
        if header.nodata is not None:
            found.pop("nodata", None)
        elif nodata is not None and not found:
            found["nodata"] = storable(nodata, numpy_and_torch_types(header.dtype)[0])
        transparent = info.alpha or header.has_clear_colour
        if header.for_gdal or self._has_sidecar or (transparent and self.may_be_placed()):
            with using_gdal(info.path, "read"):
                found |= meaning_in_gdal(self._dataset, info, is_placed(self._dataset))
        if self._kind != "image":
            found.pop("units", None)
        return found

    def may_be_placed(self) -> bool:
        """False if it has no place, which this tells without GDAL."""
        inside = self._has_sidecar or self._header.has_coordinates()
        return inside or (self._looks_beside and has_world_file(self.info.path))

    @cached_property
    def place(self) -> Place | None:
        """Where it lies on a map, if the file or one beside it says so."""
        if not self.may_be_placed():
            return None
        if not is_placed(dataset := self._dataset):
            if has_world_file(self.info.path):
                raise BadFileError(
                    f"GDAL finds no coordinates in the world file of {self.info.path}. Save it as "
                    "six lines of numbers in plain ASCII text, or remove it."
                )
            return None
        if dataset.shape != self.full_size:
            raise BadFileError(
                f"{self.info.path} is {self.full_size[1]}x{self.full_size[0]} when upright, but "
                f"its coordinates are for {dataset.width}x{dataset.height}. Save it without an "
                "orientation tag."
            )
        return Place(dataset, self.info)

    @property
    def extent(self) -> Hashable:
        """Equal for two files only if they cover the same ground. None if GDAL must be asked."""
        return None if self._has_sidecar else self._header.extent()

    def legend(self) -> Legend:
        """The names and roles of its bands or, of labels, the colours of the classes."""
        palette = self._header.palette
        if palette is not None and self._kind != "image":
            return Legend(palette=tuple(map(tuple, palette[:256].tolist())))
        if self._classify and self._header.channels >= 3:
            return Legend(roles=RGB)
        if self.place or self._header.for_gdal:
            return Place(self._dataset, self.info).legend()
        return Legend()

    def look_up_classes(self, classify: Classify) -> None:
        """From now on, read labels by their colours. Bands of floats, or over four, have none."""
        most = 1 if self.info.dtype.is_floating_point else 4
        if self._kind == "labels" and self._header.channels <= most:
            self._classify, self._whole = classify, None
            self.info = replace(self.info, channels=1, dtype=torch.uint8)

    def settle_alpha(self, alpha: bool | None) -> None:
        """Overrule what its own values suggest of a band that is tagged as alpha."""
        if self.info.alpha_judged and alpha is not None:
            photograph = self._header.photograph and self._kind == "image"
            self.info = replace(self.info, **with_alpha(alpha, photograph))

    def cut(self, window: Box) -> None:
        """From now on, take a window for the whole image."""
        top, left, height, width = window
        if (height, width) != self.info.shape[1:]:
            down, across, *_ = self.info.window or (0, 0)
            window = down + top, across + left, height, width
            self.info = replace(self.info, height=height, width=width, window=window)
            self._whole = None
            vars(self).pop("place", None)

    @cached_property
    def metadata(self) -> Metadata:
        """Its colour profile, print size, dates and credits."""
        try:
            return self._header.metadata().upright(self._header.orientation)
        except Exception as error:
            raise unreadable(self.info.path, error) from error

    def read(self, rows: slice = _ALL, columns: slice = _ALL) -> Raster:
        """The pixels of a window, or all. They may share memory with those of other calls.

        Windows of a georeferenced image come from the disk, whatever its size. Anything else is
        decoded once, within the pixel limit.
        """
        everything, cut = rows == columns == _ALL, self.info.window
        if self._whole is None:
            from_disk = (cut or not everything) and self._reads_windows
            if everything or not from_disk:
                self.check_size()
            try:
                if from_disk:
                    return self._from_disk(rows, columns)
                self._whole = self._decoded()
            except Exception as error:
                raise unreadable(self.info.path, error) from error
        return self._whole if everything else self._whole.window(rows, columns)

    def check_size(self) -> None:
        """Refuse a file that is too large to be decoded at once."""
        cut = self.info.window and self._reads_windows
        height, width = self.info.shape[1:] if cut else self._header[:2]
        if (count := height * width * self._header.channels) > self._limit:
            raise BadFileError(
                f"Cannot read {self.info.path}: it claims {width}×{height} pixels of "
                f"{self._header.channels} channel(s), more than the limit of {self._limit:,} "
                f"values. If that is right, set the environment variable "
                f"SRFORGE_MAX_PIXELS={count}."
            )

    def _decoded(self) -> Raster:
        header, band = self._header, None
        if self.info.mask_band:
            band = header.decode_mask()[..., None] if header.decode_mask else self._mask()
            band = upright(band, header)
        whole = self._raster(decoded(header), band)
        if not self.info.window:
            return whole
        top, left, height, width = self.info.window
        return whole.window(slice(top, top + height), slice(left, left + width))

    def _from_disk(self, rows: slice, columns: slice) -> Raster:
        window = window_of(rows, columns, self.info)
        with using_gdal(self.info.path, "read"):
            stored = self._dataset.read(window=window).transpose(1, 2, 0)
        band = self._mask(window) if self.info.mask_band else None
        return self._raster(stored, band)

    def _raster(self, stored: np.ndarray, band: np.ndarray | None) -> Raster:
        if self._classify:
            return classified(stored, band, self._header, self.info, self._classify)
        return raster_of(stored, band, self._header, self.info, self._kind)

    def _mask(self, window: Any = None) -> np.ndarray:
        """GDAL's mask as `[H, W, 1 or C]`."""
        dataset = self._dataset
        with using_gdal(self.info.path, "read"):
            shared = any(flag.name == "per_dataset" for flag in dataset.mask_flag_enums[0])
            bands = [1] if shared or dataset.count != self.info.channels else None
            return dataset.read_masks(bands, window=window).transpose(1, 2, 0)

    @cached_property
    def _reads_windows(self) -> bool:
        """Whether GDAL gives the stored values that decoding does, which joins pages."""
        header = self._header
        if not self._format.windows or header.orientation != 1:
            return False
        dtypes = (numpy_and_torch_types(header.dtype)[0].name,) * header.channels
        if not (self.info.window or self.place) or self._dataset.dtypes != dtypes:
            return False
        status = os.fstat(self._file.fileno())
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        if stamp not in _verified:
            try:
                header.verify()  # GDAL skips checksums, and only logs a damaged JPEG tile.
            except Exception as error:
                raise unreadable(self.info.path, error) from error
            _verified.add(stamp)
        return self._dataset.shape == self.full_size


def open_image(
    path: str | Path,
    kind: Kind = "image",
    *,
    max_pixels: int | None = None,
    nodata: float | None = None,
    window: Box | None = None,
    bare: bool = False,
    alone: bool = False,
) -> ImageFile:
    """Open a file, for a `with` block. Its content tells the format, not its name.

    Pixels come upright and in their stored type. An `"image"` has the colours of its palette, and
    grey of 1, 2 or 4 bits is stretched to 8. A `"mask"` is True where the image is not zero or, in
    a JPEG, is above half its peak. `"labels"` are the integers or palette indices as stored. Masks
    and labels that were saved as RGB or with alpha come back as one channel.

    `nodata` is the no-data value of a file that names none. A `window` stands for the whole file.
    With `bare`, neither GDAL nor a product is asked what the values mean. `alone` passes on what
    `are_alone` has found, and spares looking for files beside it.
    """
    image = ImageFile(
        path if isinstance(path, Path) else Path(path), kind, max_pixels, nodata, bare, alone
    )
    if window:
        image.cut(window)
    return image


def probe(path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None) -> ImageInfo:
    """Describe what `read_image` would return, from the file's header."""
    with open_image(path, kind, max_pixels=max_pixels) as image:
        image.check_size()
        return image.info


def read_image(path: str | Path, kind: Kind = "image", *, max_pixels: int | None = None) -> Raster:
    """Decode a whole file, as `open_image` describes."""
    with open_image(path, kind, max_pixels=max_pixels) as image:
        return image.read()


def _limit() -> int:
    if not (text := os.environ.get("SRFORGE_MAX_PIXELS")):
        return MAX_PIXELS
    if not text.isdecimal():
        raise BadValueError(f"SRFORGE_MAX_PIXELS must be a whole number, not {text!r}.")
    return int(text)
