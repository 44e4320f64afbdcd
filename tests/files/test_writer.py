import numpy as np
import pytest
import rasterio
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from srforge.errors import BadFileError, BadValueError
from srforge.files import SUFFIXES, lossless_suffix, read_image, write_image

DTYPES = ["uint8", "uint16", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


@settings(max_examples=300)
@given(
    suffix=st.sampled_from(list(SUFFIXES)),
    dtype=st.sampled_from(["uint8", "uint16"]) | st.sampled_from(DTYPES),
    shape=st.tuples(st.sampled_from([1, 2, 3, 4, 5, 13]), st.integers(1, 9), st.integers(1, 9)),
    interleaved=st.booleans(),
)
def test_a_file_reads_back_unchanged_or_is_not_written(tmp_path, suffix, dtype, shape, interleaved):
    raw = np.random.default_rng(0).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    pixels = torch.tensor(np.frombuffer(raw, dtype).reshape(shape))
    if interleaved:
        pixels = pixels.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    usable = lossless_suffix(suffix, pixels.dtype, len(pixels))
    if usable != suffix:
        with pytest.raises(BadValueError, match=r"refused.*Use \.(png|tif)"):
            write_image(tmp_path / f"refused{suffix}", pixels)
        assert not (tmp_path / f"refused{suffix}").exists()
    write_image(tmp_path / f"a{usable}", pixels)
    found = read_image(tmp_path / f"a{usable}").pixels
    assert (found.shape, found.dtype, found.numpy().tobytes()) == (shape, pixels.dtype, raw)


@pytest.mark.parametrize("suffix", [".png", ".TIF", ".bmp", ".webp", ".jp2"])
def test_colours_keep_their_order_under_awkward_names(tmp_path, suffix):
    Image.new("RGB", (3, 2), (255, 128, 0)).save(tmp_path / "in.png")
    pixels = read_image(tmp_path / "in.png").pixels
    assert pixels[:, 0, 0].tolist() == [255, 128, 0]
    path = tmp_path / "Zdjęcia [2024]" / f"café (1) %s.v2{suffix}"
    write_image(path, pixels)
    assert Image.open(path).getpixel((0, 0)) == (255, 128, 0)
    assert torch.equal(read_image(str(path)).pixels, pixels)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_alpha_is_neither_dropped_nor_mixed_in(tmp_path, suffix):
    pixels = torch.tensor([10, 20, 30, 40], dtype=torch.uint8).view(4, 1, 1)
    write_image(tmp_path / f"a{suffix}", pixels, alpha=True)
    assert Image.open(tmp_path / f"a{suffix}").getpixel((0, 0)) == (10, 20, 30, 40)
    raster = read_image(tmp_path / f"a{suffix}")
    assert raster.info.alpha and torch.equal(raster.pixels, pixels)


@pytest.mark.filterwarnings("ignore")
def test_gdal_sees_four_bands_and_the_no_data_value(tmp_path):
    pixels = torch.randint(-9999, 9999, (4, 5, 6), dtype=torch.int16)
    write_image(tmp_path / "a.tif", pixels, nodata=-9999)
    with rasterio.open(tmp_path / "a.tif") as file:
        assert np.array_equal(file.read(), pixels)
        assert file.nodata == -9999
        assert rasterio.enums.ColorInterp.alpha not in file.colorinterp


def test_a_mask_is_visible_and_reads_back(tmp_path):
    mask = torch.tensor([[[True, False]]])
    write_image(tmp_path / "a.png", mask)
    assert np.array(Image.open(tmp_path / "a.png")).tolist() == [[255, 0]]
    assert torch.equal(read_image(tmp_path / "a.png", "mask").pixels, mask)


def test_a_mask_for_each_band_reads_back(tmp_path):
    mask = torch.rand(3, 4, 4) > 0.5
    path = tmp_path / f"a{lossless_suffix('.png', mask.dtype, 3)}"
    write_image(path, mask)
    assert torch.equal(read_image(path, "mask").pixels, mask)


def test_jpeg_is_written_when_its_loss_is_accepted(tmp_path):
    write_image(tmp_path / "a.jpg", torch.full((3, 8, 8), 100, dtype=torch.uint8), quality=95)
    assert Image.open(tmp_path / "a.jpg").getpixel((3, 3)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("name", "shape", "options", "cause"),
    [
        ("a.gif", (3, 2, 2), {}, "names no format"),
        ("a.png", (1, 3, 2, 2), {}, r"\[C, H, W\]"),
        ("a.png", (1, 2, 2), {"nodata": 0}, "no-data"),
        ("a.png", (4, 2, 2), {"alpha": False}, "alpha"),
        ("a.tif", (3, 2, 2), {"alpha": True}, "alpha"),
        ("a.webp", (3, 2, 2), {"quality": 80}, "quality"),
        ("a.webp", (3, 1, 20000), {}, "16383"),
    ],
)
def test_what_a_format_cannot_keep_is_refused(tmp_path, name, shape, options, cause):
    with pytest.raises(BadValueError, match=f"{name}.*{cause}"):
        write_image(tmp_path / name, torch.zeros(shape, dtype=torch.uint8), **options)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    path.write_bytes(b"old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(BadFileError, match=r"a\.png: No space"):
        write_image(path, torch.zeros(1, 2, 2, dtype=torch.uint8))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
