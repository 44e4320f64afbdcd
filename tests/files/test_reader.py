import csv
import json
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image, ImageOps

from srforge.errors import BadFileError
from srforge.files import list_images, probe, read_image, to_float, write_image


def read(path, kind="image"):
    """The pixels as a NumPy [C, H, W], after checking that the header foretold them."""
    raster = read_image(path, kind)
    info = probe(path, kind)
    assert (info.shape, info.dtype) == (raster.pixels.shape, raster.pixels.dtype)
    return raster.pixels.numpy()


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape).astype(dtype)


def test_png_suite(sample_data, caplog):
    paths = list_images(sample_data / "formats" / "png")
    assert len(paths) == 30
    for path in paths:
        pixels = read(path)
        opaque = np.full_like(pixels[:1], np.iinfo(pixels.dtype).max)
        order = {1: [0, 0, 0, 1], 2: [0, 0, 0, 1], 3: [0, 1, 2, 3], 4: [0, 1, 2, 3]}[len(pixels)]
        rgba = np.concatenate([pixels, opaque])[order].transpose(1, 2, 0)
        expected = (path.parent.parent / "png_expected" / f"{path.stem}.json").read_text()
        assert rgba.ravel().tolist() == json.loads(expected), path.name
        assert len(pixels) == {"0g": 1, "2c": 3, "3p": 3, "4a": 2, "6a": 4}[path.stem[4:6]]
    assert not caplog.records


def test_tiff_samples(sample_data, caplog):
    folder = sample_data / "formats" / "tiff"
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    assert len(rows) == 14
    for row in rows:
        path = folder / row["file"]
        pixels = read(path, "labels" if row["photometric"] == "PALETTE" else "image")
        assert pixels.shape == tuple(int(row[key]) for key in ("bands", "height", "width"))
        assert (pixels.dtype, np.isnan(pixels).sum()) == (row["dtype"], int(row["nan_count"]))
        found = [f(pixels.astype(float)) for f in (np.nanmin, np.nanmax, np.nanmean)]
        assert found == pytest.approx([float(row[key]) for key in ("min", "max", "mean")])
        nodata = pytest.approx(float(row["nodata"]), nan_ok=True) if row["nodata"] else None
        assert probe(path).nodata == nodata
    assert not caplog.records
    palette = folder / "shapes_lzw_palette.tif"
    assert np.array_equal(read(palette).transpose(1, 2, 0), Image.open(palette).convert("RGB"))


@pytest.mark.parametrize("name", ["float_nan", "float_raster_with_nodata", "rgb1"])
@pytest.mark.filterwarnings("ignore")
def test_validity_agrees_with_gdal(sample_data, name):
    path = sample_data / "formats" / "tiff" / f"{name}.tif"
    with rasterio.open(path) as source:
        expected = source.read_masks() > 0
    assert not expected.all()
    assert np.array_equal(read_image(path).valid(), expected)


def test_a_file_without_no_data_has_no_mask(tmp_path):
    for dtype in (np.uint8, np.float32):
        tifffile.imwrite(tmp_path / "a.tif", np.zeros((4, 5), dtype))
        assert read_image(tmp_path / "a.tif").valid() is None


def test_a_no_data_value_outside_the_type_masks_nothing(tmp_path):
    write_image(tmp_path / "a.tif", torch.full((2, 2), 255, dtype=torch.uint8), nodata=-1)
    assert read_image(tmp_path / "a.tif").valid() is None


