"""FSRCNN: Dong, Loy and Tang, "Accelerating the Super-Resolution CNN", ECCV 2016."""

import torch
from torch import Tensor, nn

from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import conv


class FSRCNN(Model):
    """Extraction, shrinking, mapping, expansion and a 9×9 transposed convolution.

    The defaults are the paper's FSRCNN(56, 12, 4), which with one channel has 12,464 weights
    beside its biases and slopes. It starts out as a bilinear enlargement.

    Args:
        scale: The factor of enlargement.
        channels: Channels of the input and of the output.
        features: The paper's d.
        shrunk: The paper's s.
        depth: The paper's m.
    """

    any_layout = True

    def __init__(
        self, scale: int, channels: int = 3, features: int = 56, shrunk: int = 12, depth: int = 4
    ) -> None:
        super().__init__()
        check_sizes("FSRCNN", scale=scale, channels=channels, features=features, shrunk=shrunk)
        check_sizes("FSRCNN", depth=depth, minimum=0)
        kernel = max(9, 2 * scale)  # Past ×4, nine taps no longer span two input pixels.
        self.scale, self.channels, self.reach = scale, channels, 3 + depth + 3 // scale
        self.body = nn.Sequential()
        mapping = [conv(shrunk, shrunk) for _ in range(depth)]
        extract, shrink = conv(channels, features, 5), conv(features, shrunk, 1)
        for layer in extract, shrink, *mapping, conv(shrunk, features, 1):
            nn.init.kaiming_normal_(layer.weight, a=0.25)
            nn.init.zeros_(layer.get_parameter("bias"))
            self.body.extend([layer, nn.PReLU(layer.out_channels)])
        padding = (kernel - scale + 1) // 2
        self.enlarge = nn.ConvTranspose2d(
            features, channels, kernel, scale, padding, output_padding=(kernel - scale) % 2
        )
        nn.init.normal_(self.enlarge.weight, std=1e-4)
        nn.init.zeros_(self.enlarge.get_parameter("bias"))
        self._carry_image(min(channels, features, shrunk), padding + (scale - 1) / 2)

    @torch.no_grad()
    def _carry_image(self, count: int, centre: float) -> None:
        """Lead the image through the first features, since no skip connection does."""
        for layer in self.body:
            if isinstance(layer, nn.Conv2d):
                nn.init.dirac_(layer.weight[:count])
            else:
                layer.get_parameter("weight")[:count] = 1
        taps = torch.arange(self.enlarge.kernel_size[0])
        tent = (1 - (taps - centre).abs() / self.scale).clamp(min=0)
        for channel in range(count):
            self.enlarge.weight[channel, channel] = tent.outer(tent)

    def forward(self, image: Tensor) -> Tensor:
        check_images(self, image, self.channels)
        return self.enlarge(self.body(image - 0.5)) + 0.5
