"""JPEG."""

from typing import BinaryIO

import numpy as np

from srforge.files.formats.header import Header, exif_orientation, require_end


def read_header(file: BinaryIO) -> Header:
    # Not `Image.open`, which has a pixel limit of its own.
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(file)
    # libjpeg would paint the missing part of a cut-off file grey and carry on.
    require_end(file, b"\xff\xd9", file.tell())

    def decode() -> np.ndarray:
        import imagecodecs

        if image.mode == "CMYK":
            return np.array(image.convert("RGB"))
        file.seek(0)
        return imagecodecs.jpeg8_decode(file.read())

    return Header(
        image.height,
        image.width,
        1 if image.mode == "L" else 3,
        np.uint8,
        decode,
        orientation=exif_orientation(image.info["exif"]) if "exif" in image.info else 1,
        lossy=True,
    )
