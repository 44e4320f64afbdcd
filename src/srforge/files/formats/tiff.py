"""TIFF and GeoTIFF."""

import re
import struct
import warnings
from dataclasses import replace
from itertools import islice, takewhile
from operator import add
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from srforge.errors import BadFileError
from srforge.files.formats.base import Format, Header, muted
from srforge.files.formats.geotiff import write_placed
from srforge.files.formats.jpeg_damage import decode_strictly
from srforge.files.metadata import ORIENTATION, Metadata, from_exif
from srforge.files.raster import ImageInfo, storable

GDAL_METADATA, GDAL_NODATA = 42112, 42113
_MEANING = re.compile(r'role="(scale|offset)"|NODATA_VALUES|>alpha<', re.IGNORECASE)
_XMP = 700
# Pixel scale, tie points, transformation, key directory and rational polynomials.
_GEO_TAGS = (33550, 33922, 34264, 34735, 50844)
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG, _LERC = (6, 7), 34887
# JPEG, Deflate, PackBits and Zstandard, in which GDAL reads on past damage.
_LENIENT_IN_GDAL = (*_JPEG, 8, 32946, 32773, 50000)
# Adobe's segment, saying that the channels of a JPEG are not YCbCr.
_NO_COLOUR_TRANSFORM = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"


def read_header(file: BinaryIO) -> Header:
    import tifffile

    # tifffile rejects float32's usual no-data value, so the tag is read below instead.
    with muted("tifffile", "GDAL_NODATA"):
        tiff = tifffile.TiffFile(file, is_ndpi=False)
        pages, masks = _pages(tiff, file), _masks(tiff)
    page = pages[0]
    _check(page, pages + masks, tiff.filehandle.size)
    shape = (page.imagelength, page.imagewidth, page.samplesperpixel * len(pages))
    rows_are_pages = _rows_are_pages(tiff, len(pages), *shape[:2])
    if rows_are_pages:
        shape = (len(pages), page.imagelength, page.imagewidth)

    def verify() -> None:
        for each in pages + masks:
            if each.keyframe.compression in _LENIENT_IN_GDAL:
                _check_jpeg_segments(each)
                for _ in each.segments(maxworkers=1, buffersize=2**24):
                    pass

    def decode() -> np.ndarray:
        if len(pages) == 1:
            return _decode_page(page, file)
        planes = [_decode_page(each, file)[..., 0] for each in pages]
        return np.moveaxis(np.stack(planes), 0, 0 if rows_are_pages else 2)

    colours = 3 if page.photometric in (_RGB, _YCBCR) else 1
    alpha = shape[2] == colours + 1 and tuple(page.extrasamples) in ((1,), (2,))
    # tifffile calls the last of any four bands alpha, which a score would then leave out.
    if alpha and colours == 3 and page.is_shaped and page.bitspersample > 8:
        alpha = False
    text = page.tags.valueof(GDAL_NODATA)
    nodata = storable(float(text.replace(",", ".")), page.dtype) if text else None
    other_alpha = not alpha and page.extrasamples[-1:] in ((1,), (2,)) and not page.is_shaped
    page.nodata = nodata or 0  # What tifffile fills the absent tiles of a sparse file with.
    about = page.tags.valueof(GDAL_METADATA)
    return Header(
        *shape,
        page.dtype,
        decode,
        alpha=alpha,
        photograph=shape[2] == colours + alpha and (colours == 3 or not page.is_geotiff),
        palette=_palette(page) if page.photometric == _PALETTE else None,
        label_palette=_palette(page) if shape[2] == 1 and _is_grey_with_colours(page) else None,
        bits=page.bitspersample if page.bitspersample in (1, 2, 4) else None,
        white_is_zero=page.photometric == _WHITE_IS_ZERO and 262 in page.tags,
        orientation=int(page.tags.valueof(ORIENTATION, 1)),
        nodata=nodata,
        decode_mask=masks[0].asarray if masks else None,
        verify=verify,
        has_coordinates=lambda: any(map(page.tags.get, _GEO_TAGS)),
        metadata=lambda: _metadata(tiff, file, len(pages)),
        extent=lambda: _extent(page, file, tiff.byteorder),
        for_gdal=other_alpha or bool(about and _MEANING.search(about)),
    )


