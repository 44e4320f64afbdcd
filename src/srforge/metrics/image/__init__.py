"""Metrics of image structure, edges, spectra and appearance."""

from srforge.metrics.image.spectral import ERGAS, SAM
from srforge.metrics.image.ssim import MSSSIM, SSIM

__all__ = ["ERGAS", "MSSSIM", "SAM", "SSIM"]
