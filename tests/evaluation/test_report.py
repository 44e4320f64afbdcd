import re
from pathlib import Path

import pytest
import torch

from srforge.evaluation import Evaluation, Result, score, write_report
from srforge.evaluation.description import described
from srforge.evaluation.report.curves import BOTTOM, LEFT, RIGHT, TOP, curves
from srforge.evaluation.report.pictures import draw
from srforge.evaluation.report.views import view_of
from srforge.evaluation.results import View
from srforge.metrics import L1
from tests.evaluation.browser import CHROMIUM, chromium

HOSTILE = "<img src=x onerror=document.title=1>"


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_slider_and_the_sorting_work_in_chromium(folders, tmp_path):
    folders(["n10", HOSTILE, "n9", "=1+1"])
    Path("near/n9.png").write_bytes(Path("hr/n9.png").read_bytes())
    write_report(score(["near", "far"], "hr"), "report.html")
    column = "[...document.querySelectorAll('.images tbody tr')].map(r => r.cells[0].textContent)"
    clip = "getComputedStyle(document.querySelector('.slider .left')).clipPath"
    with chromium(tmp_path / "profile") as page:
        page.open(Path("report.html"))
        assert page.value("document.title") == "Scores · SR-Forge"
        assert page.value("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.value("document.documentElement.scrollWidth <= innerWidth")

        assert "50%" in page.value(clip)
        page.drag(".slider", 0.5, 0.2)
        assert float(re.search(r"([\d.]+)%", page.value(clip))[1]) == pytest.approx(80, abs=3)

        page.drag(".images th:nth-child(2)")
        assert page.value(column) == ["=1+1", HOSTILE, "n10", "n9"]
        page.drag(".images th:nth-child(2)")
        assert page.value(column) == ["n9", "n10", HOSTILE, "=1+1"]
        page.drag(".images th:nth-child(1)")
        assert page.value(column)[2:] == ["n9", "n10"]
        assert "Runtime.exceptionThrown" not in page.events


def test_the_report_is_self_contained_and_says_who_loses(folders):
    folders()
    for name in "abcd":
        Path(f"near/{name}.png").write_bytes(Path(f"hr/{name}.png").read_bytes())
    Path("far/a.png").write_bytes(Path("hr/b.png").read_bytes())
    write_report(
        score([Path("near").resolve(), Path("far").resolve()], "hr", lr="lr"), "deep/report.html"
    )
    page = Path("deep/report.html").read_text()
    assert ">near beats bicubic" in page
    assert "far loses to bicubic" in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))


def test_thousands_of_images_make_a_small_report(tmp_path):
    result, scores, asked = Result(), L1()(x=torch.zeros(1, 2), y=torch.ones(1, 2)), []
    for index in range(3000):
        result.add(f"image_{index}", scores)
    view = View(torch.rand(3, 700, 900), {"a": torch.rand(3, 700, 900)})
    evaluation = Evaluation(
        described(L1()), {"a": result}, "many", view=lambda name: asked.append(name) or view
    )
    write_report(evaluation, tmp_path / "report.html")
    assert len(asked) == 6
    assert (tmp_path / "report.html").stat().st_size < 1_200_000


def test_the_zoom_goes_to_the_largest_error_that_counts():
    target, prediction = torch.zeros(1, 200, 400), torch.zeros(1, 200, 400)
    prediction[:, :80, :80], prediction[:, 120:, 320:] = torch.nan, 0.5
    prediction[:, :80, 160:240] = 1
    valid = torch.ones(200, 400, dtype=torch.bool)
    valid[:80] = False
    assert draw(View(target, {"a": prediction}, valid), "a", None).box == (80, 60, 20, 40)


def test_fields_that_are_not_like_pictures_are_not_drawn():
    image = torch.rand(1, 3, 8, 8)
    assert view_of(image, {"a": image}, None, False).target.shape == (3, 8, 8)
    for target, prediction in [
        (image[:, 0, 0], image),
        (image, image[:, :2]),
        (image, {"b": image}),
    ]:
        assert view_of(target, {"a": prediction}, None, False) is None


def test_curves_mark_the_kept_epoch_and_skip_parts_and_gaps():
    history = [
        {"epoch": epoch, "training": {"L1": torch.nan}, "validation": {"F1": value, "F1.tp": 5}}
        for epoch, value in enumerate([0.2, None, 0.8, 0.5])
    ]
    (curve,) = curves(history, 2, {"F1": 0.5})
    assert [x for x, _ in curve.points] == [LEFT, curve.kept, RIGHT]
    assert curve.baseline == curve.points[2][1] == (TOP + BOTTOM) / 2
    assert [text for _, text in curve.y_ticks] == ["0.2", "0.4", "0.6", "0.8"]