def _extent(page: Any, file: BinaryIO, order: str) -> object:
    """Tags that are equal for the usual files of one footprint, which spares asking GDAL."""
    numbers = []
    for code, kind in (33550, "d"), (33922, "d"), (34735, "H"), (34736, "d"):
        try:  # tifffile takes several times as long to read them.
            if (tag := page.tags.get(code)) is not None:
                file.seek(tag.valueoffset)
            layout = f"{order}{tag.count if tag else 0}{kind}"
            numbers += [struct.unpack(layout, file.read(struct.calcsize(layout)))]
        except struct.error:
            return None
    scale, corner, keys, parameters = numbers
    if len(scale) < 2 or not keys or len(corner) != 6 or corner[:2] != (0, 0):
        return None
    # Where the corner is the centre of the first pixel, it depends on the size of that.
    is_point = (1025, 2) in zip(keys[4::4], keys[7::4], strict=False)
    size = scale[0] * page.imagewidth, scale[1] * page.imagelength
    return size, corner, keys, parameters, scale if is_point else None


def _metadata(tiff: Any, file: BinaryIO, pages_read: int) -> Metadata:
    first, xmp = tiff.pages.first, tiff.pages.first.tags.valueof(_XMP)
    found = from_exif(
        file,
        profile=first.iccprofile,
        xmp=xmp.encode() if isinstance(xmp, str) else xmp,
        premultiplied=tuple(first.extrasamples) == (1,),
        pictures=1 if pages_read > 1 else sum(_is_picture(page, first) for page in tiff.pages),
    )
    # Programs keep the shape of their array in the description.
    described = first.is_shaped or first.is_imagej or first.is_ome
    return replace(found, exif={t: v for t, v in found.exif.items() if t != 270 or not described})


def _is_picture(page: Any, first: Any) -> bool:
    """Whether it is not a mask, an overview or a thumbnail."""
    return not (page.is_mask or page.is_reduced) and 4 * page.size > first.size


def _rows_are_pages(tiff: Any, pages: int, height: int, width: int) -> bool:
    """Unless told otherwise, tifffile stores an [H, W, C] array as H pages of W by C."""
    if pages == 1 or not tiff.is_shaped or (series := tiff.series[0]).ndim != 3:
        return False
    if series.axes != "QYX":
        return series.axes.startswith("YX")
    if 2 * width <= min(height, pages):
        return True
    if pages < min(height, width) or height == width:
        return False
    raise BadFileError(
        f"its shape {list(series.shape)} does not show which axis holds the bands. Save it with "
        "tifffile's planarconfig='contig' if they come last, or 'separate' if they come first."
    )


def _decode_page(page: Any, file: BinaryIO) -> np.ndarray:
    """One page as `[H, W, C]`."""
    _check_jpeg_segments(page)
    if not any(page.databytecounts):  # tifffile would take the header for a lone absent strip.
        pixels = np.full(page.keyframe.shaped, page.keyframe.nodata, page.dtype)
    elif page.compression == _LERC and page.dtype.kind == "f":
        return _decode_lerc(page, file)
    else:
        pixels = page.asarray(squeeze=False)
    return pixels[0, 0] if len(pixels) == 1 else pixels[:, 0, :, :, 0].transpose(1, 2, 0)


def _check_jpeg_segments(page: Any) -> None:
    """Have tifffile decode a page's JPEG tiles or strips strictly."""
    if page.keyframe.compression not in _JPEG:
        return
    if page.photometric == _RGB and page.shaped[0] > 1:
        page.photometric = _GREY  # Or tifffile would ask for RGB from each plane.
    lenient, start = page.decode, (page.jpegtables or b"\xff\xd8\xff\xd9")[:-2]
    if page.photometric == _RGB and not page.extrasamples and not page.is_jfif:
        start += _NO_COLOUR_TRANSFORM

    def decode(data: bytes | None, index: int, **options: Any) -> Any:
        if data is not None and data[:2] == b"\xff\xd8":
            _, place, shape = lenient(None, index, **options)
            pixels = decode_strictly(start + data[2:], shape[3])
            if pixels is not None and pixels.shape == shape[1:]:
                return pixels[None], place, shape
        return lenient(data, index, **options)

    page.decode = decode


def _decode_lerc(page: Any, file: BinaryIO) -> np.ndarray:
    """LERC stores NaN as a mask, which tifffile drops and GDAL applies."""
    import rasterio

    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(f"GTIFF_DIR:off:{page.offset}:{Path(file.name).absolute()}") as dataset,
    ):
        return dataset.read().transpose(1, 2, 0)


