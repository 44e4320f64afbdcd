import json
import math
import re

import numpy as np
import pytest
import torch
from torchmetrics.image import PeakSignalNoiseRatio

from srforge.evaluation import as_json, as_table, differences, score, score_model, write_report
from srforge.files import write_image
from srforge.metrics import PSNR, CorrectedLoss
from tests.evaluation.conftest import held


@pytest.fixture
def frames(tmp_path, monkeypatch):
    """Write flat frames, and for each method frames that are off by the given levels."""
    monkeypatch.chdir(tmp_path)

    def write(band=None, **errors):
        count = len(next(iter(errors.values())))
        for folder, offsets in (errors | {"hr": [0] * count}).items():
            for index, offset in enumerate(offsets):
                path = f"{folder}/f{index}/{band}.png" if band else f"{folder}/f{index}.png"
                write_image(path, torch.full((1, 12, 12), 50 + offset, dtype=torch.uint8))

    return write


def decibels(error):
    return 20 * math.log10(255 / error)


@pytest.mark.parametrize("exact", [1, 15])
def test_exact_matches_decide_nothing(frames, exact):
    rest = 20 - exact
    frames(lucky=[0] * exact + [4] * rest, better=[1] * exact + [3] * rest)
    scored = score(["lucky", "better"], "hr")
    assert scored.ranking() == ["better", "lucky"]
    gap = differences(scored)[0]
    assert [gap.value, *gap.interval] == pytest.approx([decibels(4) - decibels(3)] * 3, abs=1e-4)
    assert (gap.wins, gap.losses) == (exact, rest)

    plain = (120 * exact + rest * decibels(4)) / 20
    lucky = json.loads(as_json(scored))["results"]["lucky"]
    assert lucky["summary"]["PSNR"] == pytest.approx(plain, abs=1e-4)
    assert lucky["capped"] == {"PSNR": {"images": exact, "rest": pytest.approx(decibels(4))}}
    markdown = as_table(scored, "markdown")
    assert f"| better | **{decibels(3):.3f}** |" in markdown
    assert f"| lucky | {decibels(4):.3f} | {plain:.3f} | {exact} |" in markdown
    assert rf"better & \textbf{{{decibels(3):.3f}}}" in as_table(scored, "latex")
    assert "f0" not in scored.ranked_images("lucky")


def test_the_verdict_and_the_report_leave_exact_matches_out(frames):
    frames(lucky=[0, 4, 4, 4], lr=[1, 3, 3, 3])
    scored = score("lucky", "hr", lr="lr")
    assert f"lucky loses to bicubic: PSNR {decibels(4):.3f} against" in as_table(scored)
    write_report(scored, "report.html")
    (images,) = held("report.html")
    assert sorted(name for name, image in images.items() if image["featured"]) == ["f1", "f2", "f3"]


@pytest.mark.parametrize("last", [0, 1])
def test_a_method_that_is_nearly_always_exact_takes_no_images_from_the_others(frames, last):
    frames(copy=[0] * 5 + [last], good=[2] * 5 + [5], poor=[4] * 6)
    scored = score(["poor", "good", "copy"], "hr")
    assert scored.ranking() == ["copy", "good", "poor"]
    assert math.isnan(differences(scored)[0].value) == (last == 0)
    assert "| copy | **" in as_table(scored, "markdown")


def test_targets_against_themselves(frames):
    frames(lucky=[0, 4], better=[1, 3])
    table = as_table(score(["lucky", "better", "hr"], "hr"))
    assert re.search(
        rf"hr +120.000 .*\nbetter +{decibels(3):.3f} .*\nlucky +{decibels(4):.3f}", table
    )
    scored = score("hr", "hr")
    assert re.search(r"hr +120.000 +2 +1.0000", as_table(scored))
    assert scored.ranked_images("hr") == ["f0", "f1"]


def test_an_exact_band_is_left_out_and_the_image_s_other_bands_are_not(frames):
    frames("B1", lucky=[0, 4, 4], better=[1, 3, 3])
    frames("B2", lucky=[8, 4, 4], better=[2, 3, 3])
    scored = score(["lucky", "better"], "hr", metrics=[PSNR()])
    by_band = decibels(4) - decibels(3), np.mean([decibels(8) - decibels(2)] + [-2.49877] * 2)
    assert scored.ranking() == ["better", "lucky"]
    assert differences(scored)[0].value == pytest.approx(np.mean(by_band), abs=1e-4)
    assert re.search(rf"B1 .* {decibels(4):.3f} +64.0\d\d +1 +\+2.499\n", as_table(scored))


def test_an_infinite_score_and_a_wrapped_cap_count_too(frames):
    frames(lucky=[0, 4, 4], better=[1, 3, 3])
    wrapped = CorrectedLoss(PSNR(), border=1, do_correction=False)
    for metric in PeakSignalNoiseRatio(1.0), wrapped:
        scored = score(["lucky", "better"], "hr", metrics=[metric])
        assert scored.ranking() == ["better", "lucky"]
        assert differences(scored)[0].value == pytest.approx(-2.49877, abs=1e-3)


def test_a_model_s_exact_matches_are_counted():
    from srforge.data import Entry
    from srforge.models import Bicubic

    black = torch.zeros(1, 8, 8)
    samples = [Entry(lr=black[:, :4, :4], hr=black + level / 255) for level in (0, 3, 3)]
    model = Bicubic(2).set_io({"inputs": {"image": "lr"}, "outputs": "sr"})
    criterion = PSNR().set_io({"inputs": {"x": "sr", "y": "hr"}})
    results = json.loads(as_json(score_model(model, samples, criterion, device="cpu")))["results"]
    assert results["model"]["capped"] == {"PSNR": {"images": 1, "rest": pytest.approx(decibels(3))}}
