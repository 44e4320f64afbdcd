"""JPEG."""

from typing import BinaryIO

import numpy as np
import torch

from srforge.files.formats.base import (
    Format,
    Header,
    exif_orientation,
    require_end,
    write_with_pillow,
)
from srforge.files.formats.jpeg_damage import decode_strictly


def read_header(file: BinaryIO) -> Header:
    from PIL import Image
    from PIL.JpegImagePlugin import JpegImageFile

    # Not `Image.open`, which has a pixel limit of its own.
    image = JpegImageFile(file)
    # libjpeg would paint the missing part of a cut-off file grey and carry on.
    require_end(file, b"\xff\xd9", file.tell())

    def decode() -> np.ndarray:
        file.seek(0)
        data = file.read()
        pixels = decode_strictly(data, len(image.mode))
        if image.mode == "CMYK":
            if pixels is None:
                return np.array(image.convert("RGB"))
            inks = Image.frombuffer("CMYK", image.size, pixels, "raw", "CMYK;I")
            return np.array(inks.convert("RGB"))
        if pixels is not None:
            return pixels
        import imagecodecs

        return imagecodecs.jpeg8_decode(data)

    return Header(
        image.height,
        image.width,
        1 if image.mode == "L" else 3,
        np.uint8,
        decode,
        orientation=exif_orientation(image.info["exif"]) if "exif" in image.info else 1,
        lossy=True,
    )


JPEG = Format(
    "JPEG",
    (".jpg", ".jpeg"),
    rb"\xff\xd8\xff",
    read_header,
    write_with_pillow,
    read_suffixes=(".jpe", ".jfif"),
    dtypes=(torch.uint8,),
    channels=(1, 3),
    largest_side=65500,
    lossy=True,
)
