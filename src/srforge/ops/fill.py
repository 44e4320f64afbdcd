"""Values for the gaps in an image."""

import torch
from torch import Tensor
from torch.nn import functional

FILL_PIXELS = 6


def continued(image: Tensor, valid: Tensor, pixels: int = FILL_PIXELS) -> Tensor:
    """Grow the valid area by the means of neighbours, so that its edge is not drawn towards 0.

    What lies further than `pixels` from a valid pixel becomes 0.

    >>> continued(torch.tensor([[[4.0, torch.nan, 2.0]]]), torch.tensor([[[True, False, True]]]))
    tensor([[[4., 3., 2.]]])
    """
    image = image.masked_fill(~valid, 0)
    for _ in range(pixels if valid.any() else 0):
        share, total = (functional.avg_pool2d(t, 3, 1, 1) for t in (valid.float(), image))
        image, valid = torch.where(valid | (share == 0), image, total / share), share > 0
    return image
