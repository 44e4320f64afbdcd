"""Predict with a model that is named by a path."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from srforge import inference
from srforge.dataset.sources.options import Numbers
from srforge.distributed import World
from srforge.errors import BadFileError, BadValueError
from srforge.experiment.model_file.loading import load_model
from srforge.experiment.model_file.threshold import threshold_in
from srforge.files.weights import BEST_MODEL, LAST_MODEL, read_pickled
from srforge.inference import Predictor
from srforge.inference.prediction import Results
from srforge.inference.samples import Source
from srforge.models import Bicubic, Pretrained
from srforge.training.signals import sigterm_as_exit

_PICKLED = (".pth", ".pt", ".ckpt")


def load_predictor(
    model: str | Path,
    *,
    scale: int | None = None,
    tile: int | None = None,
    self_ensemble: bool = False,
    device: str = "auto",
    precision: str = "fp32",
    runtime: str = "auto",
    trust: bool = False,
) -> Predictor:
    """A run folder, a model file, a checkpoint that spandrel knows, or `"bicubic"` with a scale."""
    options: dict = {"tile": tile, "self_ensemble": self_ensemble, "device": device}
    options |= {"precision": precision, "runtime": runtime}
    if model == "bicubic":
        if scale is None:
            raise BadValueError("bicubic needs the factor of enlargement, such as --scale 2.")
        return Predictor(Bicubic(scale), **options)
    path = Path(model).expanduser()
    if _is_foreign(path):
        _refuse_other_kinds(path)
        predictor = Predictor(Pretrained(path), **options)
    else:
        loaded = load_model(path, trust)
        predictor = Predictor(
            loaded.model,
            loaded.specs,
            transforms=loaded.transforms,
            postprocessing=loaded.postprocessing,
            inputs=loaded.description.get("inputs"),
            output=loaded.output,
            target=loaded.description.get("target"),
            **options,
        )
        _add_meaning(predictor, loaded.description, loaded.path)
    if scale is not None and scale != getattr(predictor.model, "scale", None):
        raise BadValueError(f"The scale of {path} is fixed, and is not {scale}. Leave it out.")
    return predictor


def predict(
    model: str | Path,
    source: Source,
    destination: str | Path,
    *,
    scale: int | None = None,
    tile: int | None = None,
    self_ensemble: bool = False,
    device: str = "auto",
    precision: str = "fp32",
    runtime: str = "auto",
    trust: bool = False,
    save: str | None = None,
    threshold: float | None = None,
    format: str | None = None,
    quality: int | None = None,
    cog: bool = False,
    value_scale: Numbers = None,
    value_offset: Numbers = None,
    nodata: float | None = None,
    overwrite: bool = False,
    progress: Callable[[float, int], object] | None = None,
    world: World | None = None,
) -> Results:
    """`inference.predict` with the model that `load_predictor` finds."""
    predictor = load_predictor(
        model,
        scale=scale,
        tile=tile,
        self_ensemble=self_ensemble,
        device=device,
        precision=precision,
        runtime=runtime,
        trust=trust,
    )
    with sigterm_as_exit():  # So that a job's time limit leaves no partial file behind.
        return inference.predict(
            predictor,
            source,
            destination,
            progress,
            save=save,
            threshold=threshold,
            format=format,
            quality=quality,
            cog=cog,
            value_scale=value_scale,
            value_offset=value_offset,
            nodata=nodata,
            overwrite=overwrite,
            world=world,
        )


def _add_meaning(predictor: Predictor, description: dict[str, Any], path: Path) -> None:
    predictor.logits = bool(description.get("logits"))
    try:
        if spread := description.get("uncertainty"):
            predictor.uncertainty = str(spread["field"]), float(spread["power"])
        if (threshold := threshold_in(description)) is not None:
            predictor.threshold = float(threshold)
            if predictor.gives_logits() and not description.get("threshold_of_logits"):
                predictor.threshold = (1 + math.tanh(threshold / 2)) / 2  # The metric cut logits.
    except (LookupError, TypeError, ValueError) as error:
        raise BadFileError(f"The description in {path} is damaged. Copy the file again.") from error


def _is_foreign(path: Path) -> bool:
    """Whether it is another project's checkpoint. `load_model` explains a missing or bad file."""
    if path.is_file() and path.suffix.lower() != ".safetensors":
        return True
    with suppress(SafetensorError, OSError), safe_open(path, framework="pt") as file:
        return not {"description", "format_version"} <= (file.metadata() or {}).keys()
    return False


def _refuse_other_kinds(path: Path) -> None:
    if path.suffix.lower() == ".safetensors":
        return
    with suppress(OSError), path.open("rb") as file:
        # torch.save writes an archive or a pickle, under any name.
        if path.suffix.lower() not in _PICKLED and not file.read(2).startswith((b"PK", b"\x80")):
            raise BadFileError(
                f"{path} is no kind of model that SR-Forge runs. Name a run's folder, a "
                f".safetensors file, or a checkpoint ({', '.join(_PICKLED)}) that spandrel knows."
                + " An exported graph is for onnxruntime."
                * (path.suffix.lower() == ".onnx")
            )
    # spandrel would find weights in it, but not their options, their average or their steps.
    if {"format_version", "epochs_done"} <= read_pickled(path).keys():
        raise BadFileError(
            f"{path} is the state from which a run resumes, and does not describe its model. "
            f"Name the run's folder, or its {BEST_MODEL} or {LAST_MODEL}."
        )
