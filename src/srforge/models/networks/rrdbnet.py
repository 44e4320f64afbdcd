"""RRDBNet, the generator of Wang et al., "ESRGAN", ECCV Workshops 2018."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import Residual, conv, stages

RESIDUAL_SCALE = 0.2
SLOPE = 0.2


class DenseBlock(nn.Module):
    """Five convolutions, each of which sees the input and all the results before it."""

    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        self.grow = nn.ModuleList(conv(features + i * growth, growth) for i in range(4))
        self.merge = conv(features + 4 * growth, features)
        with torch.no_grad():
            for layer in *self.grow, self.merge:
                nn.init.kaiming_normal_(layer.get_parameter("weight")).mul_(0.1)
                layer.get_parameter("bias").zero_()

    def forward(self, features: Tensor) -> Tensor:
        seen = features
        for layer in self.grow:
            seen = torch.cat([seen, functional.leaky_relu_(layer(seen), SLOPE)], 1)
        return torch.add(features, self.merge(seen), alpha=RESIDUAL_SCALE)


class RRDBNet(Model):
    """Residual-in-residual dense blocks, then nearest-neighbour enlargements with convolutions.

    Args:
        scale: The factor of enlargement.
        channels: Channels of the input and of the output.
        features: The width of the trunk.
        blocks: The number of residual-in-residual blocks, of three dense blocks each.
        growth: The channels that each layer of a dense block adds.
    """

    any_layout = True

    def __init__(
        self, scale: int, channels: int = 3, features: int = 64, blocks: int = 23, growth: int = 32
    ) -> None:
        super().__init__()
        check_sizes(
            "RRDBNet",
            scale=scale,
            channels=channels,
            features=features,
            blocks=blocks,
            growth=growth,
        )
        self.scale, self.channels, self.reach = scale, channels, 15 * blocks + 4
        self.head = conv(channels, features)
        self.body = Residual()
        for _ in range(blocks):
            dense = (DenseBlock(features, growth) for _ in range(3))
            self.body.append(Residual(*dense, weight=RESIDUAL_SCALE))
        self.body.append(conv(features, features))
        self.tail = nn.Sequential()
        for factor in *stages(scale), 1:
            if factor > 1:
                self.tail.append(nn.Upsample(scale_factor=factor))
            self.tail.extend([conv(features, features), nn.LeakyReLU(SLOPE, inplace=True)])
        self.tail.append(conv(features, channels))

    def forward(self, image: Tensor) -> Tensor:
        check_images(self, image, self.channels)
        return self.tail(self.body(self.head(image)))
