"""BMP."""

from typing import BinaryIO

import numpy as np
import torch

from srforge.files.formats.base import Format, Header, write_with_pillow
from srforge.files.metadata import from_exif


def read_header(file: BinaryIO) -> Header:
    from PIL import Image
    from PIL.BmpImagePlugin import BmpImageFile

    image = BmpImageFile(file)
    width, height = image.size
    codec, _, offset, layout = image.tile[0]
    assert isinstance(layout, tuple)
    if codec == "raw" and offset + layout[1] * height > file.seek(0, 2):
        raise EOFError("the end is missing")

    def decode() -> np.ndarray:
        if codec == "raw" and image.mode in ("1", "L"):
            # Pillow takes the depth of a grey file from its palette's length, which may be shorter.
            file.seek(14)
            info = file.read(16)
            depth = info[10 if info[0] == 12 else 14]
            file.seek(offset)
            packing = "P" if depth == 8 else f"P;{depth}"
            return np.array(
                Image.frombytes("P", image.size, file.read(), "raw", packing, *layout[1:])
            )
        return np.array(image).astype(np.uint8, copy=False)

    palette = None
    if image.mode == "P":
        assert image.palette is not None
        palette = np.frombuffer(bytes(image.palette.palette), np.uint8)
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
        metadata=lambda: from_exif(None, dpi=image.info.get("dpi")),
    )


BMP = Format(
    "BMP",
    (".bmp",),
    b"BM",
    read_header,
    write_with_pillow,
    read_suffixes=(".dib",),
    dtypes=(torch.uint8,),
    channels=(1, 3),
)
