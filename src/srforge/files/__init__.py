"""Images and weights on disk."""

from srforge.files.channels import match_channels, matched_channels, split_alpha, to_grey
from srforge.files.folders import SUFFIXES, is_image, list_folders, list_images
from srforge.files.geo.overlap import cut_to_overlap
from srforge.files.pairing import NoPartnerError, pair_by_name
from srforge.files.place import Place, are_alone, sidecars
from srforge.files.raster import Box, ImageInfo, Kind, Legend, Raster
from srforge.files.reader import ImageFile, open_image, probe, read_image
from srforge.files.values import Units, full_scale, to_float, to_labels, to_stored
from srforge.files.writer import (
    create_image,
    fitting_suffix,
    lossless_suffix,
    replaced_paths,
    write_image,
)

__all__ = [
    "SUFFIXES",
    "Box",
    "ImageFile",
    "ImageInfo",
    "Kind",
    "Legend",
    "NoPartnerError",
    "Place",
    "Raster",
    "Units",
    "are_alone",
    "create_image",
    "cut_to_overlap",
    "fitting_suffix",
    "full_scale",
    "is_image",
    "list_folders",
    "list_images",
    "lossless_suffix",
    "match_channels",
    "matched_channels",
    "open_image",
    "pair_by_name",
    "probe",
    "read_image",
    "replaced_paths",
    "sidecars",
    "split_alpha",
    "to_float",
    "to_grey",
    "to_labels",
    "to_stored",
    "write_image",
]
