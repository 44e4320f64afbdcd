"""EDSR: Lim et al., "Enhanced Deep Residual Networks for Single Image Super-Resolution", 2017."""

from torch import Tensor, nn

from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import Residual, conv, residual_block, stages


class EDSR(Model):
    """Residual blocks without normalisation, then pixel shuffles.

    The defaults are the paper's baseline. Its large model has `features=256`, `blocks=32` and
    `residual_scale=0.1`. Images are centred on 0.5, not on the mean of one training set.

    Args:
        scale: The factor of enlargement.
        channels: Channels of the input and of the output.
        features: The width of the blocks.
        blocks: The number of residual blocks.
        residual_scale: The factor on each block's residual.
    """

    any_layout = True

    def __init__(
        self,
        scale: int,
        channels: int = 3,
        features: int = 64,
        blocks: int = 16,
        residual_scale: float = 1.0,
    ) -> None:
        super().__init__()
        check_sizes("EDSR", scale=scale, channels=channels, features=features, blocks=blocks)
        self.scale, self.channels, self.reach = scale, channels, 2 * blocks + 4
        self.head = conv(channels, features)
        self.body = Residual(
            *(residual_block(features, residual_scale) for _ in range(blocks)),
            conv(features, features),
        )
        self.tail = nn.Sequential()
        for factor in stages(scale):
            self.tail.extend([conv(features, features * factor**2), nn.PixelShuffle(factor)])
        self.tail.append(conv(features, channels))

    def forward(self, image: Tensor) -> Tensor:
        check_images(self, image, self.channels)
        return self.tail(self.body(self.head(image - 0.5))) + 0.5
