"""Running a trained model: in tiles, from files to files, and outside PyTorch."""

from srforge.inference.export import export_onnx
from srforge.inference.prediction import predict
from srforge.inference.predictor import Predictor

__all__ = ["Predictor", "export_onnx", "predict"]