def _pages(tiff: Any, file: BinaryIO) -> list[Any]:
    """The first page and, if it is grey, the others like it, which are further bands."""
    first = tiff.pages.first
    if first.samplesperpixel > 1 or first.photometric == _PALETTE:
        return [first]
    alike = [
        page
        for page in tiff.pages
        if (page.shape, page.dtype, page.is_mask) == (first.shape, first.dtype, first.is_mask)
    ]
    # tifffile only logs a chain of pages that breaks off.
    file.seek(tiff.pages.next_page_offset)
    if file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise EOFError("its last pages are missing")
    return alike if len(tiff.pages) > 1 else [first, *_unlisted_pages(tiff, first)]


def _unlisted_pages(tiff: Any, first: Any) -> list[Any]:
    """The pictures that follow a lone page's own, as in an ImageJ stack of over 4 GB."""
    import tifffile

    count = 1
    if first.is_imagej:
        count = tiff.imagej_metadata.get("images", 1)
    elif first.is_stk or (first.is_shaped and "truncated" in first.description):
        count = tiff.series[0].size // first.size
    start, size = first.dataoffsets[0], first.nbytes
    # A page that was taken out of a stack keeps its description, but nothing follows it.
    alone = first.offset > start or start + size == tiff.filehandle.size
    if count == 1 or not first.is_final or (first.is_imagej and alone):
        return []
    if start + count * size > tiff.filehandle.size:
        raise EOFError("its last pages are missing")
    return [
        tifffile.TiffFrame(
            tiff, i, keyframe=first, dataoffsets=(start + i * size,), databytecounts=(size,)
        )
        for i in range(1, count)
    ]


def _masks(tiff: Any) -> list[Any]:
    """GDAL's mask band, if there is one. It follows the first page, among the overviews."""
    first = tiff.pages.first
    attached = takewhile(lambda page: page.subfiletype, islice(tiff.pages, 1, None))
    size = first.imagelength, first.imagewidth
    return [page for page in attached if page.is_mask and page.shape == size]


def _check(page: Any, pages: list[Any], size: int) -> None:
    for each in pages:
        if max(map(add, each.dataoffsets, each.databytecounts)) > size:
            raise EOFError("the end is missing")
    known = page.photometric in (_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE)
    if not known and not (page.photometric == _YCBCR and page.compression in _JPEG):
        space = getattr(page.photometric, "name", page.photometric)
        raise BadFileError(f"its colour space is {space}. Convert it to RGB.")
    if page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "buif":
        raise BadFileError("it is not a flat image of real numbers. Save each part as a band.")


def _is_grey_with_colours(page: Any) -> bool:
    """As GDAL leaves a file whose colour map is written after its pixels."""
    tag = page.tags.get("ColorMap") if page.photometric == _GREY else None
    return tag is not None and page.dtype.kind == "u" and tag.count == 3 << page.bitspersample


def _palette(page: Any) -> np.ndarray:
    colours = page.colormap.T
    # The entries should have 16 bits, but some writers store 8.
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def write(path: Path, pixels: np.ndarray, info: ImageInfo, quality: int | None) -> None:
    import tifffile

    rgb = info.channels - info.alpha == 3 and info.dtype != torch.bool
    extra = "unassalpha" if info.alpha else "unspecified"
    about = info.metadata
    texts = about.texts() | (
        {} if info.nodata is None else {GDAL_NODATA: str(info.nodata).encode()}
    )
    tags = [(tag, "s", 0, text, True) for tag, text in texts.items()]
    tags += [(_XMP, "B", len(about.xmp), about.xmp, True)] if about.xmp else []
    tifffile.imwrite(
        path,
        pixels,
        photometric="rgb" if rgb else "minisblack",
        planarconfig=None if info.channels == 1 else "contig",
        extrasamples=[extra] * (info.channels - (3 if rgb else 1)),
        compression="zlib",
        compressionargs={"level": 1},
        predictor=pixels.dtype.kind in "ui" and pixels.itemsize <= 4,
        bigtiff=pixels.nbytes > 2**32 - 2**26,
        metadata=None,
        software=False,
        iccprofile=about.profile,
        resolution=about.dpi,
        extratags=tags,
    )


TIFF = Format(
    "TIFF",
    (".tif", ".tiff"),
    rb"II[*+]\0|MM\0[*+]",
    read_header,
    write,
    write_placed,
    read_suffixes=(".gtiff",),
    bands=True,
    nodata=True,
    windows=True,
    profile=True,
)
