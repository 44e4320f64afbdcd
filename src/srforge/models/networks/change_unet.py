"""FC-Siam-diff: Daudt et al., "Fully Convolutional Siamese Networks for Change Detection", 2018."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.data.growth import Size
from srforge.errors import BadValueError
from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import conv, normalised_convs, padded


class ChangeUNet(Model):
    """A U-Net that encodes two dates with the same weights and skips their differences across.

    Returns logits `[B, classes, H, W]`, for images of any size.

    Args:
        channels: Channels of each image.
        classes: 2 for `CrossEntropy` on unchanged and changed; 1 for `BinaryCrossEntropy`.
        features: The width of the first level, which doubles on each of the next three.
        dropout: The share of channels dropped after each layer while training.
    """

    any_layout = True
    output_kinds = ("logits",)
    reach = 128
    size_multiple = 16

    def __init__(
        self, channels: int = 3, classes: int = 2, features: int = 16, dropout: float = 0.2
    ) -> None:
        super().__init__()
        check_sizes("ChangeUNet", channels=channels, classes=classes, features=features)
        if not 0 <= dropout < 1:
            raise BadValueError(
                f"ChangeUNet needs a dropout of at least 0 and below 1, not {dropout}."
            ).at(None, "params.dropout")
        self.channels = channels
        self.encoder, self.enlarge, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, depth in enumerate([2, 2, 3, 3]):
            width = features * 2**level
            finer = [width // 2] if level else []
            self.encoder.append(normalised_convs((finer or [channels]) + [width] * depth, dropout))
            self.enlarge.append(nn.ConvTranspose2d(width, width, 3, 2, 1, output_padding=1))
            self.decoder.append(
                normalised_convs([2 * width] + [width] * (depth - 1) + finer, dropout)
            )
        self.classify = conv(features, classes)

    def grown(self, size: Size) -> Size:
        return size._replace(channels=self.classify.out_channels)

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        check_images(self, before, self.channels)
        check_images(self, after, self.channels)
        if before.shape != after.shape:
            raise BadValueError(
                f"ChangeUNet needs two images of one size, not {list(before.shape)} before "
                f"and {list(after.shape)} after."
            ).at(self, "io.inputs")
        batch, _, height, width = before.shape
        both = padded(torch.cat([before, after]), self.size_multiple)
        differences = []
        for layers in self.encoder:
            both = layers(both)
            differences.append((both[:batch] - both[batch:]).abs())
            both = functional.max_pool2d(both, 2)
        features = both[batch:]
        for level in 3, 2, 1, 0:
            joined = torch.cat([self.enlarge[level](features), differences[level]], 1)
            features = self.decoder[level](joined)
        return self.classify(features)[..., :height, :width]
