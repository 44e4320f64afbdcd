import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from srforge.data import Entry
from srforge.errors import UserError
from srforge.evaluation import Evaluation, Result, score, score_model, write_report
from srforge.evaluation.description import described
from srforge.evaluation.report.curves import BOTTOM, LEFT, RIGHT, TOP, charts
from srforge.evaluation.report.views import view_of
from srforge.evaluation.results import History
from srforge.files import write_image
from srforge.metrics import L1, PSNR, TotalVariation
from srforge.models import Model
from tests.evaluation.conftest import held


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sheets(evaluation, **options):
    """The bands of the worst image, each with its pictures as RGBA under `role name`."""
    write_report(evaluation, "report.html", **options)
    found = next(iter(held("report.html")[0].values()))["sheets"]
    for sheet in found:
        for layer in sheet["layers"]:
            picture = Image.open(io.BytesIO(base64.b64decode(layer["url"].partition(",")[2])))
            sheet["{role} {name}".format(**layer)] = np.asarray(picture.convert("RGBA"))
    return found


def test_the_report_is_self_contained_and_says_who_loses(folders):
    folders()
    for name in "abcd":
        Path(f"near/{name}.png").write_bytes(Path(f"hr/{name}.png").read_bytes())
    Path("far/a.png").write_bytes(Path("hr/b.png").read_bytes())
    near, far, hr = (Path(name).resolve() for name in ("near", "far", "hr"))
    write_report(score([near, far], hr, lr="lr"), "deep/report.html")
    page = Path("deep/report.html").read_text()
    assert ">near beats bicubic" in page
    assert "far loses to bicubic" in page
    assert str(Path.cwd()) not in page
    assert not re.search("https?:|href=", page)


@pytest.mark.parametrize("megabytes", [0.01, 0.3, 2])
def test_pictures_are_cut_and_left_out_to_keep_the_budget_but_never_reduced(megabytes):
    result, asked = Result(), []
    for index in range(300):
        result.add(f"n{index}", L1()(x=torch.zeros(1, 2), y=torch.full((1, 2), index / 300)))
    target, image = torch.randint(256, (2, 1, 3, 200, 300), dtype=torch.uint8)
    view = view_of(target / 255, {"a": image / 255}, None, False)
    scored = Evaluation(
        described(L1()), {"a": result}, "many", view=lambda n: asked.append(n) or view
    )
    write_report(scored, "report.html", megabytes=megabytes)
    size, (images,) = Path("report.html").stat().st_size, held("report.html")
    assert len(asked) <= len(images) + 1
    if megabytes == 0.01:  # The tables are written all the same.
        assert not images
        return
    assert 0.7e6 * megabytes < size <= 1e6 * megabytes
    assert [*images][:: len(images) - 1] == ["n299", "n0"]
    assert f"holds {len(images)} of these 300 images" in Path("report.html").read_text()
    (sheet,) = sheets(scored, megabytes=megabytes)
    x, y, width, height = sheet["window"]
    assert width < 300
    expected = image[0, :, y : y + height, x : x + width].permute(1, 2, 0)
    assert np.array_equal(sheet["method a"][..., :3], expected)


def test_a_small_set_is_held_whole():
    for folder in "hr", "sr":
        write_image(f"{folder}/a.png", torch.randint(256, (3, 150, 400), dtype=torch.uint8))
    assert sheets(score("sr", "hr"))[0]["window"] == [0, 0, 400, 150]
    with pytest.raises(UserError, match="above 0"):
        sheets(score("sr", "hr"), megabytes=0)


@pytest.mark.parametrize(
    "how", [{"protocol": "sr-y", "scale": 4}, {"metrics": [PSNR(crop_border=4)]}]
)
def test_the_first_crop_is_at_the_largest_error_that_is_scored(how):
    image, mask = torch.zeros(2, 1, 200, 400, dtype=torch.uint8)
    write_image("hr/a.png", image)
    mask[:, :, 100:] = 255
    image[:, :4], image[:, :, :100], image[:, 116:196, 316:396] = 255, 255, 9
    write_image("sr/a.png", image)
    write_image("mask/a.png", mask)
    (sheet,) = sheets(score("sr", "hr", mask="mask", **how))
    assert sheet["crop"][2:] == [80, 80]
    assert sheet["crop"][:2] == pytest.approx([316, 116], abs=3)
    assert sheet["hatched"] == "masked or no data; border, not scored"
    scored = np.zeros((200, 400), bool)
    scored[4:-4, 100:-4] = True
    assert np.array_equal(sheet["errors sr"][..., 3] > 0, scored)
    assert np.array_equal(sheet["target target"][..., 3], mask[0])


def test_what_the_metric_forgives_is_no_error_in_the_pictures():
    target = torch.rand(1, 40, 40) / 2
    image = target.roll((1, -2), (1, 2)) + 0.25
    image[:, 10, 10] += 0.2
    write_image("hr/a.tif", target)
    write_image("sr/a.tif", image)
    (sheet,) = sheets(score("sr", "hr", protocol="probav"))
    gap = np.abs(sheet["method sr"].astype(int) - sheet["target target"])[3:-3, 3:-3, 0]
    assert np.argwhere(gap > 1).tolist() == [[9 - 3, 12 - 3]]


