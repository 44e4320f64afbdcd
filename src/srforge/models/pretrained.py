"""Networks that others have trained, recognised from their weights by spandrel."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from srforge.errors import BadFileError, BadValueError, is_out_of_memory, require
from srforge.files.weights import WeightLimit, read_pickled, read_weights
from srforge.models.checks import check_images
from srforge.models.model import Model

# spandrel promises only batches of one image. These architectures and variants fail on more.
ONE_AT_A_TIME = {"DRUNet", "FDnCNN", "IPT", "SeemoRe"}


class Pretrained(Model):
    """A checkpoint of SwinIR, HAT, Real-ESRGAN or another known network, to run or fine-tune.

    Only tensors and plain values are read from the file. Images of any size are padded to what
    the network needs, and the result is cropped. It is not clipped, so that gradients flow.

    Args:
        path: A `.safetensors`, `.pth`, `.pt` or `.ckpt` file, or a model file that was saved from
            a `Pretrained`, which needs nothing of the first checkpoint.
        prefix: Use only the weights whose names start with this, for a file of several networks.
    """

    learning_rate = 1e-4
    built_from_weights = True  # So a model file stands in for its `path`, with a `prefix`.

    def __init__(self, path: str | Path, prefix: str = "") -> None:
        super().__init__()
        self.descriptor = _recognise(Path(path), prefix)
        self.network = self.descriptor.model.train()
        self.scale, self.channels = self.descriptor.scale, self.descriptor.input_channels
        self.supports_half = self.descriptor.supports_half
        self.supports_bfloat16 = self.descriptor.supports_bfloat16
        names = {self.descriptor.architecture.id, *self.descriptor.tags}
        self._one_at_a_time = bool(names & ONE_AT_A_TIME)
        # Attention windows must fall on the same pixels in every tile.
        window = getattr(self.network, "hyperparameters", {}).get("window_size")
        needed = self.descriptor.size_requirements.multiple_of
        self.size_multiple = math.lcm(needed, window) if isinstance(window, int) else needed

    def forward(self, image: Tensor) -> Tensor:
        check_images(self, image, None)
        if image.shape[1] != self.channels:
            raise BadValueError(
                f"This {self.descriptor.architecture.name} checkpoint takes {self.channels} "
                f"channel(s), but its input has {image.shape[1]}."
            ).at(self, "params.path")
        height, width = image.shape[-2:]
        needs = self.descriptor.size_requirements
        if not torch.compiler.is_exporting():
            image = _padded(image, *needs.get_padding(width, height))
        elif (step := needs.multiple_of) > 1:
            # A graph cannot branch on sizes, so this rounds up by arithmetic alone.
            tall, wide = ((side + step - 1) // step * step for side in (height, width))
            image = functional.pad(image, (0, wide - width, 0, tall - height), mode="reflect")
        if self._one_at_a_time:
            sharp = torch.cat([self._through_network(sample) for sample in image.split(1)])
        else:
            sharp = self._through_network(image)
        return sharp[..., : height * self.scale, : width * self.scale]

    def _through_network(self, image: Tensor) -> Tensor:
        # The descriptor's public call switches gradients off and clips, and the bare network lacks
        # the steps that some architectures need around it, such as DRUNet's noise map.
        # It gets a copy, since RCAN multiplies its input by 255 in place.
        return self.descriptor._call_fn(self.network, image.clone())


def _padded(image: Tensor, right: int, below: int) -> Tensor:
    """Mirrored as far as the image allows and repeated beyond, as spandrel pads."""
    if right == 0 and below == 0:
        return image
    across, down = min(right, image.shape[-1] - 1), min(below, image.shape[-2] - 1)
    image = functional.pad(image, (0, across, 0, down), mode="reflect")
    return functional.pad(image, (0, right - across, 0, below - down), mode="replicate")


def _recognise(path: Path, prefix: str) -> Any:
    spandrel = require("spandrel", "Pretrained")
    weights = _read(path)
    try:
        weights = spandrel.canonicalize_state_dict(weights)
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        if all(name.startswith("network.") for name in weights):
            weights = {name.removeprefix("network."): value for name, value in weights.items()}
        with WeightLimit(path).enforced():
            descriptor = spandrel.ModelLoader().load_from_state_dict(weights)
    except spandrel.UnsupportedModelError as error:
        raise _bad(
            path, "holds no network that spandrel recognises. A newer spandrel may know it."
        ) from error
    except Exception as error:  # Each architecture's loader fails in its own way.
        if is_out_of_memory(error):
            raise
        raise _bad(path, f"holds weights that fit no known network: {str(error)[:300]}") from error
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        name = descriptor.architecture.name
        raise _bad(path, f"holds {name}, which needs a mask as well as an image.")
    return descriptor


def _read(path: Path) -> dict[str, Any]:
    """The file's contents. spandrel's own reader is not used, since it runs TorchScript."""
    if not path.is_file():
        raise _bad(path, "is not a file.")
    try:
        return (read_weights if path.suffix.lower() == ".safetensors" else read_pickled)(path)
    except BadFileError as error:
        raise error.at(None, "params.path") from error.__cause__


def _bad(path: Path, problem: str) -> BadFileError:
    return BadFileError(f"The checkpoint {path} {problem}").at(None, "params.path")
