"""Networks that tell real images from generated ones. Both return logits."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from srforge.errors import BadValueError
from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import conv

# What PyTorch's first spectral norm, which BasicSR uses, calls its tensors.
_SPECTRAL_NORM = {
    "weight_orig": "parametrizations.weight.original",
    "weight_u": "parametrizations.weight.0._u",
    "weight_v": "parametrizations.weight.0._v",
}


class VGGStyleDiscriminator(Model):
    """The discriminator of ESRGAN (Wang et al. 2018): one logit per image, `[B, 1]`.

    The paper's takes 128×128 images. Other sizes from 32 are pooled to the same final grid.

    Args:
        channels: Channels of the image.
        features: The width of the first layers, which grows to eight times that.
    """

    any_layout = True
    output_kinds = ("logits",)

    def __init__(self, channels: int = 3, features: int = 64) -> None:
        super().__init__()
        check_sizes("VGGStyleDiscriminator", channels=channels, features=features)
        self.channels = channels
        self.body = nn.Sequential(conv(channels, features), _leaky())
        for level, factor in enumerate([1, 2, 4, 8, 8]):
            width = factor * features
            if level:
                widen = conv(2 ** (level - 1) * features, width, bias=False)
                self.body.extend([widen, nn.BatchNorm2d(width), _leaky()])
            self.body.extend([_halving(width, width), nn.BatchNorm2d(width), _leaky()])
        self.judge = nn.Sequential(
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(8 * features * 4 * 4, 100),
            _leaky(),
            nn.Linear(100, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        _check(self, image, self.channels, smallest=32)
        return self.judge(self.body(image))

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        names = [f"{kind}{i}_{j}" for i in range(5) for j in range(2) for kind in ("conv", "bn")]
        return _from_basicsr(self, [names[0], *names[2:], "linear1", "linear2"], weights)


class UNetDiscriminatorSN(Model):
    """The discriminator of Real-ESRGAN (Wang et al. 2021): a logit per pixel, `[B, 1, H, W]`.

    A U-Net whose inner layers are spectrally normalised.

    Args:
        channels: Channels of the image.
        features: The width of the first layers, which grows to eight times that.
    """

    any_layout = True
    output_kinds = ("logits",)

    def __init__(self, channels: int = 3, features: int = 64) -> None:
        super().__init__()
        check_sizes("UNetDiscriminatorSN", channels=channels, features=features)
        self.channels = channels
        widths = [features, 2 * features, 4 * features]
        self.head = nn.Sequential(conv(channels, features), _leaky())
        self.down = nn.ModuleList(_normalised(_halving(w, 2 * w)) for w in widths)
        self.up = nn.ModuleList(_normalised(conv(2 * w, w, bias=False)) for w in reversed(widths))
        self.judge = nn.Sequential(
            *(_normalised(conv(features, features, bias=False)) for _ in range(2)),
            conv(features, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        _check(self, image, self.channels, smallest=8)
        features, skips = self.head(image), []
        for layer in self.down:
            skips.append(features)
            features = layer(features)
        for layer, skip in zip(self.up, reversed(skips), strict=True):
            enlarged = functional.interpolate(features, skip.shape[-2:], mode="bilinear")
            features = layer(enlarged) + skip
        return self.judge(features)

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return _from_basicsr(self, [f"conv{i}" for i in range(10)], weights)


def _from_basicsr(
    model: Model, layers: list[str], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The weights under this model's names, given BasicSR's for its layers in their order."""
    kinds = nn.Conv2d | nn.BatchNorm2d | nn.Linear
    own = (name for name, layer in model.named_modules() if isinstance(layer, kinds))
    names, renamed = dict(zip(layers, own, strict=True)), {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        renamed[f"{names.get(layer, layer)}.{_SPECTRAL_NORM.get(kind, kind)}"] = tensor
    return renamed


def _leaky() -> nn.LeakyReLU:
    return nn.LeakyReLU(0.2, inplace=True)


def _halving(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 4, stride=2, padding=1, bias=False)


def _normalised(layer: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(spectral_norm(layer), _leaky())


def _check(model: Model, image: Tensor, channels: int, smallest: int) -> None:
    check_images(model, image, channels)
    if min(image.shape[-2:]) < smallest:
        raise BadValueError(
            f"{type(model).__name__} needs images of at least {smallest}×{smallest}, not "
            f"{image.shape[-2]}×{image.shape[-1]}. Raise training.patch_size."
        ).at(model)
