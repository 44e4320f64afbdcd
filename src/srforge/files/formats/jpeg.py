"""JPEG."""

from typing import BinaryIO

import numpy as np

from srforge.files.formats.header import Header, exif_orientation


def read_header(file: BinaryIO) -> Header:
    # Not `Image.open`, which has a pixel limit of its own.
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(file)
    scan = file.tell()

    def decode() -> np.ndarray:
        import imagecodecs

        file.seek(0)
        data = file.read()
        # libjpeg would paint the missing part grey and carry on.
        if data.rfind(b"\xff\xd9", scan) < 0:
            raise EOFError("the end is missing")
        if image.mode == "CMYK":
            return np.array(image.convert("RGB"))
        return imagecodecs.jpeg8_decode(data)

    return Header(
        image.height,
        image.width,
        1 if image.mode == "L" else 3,
        np.uint8,
        decode,
        orientation=exif_orientation(image.info["exif"]) if "exif" in image.info else 1,
    )
