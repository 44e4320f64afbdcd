"""Export a model that is named by a path."""

from pathlib import Path

from srforge import inference
from srforge.experiment.model_file.prediction import load_predictor


def export(
    model: str | Path,
    path: str | Path,
    *,
    scale: int | None = None,
    frames: int = 8,
    trust: bool = False,
    overwrite: bool = False,
) -> float:
    """`inference.export_onnx` with the model that `load_predictor` finds."""
    predictor = load_predictor(model, scale=scale, device="cpu", trust=trust)
    return inference.export_onnx(predictor, path, frames, overwrite=overwrite)
