"""Figures from the literature, reproduced from their own data."""

import csv

import pytest
import torch
from pytest import approx

from srforge import metrics as m
from srforge.files import read_image, to_float, to_grey, to_stored
from srforge.models import Bicubic
from srforge.ops.resize import resize
from tests.metrics.examples import numbers, value


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def image(path, kind="image"):
    return read_image(path, kind).pixels[None]


@pytest.fixture
def calibration(sample_data):
    """Distorted and reference TID2013 images, with their row of results."""
    folder = sample_data / "iqa_calibration"
    return [
        (*(image(folder / kind / f"{row['image']}.png") for kind in ("dist", "ref")), row)
        for row in table(folder / "recomputed.csv")
    ]


def test_psnr_ssim_ms_ssim_and_blur_effect(calibration, device):
    assert len(calibration) == 5
    for x, y, row in calibration:
        x, y = x.to(device), y.to(device)
        found = {
            "psnr_rgb": value(m.PSNR(), x, y),
            "ssim_rgb": value(m.SSIM(), to_float(x), to_float(y)),
            "ssim_gray": value(m.SSIM(), to_grey(x), to_grey(y)),
            "ms_ssim_gray_product": value(m.MSSSIM(), to_grey(x), to_grey(y)),
            "blur_effect_dist": value(m.TBE(), to_grey(x)),
            "blur_effect_ref": value(m.TBE(), to_float(to_grey(y))),
        }
        assert found == approx({name: float(row[name]) for name in found}, abs=2e-5)


def test_lpips_vgg(calibration, vgg16, device):
    metric = m.LPIPS("vgg", vgg16)
    for x, y, row in calibration:
        assert value(metric, x.to(device), y.to(device)) == approx(
            float(row["lpips_vgg"]), abs=1e-5
        )


def test_dists(calibration, sample_data, vgg16, device):
    (row,) = (
        r for r in table(sample_data / "iqa_calibration/published.csv") if r["Method"] == "dists"
    )
    metric = m.DISTS(vgg16)
    found = {r["image"]: value(metric, x.to(device), y.to(device)) for x, y, r in calibration}
    assert found == approx({name: float(row[f"{name}.bmp"]) for name in found}, abs=1e-3)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_on_set5_gives_matlab_s_rows(sample_data, scale, device):
    folder = sample_data / "set5"
    *rows, mean = [r for r in table(folder / "bicubic_reference.csv") if r["scale"] == str(scale)]
    assert len(rows) == 5
    epoch = m.MetricScores.empty()
    for row in rows:
        lr, hr = (image(folder / each / f"{row['image']}.png") for each in (f"lr_x{scale}", "hr"))
        lr, hr = to_float(lr).to(device), hr.to(device)
        sr = Bicubic(scale, levels=255)(lr)
        for x, y in (to_stored(sr, torch.uint8), hr), (sr, to_float(hr)):
            scores = m.protocol("sr-y", scale)(x=x, y=y)
            assert scores["PSNR"].raw.item() == approx(float(row["B_psnr_matlab"]), abs=2e-4)
            assert scores["SSIM"].raw.item() == approx(float(row["B_ssim_matlab"]), abs=1e-5)
        epoch.add_scores(scores)
        unrounded = m.protocol("sr-y-float", scale)(x=Bicubic(scale)(lr), y=hr)
        assert unrounded["PSNR"].raw.item() == approx(float(row["C_psnr"]), abs=1e-3)
        assert unrounded["SSIM"].raw.item() == approx(float(row["C_ssim"]), abs=2e-5)
    expected = {"PSNR": float(mean["B_psnr_matlab"]), "SSIM": float(mean["B_ssim_matlab"])}
    assert numbers(epoch.mean_raw()) == approx(expected, abs=5e-5)


@pytest.mark.parametrize(("dtype", "within"), [(torch.float64, 1e-6), (torch.float32, 2e-5)])
def test_esa_s_baseline_for_a_proba_v_scene(sample_data, dtype, within, device):
    scene = sample_data / "probav/train/RED/imgset0000"
    frames = torch.cat([image(path).to(dtype) / 65535 for path in sorted(scene.glob("LR*"))])
    clear = torch.stack([image(path, "mask").sum() for path in sorted(scene.glob("QM*"))])
    frames = frames[clear == clear.max()]
    limits = frames.amin((2, 3), keepdim=True), frames.amax((2, 3), keepdim=True)
    x = resize(frames, 3, edges="clamp").clamp(*limits).mean(0, keepdim=True).to(device)
    y, mask = image(scene / "HR.png").to(device), image(scene / "SM.png", "mask").to(device)

    corrected = m.CorrectedLoss(m.PSNR())
    assert value(corrected, x, y.to(dtype) / 65535, mask) == approx(52.352172662, abs=within)
    scores = m.protocol("probav")(x=x, y=y, y_mask=mask).mean_raw()
    assert scores["cPSNR"].item() == approx(52.352173, abs=2e-5) and 0.98 < scores["cSSIM"] < 1


@pytest.mark.parametrize("model", ["pred_bit", "pred_unet"])
def test_change_detection_on_levir_cd(sample_data, model, device):
    folder = sample_data / "levir_cd"
    *tiles, pooled, mean = [r for r in table(folder / "reference.csv") if r["prediction"] == model]
    criterion = m.LossCombiner(
        [m.protocol("binary"), m.F1Score(128, aggregate="macro", name="mean")]
    )
    epoch = m.MetricScores.empty()
    for tile in tiles:
        x, y = (
            image(folder / each / f"{tile['tile']}.png").to(device) for each in (model, "label")
        )
        epoch.add_scores(criterion(x=x, y=y))

    found = numbers(epoch.as_raw_flat_dict())
    for cell in "tp", "fp", "fn", "tn":
        assert found[f"F1Score.{cell}"] == int(pooled[cell])
    for name in "F1Score", "IoU", "Precision", "Recall", "MCC":
        assert found[name] == approx(float(pooled[name.lower().removesuffix("score")]), abs=1e-6)
    assert found["mean"] == approx(float(mean["f1"]), abs=1e-6)
