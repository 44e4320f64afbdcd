import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from srforge import models
from srforge.errors import UserError
from srforge.ops.resize import resize
from tests.models.networks import SMALL, bands, small_dsen2, stirred


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: models.FSRCNN(2), 24_683),
        (lambda: models.EDSR(2), 1_369_859),
        (lambda: models.EDSR(4), 1_517_571),
        (lambda: models.RRDBNet(4), 16_697_987),
        (lambda: models.HighResNet(3), 591_818),
        (lambda: models.DSen2(list("abcd"), list("efghij")), 1_789_574),
        (lambda: models.ChangeUNet(), 1_350_146),
        (lambda: models.VGGStyleDiscriminator(), 14_499_401),
        (lambda: models.UNetDiscriminatorSN(), 4_376_897),
    ],
)
def test_parameter_counts_are_those_of_the_published_networks(build, count):
    assert sum(p.numel() for p in build().parameters()) == count


def test_rrdbnet_computes_what_spandrels_esrgan_does_with_the_same_weights():
    esrgan = pytest.importorskip("spandrel.architectures.ESRGAN").ESRGAN
    with torch.device("meta"):
        shapes = [[p.shape for p in net.parameters()] for net in (models.RRDBNet(4), esrgan())]
    assert shapes[0] == shapes[1]
    ours, theirs = (
        stirred(models.RRDBNet(4, features=8, blocks=2)),
        esrgan(num_filters=8, num_blocks=2),
    )
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.parameters(), strict=True)))
    image = torch.rand(1, 3, 5, 6)
    assert_close(ours(image), theirs(image))


@pytest.mark.parametrize("depth", [4, 5])
def test_a_gated_compact_starts_as_bicubic_and_sees_as_far_as_it_says(depth):
    model = models.Compact(2, features=8, depth=depth, gated=True).double()
    image = torch.rand(1, 3, 21, 21, dtype=torch.float64, requires_grad=True)
    assert_close(model(image), resize(image, 2, edges="clamp"), atol=1e-6, rtol=0)
    stirred(model)(image)[..., 20, 20].sum().backward()
    seen = image.grad.abs().sum((0, 1, 2)).nonzero()
    assert (10 - seen.min(), seen.max() - 10) == (model.reach, model.reach)


def test_fsrcnn_has_the_weights_that_its_paper_counts():
    assert sum(p.numel() for p in models.FSRCNN(3, 1).parameters() if p.ndim == 4) == 12_464


@pytest.mark.parametrize("name", SMALL)
@given(scale=st.integers(1, 10), height=st.integers(1, 9), width=st.integers(1, 9))
def test_the_result_is_exactly_scale_times_the_input(name, scale, height, width):
    result = SMALL[name](scale)(torch.rand(2, 3, height, width))
    assert result.shape == (2, 3, scale * height, scale * width)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("scale", [1, 2, 3, 4, 5, 8])
def test_nothing_beyond_the_stated_reach_matters(name, scale):
    model = stirred(SMALL[name](scale)).double()
    centre = model.reach + 2
    image = torch.rand(1, 3, 2, 2 * centre + 1, dtype=torch.float64, requires_grad=True)
    model(image)[..., centre * scale : (centre + 1) * scale].square().sum().backward()
    seen = image.grad.abs().sum((0, 1, 2)).nonzero() - centre
    assert seen.abs().max() <= model.reach


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_untrained_networks_start_as_interpolation(scale, device):
    image = torch.rand(2, 3, 9, 11, device=device)
    inner = (..., slice(2 * scale, -2 * scale), slice(2 * scale, -2 * scale))
    compact, fsrcnn = models.Compact(scale).to(device), models.FSRCNN(scale).to(device)
    assert_close(compact(image)[inner], resize(image, scale)[inner], atol=2e-3, rtol=0)
    bilinear = functional.interpolate(image, scale_factor=scale, mode="bilinear")
    assert_close(fsrcnn(image)[inner], bilinear[inner], atol=0.03, rtol=0)


def test_compact_keeps_its_base_exact_under_autocast():
    model, image = models.Compact(2), torch.rand(1, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = model(image)
    assert_close(lowered, model(image))


def test_compact_predicts_a_log_variance():
    sharp, log_var = models.Compact(3, log_var=True)(torch.rand(1, 3, 4, 5))
    assert sharp.shape == log_var.shape == (1, 3, 12, 15)


@given(alphas=st.lists(st.booleans(), min_size=1, max_size=9).filter(any))
def test_padded_frames_never_reach_highresnet(alphas):
    model = stirred(models.HighResNet(3, features=4, blocks=1))
    real, frames = torch.tensor(alphas), torch.rand(2, 1, len(alphas), 5, 7)
    padded = frames.clone()
    padded[0, :, ~real] = torch.nan
    result = model(padded, torch.stack([real, torch.ones_like(real)]).float())
    assert result.shape == (2, 1, 15, 21)
    assert_close(result[:1], model(frames[:1, :, real]))
    assert_close(result[1:], model(frames[1:]))
    result.sum().backward()
    assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())


