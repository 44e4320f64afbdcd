"""Uses of metrics that are easy to get silently wrong."""

import threading

import pytest
import torch

from srforge.dataset.stats import class_counts, value_range
from srforge.errors import UserError
from srforge.metrics import (
    L1,
    LPIPS,
    MSE,
    PSNR,
    SSIM,
    CorrectedLoss,
    F1Score,
    LossCombiner,
    Metric,
    MetricEntry,
    MetricScores,
    Regularizer,
    UncertaintyLoss,
    adapt,
    erode_mask,
)

torch.manual_seed(0)
X = torch.rand(2, 3, 32, 32)
Y = (X + 0.1 * torch.randn_like(X)).clamp(0, 1)
THIN = torch.ones(2, 1, 32, 32)
THIN[1, :, 5:] = 0  # The second sample keeps five rows: no window fits.


def value(metric, **fields):
    return metric(**fields)[metric.name].final_value().item()


def refused(message, compute):
    with pytest.raises(UserError, match=message):
        compute()


def test_ssim_subclass_leaves_out_a_sample_without_windows():
    class Same(SSIM):
        def calculate_score(self, x, y, y_mask=None):
            return super().calculate_score(x, y, y_mask)

    assert value(Same(), x=X, y=Y, y_mask=THIN) == pytest.approx(value(SSIM(), x=X[:1], y=Y[:1]))


def test_eroded_user_metric_leaves_out_a_sample_without_windows():
    class Windowed(Metric):
        best_min = True

        def calculate_score(self, x, y, y_mask=None):
            return self.reduce((x - y).abs(), erode_mask(y_mask, 11))

    expected = (X - Y)[0].abs().mean().item()
    assert value(Windowed(), x=X, y=Y, y_mask=THIN) == pytest.approx(expected)


def test_threads_that_share_a_metric_each_leave_out_their_own_samples():
    both_inside, found = threading.Barrier(2, timeout=5), {}

    class Windowed(Metric):
        best_min = True

        def calculate_score(self, x, y, y_mask=None):
            both_inside.wait()
            scores = self.reduce((x - y).abs(), erode_mask(y_mask, 11))
            both_inside.wait()
            return scores

    def run(key, mask):
        found[key] = metric(x=X, y=Y, y_mask=mask)["Windowed"].scored_samples().tolist()

    metric = Windowed()
    other = threading.Thread(target=run, args=("other", THIN.flip(0)))
    other.start()
    run("this", THIN)
    other.join()
    assert found == {"this": [True, False], "other": [False, True]}


@pytest.mark.parametrize("frames", [1, 3])
def test_luma_of_clips(frames):
    x, y = (t[:, None].expand(-1, frames, -1, -1, -1) for t in (X, Y))
    metric = PSNR(luma="bt601")
    refused("colours from frames", lambda: value(metric, x=x, y=y))


def test_empty_sample_does_not_poison_a_user_gradient():
    class Mean(Metric):
        best_min = True

        def calculate_score(self, x, y, y_mask=None):
            return ((x - y).abs() * y_mask).sum((1, 2, 3)) / y_mask.sum((1, 2, 3))

    mask, x = THIN.clone(), X.clone().requires_grad_()
    mask[1] = 0
    Mean()(x=x, y=Y, y_mask=mask).total_weighted().mean().backward()
    assert x.grad.isfinite().all()


def test_zero_fill_does_not_poison_a_shared_log_var():
    class Relative(Metric):
        best_min = True

        def pointwise(self, x, y):
            return (x - y).abs() / y

    log_var = torch.zeros(2, 1, 1, 1, requires_grad=True)
    scores = UncertaintyLoss(Relative())(x=X, y=Y + 1, log_var=log_var, y_mask=THIN)
    scores.total_weighted().mean().backward()
    assert log_var.grad.isfinite().all()


def test_zero_fill_does_not_poison_a_learnt_parameter():
    class Scaled(Metric):
        best_min = True

        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def pointwise(self, x, y):
            return self.scale * (x.log() - y.log()).abs()

    metric = Scaled()
    metric(x=X + 1, y=Y + 1, y_mask=THIN).total_weighted().mean().backward()
    assert metric.scale.grad.isfinite()


def test_complex_inputs():
    x, y = torch.fft.fft2(X), torch.fft.fft2(Y)
    refused("view_as_real", lambda: value(L1(), x=x, y=y))


def test_negated_view():
    x = torch.fft.fft2(X).conj().imag
    assert value(L1(), x=x, y=x.clone()) == 0


