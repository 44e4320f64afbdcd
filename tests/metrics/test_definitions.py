"""Each formula against another library, or against the formula written out in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch.testing import assert_close
from torchmetrics.functional import image as reference

from srforge import metrics as m
from tests.metrics.examples import gradient, pixel, row, value

sides = st.integers(2, 9)


def pair(*shape):
    y = torch.rand(shape)
    return (y + 0.1 * torch.randn(shape)).clamp(0.01, 1), y


def raw(metric, x, y=None, mask=None):
    return metric(x=x, y=y, y_mask=mask)[metric.name].raw


def test_element_errors():
    x, y = pair(2, 3, 5, 7)
    assert value(m.L1(), x, y) == approx(F.l1_loss(x, y).item())
    assert value(m.MSE(), x, y) == approx(F.mse_loss(x, y).item())
    assert value(m.Charbonnier(4), row(3), row(0)) == 5
    assert value(m.Charbonnier(), x, x) == approx(1e-3)


def test_psnr_and_ssim_agree_with_scikit_image_and_torchmetrics():
    x, y = pair(1, 3, 23, 31)
    a, b = x[0].double().numpy(), y[0].double().numpy()
    assert value(m.PSNR(), x, y) == approx(peak_signal_noise_ratio(b, a, data_range=1))
    assert value(m.PSNR(), x, y) == approx(reference.peak_signal_noise_ratio(x, y, 1.0).item())
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = structural_similarity(a, b, data_range=1, **options)
    assert value(m.SSIM(), x, y) == approx(expected, abs=1e-6)
    _, padded = reference.structural_similarity_index_measure(
        x, y, data_range=1.0, return_full_image=True
    )
    assert value(m.SSIM(), x, y) == approx(padded[..., 5:-5, 5:-5].mean().item(), abs=1e-5)


def test_psnr_does_not_clip_and_takes_every_reduction():
    assert value(m.PSNR(), row(11), row(1)) == approx(-20)
    assert value(m.PSNR(reduction="sum"), row(0.06, 0.08), row(0, 0)) == approx(20)
    assert raw(m.PSNR(reduction="none"), row(0.1, 1e-2), row(0, 0)).flatten().tolist() == approx(
        [20, 40]
    )


def test_crop_border_crops_the_mask_too_and_luma_leaves_grey_alone():
    (x, y), mask = pair(1, 1, 20, 20), torch.rand(1, 1, 20, 20)
    inner = (each[..., 2:-2, 2:-2] for each in (x, y, mask))
    assert value(m.SSIM(crop_border=2, luma="matlab"), x, y, mask) == approx(
        value(m.SSIM(), *inner)
    )


def test_ssim_counts_extra_axes_as_channels_and_only_whole_windows():
    x, y = pair(2, 2, 3, 13, 24)
    assert_close(raw(m.SSIM(), x, y), raw(m.SSIM(), x.flatten(1, 2), y.flatten(1, 2)))
    left = (torch.arange(24) < 15).expand(2, 13, 24)
    assert_close(raw(m.SSIM(), x, y, left), raw(m.SSIM(), x[..., :15], y[..., :15]))


@given(sides, sides, st.booleans(), st.booleans())
def test_mge_is_the_error_of_sobel_magnitudes(height, width, per_channel, square_diff):
    x, y = pair(1, 2, height, width)

    def magnitudes(image):
        planes = image[0].double() if per_channel else image.double().mean(1)
        responses = [
            [ndimage.sobel(p, axis, mode="mirror") for p in planes.numpy()] for axis in (0, 1)
        ]
        return np.sqrt(np.square(responses).sum(0) + 1e-6)

    errors = np.abs(magnitudes(x) - magnitudes(y)) ** (1 + square_diff)
    metric = m.MGE(per_channel, square_diff)
    assert value(metric, x, y) == approx(errors.mean(), rel=1e-4, abs=1e-6)
    mask = torch.rand(height, width)
    eroded = ndimage.minimum_filter(mask.numpy(), 3, mode="nearest")
    expected = (errors * eroded).sum() / (eroded.sum() * len(errors))
    assert value(metric, x, y, mask[None]) == approx(expected, rel=1e-4, abs=1e-6)


@given(sides, sides, st.sampled_from([1, 3]))
def test_total_variation(height, width, mask_channels):
    x, mask = torch.rand(1, 3, height, width), torch.rand(1, mask_channels, height, width)
    image, weight = x[0].double().numpy(), mask.expand_as(x)[0].double().numpy()
    dx, dy = np.diff(image, axis=2), np.diff(image, axis=1)
    wx, wy = weight[:, :, 1:] * weight[:, :, :-1], weight[:, 1:] * weight[:, :-1]
    sizes = np.hypot(dx[:, :-1], dy[:, :, :-1]) + 0.01
    expected = np.average(sizes, weights=wx[:, :-1] * wy[:, :, :-1])
    assert value(m.TotalVariation(eps=0.01), x, None, mask) == approx(expected, rel=1e-5)
    assert value(m.TotalVariation(eps=0.01), x, x[..., :1]) == approx(sizes.mean(), rel=1e-5)

    anisotropic = m.TotalVariation(anisotropic=True)
    expected = ((abs(dx) * wx).sum() + (abs(dy) * wy).sum()) / (wx.sum() + wy.sum())
    assert value(anisotropic, x, None, mask) == approx(expected, rel=1e-5)
    expected = reference.total_variation(x).item() / (dx.size + dy.size)
    assert value(anisotropic, x) == approx(expected, rel=1e-5)


def test_sam_and_ergas_agree_with_torchmetrics():
    x, y = pair(2, 5, 6, 7)
    exact = x.double(), y.double()
    assert value(m.SAM(), x, y) == approx(reference.spectral_angle_mapper(*exact).item(), rel=1e-5)
    assert raw(m.SAM(reduction="none"), x, y).shape == (2, 1, 6, 7)
    expected = reference.error_relative_global_dimensionless_synthesis(*exact, 4, reduction="none")
    assert_close(raw(m.ERGAS(scale=4), x, y), expected.float())


def test_sam_joins_bands_and_their_masks():
    (x, y), mask = pair(2, 3, 4, 5), torch.rand(2, 3, 4, 5) > 0.2
    x_bands, y_bands = ({"a": each[:, 0], "b": each[:, 1:]} for each in (x, y))
    scores = m.SAM()(x=x_bands, y=y_bands, y_mask={"b": mask[:, 1:], "a": mask[:, :1].float()})
    assert list(scores.as_raw_flat_dict()) == ["SAM"]
    assert_close(scores["SAM"].raw, raw(m.SAM(), x, y, mask))
    with pytest.raises(TypeError, match="both"):
        m.SAM()(x=x_bands, y=y)
    with pytest.raises(ValueError, match="bands of one size"):
        m.SAM()(x={"a": x, "b": x[..., :2]}, y={"a": y, "b": y[..., :2]})
    with pytest.raises(ValueError, match="'radians', 'degrees'"):
        m.SAM(unit="deg")


def test_ergas_takes_bands_of_any_size_and_skips_those_without_a_mean():
    x = {"fine": row(3, 3, 9, 9), "coarse": row(6, 8), "dark": row(1)}
    y = {"fine": row(2, 2, 7, 7), "coarse": row(4, 4), "dark": row(0)}
    masks = {"fine": row(1, 1, 0, 0), "coarse": row(1, 1), "dark": row(1)}
    assert value(m.ERGAS(2), x, y, masks) == approx(50 * math.sqrt((1 / 4 + 10 / 16) / 2))


def test_blur_effect():
    assert value(m.TBE(), torch.full((1, 1, 12, 12), 0.3)) == 1
    noise = torch.rand(1, 1, 32, 32)
    assert value(m.TBE(), noise) < value(m.TBE(), F.avg_pool2d(noise, 5, 1))
    assert not m.TBE().differentiable
    with pytest.raises(ValueError, match="one channel"):
        value(m.TBE(), noise.repeat(1, 2, 1, 1))


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ("identity", [-3, 0, 0.5]),
        ("abs", [3, 0, 0.5]),
        ("square", [9, 0, 0.25]),
        ("exp", [math.exp(-3), 1, math.exp(0.5)]),
        ("entropy", [3 * math.log(1e-12), 0, math.log(2) / 2]),
        ("huber", [4, 0, 0.125]),
        (torch.relu, [0, 0, 0.5]),
    ],
)
def test_penalties(penalty, expected):
    metric = m.Regularizer(penalty, huber_delta=2, reduction="none")
    x, mask = row(-3, 0, 0.5, 500), row(1, 1, 1, 0)
    assert raw(metric, x, mask=mask).flatten().tolist() == approx([*expected, 0])
    assert gradient(metric, x, None, mask).isfinite().all()


def test_bad_penalties_are_refused():
    with pytest.raises(ValueError, match="'identity', 'abs'"):
        m.Regularizer("l1")
    with pytest.raises(ValueError, match="shape"):
        value(m.Regularizer(torch.sum), pixel(1, 2))


def test_adversarial_losses_are_cross_entropies_of_logits():
    real, fake = torch.randn(2, 4, 1, 3, 3) * 30

    def entropy(logits, label):
        target = torch.full_like(logits, label)
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean((1, 2, 3))

    above, below = real - fake.mean(), fake - real.mean()
    expected = {
        m.GANDiscriminatorLoss: (entropy(real, 1) + entropy(fake, 0)) / 2,
        m.GANGeneratorLoss: entropy(fake, 1),
        m.RaGANDiscriminatorLoss: (entropy(above, 1) + entropy(below, 0)) / 2,
        m.RaGANGeneratorLoss: (entropy(above, 0) + entropy(below, 1)) / 2,
    }
    for loss, values in expected.items():
        assert_close(loss()(real_score=real, fake_score=fake).total_weighted(), values)
    assert m.GANGeneratorLoss()(torch.zeros(5)).total_weighted().shape == (5,)
    with pytest.raises(ValueError, match="as many real as fake"):
        m.GANDiscriminatorLoss()(real[:1], fake)


@given(sides, sides, st.sampled_from([1, 3, 5, 11]))
def test_erosion_is_a_minimum_filter(height, width, window):
    mask = torch.rand(height, width)
    expected = ndimage.minimum_filter(mask.numpy(), window, mode="nearest")
    assert_close(m.erode_mask(mask, window), torch.from_numpy(expected))