def test_camera_photographs_come_upright(sample_data):
    first, *others = map(read, list_images(sample_data / "formats" / "jpeg_exif"))
    assert first.shape == (3, 1200, 1800)
    assert [np.abs(first.astype(np.int16) - other).mean() < 4 for other in others] == [True] * 3


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_every_orientation_for_images_masks_and_probes(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(noise(4, 6) // 128 * 255).save(path, exif=exif, lossless=True)
        with path.open("rb") as file:
            expected = np.array(ImageOps.exif_transpose(Image.open(file)).convert("L"))
        assert expected.shape == ((6, 4) if orientation > 4 else (4, 6))
        assert np.array_equal(read(path)[0], expected)
        assert np.array_equal(read(path, "mask")[0], expected > 127)


def test_damaged_exif_leaves_the_picture_as_stored(tmp_path):
    Image.fromarray(noise(4, 6)).save(tmp_path / "a.jpg", exif=b"Exif\0\0not a directory")
    assert read(tmp_path / "a.jpg").shape == (1, 4, 6)


@pytest.mark.parametrize(
    ("suffix", "mode", "shown", "options"),
    [
        *[(".bmp", mode, mode, {}) for mode in ("L", "RGB")],
        *[(suffix, "1", "L", {}) for suffix in (".bmp", ".png", ".tif")],
        *[(suffix, "P", "RGB", {}) for suffix in (".bmp", ".png", ".tif")],
        *[(s, m, m, {}) for s in (".jp2", ".j2k", ".tif") for m in ("L", "LA", "RGB", "RGBA")],
        *[(".webp", m, m, {"lossless": flag}) for m in ("RGB", "RGBA") for flag in (True, False)],
        *[(".ppm", "RGB", "RGB", {}), (".pgm", "L", "L", {}), (".pbm", "1", "L", {})],
        (".png", "P", "RGBA", {"transparency": 3}),
        (".jpg", "L", "L", {}),
        (".JPEG", "RGB", "RGB", {"progressive": True}),
        (".jpg", "CMYK", "RGB", {}),
        (".tif", "1", "L", {"compression": "group4"}),
        (".tif", "RGB", "RGB", {"compression": "jpeg"}),
        (".tif", "RGB", "RGB", {"compression": "packbits"}),
    ],
)
def test_agrees_with_pillow(tmp_path, suffix, mode, shown, options):
    path = tmp_path / f"a{suffix}"
    source = Image.fromarray(noise(9, 37, 4))
    (source if "A" in mode else source.convert("RGB")).convert(mode).save(path, **options)
    expected = np.atleast_3d(Image.open(path).convert(shown))
    assert np.array_equal(read(path).transpose(1, 2, 0), expected)
    assert (probe(path).alpha, probe(path).photograph) == ("A" in shown, True)


def test_depth_and_sign_are_kept(tmp_path):
    colour = noise(5, 6, 3, dtype=np.uint16)
    colour[0, 0] = 40000
    for name, data in [
        ("a.png", imagecodecs.png_encode(colour)),
        ("a.jp2", imagecodecs.jpeg2k_encode(colour, reversible=True)),
    ]:
        (tmp_path / name).write_bytes(data)
        assert np.array_equal(read(tmp_path / name), colour.transpose(2, 0, 1))
    tifffile.imwrite(tmp_path / "a.tif", np.full((2, 3), -0.25, np.float32))
    assert (to_float(read_image(tmp_path / "a.tif").pixels) == -0.25).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None},
        {"imagej": True},
        {"planarconfig": "separate", "compression": "zstd"},
        {"planarconfig": "separate", "tile": (16, 16), "byteorder": ">"},
        {"interleaved": True},
        {"interleaved": True, "planarconfig": "contig", "compression": "lzw", "predictor": True},
        {"interleaved": True, "planarconfig": "contig", "tile": (16, 16), "bigtiff": True},
    ],
    ids=str,
)
def test_thirteen_bands_in_any_layout(tmp_path, options):
    bands = (1000 * np.arange(13)[:, None, None] + noise(13, 30, 40)).astype(np.uint16)
    options = dict(options)
    stored = bands.transpose(1, 2, 0) if options.pop("interleaved", False) else bands
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(read(tmp_path / "a.tif"), bands)
    assert not probe(tmp_path / "a.tif").photograph


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    "options",
    [
        {"planarconfig": "contig", "rowsperstrip": 7, "predictor": True, "byteorder": ">"},
        {"planarconfig": "contig", "tile": (16, 16), "photometric": "rgb"},
        {"planarconfig": "separate", "tile": (16, 16), "predictor": True},
        {"planarconfig": "separate", "rowsperstrip": 7, "bigtiff": True},
    ],
    ids=str,
)
def test_lzw_in_any_type_and_layout(tmp_path, dtype, options, capfd):
    bands = noise(4, 21, 19).astype(dtype)
    stored = bands.transpose(1, 2, 0) if options["planarconfig"] == "contig" else bands
    tags = [(42113, "s", 0, "7", True), (274, "H", 1, 3, True)]
    options = {"photometric": "minisblack", "compression": "lzw"} | options
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=tags, **options)
    assert np.array_equal(read(tmp_path / "a.tif"), bands[:, ::-1, ::-1])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.filterwarnings("ignore")
