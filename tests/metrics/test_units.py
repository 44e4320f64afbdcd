"""Images in the wrong units or without a batch axis, beyond what the contract suite asks."""

import numpy as np
import pytest
import torch
from pytest import approx
from skimage.metrics import structural_similarity

from srforge import metrics as m
from srforge.data import Entry
from srforge.files import to_grey, to_stored
from srforge.metrics.fidelity import check_target
from srforge.models import as_model
from srforge.ops.color import luma
from srforge.training import PyTorchTrainer, TrainingEpochRunner, ValidationEpochRunner
from tests.metrics.examples import numbers

MEASURING = [name for name in m.PROTOCOLS if name not in ("binary", "classes")]


def pair(channels=3):
    y = to_stored(torch.rand(2, channels, 24, 27), torch.uint8) / 255
    return y + 0.03 * torch.randn_like(y), y


def scored(criterion, x, y, **others):
    return numbers(criterion(x=x, y=y, **others).mean_raw())


@pytest.mark.parametrize("name", MEASURING)
def test_a_protocol_refuses_one_image_other_units_and_a_normalised_target(name):
    (x, y), criterion = pair(), m.protocol(name, 2)
    with pytest.raises(ValueError, match=r"x\[None\].*x\[:, None\]"):
        scored(criterion, x[0], y[0])
    for target in y, to_stored(y, torch.uint8), to_stored(y, torch.uint16):
        for wrong in x * 255, x * 2 - 1:
            with pytest.raises(ValueError, match="other units"):
                scored(criterion, wrong, target)
        scored(criterion, x * 255, target, name=["a", "b"])
        scored(criterion, torch.randn_like(x) * 255, target)
    with pytest.raises(ValueError, match=r"below -0\.25"):
        scored(criterion, x * 2 - 1, y * 2 - 1)
    scored(criterion, x - 0.2, y - 0.2)


def test_reflectances_against_digital_numbers_without_levels_are_refused():
    x, y = pair(4)
    with pytest.raises(ValueError, match="other units"):
        scored(m.protocol("multispectral"), x, to_stored(y, torch.uint16, 10000))


@pytest.mark.parametrize("kind", [m.PSNR, m.SSIM])
@pytest.mark.parametrize("luma", [None, "bt601"])
def test_the_range_of_the_target_settles_that_of_the_prediction(kind, luma):
    x, y = pair()
    expected = scored(kind(luma=luma), x, y)
    assert scored(kind(luma=luma), x * 255, to_stored(y, torch.uint8)) == approx(expected)
    for white in 255, 1023:
        with pytest.raises(ValueError, match="other units"):
            scored(kind(luma=luma, data_range=white), x, y * white)
    with pytest.raises(ValueError, match="other units"):
        scored(kind(luma=luma), x / 20, to_stored(y / 20, torch.uint8))


def test_a_stated_range_scores_a_normalised_image():
    x, y = pair()
    assert scored(m.PSNR(data_range=2), x * 2 - 1, y * 2 - 1) == approx(scored(m.PSNR(), x, y))


def test_bands_and_wrapped_maps_are_checked_too():
    x, y = pair()
    bands = {"a": x, "b": x * 255}, {"a": y, "b": y}
    for metric in m.PSNR(), m.ERGAS(), m.CorrectedLoss(m.ERGAS(), border=1):
        with pytest.raises(ValueError, match="other units"):
            scored(metric, *bands)
    with pytest.raises(ValueError, match="other units"):
        scored(m.UncertaintyLoss(m.L1()), x, to_stored(y, torch.uint8), log_var=x * 0)
    with pytest.raises(ValueError, match=r"x\[None, None\]"):
        scored(m.SAM(), *({"a": each[0, 0], "b": each[0, 1]} for each in (x, y)))


def test_one_image_s_distributions_are_not_a_batch_of_sequences():
    x, y = torch.randn(2, 1, 3, 8, 9).softmax(2)
    with pytest.raises(ValueError, match=r"x\[None\]"):
        scored(m.CrossEntropy(), x[0], y[0])
    assert scored(m.CrossEntropy(), x.flatten(2), y.flatten(2)) == approx(
        scored(m.CrossEntropy(), x, y)
    )


@pytest.mark.parametrize("shape", [(24, 27), (3, 24, 27), (3, 2, 24, 27)])
def test_the_range_of_a_single_sample_can_be_checked(shape):
    y, valid = torch.rand(shape) * 2 - 1, torch.ones(1, 24, 27, dtype=torch.bool)
    for mask in None, valid:
        with pytest.raises(ValueError, match=r"below -0\.25"):
            check_target("PSNR", y, mask)
    assert check_target("PSNR", y, y > 0) == ()


