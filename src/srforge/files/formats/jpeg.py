"""JPEG."""

from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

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
from srforge.files.metadata import ARTIST, COPYRIGHT, Metadata, from_exif

_IPTC_RECORDS = {ARTIST: (2, 80), COPYRIGHT: (2, 116)}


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
            inks: Image.Image = image
            if pixels is not None:
                inks = Image.frombuffer("CMYK", image.size, pixels, "raw", "CMYK;I")
            return np.array(_as_printed(inks, image.info.get("icc_profile")))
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
        metadata=lambda: _metadata(image),
    )


def _as_printed(inks: Any, profile: bytes | None) -> Any:
    """CMYK as sRGB, by its profile if it has a usable one."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError):
        if profile:
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(inks, BytesIO(profile), screen, outputMode="RGB")
    return inks.convert("RGB")


def _metadata(image: Any) -> Metadata:
    from PIL import IptcImagePlugin

    info, iptc = image.info, None
    with suppress(Exception):  # As for EXIF.
        iptc = IptcImagePlugin.getiptcinfo(image)
    credits = {tag: (iptc or {}).get(record) for tag, record in _IPTC_RECORDS.items()}
    return from_exif(
        info.get("exif"),
        {tag: b"; ".join(v) if isinstance(v, list) else v for tag, v in credits.items()},
        profile=None if image.mode == "CMYK" else info.get("icc_profile"),
        dpi=info.get("dpi") if info.get("jfif_unit") else None,  # Pillow would make up 72.
        xmp=info.get("xmp"),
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
    has_quality=True,
    profile=True,
)
