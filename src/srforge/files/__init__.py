"""Images and weights on disk."""

from srforge.files.channels import match_channels, matched_channels, split_alpha, to_grey
from srforge.files.folders import SUFFIXES, is_image, list_folders, list_images, natural_key
from srforge.files.pairing import pair_by_name
from srforge.files.raster import ImageInfo, Kind, Raster, valid_pixels
from srforge.files.reader import MAX_PIXELS, probe, read_image
from srforge.files.values import full_scale, to_float, to_labels, to_stored
from srforge.files.writer import lossless_suffix, write_image

__all__ = [
    "MAX_PIXELS",
    "SUFFIXES",
    "ImageInfo",
    "Kind",
    "Raster",
    "full_scale",
    "is_image",
    "list_folders",
    "list_images",
    "lossless_suffix",
    "match_channels",
    "matched_channels",
    "natural_key",
    "pair_by_name",
    "probe",
    "read_image",
    "split_alpha",
    "to_float",
    "to_grey",
    "to_labels",
    "to_stored",
    "valid_pixels",
    "write_image",
]
