import math
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torchmetrics.image import PeakSignalNoiseRatio

from srforge import files
from srforge.errors import UserError
from srforge.evaluation import score
from srforge.files import write_image
from srforge.metrics import L1, PSNR, CorrectedLoss, F1Score
from srforge.metrics import protocol as named_protocol
from tests.evaluation.conftest import photograph


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
def test_scores_agree_with_scikit_image_at_every_depth(tmp_path, dtype, two_threads):
    expected, peak = {}, files.full_scale(dtype)
    for name in "abcde":
        x, y = (files.to_stored(torch.rand(3, 20, 31), dtype) for _ in range(2))
        write_image(tmp_path / "x" / f"{name}_sr.tif", x)
        write_image(tmp_path / "y" / f"{name}.tif", y)
        x, y = x.double().numpy(), y.double().numpy()
        options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
        expected[name] = {
            "PSNR": peak_signal_noise_ratio(y, x, data_range=peak),
            "SSIM": structural_similarity(y, x, data_range=peak, **options),
        }
    (result,) = score(tmp_path / "x", tmp_path / "y").results.values()
    assert result.images == {name: pytest.approx(each, abs=1e-5) for name, each in expected.items()}
    assert result.summary["PSNR"] == pytest.approx(np.mean([e["PSNR"] for e in expected.values()]))


def test_each_file_is_decoded_once_and_few_are_held(folders, monkeypatch, two_threads):
    folders([f"n{index}" for index in range(20)])
    read_image, arrays, held = files.ImageFile.read, [], []

    def watched(*arguments):
        raster = read_image(*arguments)
        arrays.append(weakref.ref(raster.pixels.untyped_storage()))
        held.append(sum(each() is not None for each in list(arrays)))
        return raster

    monkeypatch.setattr(files.ImageFile, "read", watched)
    assert score(["far", "near"], "hr").ranking() == ["near", "far"]
    assert len(arrays) == 60
    assert 3 <= max(held) <= 6


def test_masks_and_no_data_are_left_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = torch.full((1, 30, 30), 1000, dtype=torch.int32)
    prediction, mask = target + 100, torch.ones(1, 30, 30, dtype=torch.uint8)
    target[:, :4], mask[:, -4:], prediction[:, -4:] = 7, 0, 9000
    for name, visible in (("a", mask), ("cloudy", 0 * mask)):
        write_image(f"y/{name}.tif", target.to(torch.uint16), nodata=7)
        write_image(f"x/{name}.tif", prediction.to(torch.uint16))
        write_image(f"mask/{name}.png", visible)
    for options in {"protocol": "multispectral"}, {"metrics": [PSNR()]}, {}:
        evaluation = score("x", "y", mask="mask", max_value=10000, **options)
        assert evaluation.results["x"].summary["PSNR"] == pytest.approx(40, abs=1e-3)
        assert evaluation.results["x"].images["cloudy"]["PSNR"] is None
        assert evaluation.ranked_images("x") == ["a"]


def test_alpha_is_set_aside_and_colour_meets_grey(tmp_path):
    grey = photograph(1)
    write_image(tmp_path / "y.png", grey)
    write_image(tmp_path / "x.png", torch.cat([*[grey + 5] * 3, photograph(1)]), alpha=True)
    (result,) = score(
        tmp_path / "x.png", tmp_path / "y.png", metrics=[L1(), PSNR()]
    ).results.values()
    assert result.images["y"] == pytest.approx({"L1": 5 / 255, "PSNR": 20 * math.log10(51)})


def test_label_maps_of_ones_are_not_taken_for_dark_images(tmp_path):
    write_image(tmp_path / "y.png", torch.tensor([[[1, 1, 0, 0]]], dtype=torch.uint8))
    write_image(tmp_path / "x.png", torch.tensor([[[255, 0, 0, 0]]], dtype=torch.uint8))
    (result,) = score(tmp_path / "x.png", tmp_path / "y.png", metrics=[F1Score()]).results.values()
    assert result.summary == pytest.approx({"F1Score": 2 / 3})


def test_maps_that_are_rightly_empty_are_neither_best_nor_worst(tmp_path):
    maps = {"empty": ([0, 0], [0, 0]), "half": ([1, 0], [1, 1]), "invented": ([1, 0], [0, 0])}
    for name, pair in maps.items():
        for folder, values in zip("xy", pair, strict=True):
            write_image(tmp_path / folder / f"{name}.png", torch.tensor([[values]]).byte())
    evaluation = score(tmp_path / "x", tmp_path / "y", protocol="binary")
    assert evaluation.ranked_images(str(tmp_path / "x")) == ["half", "invented"]


