"""What `Pretrained` and `Architecture` share: a network of spandrel's, on batches of any size."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.data.growth import Size
from srforge.errors import BadFileError, BadValueError, UserError, is_out_of_memory, require
from srforge.models.checks import check_images
from srforge.models.model import Model
from srforge.ops.precision import full_precision
from srforge.torch_internals import is_traced

# spandrel promises only batches of one image. These architectures and variants fail on more.
ONE_AT_A_TIME = {"DRUNet", "FDnCNN", "IPT", "SeemoRe"}
# How these pad to their windows. Done for them, an ONNX export takes a third of the time.
_WINDOW_PADDING = {
    "SwinIR": "reflect",
    "Swin2SR": "reflect",
    "HAT": "reflect",
    "OmniSR": "constant",
}
# A tensor that only records an option which changes what all the weights mean.
_MARKERS = {"no_norm": "norm", "pro": "pro"}


class SpandrelModel(Model):
    """Pads images to what `network` needs, and crops the result.

    The result is not clipped, so that gradients flow.
    """

    counts_in_python = True

    def _adopt(self, network: nn.Module, descriptor: Any) -> None:
        """Take a network, and what spandrel says of it: its scale, sizes and precisions."""
        self.network, self.title = network.train(), descriptor.architecture.name
        self.scale, self.channels = descriptor.scale, descriptor.input_channels
        self._output_channels = descriptor.output_channels
        self.supports_half = descriptor.supports_half
        self.supports_bfloat16 = descriptor.supports_bfloat16
        # The descriptor's public call switches gradients off and clips, and the bare network lacks
        # the steps that some architectures need around it, such as DRUNet's noise map.
        self._call, self._needs = descriptor._call_fn, descriptor.size_requirements
        self._one_at_a_time = bool({descriptor.architecture.id, *descriptor.tags} & ONE_AT_A_TIME)
        # Attention windows must fall on the same pixels in every tile.
        window, needed = options_of(network).get("window_size"), self._needs.multiple_of
        self.size_multiple = math.lcm(needed, window) if isinstance(window, int) else needed
        if (unshuffle := options_of(network).get("start_unshuffle", 1)) > 1:
            # SwinIR pads to its windows before it reduces the image, which is too little.
            self.size_multiple = math.lcm(needed, options_of(network)["window_size"] * unshuffle)
            self._needs = replace(self._needs, multiple_of=self.size_multiple)
        self._window_padding = _WINDOW_PADDING.get(descriptor.architecture.id)

    def forward(self, image: Tensor) -> Tensor:
        check_images(self, image, None)
        if image.shape[1] != self.channels:
            raise BadValueError(
                f"This {self.title} takes {self.channels} channel(s), but its input has "
                f"{image.shape[1]}. Give it such images (for photographs, channels: "
                f"{self.channels} on the dataset)."
            ).at(self, "params")
        height, width = image.shape[-2:]
        image = self._padded(image)
        sharp = self._enlarged(image)
        if sharp.shape[-1] != image.shape[-1] * self.scale:
            raise BadValueError(
                f"With these options {self.title} turns a width of {image.shape[-1]} into "
                f"{sharp.shape[-1]}, which is not a scale of {self.scale}."
            ).at(self, "params")
        return sharp[..., : height * self.scale, : width * self.scale]

    @contextmanager
    def weights_fixed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.network.modules():
                if hasattr(layer, "update_params") and "update_params" not in vars(layer):
                    stack.enter_context(_folded(layer))
            yield

    def grown(self, size: Size) -> Size:
        return super().grown(size._replace(channels=max(size.channels, self._output_channels)))

    def spandrel_weights(self) -> dict[str, Tensor]:
        return published_weights(self.network)

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        try:  # spandrel knows the names that other code bases give to the same layers.
            network = recognised(dict(weights)).model
        except UserError:
            network = None
        if network is not None and type(network) is type(self.network):
            weights = network.state_dict()
            for marker, option in _MARKERS.items():
                if (marker in weights) != (marker in self.network.state_dict()):
                    value = str(options_of(network)[option]).lower()
                    raise BadValueError(
                        f"These weights were trained with {option}: {value}, and mean nothing "
                        "without it. Build the model with that option."
                    )
        # Tensors of integers are never learnt. They follow from the options, such as the scale.
        return {f"network.{name}": w for name, w in weights.items() if w.is_floating_point()}

    def _enlarged(self, image: Tensor) -> Tensor:
        def call(layout: torch.memory_format) -> Tensor:
            # It gets copies, since RCAN multiplies its input by 255 in place.
            parts = image.split(1) if self._one_at_a_time else [image]
            made = [self._call(self.network, part.clone(memory_format=layout)) for part in parts]
            return torch.cat(made) if self._one_at_a_time else made[0]

        # A CPU convolves channels-last images without reordering them, as a GPU does in half.
        faster = image.is_cpu or torch.is_autocast_enabled(image.device.type)
        if faster and not (self.training or is_traced()):
            try:
                return call(torch.channels_last)
            except RuntimeError as error:  # `Tensor.view` may refuse that layout.
                if is_out_of_memory(error):
                    raise
        return call(torch.contiguous_format)

    def _padded(self, image: Tensor) -> Tensor:
        """Mirrored as far as the image allows and repeated beyond, as spandrel pads."""
        needs, (height, width) = self._needs, image.shape[-2:]
        step = self.size_multiple if self._window_padding else needs.multiple_of
        least, tracing = max(needs.minimum, step), torch.compiler.is_exporting()
        if tracing and not needs.square and height >= least and width >= least:
            # A graph cannot branch on sizes, so this rounds up by arithmetic alone.
            tall, wide = ((side + step - 1) // step * step for side in (height, width))
            margins, mode = (0, wide - width, 0, tall - height), self._window_padding or "reflect"
            return functional.pad(image, margins, mode) if step > 1 else image
        right, below = needs.get_padding(width, height)
        if right == 0 and below == 0:
            return image
        across, down = min(right, width - 1), min(below, height - 1)
        image = functional.pad(image, (0, across, 0, down), mode="reflect")
        return functional.pad(image, (0, right - across, 0, below - down), mode="replicate")


@contextmanager
def _folded(layer: Any) -> Iterator[None]:
    """In eval mode SPAN folds its branches anew in every call, which also crashes tracing."""
    fused, (first, middle, last) = layer.eval_conv, layer.conv
    before = fused.weight.data, fused.bias.data
    # As products of matrices, which take a tenth of the time of its own convolutions.
    with (
        full_precision(True),
        torch.no_grad(),
        torch.autocast(fused.weight.device.type, enabled=False),
    ):
        into, out = first.weight.flatten(1), last.weight.flatten(1)
        weight = torch.einsum("obhw,bi->oihw", torch.tensordot(out, middle.weight, 1), into)
        bias = out @ (middle.weight.sum((2, 3)) @ first.bias + middle.bias) + last.bias
        fused.weight.data = (weight + functional.pad(layer.sk.weight, (1, 1, 1, 1))).contiguous()
        fused.bias.data = bias + layer.sk.bias
    layer.update_params = lambda: None
    try:
        yield
    finally:  # A model that has predicted keeps its fingerprint.
        del layer.update_params
        fused.weight.data, fused.bias.data = before


def options_of(network: nn.Module) -> dict[str, Any]:
    """The options that one of spandrel's networks was built with."""
    return getattr(network, "hyperparameters", {})


