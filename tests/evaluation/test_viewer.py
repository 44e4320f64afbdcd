"""The report in a real browser."""

import os
from pathlib import Path

import pytest
import torch

from srforge.evaluation import score, write_report
from srforge.files import write_image
from srforge.metrics import L1
from tests.evaluation.browser import CHROMIUM, chromium

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

MARKUP = "<!--<img src=x onerror=document.title=1>"
METHODS = ["near", "<script>x</script>", "far"]
VIEWER = ".set > .viewer"
STAGE = f"{VIEWER} .stage canvas"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Red is the column and green the row. Blue is 0 in targets, and tells method and image."""
    folder, before = tmp_path_factory.mktemp("report"), Path.cwd()
    os.chdir(folder)
    try:
        rows, columns = torch.meshgrid(torch.arange(200), torch.arange(240), indexing="ij")
        for number, name in enumerate(["=1+1", "n10", MARKUP, "n9"], 1):
            for step, method in enumerate(["hr", *METHODS]):
                image = torch.stack([columns, rows, torch.full_like(rows, 10 * step * number)])
                image[2, 60:140, 80:160] += step
                write_image(f"{method}/{name}.png", image.byte())
        metrics = [L1(name=f"{kind}_absolute_error") for kind in ("first", "second")]
        write_report(score(METHODS, "hr", protocol="rgb", metrics=metrics), "report.html")
    finally:
        os.chdir(before)
    with chromium(folder / "profile") as page:
        yield page, folder / "report.html"


@pytest.fixture
def page(browser, request):
    page, report = browser
    page.events.clear()
    page.open(report, **getattr(request, "param", {}))
    yield page
    assert page.value("document.title") == "Scores · SR-Forge"
    assert not page.logged("Runtime.exceptionThrown")
    asked = [each["request"]["url"] for each in page.logged("Network.requestWillBeSent")]
    assert [url for url in asked if not url.startswith("data:")] == [report.as_uri()]


def colour(page, across, selector=STAGE):
    """Of a canvas, just below its middle, once its picture is there."""
    return page.value(f"""(async () => {{
      const canvas = document.querySelector({selector!r}), side = canvas.width;
      const context = canvas.getContext("2d");
      for (let tries = 0; tries < 1000; tries++) {{
        const {{ data }} = context.getImageData({across} * side, 0.506 * side, 1, 1);
        if (data[3]) return [...data].slice(0, 3);
        await new Promise((done) => setTimeout(done, 20));
      }}
    }})()""")


def place(page):
    return [
        int(n)
        for n in page.of(f"{VIEWER} .crop", "textContent").split(":")[-1].strip("'").split(",")
    ]


def test_either_side_takes_any_method_or_the_target(page):
    assert place(page) == [80, 60, 80]
    assert [colour(page, 0.256), colour(page, 0.756)] == [[100, 100, 82], [140, 100, 41]]
    left = f"{VIEWER} .sides select"
    assert {"target", *METHODS} < set(page.all_of(f"{left}:first-child option"))
    page.of(left, "value = 'target target'")
    page.of(left, "dispatchEvent(new Event('change'))")
    page.drag(f"{VIEWER} .tiles div:last-child canvas")
    assert [colour(page, 0.256)[2], colour(page, 0.756)[2]] == [0, 123]

    page.drag(f"{VIEWER} .divider", 0.5, -6)
    assert colour(page, 0.256)[2] == 123
    page.press("Home")
    assert colour(page, 0.01)[2] == 123
    assert page.all_of(left, "matches('.gone')") == [True, False]


def test_all_pictures_move_and_zoom_in_step(page):
    page.drag(STAGE, 0.4, 0.15)
    assert place(page) == [100, 60, 80]
    assert colour(page, 0.256, f"{VIEWER} .tiles canvas") == [120, 100, 0]
    page.press("ArrowUp", "ArrowLeft")
    assert place(page) == [90, 50, 80]
    page.press("-")
    assert place(page) == [70, 30, 120]
    page.press("0")
    (corner,) = page.places(STAGE, 0.01)
    page.call("Input.dispatchMouseEvent", type="mouseWheel", deltaX=0, deltaY=-100, **corner)
    page.places(STAGE)
    assert place(page) == [80, 69, 62]


def test_rows_sort_and_open_their_images(page):
    names = ".images tbody td:first-child"
    page.drag(".images th:nth-child(2)")
    assert page.all_of(names) == ["n9", MARKUP, "n10", "=1+1"]
    page.drag(".images tr:nth-child(2) button")
    assert page.of(f"{VIEWER} .image", "selectedOptions[0].text") == MARKUP
    assert colour(page, 0.756)[2] == 31
    page.drag(".images th:nth-child(2)")
    assert page.all_of(names) == ["=1+1", "n10", MARKUP, "n9"]
    page.drag(".images th:nth-child(1)")
    assert page.all_of(names)[2:] == ["n9", "n10"]


@pytest.mark.parametrize("page", [{"width": 390, "touch": True}], indirect=True)
def test_on_a_phone_fingers_move_and_zoom_and_tables_keep_their_names(page):
    assert page.value("document.documentElement.scrollWidth") == 390
    page.touch(STAGE, [0.4], [0.15])
    assert place(page) == [100, 60, 80]
    page.touch(STAGE, [0.3, 0.7], [0.1, 0.9])
    assert place(page) == pytest.approx([120, 80, 40], abs=2)

    # No difference hides below the edge of its table, and two names leave room for numbers.
    assert page.all_of(".tables .scroll", "scrollHeight") == page.all_of(
        ".tables .scroll", "clientHeight"
    )
    assert page.of('[data-labels="3"] td:nth-child(2)', "getBoundingClientRect().right") < 210
    assert page.of(".images .hint", "checkVisibility({visibilityProperty: true})")
    left = page.of(".images td", "getBoundingClientRect().x")
    page.of(".images .scroll", "scrollBy(1000, 0)")
    assert page.of(".images .scroll", "scrollLeft") > 0
    assert page.of(".images td", "getBoundingClientRect().x") == pytest.approx(left, abs=1)


def test_on_a4_every_column_is_printed(page):
    headings = page.all_of(".images th")
    page.value("dispatchEvent(new Event('beforeprint'))")
    page.call(
        "Emulation.setDeviceMetricsOverride",
        width=688,
        height=900,
        deviceScaleFactor=1,
        mobile=True,
    )
    page.call("Emulation.setEmulatedMedia", media="print")
    try:
        printed = page.all_of(".images .paper th")
        assert printed.count("Image") > 1
        assert [each for each in printed if each != "Image"] == headings[1:]
        assert max(page.all_of(".paper th", "getBoundingClientRect().right")) <= 688
        assert sum(page.all_of(".viewer", "checkVisibility()")) == 4
    finally:
        page.call("Emulation.setEmulatedMedia", media="")
