"""BMP."""

from typing import BinaryIO

import numpy as np

from srforge.files.formats.header import Header


def read_header(file: BinaryIO) -> Header:
    from PIL.BmpImagePlugin import BmpImageFile

    image = BmpImageFile(file)
    width, height = image.size
    codec, _, offset, layout = image.tile[0]
    assert isinstance(layout, tuple)

    def decode() -> np.ndarray:
        if codec != "raw" or layout[0] != "BGR":
            return np.array(image).astype(np.uint8, copy=False)
        # The usual 24-bit file needs one copy; Pillow would make three.
        _, stride, direction = layout
        file.seek(offset)
        rows = np.frombuffer(file.read(stride * height), np.uint8).reshape(height, stride)
        stored = rows[::direction, : 3 * width].reshape(height, width, 3)
        return np.ascontiguousarray(stored.transpose(2, 0, 1)[::-1]).transpose(1, 2, 0)

    palette = None
    if image.mode == "P":
        assert image.palette is not None
        palette = np.frombuffer(image.palette.palette, np.uint8)
        palette = palette.reshape(-1, len(image.palette.rawmode or "RGB"))[:, 2::-1]
    return Header(
        height,
        width,
        len(image.getbands()),
        np.uint8,
        decode,
        alpha=image.mode == "RGBA",
        palette=palette,
        bits=1 if image.mode == "1" else None,
    )