def published_weights(network: nn.Module) -> dict[str, Tensor]:
    """Its state dict, under the names by which spandrel knows its options."""
    weights = network.state_dict()
    return _unshuffling(weights) if options_of(network).get("start_unshuffle", 1) > 1 else weights


def _unshuffling(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """spandrel tells a SwinIR that unshuffles by a layer's name, which its own class lacks."""
    return {name.replace("conv_first.", "conv_first.1."): w for name, w in weights.items()}


def _has_lost_that_name(weights: dict[str, Tensor]) -> bool:
    """Whether it is a SwinIR that makes RGB from a square number of times as many channels."""
    first, last = weights.get("conv_first.weight"), weights.get("conv_last.weight")
    is_swin = "layers.0.residual_group.blocks.0.attn.relative_position_index" in weights
    if not is_swin or first is None or last is None:
        return False
    return len(last) == 3 and first.shape[1] in (3 * factor**2 for factor in range(2, 9))


def recognised(weights: dict[str, Tensor]) -> Any:
    """spandrel's descriptor for some weights. A refusal's text goes on from "The checkpoint"."""
    spandrel = require("spandrel", "Pretrained")
    try:
        weights = _unshuffling(weights) if _has_lost_that_name(weights) else weights
        descriptor = spandrel.ModelLoader().load_from_state_dict(weights)
    except spandrel.UnsupportedModelError as error:
        message = "holds no network that spandrel recognises. A newer spandrel may know it."
        raise BadFileError(message) from error
    except Exception as error:  # Each architecture's loader fails in its own way.
        if is_out_of_memory(error):
            raise
        message = f"holds weights that fit no known network: {str(error)[:300]}"
        raise BadFileError(message) from error
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        name = descriptor.architecture.name
        raise BadFileError(f"holds {name}, which needs a mask as well as an image.")
    return descriptor
