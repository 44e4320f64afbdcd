"""Distances between the features that a pretrained network finds in two images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.errors import BadValueError, check_positive, one_of, require
from srforge.metrics.constant import Constant
from srforge.metrics.core.checks import Check
from srforge.metrics.core.inputs import check_size, scale_integers
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import check_unit_range, one_pair
from srforge.metrics.image.backbone import Backbone
from srforge.metrics.roots import root
from srforge.ops.precision import full_precision, promote

# torchvision's name for each network, the layers that are compared, and the smallest image.
_LPIPS_NETWORKS = {
    "alex": ("alexnet", (1, 4, 7, 9, 11), 31),
    "vgg": ("vgg16", (3, 8, 15, 22, 29), 16),
    "squeeze": ("squeezenet1_1", (1, 4, 7, 9, 10, 11, 12), 17),
}
_VGG_BLOCKS = {"vgg19": (2, 2, 4, 4, 4), "vgg16": (2, 2, 3, 3, 3)}


class NetworkMetric(Metric, white=1, network=True):
    """A metric that shows grey or RGB images in [0, 1] to a frozen network."""

    best_min = True
    masked_value = 0.0
    downloads = ("weights",)  # An untrusted run may name only a file in these options.
    _checks_range = True  # Off for a stored run that began on a standardised target.
    _backbone: Backbone
    _smallest: int
    _in_one_unit = staticmethod(scale_integers)
    _unit_pairs = staticmethod(one_pair)

    def _fit_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        inputs = super()._fit_inputs(inputs)
        x = inputs["x"]
        check_size(self.name, x, self._smallest)
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise BadValueError(
                f"{self.name} takes grey or RGB images, [B, 1 or 3, H, W], but x has shape "
                f"{list(x.shape)}. Select three channels, or pass a dict of bands."
            ).at(self, "io")
        return self._in_one_unit(inputs)

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def _check_values(self, inputs: dict[str, Any]) -> tuple[Check, ...]:
        if not self._checks_range:
            return ()
        return check_unit_range(inputs["y"], inputs.get(MASK), self.name, "Scale both to [0, 1].")

    def _exactly(self, x: Tensor, y: Tensor) -> AbstractContextManager[None]:
        """A block without TF32, unless the network is being trained through."""
        trains = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)
        return full_precision(x.is_cuda and not trains)


class _FeatureDistance(NetworkMetric, kernel=True):
    """A sum of distances at several depths. Its map spreads each over the pixels that it covers."""

    def _layer_distance(self, depth: int, x: Tensor, y: Tensor) -> Tensor:
        """`[B, 1, h, w]`: the distance of the features at one of the tapped layers."""
        raise NotImplementedError

    def pointwise(self, x: Tensor, y: Tensor) -> Tensor:
        maps = [_spread(_spread(d, 2, x.shape[2]), 3, x.shape[3]) for d in self._distances(x, y)]
        return sum(maps[1:], maps[0])

    def _measure(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Measurement:
        """The unmasked mean needs no map."""
        if y_mask is not None or (self.aggregate, self.reduction) != ("macro", "mean"):
            return self._run_stages({"x": x, "y": y, MASK: y_mask})
        x, y = promote(x, y)
        checks = self._check_values({"y": y})
        means = [distance.mean((1, 2, 3)) for distance in self._distances(x, y)]
        return Measurement(
            sum(means[1:], means[0]), None, checks, self._unit_pairs({"x": x, "y": y})
        )

    def _distances(self, x: Tensor, y: Tensor) -> list[Tensor]:
        with self._exactly(x, y):
            pairs = zip(self._backbone(x), self._backbone(y), strict=True)
            return [self._layer_distance(depth, *pair) for depth, pair in enumerate(pairs)]


class LPIPS(_FeatureDistance):
    """Learned perceptual distance (Zhang et al. 2018, version 0.1) of RGB images in [0, 1].

    `net` is `alex`, `vgg` or `squeeze`. `weights` is a file or a Hugging Face repository with
    that network's ImageNet weights, such as `timm/vgg16.tv_in1k`; unset, they are torchvision's.
    The linear layers come from the `lpips` package. Masked pixels are black in both images.
    """

    def __init__(self, net: str = "alex", weights: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        one_of("LPIPS", "net", net, _LPIPS_NETWORKS)
        network, taps, self._smallest = _LPIPS_NETWORKS[net]
        file = Path(require("lpips", "LPIPS").__path__[0], "weights", "v0.1", f"{net}.pth")
        # As trusted as the code beside it, and in an old format that `weights_only` may refuse.
        linear = torch.load(file, map_location="cpu", weights_only=False)
        self._linear = [Constant(linear[f"lin{k}.model.1.weight"]) for k in range(len(taps))]
        self.net, self._backbone = net, Backbone("LPIPS", network, taps, weights)

    def _layer_distance(self, depth: int, x: Tensor, y: Tensor) -> Tensor:
        difference = torch.addcmul(x * _inverse_length(x), y, _inverse_length(y), value=-1)
        return F.conv2d(difference.square(), self._linear[depth].like(x))


class VGGFeatureLoss(_FeatureDistance):
    """The perceptual loss (Johnson et al. 2016): the mean distance of VGG features.

    `layers` is a name such as `conv5_4` (before the activation) or `relu2_2`, a list of names, or
    a mapping from names to weights. Unset, it is the last convolution, as in ESRGAN. `criterion`
    is `l1` or `l2`. Images and `weights` are as for `LPIPS`.
    """

    def __init__(
        self,
        net: str = "vgg19",
        layers: str | Sequence[str] | Mapping[str, float] | None = None,
        criterion: str = "l1",
        weights: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        one_of("VGGFeatureLoss", "net", net, _VGG_BLOCKS)
        one_of("VGGFeatureLoss", "criterion", criterion, ("l1", "l2"))
        names = list(_vgg_layers(_VGG_BLOCKS[net]))
        layers = layers or names[-3]
        if not isinstance(layers, Mapping):
            layers = dict.fromkeys([layers] if isinstance(layers, str) else layers, 1.0)
        for layer, factor in layers.items():
            one_of("VGGFeatureLoss", "layers", layer, names)
            check_positive("VGGFeatureLoss", f"layers.{layer}", factor)
        taps = sorted(map(names.index, layers))
        self.net, self.criterion = net, criterion
        self._factors = [layers[names[tap]] for tap in taps]
        self._smallest = 2 ** sum(name.startswith("pool") for name in names[: taps[-1] + 1])
        self._backbone = Backbone("VGGFeatureLoss", net, taps, weights)

    def _layer_distance(self, depth: int, x: Tensor, y: Tensor) -> Tensor:
        errors = (x - y).abs() if self.criterion == "l1" else (x - y).square()
        return errors.mean(1, keepdim=True) * self._factors[depth]


def _vgg_layers(blocks: Sequence[int]) -> Iterator[str]:
    for block, convolutions in enumerate(blocks, 1):
        for index in range(1, convolutions + 1):
            yield from (f"conv{block}_{index}", f"relu{block}_{index}")
        yield f"pool{block}"


def _inverse_length(features: Tensor) -> Tensor:
    return 1 / (root(features.square().sum(1, keepdim=True)) + 1e-10)


def _spread(values: Tensor, axis: int, size: int) -> Tensor:
    """Enlarge one axis by area. Unlike other interpolation, this keeps the mean at any ratio."""
    cells = values.shape[axis]
    if cells == size:
        return values
    starts = torch.arange(size, device=values.device) * cells
    first = starts // size
    overhang = (starts + cells - (first + 1) * size).clamp_min(0).to(values.dtype) / cells
    second = (first + 1).clamp_max(cells - 1)
    neighbours = (values.index_select(axis, index) for index in (first, second))
    return torch.lerp(next(neighbours), next(neighbours), overhang.view(-1, *[1] * (3 - axis)))
