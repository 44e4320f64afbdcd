import math

import pytest
import torch
from pytest import approx

from srforge import metrics as m
from tests.metrics.examples import row, value


def with_regulariser(*terms, weight=1.0):
    regulariser = m.Regularizer(weight=weight).set_io({"inputs": {"x": "log_var"}})
    return m.LossCombiner([*terms, regulariser])


@pytest.mark.parametrize(
    ("family", "weight", "share"), [("laplace", 1, 1), ("gauss", 0.5, 1), ("gauss", 1, 0.5)]
)
def test_a_model_learns_the_variance_of_the_noise(family, weight, share):
    """The input says which of two kinds of noise lies on a pixel."""
    kinds = torch.eye(2).view(2, 2, 1, 1).expand(2, 2, 64, 64)
    variances = torch.tensor([0.01, 0.25])
    y = 0.5 + torch.randn(2, 1, 64, 64) * variances.sqrt().view(2, 1, 1, 1)
    model = torch.nn.Conv2d(2, 2, 1, bias=False)
    criterion = with_regulariser(m.UncertaintyLoss(m.MSE(), family), weight=weight)
    optimizer = torch.optim.Adam(model.parameters(), 0.1, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        x, log_var = model(kinds).split(1, 1)
        criterion(x=x, y=y, log_var=log_var).total_weighted().mean().backward()
        optimizer.step()
        schedule.step()
    assert log_var[:, 0, 0, 0].exp().tolist() == approx((share * variances).tolist(), rel=0.07)


def test_several_data_terms_share_one_regulariser():
    criterion = with_regulariser(m.UncertaintyLoss(m.MSE()), m.UncertaintyLoss(m.L1(), name="b"))
    total = criterion(x=row(3), y=row(0), log_var=row(2)).total_weighted()
    assert total.item() == approx((9 + 3) * math.exp(-2) + 2)


def test_log_var_is_clipped_but_keeps_a_gradient_below_the_bound():
    log_var = row(-30, 30).requires_grad_()
    fields = {"x": row(1, 1), "y": row(0, 0), "log_var": log_var}
    scores = m.UncertaintyLoss(m.L1(), logvar_clamp=[-2, 1], reduction="none")(**fields)
    assert scores["UncertaintyLoss"].raw.flatten().tolist() == approx([math.exp(2), math.exp(-1)])
    scores.total_weighted().sum().backward()
    assert log_var.grad.flatten().tolist() == approx([-math.exp(2) / 2, 0])
    unclipped = m.UncertaintyLoss(m.L1(), logvar_clamp=None)
    assert value(unclipped, **fields) == approx(math.exp(30) / 2)


def test_the_inputs_are_the_base_s_own_and_its_io_is_ignored():
    class Mine(m.Metric):
        best_min = True

        def pointwise(self, depth, gain=2.0):
            return depth * gain

    metric = m.UncertaintyLoss(Mine().set_io({"inputs": {"depth": "elsewhere"}}))
    assert metric.binding.parameters.names == ("depth", "log_var", "gain", "y_mask")
    assert value(metric, depth=row(3), log_var=row(0)) == 6
    assert m.UncertaintyLoss(m.Regularizer()).binding.parameters.names == ("x", "log_var", "y_mask")


def test_log_var_may_lack_channels_but_never_mixes_samples():
    x, log_var = torch.ones(3, 3, 1, 1), torch.tensor([0.0, 1, 2])
    for shape in (3,), (3, 1, 1), (3, 1, 1, 1):
        raw = m.UncertaintyLoss(m.L1())(x, x * 0, log_var.view(shape), None)["UncertaintyLoss"].raw
        assert raw.tolist() == approx((-log_var).exp().tolist())


def test_lpips_can_be_the_base(backbones):
    base = m.LPIPS(weights=backbones["alexnet"])
    x, y = torch.rand(2, 1, 3, 32, 32)
    found = value(m.UncertaintyLoss(base), x, y, log_var=torch.ones_like(x))
    assert found == approx(value(base, x, y) / math.e, rel=1e-5)


@pytest.mark.parametrize(
    ("error", "base", "options"),
    [
        (TypeError, m.SSIM(), {}),
        (TypeError, m.PSNR(), {}),
        (TypeError, m.UncertaintyLoss(m.L1()), {}),
        (ValueError, m.L1(aggregate="micro"), {}),
        (ValueError, m.L1(), {"family": "cauchy"}),
        (ValueError, m.L1(), {"logvar_clamp": (1, -1)}),
    ],
)
def test_refusals(error, base, options):
    with pytest.raises(error, match="UncertaintyLoss"):
        m.UncertaintyLoss(base, **options)
