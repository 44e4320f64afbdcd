"""A small network that trains in a minute."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import conv, zeroed
from srforge.ops.resize import resize

# The detail is small beside the features, so its layer should take smaller steps than they do.
DETAIL_GAIN = 0.25
# Edges are faint, and a gate acts only on features of some size.
GATED_GAIN = 4


class Compact(Model):
    """Plain convolutions at low resolution and a pixel shuffle, added to a bicubic base.

    Before training it is that bicubic enlargement.

    Args:
        scale: The factor of enlargement; 1 for restoration.
        channels: Channels of the input and of the output.
        features: The width of the hidden layers.
        depth: The number of convolutions between the first and the last.
        log_var: Also return a log-variance for each output value, as a second result.
        gated: Pair the convolutions into residual blocks with gates, which suits deep networks.
    """

    any_layout = True
    phases: Tensor

    def __init__(
        self,
        scale: int,
        channels: int = 3,
        features: int = 32,
        depth: int = 4,
        log_var: bool = False,
        gated: bool = False,
    ) -> None:
        super().__init__()
        check_sizes("Compact", scale=scale, channels=channels, features=features)
        check_sizes("Compact", depth=depth, minimum=0)
        self.scale, self.channels, self.reach = scale, channels, depth + 2
        self.body = nn.Sequential(_edge_filters(channels, features), nn.ReLU(inplace=True))
        if gated:
            self.body[1] = GatedBlocks(features, depth // 2)
        for _ in range(depth % 2 if gated else depth):
            self.body.extend([_near_identity(features), nn.ReLU(inplace=True)])
        self.detail = zeroed(conv(features, channels * scale**2))
        self.log_var = zeroed(conv(features, channels * scale**2)) if log_var else None
        self.to(memory_format=torch.channels_last)
        self.register_buffer("phases", _bicubic_phases(scale), persistent=False)

    def forward(self, image: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        check_images(self, image, self.channels)
        padded = functional.pad(image, (2, 2, 2, 2), mode="replicate")
        features = self.body(2 * padded[..., 1:-1, 1:-1] - 1)
        sharp = torch.add(self._base(padded), self.detail(features), alpha=DETAIL_GAIN)
        sharp = functional.pixel_shuffle(sharp, self.scale)
        if self.log_var is None:
            return sharp
        return sharp, functional.pixel_shuffle(self.log_var(features), self.scale)

    def _base(self, padded: Tensor) -> Tensor:
        """The bicubic enlargement before its pixel shuffle: one small convolution."""
        batch, _, height, width = padded.shape
        # Half precision would lose grey levels here, though not in the detail.
        with torch.autocast(padded.device.type, enabled=False):
            planes = padded.reshape(-1, 1, height, width).to(self.phases.dtype)
            base = functional.conv2d(planes, self.phases)
        base = base.reshape(batch, -1, height - 4, width - 4)
        return base.contiguous(memory_format=torch.channels_last)


class GatedBlocks(nn.Module):
    """Residual blocks, each let through as far as a gate on its input says."""

    def __init__(self, features: int, count: int) -> None:
        super().__init__()
        self.blocks, self.gates = nn.ModuleList(), nn.ModuleList()
        for _ in range(count):
            first, second = conv(features, features), conv(features, features)
            for layer in first, second:
                nn.init.zeros_(layer.get_parameter("bias"))
            self.blocks.append(nn.Sequential(first, nn.ReLU(inplace=True), second))
            self.gates.append(nn.Conv2d(features, features, 1))

    def forward(self, features: Tensor) -> Tensor:
        features = GATED_GAIN * features
        for block, gate in zip(self.blocks, self.gates, strict=True):
            features = torch.addcmul(features, block(features), gate(features).sigmoid(), value=2)
        return features / GATED_GAIN


def _bicubic_phases(scale: int) -> Tensor:
    """The 5×5 kernel of each of the `scale²` positions within an enlarged pixel."""
    taps = resize(torch.eye(5), size=(5 * scale, 5))[2 * scale : 3 * scale]
    return torch.einsum("ai,bj->abij", taps, taps).reshape(scale**2, 1, 5, 5)


@torch.no_grad()
def _edge_filters(channels: int, features: int) -> nn.Conv2d:
    """Filters that start out blind to brightness, which the base already carries."""
    layer = nn.Conv2d(channels, features, 3)
    layer.weight -= layer.weight.mean((2, 3), keepdim=True)
    layer.get_parameter("bias").zero_()
    return layer


@torch.no_grad()
def _near_identity(features: int) -> nn.Conv2d:
    """A layer that starts by passing its input on: a skip connection that costs no time."""
    layer = conv(features, features)
    layer.weight[:, :, 1, 1] += torch.eye(features)
    layer.get_parameter("bias").zero_()
    return layer
