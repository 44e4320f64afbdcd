"""The chunks of a PNG that are about the picture."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from srforge.files.metadata import ARTIST, COPYRIGHT, Metadata, from_exif

Chunk = tuple[bytes, bytes]

_COLOUR = b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"mDCV", b"cLLI"
_TEXT = b"tEXt", b"zTXt", b"iTXt"
_XMP = b"XML:com.adobe.xmp"
_CREDITS = {ARTIST: b"Author", COPYRIGHT: b"Copyright"}
_SRGB_WHITE_AND_PRIMARIES = 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000
_INCH = 0.0254
_LONGEST_TEXT = 1 << 24


def read(chunks: Iterable[Chunk], bits: int, colour_type: int) -> Metadata:
    listed = list(chunks)
    named, texts, kept = dict(listed), {}, []
    for name, body in listed:
        with suppress(zlib.error, ValueError):
            if name in _TEXT:
                key, texts[key] = _text(name, body)
                # ImageMagick's copy of the EXIF data would turn the result a second time.
                if key != _XMP and not key.startswith(b"Raw profile type"):
                    kept.append((name, body))
    dpi = transparent = None
    if len(size := named.get(b"pHYs", b"")) == 9 and size[8] == 1:
        dpi = tuple(_per_inch(count) for count in struct.unpack_from(">II", size))
    if (colour_type, len(clear := named.get(b"tRNS", b""))) in ((0, 2), (2, 6)):
        stretch = max(1, 255 // (2**bits - 1))
        transparent = tuple(stretch * value for (value,) in struct.iter_unpack(">H", clear))
    return from_exif(
        named.get(b"eXIf"),
        {tag: texts.get(key) for tag, key in _CREDITS.items()},
        profile=_profile(named, grey=colour_type in (0, 4)),
        dpi=dpi,
        xmp=texts.get(_XMP),
        colour_chunks=tuple(each for each in listed if each[0] in _COLOUR),
        text_chunks=tuple(kept),
        transparent=transparent,
    )


def chunks_of(about: Metadata) -> Iterator[Chunk]:
    yield from about.colour_chunks
    if about.profile and not about.colour_chunks:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(about.profile)
    if about.dpi:
        yield b"pHYs", struct.pack(">IIB", *(round(side / _INCH) for side in about.dpi), 1)
    if about.exif:
        yield b"eXIf", about.exif_block().removeprefix(b"Exif\0\0")
    if about.xmp:
        yield b"iTXt", _XMP + b"\0" * 5 + about.xmp
    yield from about.text_chunks


def _per_inch(per_metre: int) -> float:
    """300 dpi is stored as 11811 a metre, which is 299.9994."""
    whole = round(per_metre * _INCH)
    return whole if round(whole / _INCH) == per_metre else per_metre * _INCH


def _text(name: bytes, body: bytes) -> tuple[bytes, bytes]:
    """The keyword, and the text in UTF-8."""
    key, rest = body.split(b"\0", 1)
    if name == b"iTXt":
        _language, _translation, text = rest[2:].split(b"\0", 2)
        return key, _inflated(text) if rest[0] else text
    return key, (_inflated(rest[1:]) if name == b"zTXt" else rest).decode("latin-1").encode()


def _inflated(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _LONGEST_TEXT)


def _profile(chunks: dict[bytes, bytes], grey: bool) -> bytes | None:
    """The ICC profile, or for other formats one that says what the gamma and the primaries do."""
    import imagecodecs

    with suppress(zlib.error, ValueError, ZeroDivisionError, struct.error, imagecodecs.CmsError):
        if b"iCCP" in chunks:
            return _inflated(chunks[b"iCCP"].split(b"\0", 1)[1][1:])
        gamma = 1e5 / int.from_bytes(chunks[b"gAMA"]) if b"gAMA" in chunks else 2.2
        points = _SRGB_WHITE_AND_PRIMARIES
        points = struct.unpack(">8I", chunks[b"cHRM"]) if b"cHRM" in chunks else points
        if b"sRGB" not in chunks and (round(gamma, 1), points) != (2.2, _SRGB_WHITE_AND_PRIMARIES):
            xy = [point / 1e5 for point in points]
            return imagecodecs.cms_profile(
                "gray" if grey else "rgb",
                whitepoint=xy[:2],
                primaries=None if grey else xy[2:],
                gamma=gamma,
            )
    return None
