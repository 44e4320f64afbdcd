"""Samples from folders, views of them, and the batches that training and evaluation read."""

from srforge.dataset.base import ConcatDataset, Dataset, SubsetDataset
from srforge.dataset.batching.batches import TrainingBatches
from srforge.dataset.batching.evaluation import EvaluationBatches
from srforge.dataset.patched import PatchedDataset
from srforge.dataset.sources.image_folders import ImageFolders
from srforge.dataset.sources.sample_folders import LazyDataset, LazyMultiSpectralDataset
from srforge.dataset.sources.sentinel2 import Sentinel2Products

__all__ = [
    "ConcatDataset",
    "Dataset",
    "EvaluationBatches",
    "ImageFolders",
    "LazyDataset",
    "LazyMultiSpectralDataset",
    "PatchedDataset",
    "Sentinel2Products",
    "SubsetDataset",
    "TrainingBatches",
]
