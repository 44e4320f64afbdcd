"""Transforms of single fields, bound with `io`."""

from srforge.transform.data.blurs import RandomBlur, Sharpen, SincFilter
from srforge.transform.data.channels import Destandardize, SelectChannels, Standardize, ToLuma
from srforge.transform.data.choice import RandomChoice
from srforge.transform.data.degradations import (
    GaussianBlur,
    GaussianNoise,
    JpegCompression,
    PoissonNoise,
)
from srforge.transform.data.real_world import RandomResize, RealWorldDegradation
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
    "PoissonNoise",
    "Quantize",
    "RandomBlur",
    "RandomChoice",
    "RandomResize",
    "RealWorldDegradation",
    "Resize",
    "SelectChannels",
    "Sharpen",
    "Sigmoid",
    "SincFilter",
    "Softmax",
    "Standardize",
    "Threshold",
    "ToFloat",
    "ToLuma",
]