def test_overviews_are_not_bands(tmp_path, count):
    bands = noise(count, 64, 48)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 48, 64, count, dtype="uint8") as file:
        file.write(bands)
        file.build_overviews([2, 4])
    assert np.array_equal(read(tmp_path / "a.tif"), bands)


@pytest.mark.filterwarnings("ignore")
def test_a_sparse_lerc_file(tmp_path):
    options = {"dtype": "float32", "nodata": -9, "sparse_ok": True, "compress": "lerc"}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 1, 32, 1, blockysize=16, **options) as to:
        to.write(np.ones((1, 16, 1), np.float32), window=((0, 16), (0, 1)))
    assert read(tmp_path / "a.tif").ravel().tolist() == [1] * 16 + [-9] * 16


@pytest.mark.filterwarnings("ignore")
def test_the_absent_tiles_of_a_sparse_file_are_no_data(tmp_path):
    options = {"dtype": "float32", "nodata": -3.4e38, "sparse_ok": True}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 8, 8, 2, **options).close()
    assert not read_image(tmp_path / "a.tif").valid().any()


def test_a_jpeg_tiff_in_ycbcr_comes_back_as_rgb(tmp_path):
    orange = np.full((16, 16, 3), (255, 128, 0), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", orange, compression="jpeg")
    assert read(tmp_path / "a.tif")[:, 8, 8] == pytest.approx([255, 128, 0], abs=2)


@pytest.mark.parametrize("compression", ["lzw", "deflate"])
def test_a_tiff_with_a_ruined_strip_is_refused(tmp_path, compression):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, noise(64, 64), compression=compression, rowsperstrip=16)
    path.write_bytes(path.read_bytes()[:-600] + b"\xff" * 600)
    with pytest.raises(BadFileError, match=r"a\.tif.*damaged"):
        read_image(path)


def test_white_is_zero_is_shown_inverted_but_labelled_as_stored(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, 10]], np.uint8), photometric="miniswhite")
    assert read(tmp_path / "a.tif").tolist() == [[[255, 245]]]
    assert read(tmp_path / "a.tif", "labels").tolist() == [[[0, 10]]]


