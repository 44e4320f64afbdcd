"""Running a trained model: in tiles, from files to files, and outside PyTorch."""

from srforge.inference.export import export_onnx
from srforge.inference.prediction import UnfinishedError, predict
from srforge.inference.predictor import Predictor
from srforge.inference.spandrel_file import export_weights

__all__ = ["Predictor", "UnfinishedError", "export_onnx", "export_weights", "predict"]
