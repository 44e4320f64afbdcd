"""Transforms of single fields, bound with `io`."""

from srforge.transform.data.channels import Destandardize, SelectChannels, Standardize, ToLuma
from srforge.transform.data.degradations import GaussianBlur, GaussianNoise, JpegCompression
from srforge.transform.data.sizes import CropBorder, MakeShapeDivisibleBy, Resize
from srforge.transform.data.values import (
    Clamp,
    Divide,
    IgnoreValue,
    Multiply,
    Quantize,
    Sigmoid,
    Softmax,
    Threshold,
    ToFloat,
)

__all__ = [
    "Clamp",
    "CropBorder",
    "Destandardize",
    "Divide",
    "GaussianBlur",
    "GaussianNoise",
    "IgnoreValue",
    "JpegCompression",
    "MakeShapeDivisibleBy",
    "Multiply",
    "Quantize",
    "Resize",
    "SelectChannels",
    "Sigmoid",
    "Softmax",
    "Standardize",
    "Threshold",
    "ToFloat",
    "ToLuma",
]
