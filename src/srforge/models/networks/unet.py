"""U-Net: Ronneberger et al., "Convolutional Networks for Biomedical Image Segmentation", 2015."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.data.growth import Size
from srforge.errors import BadFileError, BadValueError, require
from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import conv, normalised_convs, padded

_LEVELS = 5


class UNet(Model):
    """Gives each pixel a class. Returns logits `[B, classes, H, W]`, for images of any size.

    Args:
        channels: Channels of the image.
        classes: One for each class of `CrossEntropy`; 1 for `BinaryCrossEntropy`.
        features: The width at full resolution, which doubles at each halving.
        encoder: A convolutional network of timm, such as `resnet18.a1_in1k`, in place of the plain
            encoder. Images in [0, 1] are standardised as it expects.
        pretrained: Whether that network starts from its published weights, or a file of them.
    """

    any_layout = True
    output_kinds = ("logits",)
    with_stored_weights: ClassVar = {"pretrained": False}

    def __init__(
        self,
        channels: int = 3,
        classes: int = 2,
        features: int = 16,
        encoder: str | None = None,
        pretrained: bool | str = True,
    ) -> None:
        super().__init__()
        check_sizes("UNet", channels=channels, classes=classes, features=features)
        self.channels = channels
        self.encoder: _PlainEncoder | _TimmEncoder
        if encoder is not None:
            self.encoder = _TimmEncoder(encoder, channels, pretrained)
        elif isinstance(pretrained, bool):
            self.encoder, self.reach = _PlainEncoder(channels, features), 112
        else:
            raise BadValueError(
                f"UNet needs the name of the network whose weights {pretrained} holds. Add one, "
                "such as encoder: resnet18."
            ).at(None, "params.pretrained")
        *skipped, width = self.encoder.widths
        self.size_multiple, self.decoder = 2 ** len(skipped), nn.ModuleList()
        for level, skip in reversed(list(enumerate(skipped))):
            inputs, width = width + skip, features * 2**level
            self.decoder.append(normalised_convs([inputs, width, width]))
        self.classify = conv(width, classes, 1)

    def grown(self, size: Size) -> Size:
        return size._replace(channels=self.classify.out_channels)

    def forward(self, image: Tensor) -> Tensor:
        check_images(self, image, self.channels)
        height, width = image.shape[2:]
        image = padded(image, self.size_multiple)
        if self.training and image[:, 0].numel() == self.size_multiple**2:
            image = padded(image, 2 * self.size_multiple)  # Batch statistics need two values.
        *skips, features = self.encoder(image)
        for layers, skip in zip(self.decoder, reversed(skips), strict=True):
            features = functional.interpolate(features, scale_factor=2.0)
            features = layers(features if skip is None else torch.cat([features, skip], 1))
        return self.classify(features)[..., :height, :width]


class _PlainEncoder(nn.Module):
    """An encoder gives a map at full size and after each halving, and has their `widths`."""

    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        self.widths = [features * 2**level for level in range(_LEVELS)]
        steps = zip([channels, *self.widths], self.widths, strict=False)
        self.levels = nn.ModuleList(normalised_convs([a, b, b]) for a, b in steps)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        for layers in self.levels:
            maps.append(layers(functional.max_pool2d(maps[-1], 2) if maps else image))
        return maps


class _TimmEncoder(nn.Module):
    """The image stands in for a map at full size. Any other size that the network lacks is None."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, channels: int, pretrained: bool | str) -> None:
        super().__init__()
        self.network, settings = _timm_network(name, channels, pretrained)
        info = self.network.feature_info
        self.strides = info.reduction()
        widths = {1: channels} | dict(zip(self.strides, info.channels(), strict=True))
        self.widths = [widths.get(2**level, 0) for level in range(max(widths).bit_length())]
        for buffer, key in ("mean", "mean"), ("deviation", "std"):
            values = torch.tensor(getattr(settings, key), dtype=torch.float32)
            values = values if len(values) == channels else values.mean().repeat(channels)
            self.register_buffer(buffer, values[:, None, None])

    def forward(self, image: Tensor) -> list[Tensor | None]:
        image = (image - self.mean) / self.deviation
        maps = {1: image} | dict(zip(self.strides, self.network(image), strict=True))
        return [maps.get(2**level) for level in range(len(self.widths))]


def _timm_network(name: str, channels: int, pretrained: bool | str) -> tuple[Any, Any]:
    """The network without its head, and what timm knows of its weights."""
    timm, name = require("timm", "UNet with an encoder"), str(name).removeprefix("timm/")
    known = timm.list_models(include_tags=True) + timm.list_models()
    # For a name such as hf-hub:..., timm would go to the network even without weights.
    if name not in known:
        close = get_close_matches(re.sub(r".*[:/]", "", name), known, 1) or ["resnet18.a1_in1k"]
        raise _bad_encoder(f"timm has no network {name!r}. Did you mean {close[0]!r}?")
    settings = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    unsuited = _bad_encoder(
        f"{name} does not halve images of any size step by step, as the encoder of UNet must. "
        "Choose a ResNet, an EfficientNet or a ConvNeXt, such as resnet18.a1_in1k."
    )
    if settings.fixed_input_size:
        raise unsuited
    options: dict[str, Any] = {"features_only": True, "in_chans": channels}
    try:
        network = timm.create_model(name, **options)
    except (RuntimeError, TypeError, AttributeError) as error:  # It has no maps to give.
        raise unsuited from error
    strides = network.feature_info.reduction()
    halves = len({*strides}) == len(strides) and all(each.bit_count() == 1 for each in strides)
    if not halves or getattr(network, "output_fmt", "NCHW") != "NCHW":
        raise unsuited
    if pretrained is False:
        return network, settings
    if pretrained is not True:
        options["pretrained_cfg_overlay"] = {"file": str(Path(pretrained).expanduser())}
    try:
        return timm.create_model(name, pretrained=True, **options), settings
    except Exception as error:  # Those of the hub's client and of the readers have no common base.
        source = "download them" if pretrained is True else f"read them from {pretrained}"
        raise BadFileError(
            f"UNet needs the weights of {name}, and could not {source} ({type(error).__name__}: "
            f"{error!s:.200}). Set pretrained to a file of them, or to false to start afresh."
        ).at(None, "params.pretrained") from error


def _bad_encoder(message: str) -> BadValueError:
    return BadValueError(message).at(None, "params.encoder")
