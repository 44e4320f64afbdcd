"""The networks that fuse frames."""

import csv

import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from srforge import models, transform
from srforge.data import Entry
from srforge.dataset import LazyDataset
from srforge.errors import UserError
from srforge.metrics import PSNR, CorrectedLoss
from srforge.models.networks.frame_fusion import _blur, _onto_grid, _regression
from srforge.models.warm_start import start_from
from srforge.ops.resize import resize
from tests.models.networks import stirred


def fusion(scale=2, channels=2, **options):
    return models.FrameFusion(scale, channels, features=4, blocks=1, frame_features=4, **options)


def stack(count, channels=2, size=(9, 14)):
    """Frames, their masks and their shifts."""
    kernels = torch.rand(2, 1, count, 3, 3) / 3
    return torch.rand(2, channels, count, *size), torch.rand(2, 1, count, *size) > 0.3, kernels


@pytest.mark.parametrize(("scale", "channels", "count"), [(1, 1, 1), (3, 1, 2), (4, 5, 13)])
@torch.no_grad()
def test_any_frames_in_any_order_with_any_padding(scale, channels, count, device):
    model = stirred(fusion(scale, channels), 0.1).to(device).eval()
    inputs = [each.to(device) for each in stack(count, channels)]
    expected = model(*inputs)
    assert expected.shape == (2, channels, 9 * scale, 14 * scale)

    order = torch.randperm(count + 2, device=device)
    padding = [each.to(device) for each in stack(2, channels)]
    padding[0][:, :, 0] = torch.nan
    mixed = [torch.cat(pair, 2)[:, :, order] for pair in zip(inputs, padding, strict=True)]
    assert_close(model(*mixed, (order < count).expand(2, -1)), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_masked_value_counts_only_where_no_frame_is_clear():
    model, (frames, clear, kernels) = stirred(fusion(), 0.1).eval(), stack(4)
    clear[:, :, 0] |= ~clear.any(2)
    expected = model(frames, clear, kernels)
    assert_close(model(frames.masked_fill(~clear, 1e6), clear, kernels), expected)
    assert_close(model(frames, clear & False, kernels), model(frames, None, kernels))
    assert not torch.allclose(model(frames, clear, kernels.mT), expected, atol=1e-3)


@torch.no_grad()
def test_wholly_clouded_frames_change_nothing_even_beside_a_gap():
    model, inputs = stirred(fusion(), 0.1).eval(), stack(3)
    inputs[1][..., 4, 4] = False
    frames, clear, kernels = stack(5)
    clouds = frames + 2, clear & False, kernels
    more = [torch.cat(pair, 2) for pair in zip(inputs, clouds, strict=True)]
    assert_close(model(*more), model(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(5, 192), (193, 290), (288, 3)])
def test_the_blur_is_a_triangle_at_any_size(size):
    picture = torch.rand(size, dtype=torch.float64)
    taps = 9.0 - torch.arange(-8, 9).abs()
    total, weight = (
        torch.from_numpy(ndimage.convolve(each, taps[:, None] * taps, mode="constant"))
        for each in (picture, torch.ones_like(picture))
    )
    assert_close(_blur(picture, 8), total / weight)


@torch.no_grad()
def test_it_starts_as_the_enlarged_mean():
    frames = stack(5)[0]
    assert_close(fusion(3).eval()(frames), resize(frames.mean(2), 3), atol=5e-3, rtol=0)


def test_the_regression_is_that_of_a_solver():
    values, weights = torch.randn(1, 7, 2, 1, 1).double(), torch.rand(1, 7, 1, 1, 1).double()
    terms, ridge = torch.randn(1, 7, 9).double(), torch.rand(9).double()
    weighted = terms[0].T * weights.flatten()
    expected = torch.linalg.solve(weighted @ terms[0] + ridge.diag(), weighted @ values.view(7, 2))
    assert_close(_regression(values, weights, terms, ridge)[0].view(9, 2), expected)


def test_the_result_moves_onto_the_grid_of_the_likely_frame():
    def wave(down, across):
        places = torch.arange(24.0)
        return (0.4 * (places[:, None] - down) + 0.3 * (places - across)).sin()[None, None]

    shifts, chances = torch.tensor([[[1.25, -0.4], [0.4, 0.2]]]), torch.tensor([[[1.0], [0]]])
    moved = _onto_grid(wave(0, 0), shifts, chances)
    assert_close(moved[..., 3:-3, 3:-3], wave(0.25, -0.4)[..., 3:-3, 3:-3], atol=0.02, rtol=0)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_training_on_some_frames_has_finite_gradients_among_clouds_and_padding(half, flat, device):
    model = stirred(fusion(training_frames=3)).to(device)
    frames, clear, kernels = (each.to(device) for each in stack(6))
    clear[0, :, 1:] = False
    alphas = torch.tensor([[1.0] * 6, [1, 0, 0, 0, 0, 0]], device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=half):
        result = model(frames * (not flat), clear, kernels, alphas)
    assert result.dtype == torch.float32
    result.square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_masks_and_shifts_must_fit_the_frames():
    frames, clear, kernels = stack(3)
    with pytest.raises(UserError, match="masks of FrameFusion must be a stack of 3"):
        fusion()(frames, clear[:, :, :2])
    with pytest.raises(UserError, match="shift_kernels of FrameFusion must be"):
        fusion()(frames, clear, kernels[..., 0])


@torch.no_grad()
def test_trmisr_ignores_padding(device):
    model = models.TRMISR(2, 2, features=8, blocks=1, depth=2, heads=2).to(device)
    frames = stack(3)[0].to(device)
    padded = torch.cat([frames[:, :, :1] * torch.nan, frames.flip(2)], 2)
    alphas = torch.tensor([[0.0, 1, 1, 1]] * 2, device=device)
    assert_close(model(padded, alphas), model(frames))


@torch.no_grad()
def test_trmisr_gives_its_published_score_with_its_authors_weights(sample_data):
    with (sample_data / "probav_scenes/val_reference.csv").open() as file:
        reference = {row["scene"]: float(row["tr_misr_cpsnr"]) for row in csv.DictReader(file)}
    model = models.TRMISR(3).eval()
    assert start_from(model, sample_data / "trained/tr_misr_nir.pth") == []
    scene = LazyDataset(
        sample_data / "probav_scenes/val/NIR",
        {"lrs": "LR*.png", "qms": "QM*.png", "hr": "HR.png", "hr_mask": "SM.png"},
        masks=["qms", "hr_mask"],
        include="imgset0654",  # Few frames, but more than the nine of the reference.
        transforms=[
            transform.ChooseClearestImages(24),
            transform.RegisterFrames(reference=0, subpixel=False),
        ],
    )[0]
    batch = Entry.collate([scene])
    scores = CorrectedLoss(PSNR(data_range=1))(x=model(batch.lrs), y=batch.hr, y_mask=batch.hr_mask)
    assert scores["CorrectedLoss"].raw.item() == pytest.approx(reference["imgset0654"], abs=0.01)
