"""RRDBNet, the generator of Wang et al., "ESRGAN", ECCV Workshops 2018."""

import re
from collections.abc import Iterable, Mapping
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.models.checks import check_images, check_sizes
from srforge.models.model import Model
from srforge.models.networks.layers import Residual, conv, stages

RESIDUAL_SCALE = 0.2
SLOPE = 0.2
SPANDREL_GROWTH = 32

# The names of layers in ESRGAN's two releases, and what BasicSR calls them.
_ESRGAN_NAMES = {
    r"(?:RRDB_trunk|model\.1\.sub)\.(\d+)\.RDB(\d)\.conv(\d)(?:\.0)?": r"body.\1.rdb\2.conv\3",
    r"trunk_conv|model\.1\.sub\.\d+|body\.\d+": "conv_body",
    r"upconv(\d)": r"conv_up\1",
    r"HRconv": "conv_hr",
    r"model\.0": "conv_first",
}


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
        self.features, self.growth = features, growth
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

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        layers = [name.rpartition(".")[0] for name in weights]
        theirs, own = _tail_names(layers), {new: old for old, new in self._basicsr_names().items()}
        for layer in layers:
            for pattern, name in _ESRGAN_NAMES.items():
                if match := re.fullmatch(pattern, layer):
                    theirs[layer] = match.expand(name)
        # A layer that has no place here must not keep a name that means another.
        new = (own.get(basicsr := theirs.get(layer, layer), basicsr) for layer in layers)
        return {
            f"{layer}.{name.rpartition('.')[2]}": tensor
            for layer, (name, tensor) in zip(new, weights.items(), strict=True)
        }

    def spandrel_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        own, growth = self.state_dict(), self.growth
        # spandrel's blocks always grow by 32. Channels that are zero change nothing.
        spare = max(SPANDREL_GROWTH - growth, 0)
        for layer, name in self._basicsr_names().items():
            weight, bias = own[f"{layer}.weight"], own[f"{layer}.bias"]
            if ".rdb" in name:
                earlier = int(name[-1]) - 1
                first, *grown = weight.split([self.features, *[growth] * earlier], 1)
                wider = (functional.pad(each, (0, 0, 0, 0, 0, spare)) for each in grown)
                weight = torch.cat([first, *wider], 1)
            if ".grow" in layer:
                weight = functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare))
                bias = functional.pad(bias, (0, spare))
            weights |= {f"{name}.weight": weight, f"{name}.bias": bias}
        return weights

    def _basicsr_names(self) -> dict[str, str]:
        """What BasicSR calls each layer."""
        blocks = len(self.body) - 1
        names = {"head": "conv_first", f"body.{blocks}": "conv_body"}
        for block, dense, step in product(range(blocks), range(3), range(5)):
            layer = f"grow.{step}" if step < 4 else "merge"
            names[f"body.{block}.{dense}.{layer}"] = f"body.{block}.rdb{dense + 1}.conv{step + 1}"
        return names | _tail_names(f"tail.{name.split('.')[0]}" for name in self.tail.state_dict())


def _tail_names(layers: Iterable[str]) -> dict[str, str]:
    """BasicSR's names for the layers after the body, whose numbers depend on the scale."""
    tail = {layer for layer in layers if re.fullmatch(r"tail\.\d+|model\.([2-9]|\d\d)", layer)}
    names = [*(f"conv_up{i}" for i in range(1, len(tail) - 1)), "conv_hr", "conv_last"]
    return dict(zip(sorted(tail, key=lambda layer: (len(layer), layer)), names, strict=False))
