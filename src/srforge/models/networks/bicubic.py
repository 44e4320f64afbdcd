"""The baseline of the literature."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from srforge.data import map_tensors
from srforge.errors import check_whole
from srforge.models.checks import check_sizes
from srforge.models.model import Model
from srforge.ops.resize import resize


class Bicubic(Model):
    """Enlargement with MATLAB's bicubic kernel. A dict of bands is enlarged band by band.

    Args:
        scale: The factor of enlargement.
        levels: With 255, rounds and clips after each axis, as MATLAB does on 8-bit files.
    """

    any_layout = True
    reach = 2

    def __init__(self, scale: int, levels: int | None = None) -> None:
        super().__init__()
        check_sizes("Bicubic", scale=scale)
        if levels is not None:
            check_whole("Bicubic", "levels", levels, 1)
        self.scale, self.levels = scale, levels

    def for_files(self, dtypes: Collection[torch.dtype]) -> Model:
        if self.levels or set(dtypes) != {torch.uint8}:
            return self
        rounding = Bicubic(self.scale, levels=255)
        rounding.binding = self.binding
        return rounding

    def forward(self, image: Tensor | Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        return map_tensors(lambda band: resize(band, self.scale, levels=self.levels), image)
