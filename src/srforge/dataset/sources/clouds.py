"""Where a Sentinel-2 product's scene classification shows the ground."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from srforge import files
from srforge.errors import BadFileError
from srforge.files.geo.sentinel2 import band_files, product_of
from srforge.files.place import window_of

# No-data, defects, cloud shadow, cloud of medium and of high probability, and cirrus.
_UNCLEAR = (0, 1, 3, 8, 9, 10)


def classification_of(path: Path) -> Path | None:
    """The SCL file of a band's product. Level-1C has none, and nor has a file outside a product."""
    if (product := product_of(path)) is None or not (product / "MTD_MSIL2A.xml").is_file():
        return None
    if (found := band_files(product).get("SCL")) is None:
        raise BadFileError(
            f"{product} has no SCL file, which says where the clouds are. Download it, or set "
            "mask_clouds: false (for score, --no-mask-clouds)."
        )
    return found


def clear_pixels(image: files.ImageFile, rows: slice, columns: slice) -> Tensor | None:
    """`[1, H, W]`, false where any part of a pixel of this window is under cloud or its shadow."""
    if (path := classification_of(image.info.path)) is None:
        return None
    spans = window_of(rows, columns, image.info)
    return _clear(path, path.stat().st_ctime_ns, image.full_size, spans).clone()


@functools.lru_cache(maxsize=8)  # The bands of one resolution share it.
def _clear(
    path: Path, changed: int, size: tuple[int, int], spans: tuple[tuple[int, int], ...]
) -> Tensor:
    with files.open_image(path, "labels") as scl:
        _, height, width = scl.info.shape
        if height * size[1] != width * size[0]:
            raise BadFileError(f"{path} does not cover its product's bands. Download it again.")
        # The smallest square that holds whole pixels of both has these sides.
        own, theirs = (side // math.gcd(size[0], height) for side in (size[0], height))
        cells = [(start // own, -(-stop // own)) for start, stop in spans]
        classes = scl.read(*(slice(low * theirs, high * theirs) for low, high in cells)).pixels
    unclear = torch.isin(classes.byte(), torch.tensor(_UNCLEAR).byte())
    if own != theirs:
        unclear = unclear.repeat_interleave(own, 1).repeat_interleave(own, 2)
    if theirs > 1 and own != theirs:
        unclear = functional.max_pool2d(unclear.float(), theirs) > 0
    return ~unclear[:, *(slice(start % own, start % own + stop - start) for start, stop in spans)]
