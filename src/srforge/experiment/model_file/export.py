"""Export a model that is named by a path."""

from pathlib import Path

from srforge import inference
from srforge.errors import BadFileError, BadValueError
from srforge.experiment.model_file.prediction import load_predictor
from srforge.files.overwrite import InputFiles
from srforge.files.weights import model_file
from srforge.inference.spandrel_file import SUFFIXES


def export(
    model: str | Path,
    path: str | Path,
    *,
    scale: int | None = None,
    frames: int = 8,
    size: tuple[int, int] | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> float:
    """`inference.export_onnx` or `export_weights`, by the suffix of `path`.

    The model is the one that `load_predictor` finds. Returns the largest difference from it.
    """
    path = Path(path).expanduser()
    for_spandrel = path.suffix.lower() in SUFFIXES
    if not for_spandrel and path.suffix.lower() != ".onnx":
        raise BadFileError(
            f"Cannot export to {path}: its name must end in .onnx, .safetensors or .pth."
        )
    if for_spandrel and size is not None:
        raise BadValueError("Only an .onnx file can have a fixed size. Leave it out.")
    InputFiles([model_file(Path(model).expanduser())]).refuse(path)
    predictor = load_predictor(model, scale=scale, device="cpu", trust=trust)
    if for_spandrel:
        return inference.export_weights(predictor, path, overwrite=overwrite)
    return inference.export_onnx(predictor, path, frames, size=size, overwrite=overwrite)
