import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from srforge.cli import main
from srforge.errors import UserError
from srforge.evaluation import score, write_figure
from srforge.evaluation.report.figure import draw_figure
from srforge.files import write_image

METHODS = ["$a_1$ \\b", "other"]


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Noise, so that a crop is found only if every pixel is kept."""
    monkeypatch.chdir(tmp_path)
    made = {}
    for folder in "hr", *METHODS:
        made[folder] = torch.randint(256, (60, 90, 3), dtype=torch.uint8)
        write_image(f"{folder}/a:b.png", made[folder].permute(2, 0, 1))
    return made


def holds(path, crop):
    """Whether the crop is in the picture, with each of its pixels as one square."""
    picture, crop = np.asarray(Image.open(path).convert("RGB")), crop.numpy()
    same = (picture == crop[0, 0]).all(2)
    for y, x in np.argwhere(same & ~np.roll(same, 1, 0) & ~np.roll(same, 1, 1)):
        enlarged = crop.repeat(zoom := same[y, x:].argmin(), 0).repeat(zoom, 1)
        if np.array_equal(picture[y:, x:][: len(enlarged), : enlarged.shape[1]], enlarged):
            return True
    return False


def test_a_png_holds_each_crop_pixel_for_pixel_whatever_the_users_settings(images):
    crops = ["--crop", "a:b:5,7,23", "--crop", "a:b:40,30,37x11"]
    with matplotlib.rc_context({"savefig.dpi": 50, "text.usetex": True}):
        assert main(["score", *METHODS, "--target", "hr", "--figure", "f.png", *crops]) == 0
    for image in images.values():
        assert holds("f.png", image[7:30, 5:28])
        assert holds("f.png", image[30:41, 40:77])


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="Poppler is not installed")
def test_a_pdf_has_real_text_and_lossless_crops(images):
    scored = score(METHODS, "hr")
    write_figure(scored, "f.pdf", ["a:b:5,7,23"])
    text = subprocess.check_output(["pdftotext", "f.pdf", "-"], text=True)
    for method in METHODS:
        assert method in text
        assert f"{scored.summaries[method]['PSNR']:.3f}" in text
    assert b"/Type3" not in Path("f.pdf").read_bytes()
    subprocess.run(["pdfimages", "-png", "f.pdf", "part"], check=True)
    for image in images.values():  # The file has its rows from the bottom up.
        assert any(holds(part, image[7:30, 5:28].flip(0)) for part in Path().glob("part-*"))


def test_each_score_is_bold_only_where_it_is_the_best(images, monkeypatch):
    write_image("flat/a:b.png", torch.full((3, 60, 90), 128, dtype=torch.uint8))
    write_image("faint/a:b.png", images["hr"].permute(2, 0, 1) // 3)
    scored, figures = score(["flat", "faint"], "hr"), []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    draw_figure([scored], Path("f.png"), [])
    bold = {text.get_text().strip() for text in figures[0].texts if text.get_weight() == "bold"}
    flat, faint = scored.summaries.values()
    assert bold == {f"{flat['PSNR']:.3f}", f"{faint['SSIM']:.4f}"}


def test_each_set_has_a_row_unless_one_is_chosen(images):
    first = score(METHODS[0], "hr")
    sets = [first, replace(score(METHODS[0], "other"), title="second")]
    write_figure(sets, "both.png")
    write_figure(sets, "one.png", ["second/a:b:0,0,60"])
    assert Image.open("both.png").height == 2 * Image.open("one.png").height
    assert holds("one.png", images["other"][:, :60])
    assert not holds("one.png", images["hr"][:, :60])


@pytest.mark.parametrize(
    ("path", "crop", "message"),
    [
        ("f.jpg", "a:b", "neither .pdf nor .png"),
        ("f.png", "c", "names no image that was scored, such as a:b"),
        ("f.png", "a:b:1,2", "IMAGE:X,Y,SIZE"),
        ("f.png", "a:b:50,30,40", "90 pixels wide and 60 high"),
        ("f.png", "a:b:0,0,0", "is empty"),
        ("f.png", "a:b:0,0,9,B05", "B05"),
        ("hr/a:b.png", "a:b", "never replaces"),
    ],
)
def test_refusals(images, path, crop, message):
    with pytest.raises(UserError, match=re.escape(message)):
        write_figure(score(METHODS, "hr"), path, [crop], overwrite=True)
    assert not list(Path().glob("f.*"))


def test_a_figure_replaces_an_earlier_one(images):
    write_figure(score(METHODS, "hr"), "f.png")
    write_figure(score(METHODS, "hr"), "f.png", ["a:b:0,0,9"])
    assert holds("f.png", images["hr"][:9, :9])
    assert main(["score", "other", "--target", "hr", "--crop", "a:b"]) == 2
