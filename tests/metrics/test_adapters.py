import sys

import pytest
import torch
import torchmetrics
from pytest import approx
from torch.testing import assert_close
from torchmetrics import classification, image

from srforge import metrics as m
from tests.metrics.examples import gradient, value


@pytest.fixture
def pyiqa():
    return pytest.importorskip("pyiqa")


def pair(side=16):
    y = torch.rand(4, 3, side, side)
    return (y + torch.randn_like(y) * torch.rand(4, 1, 1, 1) / 4).clamp(0, 1), y


def test_macro_scores_each_image_alone_and_keeps_no_state():
    x, y = pair()
    metric = m.adapt(image.PeakSignalNoiseRatio(data_range=1.0))
    assert (metric.name, metric.best_min, metric.differentiable) == (
        "PeakSignalNoiseRatio",
        False,
        True,
    )
    for _ in range(2):
        assert_close(metric(x, y)[metric.name].raw, m.PSNR()(x, y, None)["PSNR"].raw)
    assert_close(gradient(metric, x, y), gradient(m.PSNR(), x, y))


def labels():
    return torch.randn(4, 3, 5, 5), torch.randint(3, (4, 5, 5))


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: image.PeakSignalNoiseRatio(data_range=1.0), pair),
        (lambda: image.StructuralSimilarityIndexMeasure(data_range=1.0), pair),
        (image.ErrorRelativeGlobalDimensionlessSynthesis, pair),
        (torchmetrics.MaxMetric, lambda: pair()[:1]),
        (torchmetrics.MinMetric, lambda: [torch.randn(4, 3)]),
        (image.TotalVariation, lambda: pair()[:1]),
        (lambda: classification.MulticlassJaccardIndex(3), labels),
        (classification.BinaryAUROC, lambda: [torch.rand(4, 9), torch.randint(2, (4, 9))]),
    ],
)
def test_micro_is_the_library_s_own_value_for_the_epoch(make, data):
    tensors, epoch = data(), m.MetricScores.empty()
    metric = m.adapt(make(), aggregate="micro", name="it")
    for part in slice(0, 1), slice(1, 4):
        epoch.add_scores(metric(*(tensor[part] for tensor in tensors)))
        epoch.as_summary_dict()
    assert epoch["it"].final_value().item() == approx(make()(*tensors).item(), rel=1e-5)
    assert not metric.differentiable


def test_traits_come_from_the_library():
    class Undeclared(torchmetrics.SumMetric):
        higher_is_better = is_differentiable = None

    assert m.adapt(Undeclared()).best_min and m.adapt(Undeclared()).differentiable
    assert not m.adapt(classification.BinaryF1Score()).differentiable
    assert m.adapt(image.TotalVariation()).binding.parameters.names == ("x",)


def test_the_better_prediction_wins_where_the_library_misstates_the_direction():
    x, y = pair()
    yes = (y > 0.5).long()
    for inner, perfect, worse in [
        (image.SpectralDistortionIndex(), (y, y), (x[:, :1] + x, y)),
        (classification.BinarySpecificity(), (y, yes), (x, yes)),
        (classification.BinaryNegativePredictiveValue(), (y, yes), (x, yes)),
    ]:
        metric = m.adapt(inner)
        assert metric(*perfect).total_weighted().sum() < metric(*worse).total_weighted().sum()


def test_the_library_never_synchronises_processes_itself():
    def refuse(*_, **__):
        raise AssertionError("gathered")

    options = {"dist_sync_fn": refuse, "distributed_available_fn": lambda: True}
    x, y = pair()
    for aggregate in "macro", "micro":
        inner = torchmetrics.MeanSquaredError(dist_sync_on_step=True, **options)
        assert value(m.adapt(inner, aggregate=aggregate), x, y) == approx(value(m.MSE(), x, y))
    nested = 2 * torchmetrics.MeanSquaredError(**options)
    assert value(m.adapt(nested), x, y) == approx(2 * value(m.MSE(), x, y))