def test_mistakes_name_their_files(folders, two_threads):
    folders()
    for arguments, options, message in [
        (("lr", "hr"), {}, "Cannot score lr/a.png against hr/a.png"),
        (("near", "hr"), {"mask": "lr"}, "lr/a.png"),
        ((["near", "near"], "hr"), {}, "only once"),
        (("near", "hr"), {"protocol": "sr-y"}, "needs the scale"),
        (("near", "hr"), {"protocol": "rgb", "metrics": [PSNR()]}, "another name"),
        (("near", "."), {}, "holds folders"),
        (("near", "nowhere"), {}, "nowhere"),
    ]:
        with pytest.raises(UserError, match=message):
            score(*arguments, **options)
    Path("far/c.png").write_bytes(Path("far/c.png").read_bytes()[:80])
    with pytest.raises(UserError, match=r"far/c\.png"):
        score("far", "hr")


def test_floats_in_stored_units_are_refused_against_integers(tmp_path):
    image = photograph()
    write_image(tmp_path / "y.png", image)
    write_image(tmp_path / "x.tif", image.float())
    with pytest.raises(UserError, match=r"x\.tif holds floats far above 1"):
        score(tmp_path / "x.tif", tmp_path / "y.png")
    stray = image / 255
    stray[0, 0, 0] = 50
    write_image(tmp_path / "x.tif", stray)
    (result,) = score(tmp_path / "x.tif", tmp_path / "y.png").results.values()
    assert result.summary["PSNR"] > 30


def test_a_list_of_metrics_states_its_options_and_ignores_none(folders):
    folders("a")
    with pytest.raises(UserError, match="would ignore it"):
        score("near", "hr", metrics=[PSNR()], scale=4)
    with pytest.raises(UserError, match="--max-value 1"):
        score("near", "hr", metrics=[PSNR(data_range=255)])
    scored = score("near", "hr", metrics=[PSNR(data_range=255, crop_border=2)], max_value=1)
    assert scored.results["near"].summary["PSNR"] == pytest.approx(20 * math.log10(255))
    assert "PSNR (crop_border 2, data_range 255)" in scored.protocol["description"]


def test_the_caption_counts_the_targets_left_out(folders):
    folders()
    Path("near/b.png").unlink()
    assert "1 of 4 targets" in score("near", "hr", allow_missing=True).protocol["description"]


