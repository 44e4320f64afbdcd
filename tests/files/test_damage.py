import io
import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import rasterio
import simplejpeg
import skimage.data
import tifffile
from PIL import Image

from srforge.errors import BadFileError
from srforge.experiment import predict
from srforge.files import read_image

PHOTO = skimage.data.astronaut()[:301, :283]
JPEGS = {
    "baseline": ("RGB", {}),
    "optimized": ("RGB", {"optimize": True, "subsampling": 0}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 5}),
    "grey restarts": ("L", {"restart_marker_rows": 1}),
}


def jpeg(kind):
    mode, options = JPEGS[kind]
    Image.fromarray(PHOTO).convert(mode).save(file := io.BytesIO(), "JPEG", quality=92, **options)
    return file.getvalue()


def read(path, data):
    path.write_bytes(data)
    return read_image(path).pixels.permute(1, 2, 0).numpy()


def zeroed(data, start, count=4096):
    return data[:start] + bytes(count) + data[start + count :]


def before_scan(data, extra):
    return data.replace(b"\xff\xda", extra + b"\xff\xda", 1)


def without_scan_parameters(data):
    start = data.index(b"\xff\xda")
    end = start + 2 + data[start + 3]
    return data if b"\xff\xc2" in data else data[: end - 3] + bytes(3) + data[end:]


ODDITIES = {
    "none": lambda data: data,
    "trailer": lambda data: data + b"a camera's notes \xff\xd8\xff",
    "zeros at the end": lambda data: data[:-2] + bytes(300) + data[-2:],
    "stray bytes at the end": lambda data: data[:-2] + b"\x12\x34\x56\x78\x9a" + data[-2:],
    "fill bytes": lambda data: data[:-2] + b"\xff" * 9 + data[-2:],
    "bytes between segments": lambda data: before_scan(data, b"\0junk"),
    "padded scans": lambda data: re.sub(rb"(?=\xff[\xc4\xd0-\xd7\xd9])", bytes(11), data),
    "unknown revision": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3"),
    "no scan parameters": without_scan_parameters,
}


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize("kind", JPEGS)
def test_harmless_oddities_of_a_jpeg_leave_its_pixels(tmp_path, kind, oddity):
    data = jpeg(kind)
    expected = Image.open(io.BytesIO(data)).convert("L" if "grey" in kind else "RGB")
    assert (read(tmp_path / "a.jpg", ODDITIES[oddity](data)) == np.atleast_3d(expected)).all()


@pytest.mark.parametrize("oddity", ["none", "bytes between segments", "zeros at the end"])
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_with_a_hole_is_refused_by_name(tmp_path, kind, oddity):
    data = jpeg(kind)
    holes = [zeroed(data, start) for start in (len(data) // 3, len(data) // 2, len(data) - 4098)]
    for damaged in [*holes, data[: len(data) // 2] + data[len(data) // 2 + 2000 :]]:
        with pytest.raises(ValueError, match="JPEG"):
            simplejpeg.decode_jpeg(damaged)
        with pytest.raises(BadFileError, match=r"holed\.jpg.*damaged"):
            read(tmp_path / "holed.jpg", ODDITIES[oddity](damaged))


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (3, {}),
        (3, {"tile": (128, 128)}),
        (3, {"compressionargs": {"outcolorspace": "rgb"}, "photometric": "rgb"}),
        (1, {"rowsperstrip": 160}),
    ],
)
def test_jpeg_inside_tiff_reads_as_tifffile_does_unless_damaged(tmp_path, channels, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PHOTO[..., :channels].squeeze(), compression="jpeg", **options)
    data, expected = path.read_bytes(), np.atleast_3d(tifffile.imread(path))
    assert (read(path, data) == expected).all()
    with pytest.raises(BadFileError, match=r"a\.tif.*damaged"):
        read(path, zeroed(data, 3000, 2000))


def test_a_jpeg_of_twelve_bits_inside_tiff_still_reads(tmp_path):
    path, pixels = tmp_path / "a.tif", PHOTO[..., 0].astype(np.uint16) * 16
    tifffile.imwrite(path, pixels, compression="jpeg", bitspersample=12)
    assert (read(path, path.read_bytes())[..., 0] == tifffile.imread(path)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "deflate"},
        {"compress": "jpeg", "photometric": "ycbcr", "tiled": True},
        {"compress": "jpeg", "photometric": "rgb", "tiled": True},
        {"compress": "jpeg", "photometric": "rgb", "tiled": True, "interleave": "band"},
        {"compress": "jpeg", "count": 4, "tiled": True},
    ],
)
def test_predict_refuses_damage_that_gdal_reads_past(tmp_path, options):
    path, options = tmp_path / "a.tif", {"count": 3, "dtype": "uint8", **options}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    with rasterio.open(path, "w", "GTiff", 283, 301, **place, **options) as file:
        file.write(PHOTO.transpose(2, 0, 1)[[0, 1, 2, 0][: options["count"]]])
    with rasterio.open(path) as file:
        assert np.abs(read_image(path).pixels.numpy() - file.read().astype(int)).mean() < 1
    predict("bicubic", path, tmp_path / "sound.tif", scale=2)

    with tifffile.TiffFile(path) as tiff:
        start, size = tiff.pages[0].dataoffsets[0], tiff.pages[0].databytecounts[0]
    hole = (start + size - 4, 4) if options["compress"] == "deflate" else (start + 1000, 4096)
    path.write_bytes(zeroed(path.read_bytes(), *hole))
    with pytest.raises(BadFileError, match=r"a\.tif.*damaged"):
        predict("bicubic", path, tmp_path / "damaged.tif", scale=2)


@pytest.mark.parametrize("checksum", ["chunk", "stream", "stream in its own chunk"])
def test_either_checksum_of_a_png_refuses_it(tmp_path, checksum):
    def chunk(body):
        return (
            struct.pack(">I", len(body)) + b"IDAT" + body + zlib.crc32(b"IDAT" + body).to_bytes(4)
        )

    data = imagecodecs.png_encode(PHOTO[:20, :20])
    start, end = data.index(b"IDAT") - 4, data.index(b"IEND") - 4
    stream = data[start + 8 : end - 4]
    assert (
        read(tmp_path / "a.png", data[:start] + chunk(stream) + data[end:]) == PHOTO[:20, :20]
    ).all()
    damaged = {
        "chunk": chunk(stream)[:-4] + bytes(4),
        "stream": chunk(stream[:-4] + bytes(4)),
        "stream in its own chunk": chunk(stream[:-4]) + chunk(bytes(4)),
    }[checksum]
    with pytest.raises(BadFileError, match=r"a\.png.*damaged"):
        read(tmp_path / "a.png", data[:start] + damaged + data[end:])
