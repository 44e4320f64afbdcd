"""Metrics of image structure, edges, spectra and appearance."""

from srforge.metrics.image.ssim import MSSSIM, SSIM

__all__ = ["MSSSIM", "SSIM"]