def test_containers_and_wrappers_adapt_their_members():
    x, y = pair(8)
    mine, theirs = m.L1(), torchmetrics.MeanAbsoluteError()
    expected = value(m.CorrectedLoss(mine, 1), x, y)
    assert value(m.CorrectedLoss(theirs, 1), x, y) == approx(expected, rel=1e-5)
    for container in m.LossCombiner([theirs]), m.LossScheduler({0: theirs}):
        assert_close(container(x=x, y=y).total_weighted(), mine(x=x, y=y).total_weighted())


@pytest.mark.parametrize(
    ("make", "squash"),
    [
        (lambda: torchmetrics.F1Score("binary"), "Sigmoid"),
        (lambda: 1 - classification.BinaryJaccardIndex(), "Sigmoid"),
        (lambda: classification.MultilabelAccuracy(2), "Sigmoid"),
        (lambda: classification.MulticlassAUROC(2), "Softmax"),
        (lambda: classification.MulticlassCalibrationError(2), "Softmax"),
    ],
)
def test_the_library_is_not_left_to_guess_which_images_hold_logits(make, squash):
    logits = torch.tensor([[[0.2, 0.9], [0.7, 0.1]], [[-2.0, 3.0], [0.2, -1.0]]])
    x, y = logits.sigmoid(), (logits > 0.5).long()
    if squash == "Softmax":
        x, y = logits.softmax(1), logits.argmax(1)
    metric = m.adapt(make())
    with pytest.raises(ValueError, match=f"transform {squash}"):
        metric(logits, y)
    assert_close(metric(x, y)[metric.name].raw[1], make()(x[1:], y[1:]))


def test_refusals():
    inner = torchmetrics.MeanSquaredError()
    with pytest.raises(TypeError, match="reduction"):
        m.adapt(inner, reduction="mean")
    for other in m.L1(), "text":
        assert m.adapt(other) is other
        with pytest.raises(TypeError, match="weight"):
            m.adapt(other, weight=0)
    with pytest.raises(ValueError, match="knows no masks"):
        m.adapt(inner).set_io({"inputs": {"y_mask": "valid"}})
    with pytest.raises(ValueError, match="Supported: 'macro'"):
        m.adapt(torchmetrics.PearsonCorrCoef(), aggregate="micro")
    with pytest.raises(ValueError, match="one number"):
        m.adapt(classification.MulticlassF1Score(3, average=None))(*labels())
    with pytest.raises(RuntimeError, match=r"SpectralAngleMapper.*\[1, 1, 4, 4\]"):
        m.adapt(image.SpectralAngleMapper())(*torch.rand(2, 1, 1, 4, 4))


def test_a_missing_library_is_reported_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyiqa", None)
    with pytest.raises(ImportError, match="pip install pyiqa"):
        m.PyIQAAdapter(None)


@pytest.mark.parametrize("as_loss", [False, True])
def test_a_full_reference_pyiqa_metric(pyiqa, as_loss, device):
    x, y = (each.to(device) for each in pair())
    metric = m.adapt(pyiqa.create_metric("gmsd", as_loss=as_loss, device="cpu"), weight=2)
    assert (metric.name, metric.best_min, metric.differentiable) == ("gmsd", True, as_loss)
    expected = pyiqa.create_metric("gmsd", device=device)(x, y).flatten()
    assert_close(metric(x, y).total_weighted(), 2 * expected)
    assert metric(x.requires_grad_(), y).total_weighted().requires_grad == as_loss


def test_a_no_reference_pyiqa_metric(pyiqa):
    x, inner = pair(32)[0], pyiqa.create_metric("piqe", device="cpu")
    metric = m.adapt(inner).set_io({"inputs": {"x": "restored"}})
    assert_close(metric(restored=x)["piqe"].raw, inner(x).flatten())
    assert_close(metric(restored=x * 1.2)["piqe"].raw, inner((x * 1.2).clamp(0, 1)).flatten())
    assert not metric.train().inner.net.training
    with pytest.raises(RuntimeError, match=r"piqe.*\[4, 3, 32, 32\]"):
        metric(restored=x * 9)
    with pytest.raises(ValueError, match="Supported: 'macro'"):
        m.adapt(inner, aggregate="micro")
