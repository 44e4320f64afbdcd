import json
import math

import pytest
import torch
from pytest import approx

from srforge import metrics as m
from srforge.data import FieldSpec
from srforge.files import to_float, to_grey, to_stored
from srforge.metrics.preparation import AsSaved
from tests.metrics.examples import NAN, gradient, numbers, row

NAMES = {
    "rgb": ["PSNR", "SSIM"],
    "sr-y": ["PSNR", "SSIM"],
    "sr-y-float": ["PSNR", "SSIM"],
    "probav": ["cPSNR", "cSSIM"],
    "multispectral": ["PSNR", "SSIM", "SAM", "ERGAS"],
    "binary": ["F1Score", "IoU", "Precision", "Recall", "MCC"],
    "classes": ["mIoU", "OA", "Kappa", "mF1", "mPrecision", "mRecall"],
}
photographic = pytest.mark.parametrize("name", m.PHOTOGRAPHIC_PROTOCOLS)


def pair(channels=3, dtype=torch.uint8, device="cpu"):
    """A prediction that overshoots, and a stored target."""
    y = torch.rand(2, channels, 24, 27, device=device)
    return y + 0.1 * torch.randn(2, 3, 24, 27, device=device), to_stored(y, dtype)


def scored(criterion, x, y, y_mask=None):
    return numbers(criterion(x=x, y=y, y_mask=y_mask).mean_raw())


@pytest.mark.parametrize("name", m.PROTOCOLS)
def test_a_protocol_is_a_fixed_list_that_selects_by_its_first_metric(name):
    classes = 3 if name == "classes" else None
    criterion = m.protocol(name, 2, classes=classes).set_io({"inputs": {"x": "sr", "y": "hr"}})
    assert [metric.weight for metric in criterion] == [1] + [0] * (len(NAMES[name]) - 1)
    x, y = torch.rand(2, 1, 3, 20, 20)
    y = y.argmax(1) if classes else y
    assert list(criterion(sr=x, hr=y).mean_raw()) == NAMES[name]
    stated = json.loads(json.dumps(criterion.describe()))
    assert stated["name"] == name and stated["metrics"] == NAMES[name]


def test_a_description_states_luma_crop_and_levels():
    stated = m.protocol("sr-y", 4, 65535).describe()
    assert (stated["luma"], stated["crop_border"], stated["levels"]) == ("matlab", 4, 65535)
    assert all(fact in stated["description"] for fact in ("BT.601", "4 pixels", "65535"))


@photographic
@pytest.mark.parametrize(
    ("dtype", "levels"), [(torch.uint8, None), (torch.uint16, 65535), (torch.uint16, 10000)]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_prediction_scores_as_its_saved_file_does(name, dtype, levels, channels, device):
    x, y = pair(channels, device=device)
    y = to_stored(to_float(y), dtype, levels)
    saved = to_stored(x.clamp(0, 1), dtype, levels)
    criterion = m.protocol(name, 3, levels)
    expected = scored(criterion, saved, y)
    assert scored(criterion, x, to_float(y, levels)) == approx(expected, abs=1e-5)
    assert scored(criterion, x, y) == approx(expected, abs=1e-5)
    if channels == 1 and name != "sr-y-float":  # That takes the luma of the RGB prediction.
        assert scored(criterion, to_grey(saved), y) == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "luma"), [("rgb", None), ("sr-y", "matlab"), ("sr-y-float", "bt601")]
)
def test_photographic_protocols_are_psnr_and_ssim_with_their_options(name, luma):
    (x, y), mask = pair(), torch.ones(2, 3, 24, 27)
    mask[:, 1, :6, :6] = 0
    options = {"luma": luma, "crop_border": 2 if luma else 0}
    plain = m.LossCombiner([m.PSNR(**options), m.SSIM(**options)])
    expected = scored(plain, to_stored(x, torch.uint8), y, mask)
    hidden = to_float(y).masked_fill(mask == 0, NAN)
    assert scored(m.protocol(name, 2), x, hidden, mask) == approx(expected)
    assert gradient(m.protocol(name, 2), x, hidden, mask).abs().sum() > 0
    if luma != "matlab":
        y = to_float(y)
        assert scored(m.protocol(name, 2, levels=0), x, y) == approx(scored(plain, x, y))


def test_depths_may_differ_between_prediction_and_target():
    x, y = pair(dtype=torch.uint16)
    x, criterion = to_stored(x, torch.uint8), m.protocol("rgb", levels=65535)
    expected = numbers(m.LossCombiner([m.PSNR(), m.SSIM()])(x=x / 255, y=to_float(y)).mean_raw())
    assert scored(criterion, x, y) == approx(expected)


def test_only_a_slightly_larger_target_is_cropped():
    (x, y), criterion = pair(), m.protocol("sr-y", 3)
    x, mask = x[..., :22, :26], torch.ones(2, 24, 27)
    assert scored(criterion, x, y, mask) == approx(scored(criterion, x, y[..., :22, :26]))
    for refusing, small in (criterion, x[..., :21, :]), (m.protocol("rgb", 3), x):
        with pytest.raises(ValueError, match="the target 27x24"):
            refusing(x=small, y=y)
    with pytest.raises(ValueError, match="17x17"):
        criterion(x=x[..., :16], y=y[..., :22, :16])