def test_the_errors_of_a_change_map_have_the_colours_of_their_swatches():
    write_image("label/a.png", torch.tensor([[[0, 255, 0, 255]]], dtype=torch.uint8))
    write_image("map/a.png", torch.tensor([[[0, 0, 255, 255]]], dtype=torch.uint8))
    (sheet,) = sheets(score("map", "label", protocol="binary"))
    meaning = {colours[0]: label for colours, label in sheet["legend"]}
    drawn = [meaning["#" + bytes(pixel[:3]).hex()] for pixel in sheet["errors map"][0]]
    assert drawn == ["background", "missed", "false alarm", "found"]
    assert sheet["opensOnErrors"]


def test_every_band_and_channel_is_drawn_on_the_same_ground():
    for band, side in {"B02": 200, "B05": 100}.items():
        image = torch.rand(1, side, side)
        write_image(f"hr/a/{band}.tif", image)
        image[:, -side // 4 :, -side // 4 :] += 0.5
        write_image(f"sr/a/{band}.tif", image + 0.01)
    fine, coarse = sheets(score("sr", "hr", metrics=[PSNR()]))
    assert (fine["band"], fine["crop"]) == ("B02", [120, 120, 80, 80])
    assert (coarse["band"], coarse["crop"]) == ("B05", [60, 60, 40, 40])

    write_image("x/a.tif", torch.rand(5, 16, 16))
    write_image("y/a.tif", torch.rand(5, 16, 16))
    names = [sheet["band"] for sheet in sheets(score("x", "y"))]
    assert names == ["channels 1-3", *(f"channel {n}" for n in range(1, 6))]


def test_the_real_frames_of_a_stack_are_drawn_with_their_masks():
    class First(Model):
        def forward(self, lrs, kernels):
            return nn.functional.interpolate(lrs[:, :, 0], scale_factor=3)

    frames = torch.randint(256, (1, 3, 8, 8)) / 255
    mask = torch.rand(1, 3, 8, 8) > 0.3
    fields = {"lrs": frames, "lrs_mask": mask, "alphas": torch.tensor([1.0, 1, 0])}
    fields["shift_kernels"] = torch.full((1, 3, 3, 3), 1 / 9)  # No picture of the ground.
    sample = Entry(name="a", y=torch.randint(256, (1, 24, 24)) / 255, **fields)
    model = First()
    model.set_io({"inputs": {"lrs": "lrs", "kernels": "shift_kernels"}, "outputs": "x"})
    (sheet,) = sheets(score_model(model, [sample], L1()))
    inputs = {each["name"]: each["place"] for each in sheet["layers"] if each["role"] == "input"}
    assert inputs == {"lrs 1": [0, 0, 24, 24], "lrs 2": [0, 0, 24, 24]}
    assert np.array_equal(sheet["input lrs 2"][..., 0], (255 * frames * mask)[0, 1].round())
    assert np.array_equal(sheet["input lrs 2"][..., 3] > 0, mask[0, 1])


def test_without_a_target_the_methods_are_drawn_alone(folders):
    folders("a")
    (sheet,) = sheets(score(["near", "far"], None, metrics=[TotalVariation()]))
    assert [(each["role"], each["name"]) for each in sheet["layers"]] == [
        ("method", "near"),
        ("method", "far"),
    ]


def test_fields_that_are_not_like_pictures_are_not_drawn():
    image = torch.rand(1, 3, 8, 8)
    assert view_of(image, {"a": image}, None, False).target[""].shape == (3, 8, 8)
    for target, prediction in [
        (image[:, 0, 0], image),
        (image, image[:, :2]),
        (image, {"b": image}),
    ]:
        assert view_of(target, {"a": prediction}, None, False) is None


def run(values, kept):
    records = [
        {"epoch": epoch, "training": {"L1": torch.nan}, "validation": {"F1": value, "F1.tp": 5}}
        for epoch, value in enumerate(values)
    ]
    return History(records, kept)


def test_curves_mark_the_kept_epoch_and_skip_parts_and_gaps():
    (chart,) = charts({"a": [run([0.2, None, 0.8, 0.5], 2)]}, {"F1": 0.5})
    (line,) = chart.lines
    assert [x for x, _ in line.points] == [LEFT, line.kept[0], RIGHT]
    assert chart.baseline == line.points[2][1] == (TOP + BOTTOM) / 2
    assert [text for _, text in chart.y_ticks] == ["0.2", "0.4", "0.6", "0.8"]
    (chart,) = charts({"a": [run([0.126, 0.132], 1)]}, {})
    assert [text for _, text in chart.y_ticks] == ["0.126", "0.128", "0.130", "0.132"]


def test_runs_share_a_chart_and_seeds_a_colour():
    (chart,) = charts({"a": [run([0, 1], 1), run([1, 2], 1)], "b": [run([2, 1, 0], None)]}, {})
    first, second, other = chart.lines
    assert [line.method for line in chart.lines] == [0, 0, 1]
    assert first.points[1] == other.points[1] == ((LEFT + RIGHT) / 2, second.points[0][1])
