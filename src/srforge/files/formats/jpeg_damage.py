"""Decode JPEG so that damage is an error.

libjpeg only warns of damage and paints on. Its strict mode stops at any warning, harmless ones
included, so a stream that fails is tried again without the oddities that leave pixels alone.
"""

import math
import re
import struct

import numpy as np
import simplejpeg

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SEQUENTIAL_FRAMES, _SCAN, _RESTART_INTERVAL, _FIRST_METADATA = (0xC0, 0xC1), 0xDA, 0xDD, 0xE0
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_STRAY_BYTES = 8


def decode_strictly(data: bytes, channels: int) -> np.ndarray | None:
    """`[H, W, channels]`, or None for a stream that needs a lenient decoder. Raises if damaged."""
    try:
        return simplejpeg.decode_jpeg(data, {1: "GRAY", 4: "CMYK"}.get(channels, "RGB"))
    except ValueError:
        if not _is_sound(data):
            raise
        return None


def _decodes(data: bytes, strict: bool = True) -> bool:
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=strict)
    except ValueError:
        return False
    return True


def _is_sound(data: bytes) -> bool:
    """Whether it decodes strictly without its metadata, padding and unused scan parameters."""
    kept, frame, interval, position, scans = _START, b"", 0, 2, 0
    while (found := _MARKER.search(data, position)) and found[0] != _END:
        start, marker = found.start(), found[0][1]
        if scans and data[position:start].strip(b"\0\xff"):
            return False  # A scan that has lost its header.
        position = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment = data[start:position]
        if marker in _SEQUENTIAL_FRAMES:
            frame = segment
        elif marker == _RESTART_INTERVAL:
            interval = int.from_bytes(segment[4:])
        elif marker == _SCAN:
            if frame:  # Some phones leave these three at zero.
                segment = segment[:-3] + b"\0\x3f\0"
            after = _MARKER.search(data, position)
            scan = data[position : after.start() if after else None]
            if not scans and not _decodes(kept + segment + scan + _END, strict=False):
                return True  # TurboJPEG does not take 12 bits, two channels or unusual subsampling.
            if frame and interval and segment[4] == frame[9]:
                segment += _unpadded_intervals(kept + segment, frame, interval, scan)
            else:
                segment += _unpadded(kept + segment, scan, last=not after or after[0] == _END)
            position, scans = position + len(scan), scans + 1
        if marker < _FIRST_METADATA:
            kept += segment
    return _decodes(kept + _END)


def _unpadded_intervals(header: bytes, frame: bytes, interval: int, scan: bytes) -> bytes:
    """Webcams pad every restart interval, so each is decoded as a picture of its own."""
    height, width = struct.unpack_from(">HH", frame, 5)
    sampling = frame[11::3] if frame[9] > 1 else b"\x11"
    across, down = 8 * max(s >> 4 for s in sampling), 8 * max(s & 15 for s in sampling)
    total, parts = math.ceil(width / across) * math.ceil(height / down), _RESTART.split(scan)
    for index, done in zip(range(0, len(parts), 2), range(0, total, interval), strict=False):
        blocks = min(interval, total - done)
        rows = math.gcd(blocks, 256)  # A side has at most 65,500 pixels.
        size = struct.pack(">HH", rows * down, min(65500, blocks // rows * across))
        resized = header.replace(frame, frame[:5] + size + frame[9:])
        parts[index] = _unpadded(resized, parts[index], last=done + blocks == total)
    return b"".join(parts)


def _unpadded(header: bytes, scan: bytes, last: bool) -> bytes:
    """`scan` without what the decoder does not need, if that is padding.

    Padding is zeros or one byte repeated or, at the end of the file, a few bytes of any kind.
    Anything else is image data, left over because the decoder lost its place.
    """
    scan = scan.rstrip(b"\xff")
    start = len(scan.rstrip(scan[-1:] if scan[-1:] == scan[-2:-1] else b"\0"))
    # The data may itself end in bytes that look like the padding.
    ends = [*range(start, min(len(scan), start + _STRAY_BYTES))]
    ends += range(max(0, len(scan) - _STRAY_BYTES), start) if last else ()
    return next((scan[:end] for end in ends if _decodes(header + scan[:end] + _END)), scan)
