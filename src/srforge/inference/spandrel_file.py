"""Weights that spandrel loads, and with it chaiNNer and ComfyUI."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from srforge.data import Entry
from srforge.errors import BadFileError, BadValueError, UserError, require
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.files.weights import plain_copies
from srforge.inference.predictor import Predictor, Step, evaluating, through
from srforge.models import Model, Pretrained
from srforge.models.spandrel_model import options_of

SUFFIXES = (".safetensors", ".pth")
TOLERANCE = 1e-4
"""The largest difference from the model that is accepted, relative to values above 1."""


def export_weights(
    model: Predictor | nn.Module, path: str | Path, *, overwrite: bool = False
) -> float:
    """Save a model for spandrel, and return the largest difference of its result there.

    The file holds only weights, from which spandrel guesses the options. It is kept only if it
    then gives the result of the model, and of a predictor's steps around it.

    Args:
        model: An `Architecture`, `Pretrained` or `RRDBNet`, or a predictor that holds one.
        path: The `.safetensors` or `.pth` file to write.
        overwrite: Replace even a file that SR-Forge did not write, or that has changed since.
    """
    require("spandrel", "Exporting weights")
    path = Path(path).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise BadFileError(f"Cannot export to {path}: its name must end in .safetensors or .pth.")
    refuse_overwriting([path], overwrite)
    predictor = model if isinstance(model, Predictor) else Predictor(model, device="cpu")
    try:
        with evaluating(network := predictor.model.cpu()), torch.no_grad(), network.weights_fixed():
            if (weights := network.spandrel_weights()) is None:
                raise _refusal(
                    network,
                    "spandrel does not know this network. It knows Architecture, Pretrained and "
                    "RRDBNet, so train one of those",
                )
            with writing_result(path, overwrite) as temporary:
                if path.suffix.lower() == ".pth":
                    with temporary.open("wb") as file:  # Given a path, it would record the name.
                        torch.save({"params": plain_copies(weights)}, file)
                else:
                    temporary.write_bytes(save(plain_copies(weights), {"format": "pt"}))
                return _difference(predictor, temporary)
    finally:
        predictor.model.to(predictor.device)


def _difference(predictor: Predictor, path: Path) -> float:
    model = predictor.model
    try:
        loaded = Pretrained(path).eval()
    except UserError as error:
        raise _refusal(model, "spandrel cannot load it with these options") from error
    if (loaded.scale, loaded.channels) != (model.scale, model.channels):
        found = f"a scale of {loaded.scale} with {loaded.channels} channel(s)"
        raise _refusal(model, f"spandrel would take its weights for {found}")
    image = torch.rand(1, loaded.channels, 67, 45, generator=torch.Generator().manual_seed(0))
    theirs = _seeded(loaded, image)
    if not (gap := _gap(_seeded(model, image), theirs)) <= TOLERANCE:
        ours = options_of(getattr(model, "network", model))
        guessed = [
            f"{name}: {value}"
            for name, value in options_of(loaded.network).items()
            if isinstance(value, int | float | str) and ours.get(name, value) != value
        ]
        hint = f", and takes {', '.join(guessed)}" if guessed else ""
        reason = f"spandrel cannot tell all options from the weights{hint}"
        raise _refusal(model, f"{reason}. Its result differs by {gap:.2g}")
    if steps := [*predictor.transforms, *predictor.postprocessing]:

        def with_steps(image: Tensor) -> Tensor:
            entry = Entry({"name": [""], predictor.inputs[0]: image})
            chain: list[Step] = [*predictor.transforms, model, *predictor.postprocessing]
            return through(chain, entry)[predictor.output].clamp(0, 1)

        one_image = len(predictor.inputs) == 1 and all(
            not spec.bands and not spec.frames and spec.channels in (None, loaded.channels)
            for spec in predictor.input_specs().values()
        )
        if not one_image or not _gap(_seeded(with_steps, image), theirs.clamp(0, 1)) <= TOLERANCE:
            names = ", ".join(type(step).__name__ for step in steps)
            raise _refusal(model, f"such a file cannot hold the steps around it: {names}")
    return gap


def _seeded(call: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    """GFPGAN and AuraSR draw noise even in eval mode."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return call(image.clone())


def _gap(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    return ((ours - theirs).abs() / ours.abs().clamp(min=1)).max().item()


def _refusal(model: Model, reason: str) -> UserError:
    return BadValueError(
        f"{model.binding.owner} was not exported, because {reason}. Export it to an .onnx file "
        "instead, or share its model file, which `srforge predict` reads."
    )
