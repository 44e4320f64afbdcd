"""Frozen ImageNet networks whose features perceptual metrics compare."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from srforge.errors import BadFileError, require
from srforge.files.weights import read_pickled, read_weights
from srforge.metrics.constant import Constant

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


class Backbone:
    """The outputs of chosen layers of a torchvision network's `features`, for RGB in [0, 1].

    It is no `Module`, so that no optimizer, checkpoint, cast or `train()` of its owner reaches it.
    `weights` is a file or a Hugging Face repository; unset, torchvision downloads its own.
    `pooling` takes the place of the network's own.
    """

    def __init__(
        self,
        owner: str,
        network: str,
        taps: Sequence[int],
        weights: str | os.PathLike[str] | None,
        pooling: nn.Module | None = None,
    ) -> None:
        models = require("torchvision.models", owner)
        with torch.device("meta"):  # The classifier, which is most of the network, is never made.
            layers = models.get_model(network).features[: max(taps) + 1]
        _load(layers, _state(owner, network, weights), f"{owner} needs {network}", weights)
        for index, layer in enumerate(layers):
            if isinstance(layer, nn.ReLU):
                layer.inplace = index - 1 not in taps
            elif isinstance(layer, nn.MaxPool2d) and pooling is not None:
                layers[index] = pooling
        self._layers = layers.requires_grad_(False).eval().to(memory_format=torch.channels_last)
        self._taps = frozenset(taps)
        self._copies = {(torch.device("cpu"), torch.float32): self._layers}
        self._mean, self._deviation = Constant(_MEAN), Constant(_DEVIATION)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """The tapped features, shallowest first. One channel is repeated."""
        mean, deviation = (c.like(images).view(3, 1, 1) for c in (self._mean, self._deviation))
        flowing = ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)
        features = []
        for index, layer in enumerate(self._layers_like(images)):
            flowing = layer(flowing)
            if index in self._taps:
                features.append(flowing)
        return features

    def _layers_like(self, images: Tensor) -> nn.Sequential:
        key = (images.device, images.dtype)
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = copy.deepcopy(self._layers).to(*key)
        return self._copies[key]


def _state(owner: str, network: str, weights: str | os.PathLike[str] | None) -> dict[str, Tensor]:
    if weights is None:
        listed = require("torchvision.models", owner).get_model_weights(network)["IMAGENET1K_V1"]
        try:  # The hash vouches for these files, whose old format `weights_only` may refuse.
            return listed.get_state_dict(check_hash=True, weights_only=False)
        except (OSError, RuntimeError) as error:
            raise _unusable(f"{owner} could not download {listed.url} ({error}).") from error
    path = Path(weights).expanduser()
    if not path.is_file():
        path = _download(owner, str(weights))
    try:
        return (read_weights if path.suffix == ".safetensors" else read_pickled)(path)
    except BadFileError as error:
        raise _unusable(str(error)) from error


def _download(owner: str, repository: str) -> Path:
    if repository.endswith(_SUFFIXES) or not _REPOSITORY.fullmatch(repository):
        raise _unusable(f"{owner} found no file at {repository}.")
    hub = require("huggingface_hub", f"{owner} with weights from a repository", "huggingface-hub")
    try:
        return Path(hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The client's errors have no common base.
        raise _unusable(
            f"{repository} is not a file, and {owner} could not download model.safetensors from "
            f"a Hugging Face repository of that name ({type(error).__name__})."
        ) from error


def _load(layers: nn.Module, state: dict[str, Tensor], needs: str, source: object) -> None:
    found = {str(name).removeprefix("features."): tensor for name, tensor in state.items()}
    wanted = layers.state_dict()
    for name, tensor in wanted.items():
        if getattr(found.get(name), "shape", None) != tensor.shape:
            raise _unusable(
                f"{needs}, but {source} has no features.{name} of shape {list(tensor.shape)}. "
                "Check that net names the same network."
            )
    layers.load_state_dict({n: found[n].to(torch.float32, copy=True) for n in wanted}, assign=True)


def _unusable(problem: str) -> BadFileError:
    return BadFileError(
        f"{problem} Set weights to a .safetensors or .pth file of the network, or to a Hugging "
        "Face repository such as timm/vgg16.tv_in1k."
    ).at(None, "params.weights")
