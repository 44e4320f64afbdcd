"""Metrics of image structure, edges, spectra and appearance."""

from srforge.metrics.image.artifacts import LDL
from srforge.metrics.image.blur import TBE
from srforge.metrics.image.dists import DISTS
from srforge.metrics.image.edges import MGE, TotalVariation
from srforge.metrics.image.frequency import FFTLoss, FocalFrequencyLoss
from srforge.metrics.image.perceptual import LPIPS, VGGFeatureLoss
from srforge.metrics.image.spectral import ERGAS, SAM
from srforge.metrics.image.ssim import MSSSIM, SSIM

__all__ = [
    "DISTS",
    "ERGAS",
    "LDL",
    "LPIPS",
    "MGE",
    "MSSSIM",
    "SAM",
    "SSIM",
    "TBE",
    "FFTLoss",
    "FocalFrequencyLoss",
    "TotalVariation",
    "VGGFeatureLoss",
]
