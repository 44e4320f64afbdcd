"""The bicubic baseline of `score` and `test`, whose pixels are those of `predict bicubic`."""

import torch
from torch import Tensor

from srforge.files import to_float, to_stored
from srforge.ops.fill import continued
from srforge.ops.resize import resize


def bicubic(image: Tensor, valid: Tensor | None, size: tuple[int, int], eight_bit: bool) -> Tensor:
    """Stored values, or floats with white as 1, enlarged to `size` in their own type.

    What came from an 8-bit file is rounded after each axis, as by MATLAB. Gaps are filled first,
    since the zeros that stand for no-data would leave dark fringes.
    """
    if valid is None and image.dtype == torch.uint8:
        return resize(image, size=size)
    values = to_float(image)
    if valid is not None:
        values = continued(values, valid.expand_as(values))
    return to_stored(resize(values, size=size, levels=255 if eight_bit else None), image.dtype)
