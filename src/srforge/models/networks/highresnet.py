"""HighRes-net: Deudon et al., "Recursive Fusion for Multi-Frame Super-Resolution", 2020."""

import torch
from torch import Tensor, nn

from srforge.data import FieldSpec
from srforge.models.checks import check_images, check_sizes
from srforge.models.frames import median, per_frame, real_frames
from srforge.models.model import Model
from srforge.models.networks.layers import Residual, conv, zeroed
from srforge.ops.resize import resize


class HighResNet(Model):
    """Encodes each frame beside the median frame, fuses them two at a time, and decodes.

    `lrs` is `[B, C, T, H, W]` for any `T`. Frames whose `alphas` (`[B, T]`) are 0 are padding:
    wherever they stand and whatever they hold, the result is that of the other frames alone.

    Args:
        scale: The factor of enlargement.
        channels: Channels of each frame and of the output.
        features: The width of the hidden states.
        blocks: Residual blocks in the encoder.
        residual: Add the result to the enlarged median frame, so that training starts from that.
            The paper's network does not.
    """

    any_layout = True

    def __init__(
        self,
        scale: int,
        channels: int = 1,
        features: int = 64,
        blocks: int = 2,
        residual: bool = True,
    ) -> None:
        super().__init__()
        check_sizes("HighResNet", scale=scale, channels=channels, features=features)
        check_sizes("HighResNet", blocks=blocks, minimum=0)
        self.scale, self.channels, self.residual = scale, channels, residual
        self.encode = encoder(channels, features, blocks)
        self.fuse = nn.Sequential(_block(2 * features), conv(2 * features, features), nn.PReLU())
        last = conv(features, channels, 1)
        self.decode = nn.Sequential(
            nn.ConvTranspose2d(features, features, scale, stride=scale),
            nn.PReLU(),
            zeroed(last) if residual else last,
        )

    def input_spec(self, parameter: str) -> FieldSpec:
        return FieldSpec(channels=self.channels, frames=True)

    def forward(self, lrs: Tensor, alphas: Tensor | None = None) -> Tensor:
        check_images(self, lrs, self.channels, "BCTHW")
        frames, real = self._real_frames_first(lrs.transpose(1, 2), alphas)
        reference = median(frames, real)
        states = per_frame(self.encode, torch.cat([frames, reference.expand_as(frames)], 2))
        while states.shape[1] > 1:
            # Fusing neighbours keeps the padding at the end, where it cannot change the pairs.
            paired = states.shape[1] // 2 * 2
            left, right = states[:, 0:paired:2], states[:, 1:paired:2]
            fused = left + per_frame(self.fuse, torch.cat([left, right], 2))
            fused = torch.where(real[:, 1:paired:2], fused, left)
            states, real = torch.cat([fused, states[:, paired:]], 1), real[:, ::2]
        sharp = self.decode(states[:, 0])
        return resize(reference[:, 0], self.scale) + sharp if self.residual else sharp

    def _real_frames_first(self, frames: Tensor, alphas: Tensor | None) -> tuple[Tensor, Tensor]:
        """`[B, T, C, H, W]` frames with the padding last and zeroed, and which are real."""
        real, count = real_frames(self, frames, alphas), frames.shape[1]
        if alphas is None:
            return frames, real
        ranks = torch.arange(count, device=frames.device).view(-1, 1, 1, 1) + count * (~real).long()
        ranks, order = ranks.sort(1)
        real = ranks < count
        return torch.where(real, frames.gather(1, order.expand_as(frames)), 0), real


def encoder(channels: int, features: int, blocks: int) -> nn.Sequential:
    """The features of a frame that is stacked on a reference frame."""
    return nn.Sequential(
        conv(2 * channels, features),
        nn.PReLU(),
        *(_block(features) for _ in range(blocks)),
        conv(features, features),
    )


def _block(features: int) -> Residual:
    return Residual(conv(features, features), nn.PReLU(), conv(features, features), nn.PReLU())