@pytest.mark.parametrize(("dtype", "nodata"), [(torch.int16, -9999), (torch.float32, math.nan)])
def test_no_data_in_the_inputs_does_not_handicap_bicubic(tmp_path, dtype, nodata):
    for name, side in ("lr", 12), ("hr", 24):
        flat = files.to_stored(torch.full((1, side, side), 0.25), dtype)
        flat[:, :, : side // 3] = nodata
        write_image(tmp_path / name / "a.tif", flat, nodata=nodata)
    scored = score(tmp_path / "hr", tmp_path / "hr", lr=tmp_path / "lr", metrics=[L1()])
    assert scored.results["bicubic"].summary["L1"] == pytest.approx(0, abs=1e-7)


def test_no_band_drops_out_unnoticed(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    image = photograph(1).clamp(0, 200)
    for scene in "st":
        for error, band in enumerate(["B02", "B03", "B8A"]):
            write_image(f"hr/{scene}/{scene}_{band}_10m.tif", image + error)
        for band in "B02", "B03":
            write_image(f"ours/{scene}/{band}.tif", image)
            write_image(f"theirs/{scene}/{band}.tif", image)
    scored = score(["ours", "theirs"], "hr", metrics=[L1()])
    assert scored.results["ours"].summary["L1.B03"] == pytest.approx(1 / 255, rel=1e-4)
    assert "left out: the bands B8A_10m" in scored.protocol["description"]
    assert caplog.text.count("B8A") == 1
    Path("theirs/t/B03.tif").rename("theirs/t/B8A.tif")
    with pytest.raises(UserError, match="has no file, or several, for the band B03"):
        score("theirs", "hr")
    write_image("theirs/t/B03.tif", image)
    with pytest.raises(UserError, match=r"B8A\.tif is a band that ours.s lacks"):
        score(["ours", "theirs"], "hr")


@pytest.mark.parametrize(
    ("values", "dtype", "options", "max_value"),
    [
        ([0, 0, 2], torch.uint8, {"protocol": "binary"}, 2),
        ([0, 0, 255], torch.uint16, {"protocol": "binary"}, 255),
        ([0, 1, 255], torch.uint8, {"protocol": "binary"}, 255),
    ],
)
def test_a_map_that_would_be_misread_is_refused(tmp_path, values, dtype, options, max_value):
    path = tmp_path / "a.png"
    write_image(path, torch.tensor([values], dtype=dtype))
    with pytest.raises(UserError, match=r"a\.png .*--max-value"):
        score(path, path, **options)
    (result,) = score(path, path, **options, max_value=max_value).results.values()
    assert result.summary["F1Score"] == pytest.approx(1)


def test_masked_labels_and_faint_predictions_are_scored(tmp_path):
    for name, values in {"y": [0, 1, 1, 255], "x": [0, 9, 90, 0], "m": [1, 1, 1, 0]}.items():
        write_image(tmp_path / f"{name}.png", torch.tensor([values], dtype=torch.uint8))
    x, y, mask = (tmp_path / f"{name}.png" for name in "xym")
    results = score([x, y], y, mask=mask, protocol="binary").results.values()
    assert [result.summary["Recall"] for result in results] == pytest.approx([0, 1])


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 100), ("uint8", 1000), ("uint16", 255)])
def test_a_white_that_a_protocol_would_ignore_is_refused(tmp_path, dtype, white):
    x, y = tmp_path / "x.tif", tmp_path / "y.tif"
    for path, value in (x, 51), (y, 50):
        write_image(path, torch.full((3, 16, 16), value, dtype=getattr(torch, dtype)))
    for protocol in "rgb", "multispectral":
        with pytest.raises(UserError, match="--metrics PSNR"):
            score(x, y, protocol=protocol, max_value=white)
    (result,) = score(x, y, metrics=[PSNR()], max_value=white).results.values()
    applied = min(white, np.iinfo(dtype).max)
    assert 10 ** (result.summary["PSNR"] / 20) == pytest.approx(applied, rel=1e-4)


def test_a_protocol_among_the_metrics_keeps_its_range_but_a_wrapped_metric_may_not(folders):
    folders("a")
    (result,) = score("near", "hr", metrics=[named_protocol("rgb")]).results.values()
    assert result.summary["PSNR"] == pytest.approx(48.1308, abs=1e-3)
    for metric in PeakSignalNoiseRatio(255), CorrectedLoss(PSNR(data_range=255)):
        with pytest.raises(UserError, match="data_range of 255"):
            score("near", "hr", metrics=[metric])


def test_a_metric_of_the_user_s_own_runs_on_one_thread(folders, two_threads):
    folders()
    threads = set()

    class Watched(L1):
        def pointwise(self, x, y):
            threads.add(threading.get_ident())
            return super().pointwise(x, y)

    for kind in Watched, L1:
        (result,) = score("near", "hr", metrics=[kind(name="L1")]).results.values()
        assert result.summary["L1"] == pytest.approx(2.5 / 255, rel=1e-4)
    assert threads == {threading.get_ident()}


def test_sr_y_float_takes_the_luma_of_a_coloured_prediction_of_a_grey_file(tmp_path):
    grey = torch.randint(60, 200, (1, 24, 24), dtype=torch.uint8)
    coloured = (grey + torch.randint(-2, 3, (3, 24, 24))).to(torch.uint8)
    write_image(tmp_path / "hr.png", grey)
    write_image(tmp_path / "sr.png", coloured)
    weights = torch.tensor([65.481, 128.553, 24.966], dtype=torch.float64).view(3, 1, 1) / 255
    error = (weights * (coloured.double() - grey.double())).sum(0)[2:-2, 2:-2].square().mean()
    scored = score(tmp_path / "sr.png", tmp_path / "hr.png", protocol="sr-y-float", scale=2)
    (result,) = scored.results.values()
    assert result.summary["PSNR"] == pytest.approx(10 * (255**2 / error).log10().item(), abs=1e-3)


def test_a_dark_8_bit_prediction_is_scored(tmp_path):
    y = photograph()
    x = (y / 7).round().byte()
    write_image(tmp_path / "y.png", y)
    write_image(tmp_path / "x.png", x)
    (result,) = score(tmp_path / "x.png", tmp_path / "y.png", metrics=[PSNR()]).results.values()
    assert result.summary["PSNR"] == pytest.approx(peak_signal_noise_ratio(y.numpy(), x.numpy()))
