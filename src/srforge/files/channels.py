"""Grey, RGB and RGBA photographs side by side. Channels are the third axis from the end."""

import torch
from torch import Tensor

from srforge.errors import BadFileError
from srforge.files.raster import ImageInfo


def split_alpha(pixels: Tensor, info: ImageInfo) -> tuple[Tensor, Tensor | None]:
    """The colour channels, and the alpha channel if the file has one."""
    return (pixels[..., :-1, :, :], pixels[..., -1:, :, :]) if info.alpha else (pixels, None)


def matched_channels(info: ImageInfo, channels: int) -> int:
    """Return `channels` if `match_channels` can give that many for this file; refuse otherwise."""
    colours = info.channels - info.alpha
    if channels == info.channels or channels == colours or (info.photograph and channels == 3):
        return channels
    raise BadFileError(
        f"{info.path} has {info.channels} channel(s) where {channels} are needed. Convert it to "
        f"{channels}, or leave it out."
    )


def match_channels(pixels: Tensor, channels: int, info: ImageInfo) -> Tensor:
    """A view with `channels` channels: a photograph's alpha is set aside and its grey repeated."""
    if matched_channels(info, channels) == info.channels:
        return pixels
    colour, _ = split_alpha(pixels, info)
    return colour.expand(*colour.shape[:-3], channels, -1, -1)


def to_grey(rgb: Tensor) -> Tensor:
    """MATLAB's `rgb2gray`, in the type of the input. Three equal channels give that channel."""
    red, green, blue = (rgb if rgb.is_floating_point() else rgb.to(torch.float64)).split(1, -3)
    grey = green + 0.298936021293775 * (red - green) + 0.114020904255103 * (blue - green)
    return grey if rgb.is_floating_point() else grey.add_(0.5).floor_().to(rgb.dtype)
