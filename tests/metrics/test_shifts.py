"""`CorrectedLoss` against the search written out shift by shift."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from srforge import metrics as m
from tests.metrics.examples import value


def searched(base, x, y, mask, border, correct):
    x, values = x[..., border:-border, border:-border], []
    height, width = x.shape[-2:]
    for top, left in itertools.product(range(2 * border + 1), repeat=2):
        target, valid = (each[..., top : top + height, left : left + width] for each in (y, mask))
        weights = valid.expand_as(x)
        offset = ((target - x) * weights).sum((1, 2, 3)) / weights.sum((1, 2, 3)) * correct
        values.append(base(x + offset.view(-1, 1, 1, 1), target, valid)[base.name].raw)
    return torch.stack(values).amin(0) if base.best_min else torch.stack(values).amax(0)


@pytest.mark.parametrize("base", [m.L1, m.MSE, m.Charbonnier, m.PSNR, m.SSIM, m.MGE, m.SAM])
@pytest.mark.parametrize("correct", [True, False])
def test_each_image_gets_its_best_shift_under_a_soft_mask(base, correct, device):
    y, mask = torch.rand(2, 3, 17, 18) * 0.6 + 0.1, torch.rand(2, 1, 17, 18) * 0.9 + 0.1
    x = torch.stack([y[0].roll((1, -2), (1, 2)), y[1].roll(2, 1)]) + 0.2 * torch.rand_like(y)
    expected = searched(base(), x.double(), y.double(), mask.double(), 2, correct)
    metric = m.CorrectedLoss(base(weight=0, name="ignored"), 2, correct)
    found = metric(x.to(device), y.to(device), mask[:, 0].to(device))["CorrectedLoss"]
    assert_close(found.raw.cpu(), expected.float(), rtol=1e-4, atol=1e-6)
    assert found.best_min == base.best_min and found.weight == 1


def test_a_base_without_a_mask_input_serves_only_without_a_mask():
    class Unmasked(m.Metric):
        best_min = True

        def calculate_score(self, x, y):
            return (x - y).abs().mean((1, 2, 3))

    x, y = torch.rand(2, 1, 1, 8, 8)
    metric = m.CorrectedLoss(Unmasked())
    assert value(metric, x, y) == pytest.approx(value(m.CorrectedLoss(m.L1()), x, y))
    with pytest.raises(ValueError, match="takes none"):
        value(metric, x, y, torch.ones_like(x))


def test_a_pooled_base_is_refused():
    with pytest.raises(ValueError, match="Supported: 'macro'"):
        m.CorrectedLoss(m.PSNR(aggregate="micro"))


@pytest.mark.parametrize(("base", "perfect"), [(m.L1, 0), (m.MSE, 0), (m.PSNR, 120)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
def test_brightness_is_forgiven_in_any_number_format(base, perfect, dtype, device):
    y = torch.randint(200, (2, 1, 16, 50), device=device)
    metric = m.CorrectedLoss(base(data_range=255) if base is m.PSNR else base())
    assert value(metric, (y.roll(1, -1) + 20).to(dtype), y.to(dtype)) == perfect


def test_a_large_difference_in_brightness_costs_no_digits_of_the_gradient(device):
    y = torch.rand(1, 1, 64, 64, device=device)
    x = y + 1000 + 1e-3 * torch.randn_like(y)

    def gradient(x, y):
        total = m.CorrectedLoss(m.PSNR())(x=x.requires_grad_(), y=y).total_weighted()
        return torch.autograd.grad(total, x)[0]

    expected = gradient(x.double(), y.double())
    assert (gradient(x, y) - expected).norm() < 3e-3 * expected.norm()


def test_a_subclass_as_base_keeps_its_own_steps():
    class Clipped(m.L1):
        def _fit_inputs(self, inputs):
            return super()._fit_inputs(inputs | {"x": inputs["x"].clamp(0, 1)})

    ones = torch.ones(1, 1, 8, 8)
    assert value(m.CorrectedLoss(Clipped(), do_correction=False), 5 * ones, ones) == 0


def test_a_subclass_as_base_keeps_its_own_direction():
    class Furthest(m.L1):
        best_min = False

    x, y = torch.zeros(1, 1, 3, 3), torch.arange(9.0).view(1, 1, 3, 3)
    assert value(m.CorrectedLoss(Furthest(), border=1, do_correction=False), x, y) == 8


def test_a_search_without_gradients_copies_no_image():
    x, y = torch.rand(2, 2, 1, 64, 64)
    metric, mask = m.CorrectedLoss(m.PSNR()), y > 0.2
    with torch.profiler.profile(profile_memory=True) as profile:
        metric(x=x, y=y, y_mask=mask)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.numel() // 2
