"""What holds for every file format. A new one takes one line in `SAMPLES`."""

import importlib
import pkgutil
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from srforge import files
from srforge.errors import BadFileError, BadValueError
from srforge.files import formats
from srforge.files.formats.base import Format
from srforge.files.overwrite import OverwriteError

# A ramp, which even a lossy format keeps to within a few levels.
PICTURE = (np.arange(3)[:, None, None] * 40 + np.arange(20)[:, None] + 2 * np.arange(30)).astype(
    "u1"
)


def pillow(name, **options):
    return lambda file: Image.fromarray(PICTURE.transpose(1, 2, 0)).save(file, name, **options)


# How another program saves PICTURE to an open file.
SAMPLES = {
    "PNG": pillow("PNG"),
    "JPEG": pillow("JPEG", quality=98, subsampling=0),
    "TIFF": pillow("TIFF"),
    "BMP": pillow("BMP"),
    "WebP": pillow("WebP", lossless=True),
    "JPEG 2000": pillow("JPEG2000"),
    "Netpbm": pillow("PPM"),
    "NumPy": lambda file: np.save(file, PICTURE),
}

every_format = pytest.mark.parametrize("format", formats.FORMATS, ids=lambda each: each.name)
every_written_suffix = pytest.mark.parametrize(
    ("format", "suffix"),
    [pytest.param(each, suffix, id=suffix) for each in formats.FORMATS for suffix in each.suffixes],
)


def sample(format, path):
    with path.open("wb") as file:
        SAMPLES[format.name](file)
    return path


def assert_same(found, expected, format):
    np.testing.assert_allclose(found.double(), expected, rtol=0, atol=4 * format.lossy)


def test_every_format_is_exported_and_in_this_suite():
    names = [module.name for module in pkgutil.iter_modules(formats.__path__)]
    modules = [importlib.import_module(f"{formats.__name__}.{name}") for name in names]
    defined = {each.name for m in modules for each in vars(m).values() if isinstance(each, Format)}
    assert sorted(each.name for each in formats.FORMATS) == sorted(defined) == sorted(SAMPLES)


def test_a_suffix_names_one_format():
    suffixes = [suffix for each in formats.FORMATS for suffix in each.suffixes + each.read_suffixes]
    assert len(suffixes) == len(set(suffixes))
    assert all(re.fullmatch(r"\.[a-z0-9]+", suffix) for suffix in suffixes)
    assert all(bool(each.write) == bool(each.suffixes) for each in formats.FORMATS)


@every_format
def test_the_manual_has_its_row(format):
    manual = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    (row,) = re.findall(rf"^\| {re.escape(format.name)}(?:,| \|).*", manual, re.MULTILINE)
    assert all(f"`{suffix}`" in row for suffix in format.suffixes)


@every_format
def test_it_is_known_by_its_content_and_read_by_windows(tmp_path, format):
    path = sample(format, tmp_path / "no suffix")
    start = path.read_bytes()[:12]
    assert [each for each in formats.FORMATS if re.match(each.signature, start, re.S)] == [format]
    with files.open_image(path) as image:
        assert (image.info.shape, image.info.dtype, image.place) == (
            PICTURE.shape,
            torch.uint8,
            None,
        )
        assert_same(image.read(slice(2, 9), slice(5, None)).pixels, PICTURE[:, 2:9, 5:], format)
        assert_same(image.read().pixels, PICTURE, format)
        assert image.read().valid() is None


@every_format
def test_folders_list_it(tmp_path, format):
    suffixes = format.suffixes + format.read_suffixes
    paths = [sample(format, tmp_path / f"{i}{each.upper()}") for i, each in enumerate(suffixes)]
    assert files.list_images(tmp_path) == paths


@every_format
def test_a_cut_off_or_oversized_file_is_refused_from_its_header(tmp_path, format):
    path = sample(format, tmp_path / "cut")
    with pytest.raises(BadFileError, match=r"cut: .*limit"):
        files.probe(path, max_pixels=PICTURE.size - 1)
    whole = path.read_bytes()
    for length in 13, len(whole) // 2, len(whole) - 5:
        path.write_bytes(whole[:length])
        with pytest.raises(BadFileError, match=r"cut: .*cut off"):
            files.probe(path)


@every_written_suffix
def test_it_keeps_what_it_declares_and_refuses_the_rest(tmp_path, format, suffix):
    path, quality = tmp_path / f"a{suffix}", 98 if format.lossy else None
    dtypes = {torch.uint8, torch.uint16, torch.float32, *(format.dtypes or ())}
    for dtype, channels, nodata in product(dtypes, range(1, 6), (None, 7)):
        pixels = torch.from_numpy(PICTURE[np.arange(channels) % 3]).to(dtype)
        fits = dtype in (format.dtypes or dtypes) and channels in (format.channels or [channels])
        if fits and (format.nodata or nodata is None):
            files.write_image(path, pixels, nodata=nodata, quality=quality)
            raster = files.read_image(path)
            assert (raster.pixels.dtype, raster.nodata) == (dtype, nodata)
            assert_same(raster.pixels, pixels.double(), format)
        else:
            with pytest.raises(BadValueError, match=r"Use \.(png|tif)"):
                files.write_image(path, pixels, nodata=nodata, quality=quality)


@every_written_suffix
def test_a_result_is_written_by_windows_and_whole_or_not_at_all(tmp_path, format, suffix):
    path, channels = tmp_path / f"a{suffix}", 3 if 3 in (format.channels or [3]) else 1
    pixels = torch.from_numpy(PICTURE[:channels]).to((format.dtypes or [torch.uint8])[0])
    info = files.ImageInfo(path, 20, 30, channels, pixels.dtype)
    path.write_text("mine")
    with pytest.raises(OverwriteError), files.create_image(info):
        pass
    with pytest.raises(KeyboardInterrupt), files.create_image(info, overwrite=True):
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
    for overwrite in True, False:  # The second time, it is our own result.
        with files.create_image(info, overwrite=overwrite) as write:
            for rows, columns in product([slice(7), slice(7, 20)], [slice(16), slice(16, 30)]):
                write(pixels[:, rows, columns], rows, columns)
        assert_same(files.read_image(path).pixels, pixels.double(), format)