def test_a_tiff_in_another_colour_space_is_refused(tmp_path):
    Image.new("CMYK", (4, 4)).save(tmp_path / "a.tif")
    with pytest.raises(BadFileError, match=r"a\.tif.*Convert it to RGB"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_palette_gives_colours_or_indices(tmp_path, bits):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([0, 0, 0, 128, 0, 0])
    image.save(tmp_path / "a.png", bits=bits)
    assert read(tmp_path / "a.png")[:, 0, 1].tolist() == [128, 0, 0]
    assert read(tmp_path / "a.png", "labels").tolist() == [[[0, 1]]]
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(tmp_path / "a.png", bits=bits)
    assert read(tmp_path / "a.png", "mask").tolist() == [[[True, False]]]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGB", "RGBA"])
def test_masks_and_labels_have_one_channel_however_they_were_saved(tmp_path, mode):
    Image.fromarray(np.array([[0, 255]], np.uint8)).convert(mode).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png", "mask").tolist() == [[[False, True]]]
    assert read(tmp_path / "a.png", "labels").tolist() == [[[0, 1 if mode == "1" else 255]]]


@pytest.mark.parametrize("kind", ["mask", "labels"])
def test_colours_are_not_taken_for_masks_or_labels(tmp_path, kind):
    Image.new("RGB", (2, 2), (0, 200, 0)).save(tmp_path / "a.png")
    with pytest.raises(BadFileError, match=r"a\.png.*in colour"):
        read_image(tmp_path / "a.png", kind)


def test_a_mask_drawn_in_alpha_alone_is_not_read_as_empty(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).save(tmp_path / "a.png")
    with pytest.raises(BadFileError, match=r"a\.png.*alpha"):
        read_image(tmp_path / "a.png", "mask")


def test_missing_values_in_a_mask_are_off(tmp_path):
    write_image(tmp_path / "a.tif", torch.tensor([[0, 2, -9, torch.nan]]), nodata=-9)
    assert read(tmp_path / "a.tif", "mask").tolist() == [[[False, True, False, False]]]


def test_npy_layouts(tmp_path):
    bands = noise(3, 20, 30).astype(">f4")
    for stored in (bands, bands.transpose(1, 2, 0), np.asfortranarray(bands), bands[None]):
        np.save(tmp_path / "a.npy", stored)
        assert np.array_equal(read(tmp_path / "a.npy"), bands)
    np.save(tmp_path / "a.npy", noise(20, 20, 30))
    with pytest.raises(BadFileError, match="which axis"):
        read_image(tmp_path / "a.npy")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[Touch(tmp_path / "ran")]]))
    with pytest.raises(BadFileError, match=r"a\.npy.*object"):
        read_image(tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".bmp", ".webp", ".jp2", ".tif", ".npy", ".tiff"]
)
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, suffix):
    path = tmp_path / f"cut{suffix}"
    if suffix == ".tiff":
        with tifffile.TiffWriter(path) as pages:
            for band in noise(5, 12, 12):
                pages.write(band)
    else:
        write_image(path, torch.tensor(noise(3, 12, 12)), quality=90 if suffix == ".jpg" else None)
    whole = path.read_bytes()
    for length in [40, *range(0, len(whole) - 4, 13)]:
        path.write_bytes(whole[:length])
        for function in (probe, read_image):
            with pytest.raises(BadFileError, match=path.name):
                function(path)


def test_a_flipped_bit_in_a_png_is_refused(tmp_path):
    whole = imagecodecs.png_encode(noise(6, 6))
    for position in range(len(whole) - 12):
        damaged = bytearray(whole)
        damaged[position] ^= 4
        (tmp_path / "a.png").write_bytes(damaged)
        with pytest.raises(BadFileError, match=r"a\.png"):
            read_image(tmp_path / "a.png")


