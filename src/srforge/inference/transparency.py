"""A photograph's opacity, and colours for a model that leave out what lies hidden under it."""

import torch
from torch import Tensor
from torch.nn import functional

from srforge import files
from srforge.dataset.sources.reading import Slices, read_around
from srforge.ops.fill import continued

_FILL_PIXELS = 16
_FAINT = 1 / 8


def is_transparent(image: files.ImageFile) -> bool:
    """Whether it is a photograph with alpha or with a transparent colour."""
    info = image.info
    if not info.photograph or info.alpha_masks or info.units:
        return False
    return info.alpha or (image.metadata.transparent is not None and not image.place)


def opacity(image: files.ImageFile, pixels: Tensor) -> Tensor:
    """`[1, H, W]` from 0 to 1, for a window of the image's pixels."""
    if image.info.alpha:
        return files.to_float(pixels[-1:])
    clear = torch.tensor(image.metadata.transparent)[:, None, None]
    return (pixels.int() != clear).any(0, keepdim=True).float()


def visible_pixels(image: files.ImageFile, window: Slices, white: float | None) -> Tensor | None:
    """A window as floats, with the visible colours continued under transparency.

    None if all around it is opaque.
    """
    raster, inner = read_around(image, window, _FILL_PIXELS + 1)
    alpha = opacity(image, raster.pixels)
    if alpha.min() >= 1:
        return None
    colours = files.to_float(files.split_alpha(raster.pixels, image.info)[0], white)
    if image.metadata.premultiplied:
        colours = colours / alpha.clamp(min=1e-9)
    # A pixel that hardly shows beside its neighbours takes their colour too.
    own = (alpha / (_FAINT * functional.max_pool2d(alpha, 3, 1, 1)).clamp(min=1e-9)).clamp(max=1)
    shown, total = (functional.avg_pool2d(each, 3, 1, 1) for each in (alpha, alpha * colours))
    colours = torch.lerp(total / shown.clamp(min=1e-9), colours, own)
    colours = continued(colours, alpha > 0, _FILL_PIXELS)
    return (torch.cat([colours, alpha]) if image.info.alpha else colours)[:, *inner]