def test_the_images_are_prepared_once_and_a_member_alone_still_prepares_them(monkeypatch):
    calls, prepare = [], AsSaved.__call__
    monkeypatch.setattr(AsSaved, "__call__", lambda *args: calls.append(1) or prepare(*args))
    (x, y), criterion = pair(), m.protocol("sr-y", 2)
    expected = scored(criterion, x.requires_grad_(), y)
    assert len(calls) == 1
    assert scored(criterion.losses[1], x, y) == {"SSIM": expected["SSIM"]}


@photographic
def test_a_nan_prediction_or_a_target_on_another_scale_is_not_scored_cleanly(name):
    x, y = pair()
    with pytest.raises(ValueError, match="above 10"):
        scored(m.protocol(name, 2), x, y.float())
    x[0, 0, 12, 12] = NAN
    assert all(map(math.isnan, scored(m.protocol(name, 2), x, y).values()))


def test_measurements_are_scaled_but_not_rounded():
    y = torch.randint(1, 12000, (1, 4, 12, 12)).to(torch.uint16)
    x = y.float() / 10000 + 1e-5
    plain = m.LossCombiner([m.PSNR(), m.SSIM(), m.SAM(), m.ERGAS(2)])
    criterion = m.protocol("multispectral", 2, levels=10000)
    assert scored(criterion, x, y) == approx(scored(plain, x, y.float() / 10000))
    assert scored(criterion, x, y)["PSNR"] == approx(100, abs=0.1)
    bands = [{"a": each[:, :2], "b": each[:, 2:]} for each in (x, y)]
    assert scored(criterion, *bands) == approx(scored(criterion, x, y), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64])
def test_binary_reads_label_files_of_either_convention(dtype):
    white = 65535 if dtype == torch.uint16 else 255
    grey = row(white // 2 + 1, white, white // 2, 1, dtype=dtype)
    for x in grey, row(1, 1, 0, 0, dtype=dtype), row(0.5, 0.9, 0.4, 0):
        for positive in 1, white:
            y = row(positive, 0, positive, positive, dtype=dtype)
            scores = scored(m.protocol("binary"), x, y)
            assert (scores["Precision"], scores["Recall"]) == approx((1 / 2, 1 / 3))
    x, y = row(1, 0, dtype=dtype), row(1, white, dtype=dtype)
    assert scored(m.protocol("binary"), x, y, row(1, 0))["F1Score"] == 1
    assert scored(m.protocol("binary", levels=255), x, row(1, 1))["Recall"] == 0


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'sr-y'"):
        m.protocol("sr_y")
    with pytest.raises(ValueError, match="needs the scale"):
        m.protocol("sr-y")
    with pytest.raises(ValueError, match="whole number"):
        m.protocol("sr-y", 2.5)
    with pytest.raises(ValueError, match="needs equal channels"):
        m.protocol("rgb")(x=pair()[0][:, :1], y=pair()[1])
    with pytest.raises(ValueError, match="Set levels"):
        m.protocol("rgb")(x=pair()[0], y=pair()[1].long())


def test_minus_one_is_no_in_a_map_of_signs():
    x, y = torch.tensor([[[[1, 1, -1, -1]]], [[[1, -1, 1, -1]]]]).split(1)
    assert m.protocol("binary")(x=x, y=y)["F1Score"].final_value() == 0.5


@pytest.mark.parametrize("values", [range(6), [0, 3, 255], [0, 1, 255]])
def test_binary_refuses_a_target_of_classes(values):
    y = torch.tensor(values)[torch.randint(len(values), (1, 1, 20, 20))]
    x, binary = (y > 0).float(), m.protocol("binary")
    for target in y, y.to(torch.uint8), y / 255:
        with pytest.raises(ValueError, match="class numbers"):
            scored(binary, x, target)
    assert scored(m.protocol("binary", levels=1), x, y)["F1Score"] == 1
    soft = torch.randint(256, y.shape)
    for target in soft, soft / 255:
        assert scored(binary, soft / 255, target)["F1Score"] == 1


def test_fitting_a_protocol_changes_no_metric_and_keeps_bindings_and_weights():
    x, y = pair(dtype=torch.uint16)
    criterion = m.protocol("sr-y", 2).set_io({"inputs": {"x": "sr"}})
    first, second = criterion
    second.weight = 0.5
    before, deep = first(sr=x, y=y).mean_raw(), FieldSpec(dtype=torch.uint16, max_value=65535)
    expected = scored(m.protocol("sr-y", 2, 65535), x, y)
    fitted = criterion.fitted_to(deep)
    assert criterion.describe()["levels"] == 255
    criterion.fit_to(deep)
    for each in fitted, criterion:
        assert numbers(each(sr=x, y=y).mean_raw()) == expected
        assert [metric.weight for metric in each] == [1, 0.5]
    assert first(sr=x, y=y).mean_raw() == before
    assert criterion.fitted_to(FieldSpec(dtype=torch.float32)).describe()["levels"] is None
    assert m.protocol("rgb", levels=255).fitted_to(deep).describe()["levels"] == 255