def test_highresnet_starts_from_the_median_and_uses_every_frame(device):
    frames = torch.rand(1, 1, 5, 6, 6, device=device, requires_grad=True)
    model = models.HighResNet(2, features=4).to(device)
    assert_close(model(frames), resize(frames.median(2).values, 2))
    assert model(frames, torch.zeros(1, 5, device=device)).isfinite().all()
    stirred(model)(frames).sum().backward()
    assert (frames.grad != 0).float().mean() > 0.9


@pytest.mark.parametrize(("scale", "size"), [(None, (18, 30)), (2, (6, 10))])
def test_dsen2_returns_the_coarse_bands(scale, size, device):
    lrs = {band: image.to(device) for band, image in bands(3, 5).items()}
    model = small_dsen2(scale).to(device)
    result = model(lrs)
    assert {band: r.shape[2:] for band, r in result.items()} == {"B05": (18, 30), "B01": size}
    assert_close(result["B01"], resize(lrs["B01"], scale or 6))
    stirred(model)
    assert not torch.equal(model(lrs)["B01"], model(lrs | {"B02": lrs["B02"] / 2})["B01"])


def test_dsen2_beats_bicubic_on_patches_that_it_did_not_see(sample_data):
    from srforge.files import read_image, to_float

    names = ["B02", "B03", "B04", "B08"], ["B05", "B06", "B07", "B8A", "B11", "B12"], ["B01", "B09"]
    folders = sorted((sample_data / "sentinel2").iterdir())
    hr = {
        band: torch.stack([to_float(read_image(f / f"{band}.tif").pixels, 10000) for f in folders])
        for group in names
        for band in group
    }
    lr = {band: resize(image, 0.5) for band, image in hr.items()}
    model = models.DSen2(*names, scale=2, features=16, blocks=1)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(60):
        sharp = model({band: image[:4] for band, image in lr.items()})
        optimizer.zero_grad()
        sum((sharp[band] - hr[band][:4]).abs().mean() for band in sharp).backward()
        optimizer.step()
    for band, sharp in model({band: image[4:] for band, image in lr.items()}).items():
        bicubic = functional.mse_loss(resize(lr[band][4:], 2), hr[band][4:])
        if band != "B01":  # Aerosols, of which the other bands say little in so few steps.
            assert functional.mse_loss(sharp, hr[band][4:]) < 0.9 * bicubic, band


@given(height=st.integers(1, 35), width=st.integers(1, 35))
def test_change_maps_have_the_size_of_the_images(height, width):
    before, after = torch.rand(2, 1, 3, height, width)
    assert models.ChangeUNet(features=2)(before, after).shape == (1, 2, height, width)


def test_change_unet_sees_no_further_than_it_states():
    model = models.ChangeUNet(features=4).eval().double()
    images = torch.rand(2, 1, 3, 16, 336, dtype=torch.float64, requires_grad=True)
    model(*images)[..., 160:176].sum().backward()
    seen = images.grad.abs().sum((0, 1, 2, 3)).nonzero()
    assert 160 - model.reach <= seen.min() < seen.max() < 176 + model.reach


def test_discriminators_take_odd_sizes(device):
    images = torch.rand(2, 3, 37, 50, device=device)
    assert models.VGGStyleDiscriminator(features=2).to(device)(images).shape == (2, 1)
    assert models.UNetDiscriminatorSN(features=2).to(device)(images).shape == (2, 1, 37, 50)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: models.Compact(0), "whole number of at least 1 for scale"),
        (lambda: models.EDSR(2.5), "whole number of at least 1 for scale"),
        (lambda: models.Compact(2)(torch.rand(1, 1, 4, 4)), "channels: 1"),
        (lambda: models.Compact(2)(torch.rand(3, 4, 4)), r"\[B, C, H, W\]"),
        (lambda: models.HighResNet(2)(torch.rand(1, 1, 3, 4, 4), torch.ones(1, 2)), "one alpha"),
        (lambda: models.DSen2("B02", ["B05"]), "list of band names"),
        (lambda: models.DSen2(["B02"], ["B02"]), "'B02' twice"),
        (lambda: models.DSen2(["B02"], ["B5"])(bands(1, 1)), "Did you mean 'B05'"),
        (lambda: models.DSen2(["B02"], ["B01"])(bands(1, 1)), "'B01' for a 20 m band"),
        (lambda: models.ChangeUNet()(torch.rand(1, 3, 4, 4), torch.rand(1, 3, 4, 5)), "one size"),
        (lambda: models.VGGStyleDiscriminator(features=1)(torch.rand(2, 3, 31, 40)), "32×32"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()
