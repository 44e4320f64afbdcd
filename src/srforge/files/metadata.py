"""What a photograph says about itself: how its colours look, how large it prints, who made it."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

ORIENTATION, DATE_TIME, ARTIST, COPYRIGHT, DATE_TAKEN = 274, 306, 315, 33432, 36867
_X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT = 282, 283, 296
_EXIF, _GPS, _INTEROPERABILITY = 34665, 34853, 40965
# With a description, the camera's make and model, and the software.
_TEXTS = (270, 271, 272, 305, DATE_TIME, ARTIST, COPYRIGHT, DATE_TAKEN)
# Sizes and places in pixels, and the maker's note, whose offsets would break.
_OF_THE_OLD_PIXELS = (40962, 40963, 41486, 41487, 41488, 37396, 41492, 37500, _INTEROPERABILITY)
_LAYOUT = rb"(?:tiff:(?:Orientation|[XY]Resolution|Image(?:Width|Length))|exif:Pixel[XY]Dimension)"
_XMP_LAYOUT = re.compile(rb"\s%b=(\"[^\"]*\"|'[^']*')|<(%b)>[^<]*</\2>" % (_LAYOUT, _LAYOUT))


@dataclass(frozen=True)
class Metadata:
    """What a result takes over from its input. It describes the upright picture.

    Attributes:
        profile: The ICC profile.
        dpi: Pixels per inch, across and down.
        exif: Values by EXIF tag; those of the camera and of GPS are dicts under their directory's.
        xmp: The XMP packet.
        colour_chunks, text_chunks: A PNG's own, each as its name and its body.
        transparent: The one stored colour that stands for transparency.
        premultiplied: The colours are stored multiplied by alpha.
        pictures: How many the file holds, of which the first is read.
    """

    profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    exif: Mapping[int, Any] = field(default_factory=dict)
    xmp: bytes | None = None
    colour_chunks: tuple[tuple[bytes, bytes], ...] = ()
    text_chunks: tuple[tuple[bytes, bytes], ...] = ()
    transparent: tuple[int, ...] | None = None
    premultiplied: bool = False
    pictures: int = 1

    def upright(self, orientation: int) -> "Metadata":
        turned = self.dpi and orientation in (5, 6, 7, 8)
        return replace(
            self,
            dpi=self.dpi[::-1] if self.dpi and turned else self.dpi,
            xmp=self.xmp and _XMP_LAYOUT.sub(b"", self.xmp),
        )

    def enlarged(self, factor: float, same_colours: bool = True) -> "Metadata":
        """That of a result which prints at the same size."""
        result = replace(self, dpi=self.dpi and (self.dpi[0] * factor, self.dpi[1] * factor))
        return result if same_colours else replace(result, profile=None, colour_chunks=())

    def texts(self) -> dict[int, bytes]:
        """The dates, the credits and the camera's name, for a format without EXIF directories."""
        tags = {**self.exif, **self.exif.get(_EXIF, {})}
        texts = {tag: tags[tag] for tag in _TEXTS if isinstance(tags.get(tag), str | bytes)}
        return {
            tag: each.encode() if isinstance(each, str) else each for tag, each in texts.items()
        }

    def exif_block(self) -> bytes:
        """As JPEG and WebP hold it; empty if there is nothing to say."""
        if not self.exif and not self.dpi:
            return b""
        size = self.dpi and {_X_RESOLUTION: self.dpi[0], _Y_RESOLUTION: self.dpi[1]}
        return _block({**self.exif, **(size | {_RESOLUTION_UNIT: 2} if size else {})})


def from_exif(
    source: bytes | BinaryIO | None, credits: Mapping[int, bytes | None] | None = None, **known: Any
) -> Metadata:
    """The metadata in a block of EXIF data or a TIFF. `credits` stand in for tags that it lacks."""
    from PIL import Image

    exif, found = Image.Exif(), dict[int, Any]()
    # Viewers show a picture whose metadata is broken, and Pillow fails on that in many ways.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if isinstance(source, bytes):
            exif.load(source)
        elif source:
            source.seek(0)
            exif.load_from_fp(source)
        found |= _writable({tag: exif[tag] for tag in _TEXTS if tag in exif})
        inch = {2: 1, 3: 2.54}.get(exif.get(_RESOLUTION_UNIT, 2))
        if inch and not known.get("dpi") and _X_RESOLUTION in exif:
            known["dpi"] = float(exif[_X_RESOLUTION]) * inch, float(exif[_Y_RESOLUTION]) * inch
        for directory in _EXIF, _GPS:
            if tags := _writable(exif.get_ifd(directory), directory):
                found[directory] = tags
        if not known.get("profile") and exif.get_ifd(_INTEROPERABILITY).get(1) == "R03":
            import imagecodecs

            known["profile"] = imagecodecs.cms_profile("adobergb")  # As cameras declare it.
    if not all(0 < side < 1e6 for side in known.get("dpi") or ()):
        del known["dpi"]
    given = {tag: text for tag, text in (credits or {}).items() if text}
    return Metadata(exif=given | found, **known)


def _writable(tags: Mapping[int, Any], directory: int | None = None) -> dict[int, Any]:
    kept = {}
    for tag, value in tags.items():
        # Pillow reads text as Latin-1, but would write a question mark for all but ASCII.
        stored = (
            value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value
        )
        with suppress(Exception):
            if tag not in _OF_THE_OLD_PIXELS:
                _block({directory: {tag: stored}} if directory else {tag: stored})
                kept[tag] = stored
    return kept


def _block(tags: Mapping[int, Any]) -> bytes:
    from PIL import Image

    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()
