"""A result looks like its photograph and says the same of itself, as Pillow reads both."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, PngImagePlugin

from srforge import files, models
from srforge.errors import UserError
from srforge.inference import Predictor, predict
from tests.models.networks import stirred

ADOBE = imagecodecs.cms_profile("adobergb")
SUFFIXES = ["png", "jpg", "tif", "webp"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def enlarged(source, model=None, tile=None, **options):
    predictor = Predictor(model or models.Bicubic(2), tile=tile, device="cpu")
    (path,) = predict(predictor, source, "out", **options)
    return Image.open(io.BytesIO(path.read_bytes()))


def red(size=(24, 16)):
    return Image.new("RGB", size, (190, 70, 60))


def on_screen(image):
    profile = io.BytesIO(image.info["icc_profile"])
    shown = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), 0, "RGB")
    return shown.getpixel((5, 5))


@pytest.mark.parametrize("result", [None, *SUFFIXES])
@pytest.mark.parametrize("source", SUFFIXES)
def test_colours_dates_credits_and_print_size_are_kept(source, result):
    exif = Image.Exif()
    exif.update({306: "2020:05:17 10:00:00", 33432: "© Zoë".encode(), 282: 300, 283: 300, 296: 2})
    exif[0x8769] = {36867: "2019:01:02 03:04:05"}
    tags = {"tiffinfo": dict(exif)} if source == "tif" else {"exif": exif.tobytes()}
    red().save(f"a.{source}", icc_profile=ADOBE, dpi=(300, 300), lossless=True, **tags)
    image = enlarged(f"a.{source}", format=result)
    tags = image.getexif()
    assert on_screen(image) == pytest.approx((219, 68, 57), abs=2)
    assert tags[306] == "2020:05:17 10:00:00"
    assert tags[33432].encode("latin-1").decode() == "© Zoë"
    assert {**tags, **tags.get_ifd(0x8769)}[36867] == "2019:01:02 03:04:05"
    assert image.info.get("dpi", (tags[282], tags[283])) == pytest.approx((600, 600), abs=0.02)


def test_a_file_that_says_nothing_gets_nothing():
    red().save("a.jpg")
    assert enlarged("a.jpg").info == {}


def test_a_turned_photograph_is_not_turned_again():
    exif = Image.Exif()
    exif.update({274: 6, 315: "Someone"})
    exif[0x8769], exif[0x8825] = {40962: 24, 40963: 16, 34855: 200}, {1: "N", 2: (48.0, 8.0, 0.0)}
    xmp = b'<rdf:Description tiff:Orientation="6" dc:rights="mine"/>'
    red().save("a.jpg", exif=exif, xmp=xmp, dpi=(100, 200))
    image = enlarged("a.jpg", format="jpg")
    tags = image.getexif()
    assert (image.size, image.info["dpi"], 274 in tags) == ((32, 48), (400, 200), False)
    assert (tags.get_ifd(0x8769), tags.get_ifd(0x8825)[2]) == ({34855: 200}, (48, 8, 0))
    assert image.info["xmp"] == b'<rdf:Description dc:rights="mine"/>'


def test_adobe_rgb_that_only_exif_declares():
    exif = Image.Exif()
    exif[0x8769] = {40961: 0xFFFF, 40965: {1: "R03"}}
    red().save("a.jpg", exif=exif)
    assert on_screen(enlarged("a.jpg")) == pytest.approx((219, 68, 57), abs=2)


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x01"])
def test_broken_metadata_costs_no_picture(exif):
    red().save("a.jpg", exif=exif)
    assert enlarged("a.jpg").size == (48, 32)


def test_the_gamma_and_texts_of_a_png():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    chunks.add_text("Copyright", "© me", zip=True)
    chunks.add_itxt("Creation Time", "2020")
    Image.new("RGB", (8, 8), (128,) * 3).save("a.png", pnginfo=chunks)
    kept = {"gamma": 1, "Copyright": "© me", "Creation Time": "2020"}
    assert kept.items() <= enlarged("a.png").info.items()
    jpeg = enlarged("a.png", format="jpg")
    assert on_screen(jpeg) == pytest.approx((188,) * 3, abs=1)  # Linear 0.502 in sRGB.
    assert jpeg.getexif()[33432].encode("latin-1").decode() == "© me"


def test_a_profile_is_not_lost_to_a_format_or_kept_for_other_channels():
    red().save("a.png", icc_profile=ADOBE)
    with pytest.raises(UserError, match="BMP cannot keep its colour profile"):
        enlarged("a.png", format="bmp")
    assert "icc_profile" not in enlarged("a.png", torch.nn.Conv2d(3, 1, 1)).info


def square(hidden, mode="RGBA"):
    pixels = np.zeros((48, 48, len(mode)), np.uint8)
    pixels[..., :-1] = hidden
    pixels[17:30, 17:30] = 255
    return Image.fromarray(pixels)


def over_white(image):
    white = Image.new("RGBA", image.size, "white")
    return np.array(Image.alpha_composite(white, image.convert("RGBA")))


@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette", "one colour", "premultiplied", "faint"])
def test_a_white_square_on_transparent_black_has_no_ring(kind):
    name, least = "a.png", 255
    if kind == "palette":
        square(0).quantize(2).save(name)
    elif kind == "one colour":
        square(0).convert("RGB").save(name, transparency=(0, 0, 0))
    elif kind == "premultiplied":
        half = np.array(square(0)) // 2
        tifffile.imwrite(name := "a.tif", half, photometric="rgb", extrasamples=["assocalpha"])
    elif kind == "faint":
        Image.fromarray(np.maximum(square(0), [0, 0, 0, 1]).astype("u1")).save(name)
        least = 253
    else:
        square(0, kind).save(name)
    result = enlarged(name)
    assert over_white(result).min() >= least
    assert result.getchannel("A").getpixel((0, 0)) <= 1 < result.getchannel("A").getpixel((46, 46))


def test_a_network_never_sees_what_is_hidden_and_tiles_change_nothing():
    torch.manual_seed(0)
    model = stirred(models.Compact(2, features=4, depth=1))
    square(0).save("black.png")
    square(np.random.default_rng(0).integers(256, size=(48, 48, 3))).save("noise.png")
    expected = np.array(enlarged("black.png", model)).astype(int)
    assert (np.array(enlarged("noise.png", model)) == expected).all()
    assert abs(np.array(enlarged("noise.png", model, tile=16)) - expected).max() <= 1


def test_an_even_veil_changes_no_colour():
    colours = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype="u1")
    Image.fromarray(colours).save("opaque.png")
    Image.fromarray(np.dstack([colours, np.full((12, 12), 77, "u1")])).save("veiled.png")
    assert (np.array(enlarged("veiled.png"))[..., :3] == np.array(enlarged("opaque.png"))).all()


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
def test_several_frames_are_refused_by_name(suffix):
    others = [Image.new("RGB", (24, 16), colour) for colour in ("blue", "green")]
    red().save(f"a.{suffix}", save_all=True, append_images=others)
    with pytest.raises(UserError, match=rf"a\.{suffix}.* 3 (frames|pictures)"):
        enlarged(f"a.{suffix}")


def test_format_and_quality(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1")
    Image.fromarray(noise).save("a.png")
    exact = enlarged("a.png")
    for quality in 40, 95:
        expected = io.BytesIO()
        exact.save(expected, "JPEG", quality=quality, **{"subsampling": 0} if quality > 90 else {})
        found = enlarged("a.png", format="JPG", quality=quality)
        assert found.tobytes() == Image.open(expected).tobytes()
    assert enlarged("a.png", format="webp").tobytes() == exact.tobytes()
    assert enlarged("a.png", format="webp", quality=50).tobytes() != exact.tobytes()
    files.write_image("deep.png", torch.full((3, 8, 8), 100 * 257).to(torch.uint16))
    assert enlarged("deep.png", format="jpg").getpixel((3, 3)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quality": 80}, "needs --format jpg or webp"),
        ({"format": "jpg", "quality": 0}, "at least 1"),
        ({"format": "gif"}, "png"),
    ],
)
def test_a_format_or_quality_that_cannot_be(options, words):
    red().save("a.png")
    with pytest.raises(UserError, match=words):
        enlarged("a.png", **options)


@pytest.mark.parametrize(("placed", "cog"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_geotiff_of_a_photograph_keeps_them_too(tmp_path, placed, cog, encoding):
    exif = Image.Exif()
    exif.update({33432: "© Zoë".encode(encoding), 0x8769: {36867: "2019:01:02 03:04:05"}})
    red().save("a.jpg", icc_profile=ADOBE, dpi=(300, 300), exif=exif)
    if placed:
        (tmp_path / "a.jgw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    image = enlarged("a.jpg", cog=cog)
    tags = image.getexif()
    assert on_screen(image) == pytest.approx((219, 68, 57), abs=2)
    assert (tags[306], tags[33432].encode("latin-1").decode()) == ("2019:01:02 03:04:05", "© Zoë")
    assert (image.info["dpi"], 33550 in tags) == ((600, 600), placed)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
def test_grey_and_transparency_look_the_same_as_webp(mode):
    Image.new("RGBA", (8, 6), (90, 90, 90, 128)).convert(mode).save("a.png")
    shown = enlarged("a.png", format="webp").convert("RGBA")
    assert shown.getcolors() == [(16 * 12, (90, 90, 90, 128 if "A" in mode else 255))]
