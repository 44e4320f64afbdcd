"""Metrics of image structure, edges, spectra and appearance."""

from srforge.metrics.image.blur import TBE
from srforge.metrics.image.edges import MGE, TotalVariation
from srforge.metrics.image.perceptual import LPIPS, VGGFeatureLoss
from srforge.metrics.image.spectral import ERGAS, SAM
from srforge.metrics.image.ssim import MSSSIM, SSIM

__all__ = [
    "ERGAS",
    "LPIPS",
    "MGE",
    "MSSSIM",
    "SAM",
    "SSIM",
    "TBE",
    "TotalVariation",
    "VGGFeatureLoss",
]