def test_psnr_subclass_overrides_reduce():
    class WorstPixel(PSNR):
        def reduce(self, score_map, mask=None):
            return score_map.flatten(1).amax(1)

    expected = (-10 * (X - Y).square().flatten(1).amax(1).log10()).mean().item()
    assert value(WorstPixel(), x=X, y=Y) == pytest.approx(expected)


def test_corrected_lpips_of_equal_uint8_images(tmp_path):
    import torchvision

    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "w.pth")
    image = (X * 255).byte()
    metric = CorrectedLoss(LPIPS("squeeze", tmp_path / "w.pth"), border=1)
    assert value(metric, x=image, y=image) == pytest.approx(0, abs=1e-6)


def test_accumulated_values_are_not_views():
    alpha, epoch = torch.nn.Parameter(torch.tensor(1.0)), MetricScores.empty()
    for _ in range(3):
        scores = L1()(x=X, y=Y)
        scores["alpha"] = MetricEntry(alpha, True, 0.0)
        epoch.add_scores(scores)
        with torch.no_grad():
            alpha += 1
    assert epoch["alpha"].final_value() == 2


def test_ssim_on_an_offset_below_a_black_row():
    y = 8000 + Y
    x = 8000 + X
    x[..., 0, :] = y[..., 0, :] = 0
    metric = SSIM(data_range=1)
    assert value(metric, x=x, y=y) == pytest.approx(
        value(metric, x=x.double(), y=y.double()), abs=1e-5
    )


def test_regularizer_with_a_per_channel_mask():
    loss = LossCombiner(
        [UncertaintyLoss(MSE()), Regularizer().set_io({"inputs": {"x": "log_var"}})]
    )
    mask = THIN.repeat(1, 3, 1, 1)
    mask[:, 1, 0] = 0
    log_var = torch.ones(2, 1, 32, 32)
    log_var[:, :, 0] = 5  # The row that one channel lacks.
    assert loss(x=X, y=Y, log_var=log_var, y_mask=mask)["Regularizer"].raw.tolist() == [1, 1]


def test_target_made_under_inference_mode():
    with torch.inference_mode():
        teacher = Y * 1
    x = X.clone().requires_grad_()
    L1()(x=x, y=teacher).total_weighted().mean().backward()
    torch.testing.assert_close(x.grad, (X - Y).sign() / X.numel())


def test_user_inputs_under_other_names_do_not_mix_samples():
    class Error(Metric):
        best_min = True

        def pointwise(self, pred, target):
            return (pred - target).abs()

    pred = torch.stack([torch.zeros(1, 2, 2), torch.ones(1, 2, 2)])
    refused("mixes the samples", lambda: value(Error(), pred=pred, target=pred[:, 0]))


def test_adapter_shared_by_threads():
    from torchmetrics import MeanAbsoluteError

    inside, go = threading.Event(), threading.Event()

    class Paused(MeanAbsoluteError):
        def update(self, preds, target):
            super().update(preds, target)
            if preds[0, 0] == 1:
                inside.set()
                go.wait(0.5)

    metric, zeros, found = adapt(Paused()), torch.zeros(1, 4), []
    thread = threading.Thread(target=lambda: found.append(value(metric, x=zeros + 1, y=zeros)))
    thread.start()
    inside.wait(5)
    second = value(metric, x=zeros + 5, y=zeros)
    go.set()
    thread.join()
    assert (found, second) == ([1], 5)


@pytest.mark.parametrize("metric", [L1(), F1Score(), CorrectedLoss(L1())], ids=lambda m: m.name)
@pytest.mark.parametrize("mask", [None, THIN[:0]], ids=["plain", "masked"])
def test_empty_batch(metric, mask):
    refused("at least one value", lambda: metric(x=X[:0], y=Y[:0], y_mask=mask))


@pytest.mark.parametrize(
    "call",
    [
        lambda: Regularizer()(x=torch.tensor(2.0)),
        lambda: value_range([{"a": X[0]}], "a", 99),
        lambda: class_counts([{"target": torch.ones(2)}], num_classes=2.5),
    ],
    ids=["scalar", "percentiles", "num_classes"],
)
def test_refusals(call):
    with pytest.raises(UserError):
        call()


def test_summary_under_another_default_device():
    with torch.device("meta"):
        assert L1()(x=X, y=Y).as_summary_dict()["total"].device == X.device


def test_a_user_metric_may_view_channels_last_inputs():
    class Flat(Metric):
        best_min = True

        def calculate_score(self, x, y):
            return (x.view(len(x), -1) - y.view(len(y), -1)).abs().mean(1)

    x, y = (image.contiguous(memory_format=torch.channels_last) for image in (X, Y))
    assert value(Flat(), x=x, y=y) == pytest.approx((X - Y).abs().mean().item())
