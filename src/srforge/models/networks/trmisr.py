"""TR-MISR: An et al., "Multiimage Super-Resolution Based on Feature Fusion With Transformers"."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.data import FieldSpec
from srforge.errors import BadValueError
from srforge.models.checks import check_images, check_sizes
from srforge.models.frames import median, per_frame, real_frames
from srforge.models.model import Model
from srforge.models.networks.highresnet import encoder
from srforge.models.networks.layers import conv

# Pixels fused at once: what stays in a CPU's cache, and what a GPU's attention kernels take.
_CPU_PIXELS, _GPU_PIXELS = 128, 32768
_REFERENCE_FRAMES = 9
_LAYER = r"superres\.transformer\.layers\.(\d+)\."
_PUBLISHED_NAMES = {
    r"encode\.init_layer": "encode",
    r"superres\.cls_token": "token",
    _LAYER + r"0\.fn\.norm": r"layers.\1.norm",
    _LAYER + r"0\.fn\.fn\.to_qkv": r"layers.\1.qkv",
    _LAYER + r"0\.fn\.fn\.to_out\.0": r"layers.\1.mix",
    _LAYER + r"1\.fn\.norm": r"layers.\1.mlp.0",
    _LAYER + r"1\.fn\.fn\.net\.0": r"layers.\1.mlp.1",
    _LAYER + r"1\.fn\.fn\.net\.3": r"layers.\1.mlp.3",
    r"decode\.final": "decode",
}


class TRMISR(Model):
    """Encodes each frame as `HighResNet` does, and fuses each pixel's frames with a transformer.

    `lrs` is `[B, C, T, H, W]`, and frames whose `alphas` are 0 are padding. The reference is the
    median of the first nine frames, which should be the clearest. The result is given its mean,
    since the published weights leave the brightness arbitrary.

    Args:
        scale: The factor of enlargement.
        channels: Channels of each frame and of the output.
        features: The width of the encoder and of the transformer, whose MLP is twice as wide.
        blocks: Residual blocks in the encoder.
        depth: Layers of the transformer.
        heads: Its heads of attention.
    """

    any_layout = True

    def __init__(
        self,
        scale: int,
        channels: int = 1,
        features: int = 64,
        blocks: int = 2,
        depth: int = 6,
        heads: int = 8,
    ) -> None:
        super().__init__()
        check_sizes("TRMISR", scale=scale, channels=channels, features=features)
        check_sizes("TRMISR", depth=depth, heads=heads)
        check_sizes("TRMISR", blocks=blocks, minimum=0)
        if features % heads:
            raise BadValueError(
                f"The features of TRMISR, {features}, must be a multiple of its {heads} heads."
            ).at(None, "params.features")
        self.scale, self.channels, self.blocks = scale, channels, blocks
        self.encode = encoder(channels, features, blocks).to(memory_format=torch.channels_last)
        self.token = nn.Parameter(torch.randn(1, 1, features))
        self.layers = nn.ModuleList(_Layer(features, heads) for _ in range(depth))
        self.decode = nn.Sequential(
            conv(features, channels * scale**2, 1), nn.PReLU(), nn.PixelShuffle(scale)
        )

    def input_spec(self, parameter: str) -> FieldSpec:
        return FieldSpec(channels=self.channels, frames=True)

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        names = _PUBLISHED_NAMES | {r"encode\.final\.0": f"encode.{self.blocks + 2}"}
        names |= {rf"encode\.res_layers\.{k}\.block": f"encode.{k + 2}" for k in range(self.blocks)}
        for theirs, ours in names.items():
            weights = {re.sub(f"^{theirs}", ours, name): each for name, each in weights.items()}
        return weights

    def forward(self, lrs: Tensor, alphas: Tensor | None = None) -> Tensor:
        check_images(self, lrs, self.channels, "BCTHW")
        real = real_frames(self, lrs.transpose(1, 2), alphas)
        frames = torch.where(real, lrs.transpose(1, 2), 0)
        reference = median(frames, real & (real.cumsum(1) <= _REFERENCE_FRAMES))
        states = per_frame(self.encode, torch.cat([frames, reference.expand_as(frames)], 2))
        batch, _, _, height, width = states.shape
        tokens = states.permute(0, 3, 4, 1, 2).flatten(0, 2)
        seen = real.expand(-1, -1, 1, height, width).permute(0, 3, 4, 2, 1).flatten(0, 2)
        if torch.compiler.is_compiling():
            fused = self._fused(tokens, seen)
        else:
            count = _CPU_PIXELS if tokens.is_cpu else _GPU_PIXELS
            fused = torch.cat(list(map(self._fused, tokens.split(count), seen.split(count))))
        sharp = self.decode(fused.view(batch, height, width, -1).permute(0, 3, 1, 2)).to(lrs.dtype)
        return sharp - sharp.mean((2, 3), True) + reference[:, 0].mean((2, 3), True)

    def _fused(self, tokens: Tensor, seen: Tensor) -> Tensor:
        """`[pixels, T, features]` to what the learnt token becomes among them."""
        tokens = torch.cat([self.token.expand(tokens.shape[0], -1, -1), tokens], 1)
        seen = functional.pad(seen, (1, 0), value=True)[:, None]
        for layer in self.layers:
            # Only the learnt token is read in the end, so the last layer works out no other.
            tokens = layer(tokens, seen, 1 if layer is self.layers[-1] else None)
        return tokens


class _Layer(nn.Module):
    def __init__(self, features: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(features)
        self.qkv = nn.Linear(features, 3 * features, bias=False)
        self.mix = nn.Linear(features, features)
        wide, narrow = nn.Linear(features, 2 * features), nn.Linear(2 * features, features)
        self.mlp = nn.Sequential(nn.LayerNorm(features), wide, nn.GELU(), narrow)

    def forward(self, tokens: Tensor, seen: Tensor, wanted: int | None) -> Tensor:
        parts = self.qkv(self.norm(tokens)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        # The published weights need the whole width here, not that of a head.
        attended = functional.scaled_dot_product_attention(
            queries[:, :, :wanted], keys, values, seen, scale=tokens.shape[-1] ** -0.5
        )
        tokens = tokens[:, :wanted] + self.mix(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)
