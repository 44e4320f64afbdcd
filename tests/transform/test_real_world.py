"""The numbers named after BasicSR come from its release 1.4.2, with Real-ESRGAN's settings."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats
from skimage.data import astronaut
from torch.testing import assert_close

from benchmarks.degradation import statistics
from srforge import transform as t
from srforge.config import ConfigResolver
from srforge.data import Entry
from srforge.errors import UserError
from srforge.ops.degrade import filters
from srforge.ops.degrade.jpeg import like_libjpeg
from srforge.ops.degrade.poisson import QUANTILES, shot_noise

FACE = torch.from_numpy(astronaut()[60:188, 160:288]).permute(2, 0, 1).contiguous() / 255
ONLY_RESIZING = dict.fromkeys(
    ["blur", "noise", "jpeg", "second_blur", "second_noise", "second_jpeg", "ringing"], ()
)


def test_kernels_equal_basicsrs():
    sizes, sigmas = torch.tensor([9, 9, 9, 13]), torch.tensor([[2.5, 1]] * 4).double()
    betas, plateau = torch.tensor([1, 0.7, 1.5, 1]), torch.tensor([False, False, True, False])
    blurs = filters.blur_kernels(sizes, sigmas, torch.full([4], 0.6), betas, plateau)
    sinc = filters.sinc_kernels(sizes[:1], torch.tensor([1.7]))
    expected = [
        [0.066046, 0.00563588, 0.0269768, 1.17348e-08],
        [0.0477983, 0.0103937, 0.022538, 0.000187056],
        [0.0739881, 0.0062065, 0.0217846, 0.000424427],
        [0.240441, 0.00155436, 0.00155436, 0.00679005],
    ]
    found = torch.cat([blurs[:3, 2:-2, 2:-2], sinc])[:, [4, 2, 6, 0], [4, 5, 5, 8]]
    assert_close(found, torch.tensor(expected).double(), rtol=2e-4, atol=0)
    assert not blurs[:3, :2].any()


@pytest.mark.parametrize(
    ("part", "basicsr"),
    [
        ("blur", [0.186, 2.919, 0.1288, -0.1176]),
        ("second_blur", [0.8 * 0.342 + 0.2, 0.8 * 2.163, 0.8 * 0.1016, 0.8 * -0.12]),
        ("ringing", [0.4985, 8.956, 0.0, -0.9795]),
    ],
)
def test_the_published_blurs_are_drawn_as_basicsr_draws_them(part, basicsr):
    """The mean of the peak, the width, the anisotropy and the negative lobes."""
    point = torch.nn.functional.pad(torch.ones(1, 1, 1), [11] * 4)
    kernels = torch.cat(t.RealWorldDegradation(4)._parts[part].on_each([point] * 6000))
    offsets = torch.arange(-11.0, 12)
    spread = kernels.abs() * torch.hypot(offsets, offsets[:, None])
    sums = (
        each.sum((1, 2)) for each in (spread, (kernels - kernels.mT).abs(), kernels.clamp(max=0))
    )
    for values, expected in zip([kernels[:, 11, 11], *sums], basicsr, strict=True):
        assert values.mean() == pytest.approx(expected, abs=0.08 * values.std().item() + 1e-4)


def test_the_results_have_the_statistics_of_basicsrs():
    """With a real JPEG encoder, and its first resize given a size, so that it does not shift."""
    basicsr = [(22.12, 2.292), (0.253, 1.035), (5.375, 1.223), (15.11, 4.103), (1.206, 0.239)]
    found = statistics(FACE[None], t.RealWorldDegradation(4)(FACE.expand(500, -1, -1, -1)))
    for values, (mean, deviation) in zip(found.values(), basicsr, strict=True):
        assert values.mean() == pytest.approx(mean, abs=0.2 * deviation)
        assert values.std() == pytest.approx(deviation, rel=0.25)


@pytest.mark.parametrize("shape", [(3, 150, 37), (1, 11, 70), (2, 4, 5), (1, 1, 1)])
def test_both_ways_of_filtering_equal_scipy(shape, device):
    image = torch.rand(*shape[1:], shape[0]).permute(2, 0, 1)
    kernels = t.RandomBlur([1, 3], {"plateau_anisotropic": 1}, 21).kernels(1)
    mode = "mirror" if min(shape[1:]) > 10 else "nearest"
    expected = torch.from_numpy(ndimage.convolve(image.numpy(), kernels.numpy(), mode=mode))
    assert_close(filters.filtered_on_cpu([image], kernels)[0], expected)
    with torch.autocast(device.type, torch.bfloat16):
        found = filters.filtered(image[None].to(device), kernels.float().to(device))
    assert_close(found[0].cpu(), expected)


def test_sharpening_equals_basicsrs(device):
    sharp = t.Sharpen()(FACE.to(device)).cpu()
    assert (sharp - FACE).abs().mean() * 255 == pytest.approx(8.8894, abs=2e-3)
    expected = torch.tensor([0.576563, 0.053933, 0.695787])
    assert_close(sharp[[0, 1, 2], [0, 40, 127], [0, 40, 60]], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("levels", "photons"), [(1, 1), (2, 2), (32, 32), (33, 64), (256, 256)])
def test_shot_noise_has_the_quantiles_of_a_poisson_variable(levels, photons, device):
    values = torch.arange(256 - levels, 256).double()[:, None].expand(-1, QUANTILES) / 255
    quantiles = torch.arange(QUANTILES).expand(levels, -1)
    noise = shot_noise(values[None, None].to(device), quantiles[None, None].to(device))[0, 0].cpu()
    counts = stats.poisson.ppf((quantiles[::9] + 0.5) / QUANTILES, values[::9] * photons)
    assert_close(noise[::9], (torch.from_numpy(counts) / photons - values[::9]).float())


@pytest.mark.parametrize(("grey", "basicsr"), [(False, 0.0912), (True, 0.0924)])
def test_poisson_noise_is_as_strong_as_basicsrs(grey, basicsr, device):
    faces = FACE.expand(8, -1, -1, -1).to(device)
    noise = t.PoissonNoise(2, grey=grey).drawing_from(torch.default_generator)(faces) - faces
    assert noise.std().item() == pytest.approx(basicsr, rel=0.01) and noise.mean().abs() < 2e-3
    assert torch.allclose(noise[:, 0], noise[:, 2], atol=1e-6) == grey


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(32, 32), (19, 21), (8, 40), (33, 6), (3, 4), (1, 1)])
def test_the_jpeg_of_a_gpu_equals_pillows_to_the_bit(channels, size, device):
    qualities = [1, 30, 49, 50, 75, 95, 100]
    pixels = torch.randint(256, (len(qualities), channels, *size), dtype=torch.uint8)
    found = like_libjpeg(pixels.to(device), torch.tensor(qualities, device=device))
    for image, quality, result in zip(pixels, qualities, found.cpu(), strict=True):
        file = io.BytesIO()
        picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
        picture.save(file, "jpeg", quality=quality)
        assert np.array_equal(np.atleast_3d(Image.open(file)), result.permute(1, 2, 0))


@pytest.mark.parametrize("scale", [1, 3, 4])
def test_lr_stays_in_line_with_hr(scale):
    ramp = torch.arange(182.0).expand(60, 1, 90, -1) / 255
    lr = t.RealWorldDegradation(scale, resize=(0.15, 0.3), **ONLY_RESIZING)(ramp)
    assert lr.shape == (60, 1, 90 // scale, 182 // scale)
    error = lr * 255 - ((torch.arange(182 // scale) + 0.5) * scale - 0.5)
    assert error[..., -20:-5].mean().abs() < 0.2


@pytest.mark.parametrize("shape", [(3, 4, 4), (1, 9, 70), (3, 2, 17, 16)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_any_photograph_gets_an_8_bit_lr_of_its_own(shape, dtype, device):
    hr = torch.rand(shape).to(device, dtype).expand(12, *shape)
    entry = t.RealWorldDegradation(4)(Entry(["a"] * 12, hr=hr))
    assert entry.hr is hr and (entry.lr.dtype, entry.lr.device) == (dtype, hr.device)
    assert entry.lr.shape == (12, *shape[:-2], shape[-2] // 4, shape[-1] // 4)
    levels = entry.lr.double() * 255
    assert (levels - levels.round()).abs().max() < 0.1 and 0 <= levels.min() <= levels.max() <= 255
    assert len(entry.lr.flatten(1).unique(dim=0)) > 8


def test_the_sharpened_image_is_degraded_and_becomes_the_target():
    plain = {"resize": 1, "second_resize": 1, **ONLY_RESIZING}
    step, sharp = t.RealWorldDegradation(1, sharpen=True, **plain), t.Sharpen()(FACE)
    entry = step(Entry("a", hr=FACE))
    assert torch.equal(entry.hr, sharp) and torch.equal(entry.lr, t.Quantize()(sharp))
    entry = step.set_io({"outputs": ["lr", "sharp"]})(Entry("a", hr=FACE))
    assert entry.hr is FACE and torch.equal(entry.sharp, sharp)


def test_resizing_draws_factors_and_methods_by_their_weights():
    step = t.RandomResize([0.25, 2], weights=[1, 2, 1])
    sides = torch.tensor([e.shape[1] for e in step.near([torch.ones(1, 2, 2)] * 800, (100, 1))])
    shares = [each.float().mean() for each in (sides > 100, sides < 100, sides == 100)]
    assert shares == pytest.approx([0.25, 0.5, 0.25], abs=0.06)
    assert 25 <= sides.min() < 30 and 190 < sides.max() <= 200
    results = t.RandomResize(1, reduce_by=4)(FACE.expand(30, -1, -1, -1))
    assert len(results.flatten(1).unique(dim=0)) == 3


class AddRandom(t.DataTransform):
    def transform(self, image):
        assert image.ndim == 3
        return image.add_(10 + torch.rand(()))


def test_each_image_takes_one_step_of_a_choice():
    ones = torch.ones(600, 1, 2, 2)
    steps = [t.Multiply(2), [t.Multiply(3), t.Clamp(0, 2.5)], [], AddRandom(), t.Multiply(0)]
    choice = t.RandomChoice(steps, [3, 1, 1, 1, 0])
    values = choice(ones)[:, 0, 0, 0]
    shares = [e.float().mean() for e in (values == 2, values == 2.5, values == 1, values > 11)]
    assert shares == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.07) and values.all()
    assert len(values.unique()) > 50 and ones.eq(1).all()
    assert (choice.batched, choice.reach, choice.role) == (False, None, None)


def test_a_config_nests_choices_and_parts():
    jpeg = {"_target": "JpegCompression", "params": {"quality": [70, 95]}}
    options = {"scale": 2, "jpeg": [], "second_jpeg": [jpeg], "resize": [0.5, 1]}
    steps = [
        {"_target": "RealWorldDegradation", "params": options},
        [{"_target": "Resize", "params": {"scale": 0.5}}, jpeg],
    ]
    io = {"inputs": {"image": "hr"}, "outputs": "lr"}
    node = {"_target": "RandomChoice", "params": {"steps": steps}, "io": io}
    step = ConfigResolver({"step": node}).get("step")
    assert step(Entry(["a"] * 8, hr=torch.rand(8, 3, 16, 16))).lr.shape == (8, 3, 8, 8)
    assert step.batched and step.role == "degrade"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: t.RealWorldDegradation(2.5), "scale of RealWorldDegradation.*whole"),
        (lambda: t.RealWorldDegradation(4, second_resize=[2, 1]), "second_resize of RealWorld"),
        (lambda: t.RealWorldDegradation(4)(FACE * 255), r"RealWorldDegradation.*\[0, 1\]"),
        (lambda: t.RealWorldDegradation(4)(FACE * torch.nan), "RealWorldDegradation.*nan"),
        (lambda: t.RealWorldDegradation(4)(FACE.byte()), "ToFloat"),
        (lambda: t.RealWorldDegradation(4)(FACE[:2]), "1 or 3 channels"),
        (lambda: t.RealWorldDegradation(4)(FACE[:, :3]), "128×3 image"),
        (lambda: t.RealWorldDegradation(4, blur=t.Resize(2))(FACE), "blur .* keep the shape"),
        (lambda: t.RandomBlur(size=8), "odd"),
        (lambda: t.RandomBlur(kinds={"iso": 1}), "some of isotropic"),
        (lambda: t.RandomResize(methods=["nearest"]), "some of area"),
        (lambda: t.RandomResize([2, 3], weights=[0, 1, 1]), "weights"),
        (lambda: t.RandomChoice([]), "list of transforms"),
        (lambda: t.RandomChoice([t.RandomCrop(4)]), "of one field"),
        (lambda: t.RandomChoice([[], []], [1]), "2 weights"),
        (lambda: t.RandomChoice([t.Clamp().set_io({"outputs": "lr"})]), "takes no io"),
        (lambda: t.RandomChoice([t.Resize(2), []])(torch.ones(40, 1, 2, 2)), "one shape"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(UserError, match=cause):
        make()