def test_checks_that_wait_for_the_scores_to_be_read_survive_an_epoch():
    # Compiled code sets its checks aside, as a GPU does.
    torch.compiler.reset()
    ssim = m.SSIM()
    score = torch.compile(lambda x, y: ssim(x=x, y=y), backend="eager", fullgraph=True)
    x, y = pair()
    step = (torch.arange(27) < 9) * -8000.0
    faults = {"other units": (x * 255, y), "below": (x, y * 2 - 1), "digits": (x + step, y + step)}
    for words, images in faults.items():
        honest, epoch = score(x, y), m.MetricScores.empty()
        epoch.add_scores(score(*images))
        for _ in range(25):
            epoch.add_scores(honest)
        with pytest.raises(ValueError, match=words):
            epoch.mean_raw()
    assert numbers(score(x, y).mean_raw()) == approx(scored(ssim, x, y))


def as_basicsr(x, y, border):
    """Files are read as 8-bit RGB, cropped, and made unrounded luma in float64."""
    x, y = (
        np.broadcast_to(image.double().numpy(), (3, *image.shape[1:])).transpose(1, 2, 0)
        for image in (x, y)
    )
    x, y = (
        image[border:-border, border:-border] / 255 @ [65.481, 128.553, 24.966] + 16
        for image in (x, y)
    )
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    psnr = 10 * np.log10(255**2 / np.mean((x - y) ** 2))
    return {"PSNR": psnr, "SSIM": structural_similarity(x, y, **options)}


@pytest.mark.parametrize("channels", [1, 3])
def test_sr_y_float_scores_a_grey_file_as_basicsr_does(channels):
    y = torch.randint(256, (1, 1, 24, 27), dtype=torch.uint8)
    x = y / 255 + 0.03 * torch.randn(1, channels, 24, 27)
    saved = to_stored(x, torch.uint8)
    expected, criterion = as_basicsr(saved[0], y[0], 2), m.protocol("sr-y-float", 2)
    for images in (saved, y), (x, y), (x, y / 255):
        assert scored(criterion, *images) == approx(expected, abs=2e-5)

    grey = to_grey(saved) if channels == 3 else saved
    batch = Entry(x=x, y=y.expand(-1, 3, -1, -1) / 255, y_grey=[True])
    assert numbers(criterion(batch).mean_raw()) == approx(as_basicsr(grey[0], y[0], 2), abs=2e-5)

    as_it_is = scored(m.PSNR(luma="bt601", crop_border=2), grey, y)["PSNR"]
    assert scored(m.protocol("sr-y", 2), x, y)["PSNR"] == approx(as_it_is)
    assert scored(criterion, grey, y)["PSNR"] - as_it_is == approx(20 * np.log10(255 / 219), 1e-4)


def test_sr_y_float_refuses_a_target_that_is_luma_already():
    x, y = map(luma, pair())
    with pytest.raises(ValueError, match=r"luma already.*sr-y"):
        scored(m.protocol("sr-y-float", 2), x, y)
    dull = to_stored(y, torch.uint8) / 255
    for grey in dull, dull.half():
        scored(m.protocol("sr-y-float", 2), x, grey)


@pytest.mark.parametrize("gain", [255.0, 1 / 255])
def test_a_trainer_scores_a_network_whose_output_is_in_other_units(gain):
    network = torch.nn.Conv2d(3, 3, 1, groups=3, bias=False)
    torch.nn.init.constant_(network.weight, gain)
    model = as_model(network).set_io({"inputs": {"input": "lr"}, "outputs": "x"})
    batches = [dict(zip(("lr", "y"), pair(), strict=True))]
    runner = TrainingEpochRunner(torch.optim.SGD(model.parameters(), 0), device="cpu")
    loss = m.LossCombiner([m.L1(), m.SSIM(), m.PSNR(weight=0)])
    judge = m.protocol("sr-y", 2)
    PyTorchTrainer(model, runner, ValidationEpochRunner(device="cpu"), loss, judge).train(
        1, batches, batches
    )


@pytest.mark.parametrize("kind", [m.PSNR, m.SSIM, lambda: m.CorrectedLoss(m.PSNR(), 1)])
def test_floats_from_0_to_1_against_bytes_are_refused_whoever_made_them(kind):
    x, y = pair()
    y, names = to_stored(y, torch.uint8), ["a", "b"]
    for fields in {"x": x.clone().requires_grad_()}, {"x": x, "name": names}, {"x": x, "lr": x}:
        with pytest.raises(ValueError, match="other units"):
            scored(kind(), y=y, **fields)
    scored(kind(), x * 255 / 16, y, name=names)  # A network on its way to 0..255.


@pytest.mark.parametrize("name", MEASURING)
def test_two_8_bit_images_share_their_units_however_dark_one_is(name):
    y = to_stored(pair()[1], torch.uint8)
    for share in 7, 16, 39:
        assert all(map(np.isfinite, scored(m.protocol(name, 2), y // share, y).values()))


def test_the_bands_of_a_named_sample_are_no_batch():
    x, y = ({"rgb": each[0]} for each in pair())
    for metric in m.PSNR(), m.SAM(), m.ERGAS():
        with pytest.raises(ValueError, match=r"x\[None\]"):
            scored(metric, x, y, name="a")
