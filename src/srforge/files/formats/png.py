"""PNG. Pillow would cut 16-bit colour to 8 bits, so the chunks are read here."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from srforge.files.formats import png_metadata
from srforge.files.formats.base import (
    Format,
    Header,
    exif_orientation,
    muted,
    refuse_animation,
    require_end,
)
from srforge.files.raster import ImageInfo

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}
_LONGEST_CHUNK = 1 << 24
_END_OF_HEADER = 33


def read_header(file: BinaryIO) -> Header:
    chunks, start = _chunks_before_pixels(file)
    require_end(file, b"IEND", start)
    width, height, bits, colour = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    channels = _CHANNELS[colour]
    if b"acTL" in chunks:
        refuse_animation(int.from_bytes(chunks[b"acTL"][:4]))
    palette = _palette(chunks) if colour == _PALETTE else None

    def decode() -> np.ndarray:
        import imagecodecs

        # Told that indices are grey values, libpng leaves the palette alone. It gets no other
        # chunks: a transparent colour would add a channel, and colour profiles draw warnings.
        header = bytearray(chunks[b"IHDR"])
        header[9] = _GREY if colour == _PALETTE else colour
        file.seek(start)
        with muted("imagecodecs", "Interlace handling") as warnings:
            pixels = imagecodecs.png_decode(SIGNATURE + _chunk(b"IHDR", header) + file.read())
        if warnings:  # Once it has every row, libpng only warns of a wrong checksum.
            _check_stream(file, start)
        return pixels // (255 // (2**bits - 1)) if bits < 8 else pixels

    return Header(
        height,
        width,
        channels,
        np.uint16 if bits == 16 else np.uint8,
        decode,
        alpha=channels in (2, 4),
        palette=palette,
        bits=bits if bits < 8 else None,
        orientation=exif_orientation(chunks[b"eXIf"]) if b"eXIf" in chunks else 1,
        has_clear_colour=b"tRNS" in chunks,
        metadata=lambda: png_metadata.read(_other_chunks(file), bits, colour),
    )


def _other_chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """All but the pixels, without those that are damaged, which viewers pass over too."""
    file.seek(len(SIGNATURE))
    while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
        length, name = struct.unpack(">I4s", head)
        if name == b"IDAT" or length > _LONGEST_CHUNK:
            file.seek(length + 4, 1)
        elif _chunk(name, body := file.read(length))[-4:] == file.read(4):
            yield name, body


def _chunks_before_pixels(file: BinaryIO) -> tuple[dict[bytes, bytes], int]:
    """The chunks that bear on the pixels, and the position of the first chunk of pixel data."""
    chunks: dict[bytes, bytes] = {}
    position = len(SIGNATURE)
    while True:
        file.seek(position)
        if len(head := file.read(8)) < 8:
            raise EOFError("the end is missing")
        length, name = struct.unpack(">I4s", head)
        if name == b"IDAT":
            return chunks, position
        if name in (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"acTL"):
            chunks[name] = file.read(min(length, _LONGEST_CHUNK))
            if file.read(4) != zlib.crc32(name + chunks[name]).to_bytes(4):
                raise ValueError(f"the checksum of its {name.decode()} chunk is wrong")
        position += length + 12


def _check_stream(file: BinaryIO, position: int) -> None:
    """Inflate the chunks of pixel data to their checksum, in pieces that keep memory small."""
    stream = zlib.decompressobj()
    file.seek(position)
    while (head := file.read(8))[4:] == b"IDAT":
        body = file.read(int.from_bytes(head[:4]) + 4)[:-4]
        for start in range(0, len(body), 1 << 16):
            stream.decompress(body[start : start + (1 << 16)])


def _palette(chunks: dict[bytes, bytes]) -> np.ndarray:
    colours = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)
    if b"tRNS" not in chunks:
        return colours
    opacity = chunks[b"tRNS"].ljust(len(colours), b"\xff")[: len(colours)]
    return np.column_stack([colours, np.frombuffer(opacity, np.uint8)])


def _chunk(name: bytes, body: bytes | bytearray) -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def write(path: Path, pixels: np.ndarray, info: ImageInfo, quality: int | None) -> None:
    import imagecodecs

    # Unlike `ascontiguousarray`, this resets the strides of axes of length 1, as libpng needs.
    pixels = pixels.ravel().reshape(pixels.shape)
    # Run-length matching packs filtered photographs about as well as a full search.
    # Paeth's filter alone does as well as trying all five on each row, in a third of the time.
    runs, paeth = imagecodecs.PNG.STRATEGY.RLE, imagecodecs.PNG.FILTER.PAETH
    encoded = memoryview(imagecodecs.png_encode(pixels, strategy=runs, filter=paeth))
    with path.open("wb") as file:
        header = bytearray(encoded[16 : _END_OF_HEADER - 4])
        # Grey values become the numbers of a palette by being called so.
        indexed = bool(info.palette) and header[8:10] == bytes([8, _GREY])
        header[9] = _PALETTE if indexed else header[9]
        file.write(SIGNATURE + _chunk(b"IHDR", header))
        file.writelines(_chunk(*each) for each in png_metadata.chunks_of(info.metadata))
        if indexed:
            file.write(_chunk(b"PLTE", info.palette.ljust(3 * (int(pixels.max()) + 1), b"\0")))
        file.write(encoded[_END_OF_HEADER:])


PNG = Format(
    "PNG",
    (".png",),
    SIGNATURE,
    read_header,
    write,
    dtypes=(torch.uint8, torch.uint16),
    channels=(1, 2, 3, 4),
    profile=True,
)
