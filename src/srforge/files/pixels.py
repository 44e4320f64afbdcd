"""From the values that a format decodes to the pixels of an image, a mask or labels."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from srforge.errors import BadFileError
from srforge.files.formats.base import Header
from srforge.files.raster import Classify, ImageInfo, Kind, Raster, valid_pixels


@cache
def numpy_and_torch_types(stored: np.dtype | type | str) -> tuple[np.dtype, torch.dtype]:
    """The type of decoded values, for NumPy and for torch."""
    dtype = np.dtype(stored).newbyteorder("=")
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    return dtype, getattr(torch, dtype.name)


def info_of(path: Path, header: Header, kind: Kind) -> ImageInfo:
    """What `raster_of` will give, as far as the header tells."""
    height, width, channels, alpha = header.height, header.width, header.channels, header.alpha
    if min(height, width, channels) <= 0:
        raise BadFileError("it holds no pixels. Replace or remove it.")
    if header.orientation in (5, 6, 7, 8):
        height, width = width, height
    if kind == "labels" and header.lossy:
        raise BadFileError(
            "it is a JPEG, whose noise would count as classes. Save the labels as PNG or, if there "
            "are only two, list the field under masks."
        )
    dtype = torch.bool if kind == "mask" else numpy_and_torch_types(header.dtype)[1]
    if kind != "image":
        channels, alpha = 1 if header.photograph else channels, False
    elif header.palette is not None:
        channels, dtype = header.palette.shape[1] + alpha, torch.uint8
        alpha = channels == 4
    photograph = header.photograph and kind == "image"
    band, indexed = header.decode_mask is not None, header.palette is not None and kind == "image"
    return ImageInfo(
        path,
        height,
        width,
        channels,
        dtype,
        header.nodata,
        alpha,
        photograph,
        band,
        indexed=indexed,
        palette=b"" if header.palette is None else header.palette[:, :3].tobytes(),
    )


def raster_of(
    stored: np.ndarray, mask: np.ndarray | None, header: Header, info: ImageInfo, kind: Kind
) -> Raster:
    """`stored` and the `mask` band are upright `[H, W, C]`."""
    if header.nodata is not info.nodata:
        header = header._replace(nodata=info.nodata)
    pixels = {"image": _colours, "mask": _mask, "labels": _one_channel}[kind](stored, header)
    tensor, band = _planes(pixels), None if mask is None else _planes(mask != 0)
    if info.alpha_masks:
        band = _planes(stored[..., -1:] != 0) & (True if band is None else band)
    if kind == "mask" and band is not None:
        tensor = tensor & band
    same = pixels is stored or kind == "labels"
    return Raster(tensor, info, tensor if same else _planes(stored), band)


def classified(
    stored: np.ndarray, mask: np.ndarray | None, header: Header, info: ImageInfo, classify: Classify
) -> Raster:
    """`raster_of` for labels that are looked up by their colours."""
    marks = [] if mask is None else [mask != 0]
    marks += [] if info.nodata is None else [stored[..., :3] != info.nodata]
    marks += [~np.isnan(stored)] if stored.dtype.kind == "f" else []
    marks += [stored[..., -1:] != 0] if info.alpha_masks else []
    valid = np.logical_and.reduce([mark.any(2) for mark in marks]) if marks else None
    if header.palette is not None:
        pixels = _colours(stored, header)[..., :3]
    elif header.channels >= 3:
        wide = stored.dtype == np.uint16 and stored.max() > 255
        pixels = (stored[..., :3] >> 8 if wide else stored[..., :3]).astype(np.uint8, copy=False)
    else:
        pixels = (_colours(stored, header) if header.bits == 1 else stored)[..., :1]
    labels = torch.from_numpy(classify(pixels, valid))[None]
    band = None if valid is None else torch.from_numpy(valid)[None]
    return Raster(labels, replace(info, nodata=None, mask_band=band is not None), labels, band)


def _planes(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def decoded(header: Header) -> np.ndarray:
    """The stored values as upright `[H, W, C]`."""
    pixels = np.atleast_3d(header.decode())
    if pixels.shape != (header.height, header.width, header.channels):
        raise ValueError("its pixels do not match its header")
    return upright(
        pixels.astype(numpy_and_torch_types(header.dtype)[0], casting="safe", copy=False), header
    )


def upright(pixels: np.ndarray, header: Header) -> np.ndarray:
    if header.orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if header.orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if header.orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if min(pixels.strides) < 0 or not pixels.flags.writeable:
        pixels = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    return pixels


def _colours(stored: np.ndarray, header: Header) -> np.ndarray:
    if header.palette is not None:
        colours = header.palette.take(stored[..., 0], axis=0)
        if not header.alpha:
            return colours
        opaque = 2 ** (header.bits or 8 * stored.itemsize) - 1
        return np.dstack([colours, np.rint(stored[..., 1] * (255 / opaque)).astype(np.uint8)])
    pixels = stored * np.uint8(255 // (2**header.bits - 1)) if header.bits else stored
    return ~pixels if header.white_is_zero and pixels.dtype.kind == "u" else pixels


def _mask(stored: np.ndarray, header: Header) -> np.ndarray:
    if header.palette is not None:
        shown = header.palette[:, :3].any(1) & header.palette[:, 3:].all(1)
        mask = np.dstack([shown.take(stored[..., 0]), stored[..., 1:] != 0])
    else:
        mask = stored > stored.max() // 2 if header.lossy else stored != 0
    if (valid := valid_pixels(torch.from_numpy(stored), header.nodata)) is not None:
        mask &= valid.numpy()
    if not header.alpha:
        return _one_channel(mask, header)
    colour, opaque = _one_channel(mask, header), mask[..., -1:]
    if not colour.any() and opaque.any() and not opaque.all():
        raise BadFileError("it is black, with a shape in its alpha channel. Save the mask as grey.")
    return colour & opaque


def _one_channel(pixels: np.ndarray, header: Header) -> np.ndarray:
    if not header.photograph or header.channels == 1:
        return pixels
    if header.channels >= 3 and any((pixels[..., c] != pixels[..., 0]).any() for c in (1, 2)):
        raise BadFileError(
            "it is in colour, so its values as a mask or as labels are unclear. Give the colour of "
            "each class in classes. Or save it as grey or with a palette, or as separate bands to "
            "give each channel its own values."
        )
    return pixels[..., :1].copy()
