"""A small network that trains in a minute."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srforge.models.checks import check_counts, check_images
from srforge.models.layers import conv, zeroed
from srforge.models.model import Model


class Compact(Model):
    """Plain convolutions at low resolution and a pixel shuffle, added to an interpolated base.

    Args:
        scale: The factor of enlargement; 1 for restoration.
        channels: Channels of the input and of the output.
        features: The width of the hidden layers.
        depth: The number of convolutions between the first and the last.
        log_var: Also return a log-variance for each output value, as a second result.
    """

    learning_rate = 3e-3

    def __init__(
        self,
        scale: int,
        channels: int = 3,
        features: int = 32,
        depth: int = 4,
        log_var: bool = False,
    ) -> None:
        super().__init__()
        check_counts(self, scale=scale, channels=channels, features=features)
        check_counts(self, least=0, depth=depth)
        self.scale, self.channels, self.reach = scale, channels, depth + 2
        self.body = nn.Sequential()
        for inputs in [channels] + [features] * depth:
            self.body.extend([conv(inputs, features), nn.LeakyReLU(0.1, inplace=True)])
        self.detail = zeroed(conv(features, channels * scale**2))
        self.log_var = zeroed(conv(features, channels * scale**2)) if log_var else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        check_images(self, image, self.channels)
        features = self.body(image - 0.5)
        base = F.interpolate(image, scale_factor=self.scale, mode="bilinear")
        sharp = base + F.pixel_shuffle(self.detail(features), self.scale)
        if self.log_var is None:
            return sharp
        return sharp, F.pixel_shuffle(self.log_var(features), self.scale)
