"""Building blocks that several networks share."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv(inputs: int, outputs: int, kernel: int = 3, bias: bool = True) -> nn.Conv2d:
    """A convolution that keeps the image's size."""
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias)


def zeroed[Layer: nn.Module](layer: Layer) -> Layer:
    """The layer with all weights at zero, so that what it adds to starts out unchanged."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def stages(scale: int) -> list[int]:
    """The factors in which a network reaches `scale`: doublings, then whatever remains.

    >>> stages(1), stages(3), stages(4), stages(6)
    ([], [3], [2, 2], [2, 3])
    """
    if scale % 2 == 0:
        return [2, *stages(scale // 2)]
    return [scale] if scale > 1 else []


class Residual(nn.Sequential):
    """`x + weight * layers(x)`."""

    def __init__(self, *layers: nn.Module, weight: float = 1.0) -> None:
        super().__init__(*layers)
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        return torch.add(input, super().forward(input), alpha=self.weight)


def residual_block(features: int, weight: float) -> Residual:
    """EDSR's block: two convolutions around a ReLU, without normalisation."""
    layers = conv(features, features), nn.ReLU(inplace=True), conv(features, features)
    return Residual(*layers, weight=weight)


def normalised_convs(widths: list[int], dropout: float = 0) -> nn.Sequential:
    """A U-Net's layers: a convolution, batch statistics and a ReLU from each width to the next."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        layers.append(nn.Dropout2d(dropout))
    return layers


def padded(images: Tensor, multiple: int) -> Tensor:
    """The images with their last row and column repeated up to a multiple."""
    height, width = images.shape[-2:]
    tall, wide = ((side + multiple - 1) // multiple * multiple for side in (height, width))
    return functional.pad(images, (0, wide - width, 0, tall - height), mode="replicate")