def test_other_files_are_refused_by_name(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    (tmp_path / "folder.png").mkdir()
    for name, cause in [("empty", "is empty"), ("page", "not a PNG"), ("folder", ""), ("no", "")]:
        with pytest.raises(BadFileError, match=rf"{name}\.png: .*{cause}"):
            read_image(tmp_path / f"{name}.png")


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_a_wrong_suffix_and_appended_data_do_no_harm(tmp_path, format):
    path = tmp_path / "a.bmp"
    Image.fromarray(noise(4, 6)).save(path, format)
    expected = np.array(Image.open(path))
    path.write_bytes(path.read_bytes() + bytes(100))
    assert np.array_equal(read(path)[0], expected)


def test_an_oversized_header_is_refused_with_the_remedy(tmp_path):
    data = bytearray(imagecodecs.png_encode(noise(4, 4)))
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(BadFileError, match=r"huge\.png.*SRFORGE_MAX_PIXELS=10000000000"):
        read_image(tmp_path / "huge.png")
    assert probe(tmp_path / "huge.png", max_pixels=10**10).width == 100_000


def test_the_environment_moves_the_limit(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", noise(4, 5, 3))
    monkeypatch.setenv("SRFORGE_MAX_PIXELS", "59")
    with pytest.raises(BadFileError, match="limit of 59"):
        read_image(tmp_path / "a.tif")
    monkeypatch.setenv("SRFORGE_MAX_PIXELS", "60")
    assert read(tmp_path / "a.tif").size == 60


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P6 1 1 65535\n\x9c\x40\0\1\1\0", [40000, 1, 256]),
        (b"P5\r\n# 3 by 3\r\n2 # wide\n1\n255\n\n ", [10, 32]),
        (b"P5 1 1 1023 \3\xff", [1023]),
        (b"P3\r\n1 1\r\n255\r\n255 128 # orange\r\n0\r\n", [255, 128, 0]),
        (b"P2 2 1 15 0 15", [0, 255]),
        (b"P1 3 1 01 0", [255, 0, 255]),
    ],
)
def test_netpbm_in_any_depth_and_spelling(tmp_path, data, expected):
    (tmp_path / "a.pnm").write_bytes(data)
    assert read(tmp_path / "a.pnm").ravel().tolist() == expected
    for length in (5, len(data) - 3):
        (tmp_path / "a.pnm").write_bytes(data[:length])
        with pytest.raises(BadFileError, match=r"a\.pnm.*cut off"):
            read_image(tmp_path / "a.pnm")


def test_the_noise_of_a_jpeg_is_not_part_of_a_mask(tmp_path):
    disc = np.hypot(*np.ogrid[-16:16, -16:16]) < 11
    for mode in ("L", "RGB"):
        Image.fromarray(disc).convert(mode).save(tmp_path / "a.jpg")
        assert (read(tmp_path / "a.jpg")[0] != 0).sum() > disc.sum()
        assert np.array_equal(read(tmp_path / "a.jpg", "mask")[0], disc)
    with pytest.raises(BadFileError, match=r"a\.jpg.*noise"):
        probe(tmp_path / "a.jpg", "labels")


def test_a_bmp_with_more_bits_than_its_palette_needs(tmp_path):
    indices = noise(5, 9) // 128
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, 255, 255, 255])
    image.save(tmp_path / "a.bmp")
    assert np.array_equal(read(tmp_path / "a.bmp")[0], 255 * indices)


def gdal_file(path, bands, driver="GTiff", **options):
    """Write with GDAL, and return what GDAL reads, with its mask."""
    count, height, width = bands.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=bands.dtype, **options) as to:
        to.write(bands)
    with rasterio.open(path) as source:
        return source.read(masked=True)


@pytest.mark.filterwarnings("ignore")
def test_nan_survives_lerc(tmp_path):
    bands = np.array([[[np.nan, 0], [1, 2]]], np.float32)
    gdal_file(tmp_path / "a.tif", bands, compress="lerc")
    assert np.array_equal(read(tmp_path / "a.tif"), bands, equal_nan=True)
    pages = np.tile(bands, (2, 4, 4))
    tifffile.imwrite(tmp_path / "b.tif", pages, compression="lerc")
    assert np.array_equal(read(tmp_path / "b.tif"), pages, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (1, {"blockysize": 16, "nodata": -9}),
        (3, {"blockysize": 16, "nodata": np.nan}),
        (3, {"blockysize": 16, "interleave": "band"}),
        (3, {"tiled": True, "blockxsize": 16, "blockysize": 16, "nodata": -9}),
    ],
)
def test_nan_survives_sparse_lerc(tmp_path, count, layout):
    bands = noise(count, 37, 21).astype(np.float32)
    bands[:, 1, 2] = bands[0, 35, 18] = np.nan
    bands[:, 16:32] = layout.get("nodata", 0)
    gdal_file(tmp_path / "a.tif", bands, compress="lerc_zstd", sparse_ok=True, **layout)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert not all(tiff.pages.first.databytecounts)
    assert np.array_equal(read(tmp_path / "a.tif"), bands, equal_nan=True)


