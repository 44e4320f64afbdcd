"""HighRes-net: Deudon et al., "Recursive Fusion for Multi-Frame Super-Resolution", 2020."""

import torch
from torch import Tensor, nn

from srforge.data import FieldSpec
from srforge.errors import BadValueError
from srforge.models.checks import check_images, check_sizes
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
        self.encode = nn.Sequential(
            conv(2 * channels, features),
            nn.PReLU(),
            *(_block(features) for _ in range(blocks)),
            conv(features, features),
        )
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
        reference = _median(frames, real)
        states = _per_frame(self.encode, torch.cat([frames, reference.expand_as(frames)], 2))
        while states.shape[1] > 1:
            # Fusing neighbours keeps the padding at the end, where it cannot change the pairs.
            paired = states.shape[1] // 2 * 2
            left, right = states[:, 0:paired:2], states[:, 1:paired:2]
            fused = left + _per_frame(self.fuse, torch.cat([left, right], 2))
            fused = torch.where(real[:, 1:paired:2], fused, left)
            states, real = torch.cat([fused, states[:, paired:]], 1), real[:, ::2]
        sharp = self.decode(states[:, 0])
        return resize(reference[:, 0], self.scale) + sharp if self.residual else sharp

    def _real_frames_first(self, frames: Tensor, alphas: Tensor | None) -> tuple[Tensor, Tensor]:
        """`[B, T, C, H, W]` frames with the padding last and zeroed, and which are real."""
        batch, count = frames.shape[:2]
        if alphas is None:
            return frames, frames.new_ones(batch, count, 1, 1, 1, dtype=torch.bool)
        if alphas.shape != (batch, count):
            raise BadValueError(
                f"HighResNet needs one alpha for each frame, {[batch, count]}, "
                f"not {list(alphas.shape)}."
            ).at(self, "io.inputs.alphas")
        ranks = torch.arange(count, device=frames.device) + count * (alphas == 0).long()
        ranks, order = ranks[..., None, None, None].sort(1)
        real = ranks < count
        return torch.where(real, frames.gather(1, order.expand_as(frames)), 0), real


def _block(features: int) -> Residual:
    return Residual(conv(features, features), nn.PReLU(), conv(features, features), nn.PReLU())


def _per_frame(layers: nn.Module, frames: Tensor) -> Tensor:
    return layers(frames.flatten(0, 1)).unflatten(0, (frames.shape[0], frames.shape[1]))


def _median(frames: Tensor, real: Tensor) -> Tensor:
    """The lower median of the real frames, as a stack of one."""
    ranked = torch.where(real, frames, torch.inf).sort(1).values
    count = real.sum(1, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    return torch.where(count > 0, ranked.gather(1, middle.expand_as(frames[:, :1])), 0)