@pytest.mark.parametrize("imagej", [True, False])
@pytest.mark.parametrize("byteorder", "<>")
def test_a_stack_that_lists_only_its_first_page(tmp_path, imagej, byteorder):
    path, bands = tmp_path / "a.tif", noise(5, 16, 18, dtype=np.uint16)
    tifffile.imwrite(path, bands, imagej=imagej, truncate=True, byteorder=byteorder)
    assert np.array_equal(read(path), bands)
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(BadFileError, match="cut off"):
        probe(path)


def test_a_page_taken_from_an_imagej_stack_is_one_band(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", bands := noise(5, 16, 18), imagej=True)
    with Image.open(tmp_path / "a.tif") as stack:
        stack.save(tmp_path / "b.tif", description=stack.tag_v2[270])
    assert np.array_equal(read(tmp_path / "b.tif"), bands[:1])


def test_a_palette_tiff_keeps_its_alpha(tmp_path):
    image = Image.frombytes("PA", (3, 1), bytes([0, 255, 1, 70, 1, 0]))
    image.putpalette([0, 0, 0, 128, 5, 0])
    image.save(path := tmp_path / "a.tif")
    assert read(path)[:, 0].T.tolist() == [[0, 0, 0, 255], [128, 5, 0, 70], [128, 5, 0, 0]]
    assert probe(path).alpha
    assert read(path, "mask").tolist() == [[[False, True, False]]]
    assert read(path, "labels").tolist() == [[[0, 1, 1]]]


@pytest.mark.filterwarnings("ignore")
def test_a_jpeg_tiff_with_a_plane_for_each_colour(tmp_path):
    expected = gdal_file(tmp_path / "a.tif", noise(3, 16, 24), compress="jpeg", interleave="band")
    assert np.abs(read(tmp_path / "a.tif").astype(int) - expected).max() <= 1


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_rounded_no_data_value_means_the_extreme_of_float32(tmp_path, sign):
    pixels = sign * torch.tensor([[torch.finfo().max, 3.402823e38, 3e38, -1]])
    write_image(tmp_path / "a.tif", pixels, nodata=sign * 3.402823e38)
    assert read_image(tmp_path / "a.tif").valid().tolist() == [[[False, False, True, True]]]
    assert read(tmp_path / "a.tif", "mask").tolist() == [[[False, False, True, True]]]


@pytest.mark.filterwarnings("ignore")
def test_the_fourth_of_four_deep_bands_is_not_alpha(tmp_path):
    bands = noise(4, 32, 32, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", bands)
    gdal_file(tmp_path / "a.jp2", bands, "JP2OpenJPEG", reversible=True, quality=100)
    for path in list_images(tmp_path):
        assert np.array_equal(read(path), bands)
        assert not probe(path).alpha and not probe(path).photograph


def test_the_bands_of_a_tiff_are_not_guessed(tmp_path):
    path, cube = tmp_path / "a.tif", noise(12, 12, 9)
    tifffile.imwrite(path, cube)
    with pytest.raises(BadFileError, match=r"a\.tif.*which axis.*planarconfig"):
        probe(path)
    for options in ({"planarconfig": "contig"}, {"metadata": {"axes": "YXC"}}):
        tifffile.imwrite(path, cube, **options)
        assert np.array_equal(read(path), cube.transpose(2, 0, 1))
    for options in ({"planarconfig": "separate"}, {"metadata": {"axes": "CYX"}}):
        tifffile.imwrite(path, cube, **options)
        assert np.array_equal(read(path), cube)


def test_lerc_under_an_awkward_name_and_with_damage(tmp_path):
    path, bands = tmp_path / "zdjęcie: [1] #2?!.tif", noise(40, 50).astype(np.float32)
    tifffile.imwrite(path, bands, compression="lerc")
    assert np.array_equal(read(path)[0], bands)
    path.write_bytes(path.read_bytes()[:-600] + bytes(600))
    with pytest.raises(BadFileError, match=r"\.tif.*damaged"):
        read_image(path)
