"""The losses of perceptual training, and plain loss modules, against their definitions."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.testing import assert_close

from srforge import experiment
from srforge import metrics as m
from srforge.config import ConfigResolver
from srforge.data import Entry
from srforge.errors import MissingFieldError, UserError
from srforge.models import Model, as_model
from srforge.tracking import read_history
from srforge.training import Hook, PyTorchTrainer, TrainingEpochRunner, ValidationEpochRunner
from tests.experiment.conftest import project  # noqa: F401
from tests.metrics.examples import gradient, value


@pytest.fixture
def pair():
    return torch.rand(2, 2, 3, 12, 15, dtype=torch.float64).unbind()


def test_the_frequency_losses_follow_their_formulas(pair):
    x, y = (image.numpy() for image in pair)
    half = np.fft.rfft2(x) - np.fft.rfft2(y)
    assert value(m.FFTLoss(), *pair) == approx((abs(half.real) + abs(half.imag)).mean() / 2)

    error = np.fft.fft2(x - y) / np.sqrt(12 * 15)
    weight = abs(error) ** 1.5 / (abs(error) ** 1.5).max((2, 3), keepdims=True)
    focal = m.FocalFrequencyLoss(alpha=1.5)
    assert value(focal, *pair) == approx((weight * abs(error) ** 2).mean())
    expected = 2 * np.fft.ifft2(weight * error, norm="ortho").real / x.size  # The weight is fixed.
    assert_close(gradient(focal, *pair), torch.from_numpy(expected))


def test_a_mask_keeps_the_level_of_a_frequency_loss():
    x, y = torch.rand(2, 1, 1, 96, 96)
    mask = torch.rand_like(x) < 0.4
    assert value(m.FFTLoss(), x, y, mask) == approx(value(m.FFTLoss(), x, y), rel=0.05)
    assert value(m.FocalFrequencyLoss(0), x, y, mask) == approx(value(m.MSE(), x, y, mask), 1e-5)


def ldl_by_windows(x, y, averaged=None):
    residual = (y - x).abs().sum(1, keepdim=True)
    windows = F.unfold(F.pad(residual, [3] * 4, mode="reflect"), 7)
    weight = windows.var(1).view_as(residual) * residual.var((1, 2, 3), keepdim=True) ** 0.2
    if averaged is not None:
        weight = weight * (residual >= (y - averaged).abs().sum(1, keepdim=True))
    return F.l1_loss(weight * x, weight * y)


@pytest.mark.parametrize("refined", [False, True])
def test_ldl_follows_its_formula_in_value_and_gradient(pair, refined):
    x, y = pair
    averaged = torch.rand_like(x) if refined else None
    expected = ldl_by_windows(x.requires_grad_(), y, averaged)
    found = m.LDL()(x=x, y=y, x_ema=averaged).total_weighted().mean()
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


class Recorder(Hook):
    def __init__(self):
        self.weights, self.entries, self.losses = [], [], []

    def on_post_forward(self, ctx):
        assert all(module.training for module in ctx.model.modules())
        self.weights.append(copy.deepcopy(ctx.model.state_dict()))
        self.entries.append(ctx.entry)
        self.losses.append(ctx.scores["LDL"].final_value().item())


def ldl_trainer(ema, loss):
    network = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1))
    model = as_model(network).set_io({"outputs": "x"})
    runner = TrainingEpochRunner(torch.optim.SGD(model.parameters(), 0.05), "cpu")
    parts = model, runner, ValidationEpochRunner("cpu"), loss, loss
    return PyTorchTrainer(*parts, hooks=Recorder(), ema=ema), copy.deepcopy(network).eval()


@pytest.mark.parametrize("ema", [None, 0.1])
def test_ldl_is_given_the_result_of_the_averaged_weights(ema):
    trainer, twin = ldl_trainer(ema, m.LDL())
    batches = [Entry(input=torch.rand(2, 1, 9, 9), y=torch.rand(2, 1, 9, 9)) for _ in range(3)]
    trainer.train(1, batches, batches[:1])
    (seen,) = trainer.hooks
    live, averages = copy.deepcopy(twin).train(), copy.deepcopy(twin.state_dict())
    for step, (weights, entry) in enumerate(zip(seen.weights, seen.entries, strict=True)):
        if step:  # The weights that the step before left, with the statistics that it left.
            now = weights | {k: v for k, v in seen.weights[step - 1].items() if "running" in k}
            averages = {k: 0.1 * averages[k] + 0.9 * now[k] for k in now}
        twin.load_state_dict(averages)
        live.load_state_dict(weights)
        averaged = twin(entry.input) if ema else None
        assert ("x_ema" in entry) == bool(ema)
        assert_close(entry.get("x_ema"), averaged)
        assert_close(entry.x, live(entry.input))
        assert seen.losses[step] == approx(ldl_by_windows(entry.x, entry.y, averaged).item(), 1e-4)


def test_an_average_does_not_hide_a_wrong_field_from_the_trial():
    trainer, _ = ldl_trainer(0.9, m.LDL())
    images = torch.rand(1, 1, 9, 9)
    with pytest.raises(MissingFieldError):
        trainer.check([Entry(input=images)], [Entry(input=images, y=images)])


def test_dists_matches_its_package_in_value_and_gradient(backbones, monkeypatch):
    package = pytest.importorskip("DISTS_pytorch")
    from tests.metrics.test_perceptual import features_of, models

    seeded = features_of("vgg16", backbones["vgg16"])
    monkeypatch.setattr(models, "vgg16", lambda **_: seeded)
    monkeypatch.setattr(sys, "prefix", package.__path__[0])  # Where it looks for its factors.
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))
    theirs = package.DISTS()
    monkeypatch.undo()
    ours = m.DISTS(backbones["vgg16"])
    x, y = torch.rand(2, 2, 3, 21, 26)
    expected = theirs(x.requires_grad_(), y, require_grad=True)
    assert_close(ours(x, y, None)["DISTS"].raw, expected)
    wanted = torch.autograd.grad(expected.mean(), x)[0]
    assert (gradient(ours, x, y) - wanted).norm() < 1e-3 * wanted.norm()
    assert value(ours, y, y) == 0


@pytest.mark.parametrize(
    "loss", [nn.SmoothL1Loss(beta=0.2), nn.BCELoss(), nn.BCEWithLogitsLoss(), nn.HuberLoss("sum")]
)
def test_a_loss_of_pytorch_keeps_its_value_and_honours_a_mask(pair, loss):
    x, y = pair
    per_image = 2 if loss.reduction == "sum" else 1
    metric, mask = m.LossAdapter(loss), torch.rand(1, 1, 12, 15).expand(2, 3, -1, -1) < 0.5
    assert value(metric, x, y) == approx(loss(x, y).item() / per_image)
    spoilt = y.masked_fill(~mask, torch.nan)
    assert value(metric, x, spoilt, mask) == approx(loss(x[mask], y[mask]).item() / per_image)


def test_a_loss_of_one_number_is_scored_by_image_and_refuses_a_mask(pair):
    class Peak(nn.Module):
        def forward(self, prediction, truth, scale=2):
            return (prediction - truth).abs().max() * scale

    x, y = pair
    combined = m.LossCombiner([Peak(), m.CorrectedLoss(nn.L1Loss(), 0, do_correction=False)])
    scores = combined(x=x, y=y)
    assert_close(scores["Peak"].raw, 2 * (x - y).abs().amax((1, 2, 3)))
    assert_close(scores["CorrectedLoss"].final_value(), F.l1_loss(x, y))
    with pytest.raises(ValueError, match="Peak gives no value for each pixel"):
        combined(x=x, y=y, y_mask=y > 0.5)

    class Optional(nn.Module):
        def forward(self, prediction, target=None):
            return prediction.mean() if target is None else F.l1_loss(prediction, target)

    assert value(m.LossAdapter(Optional()), x, y) == approx(F.l1_loss(x, y))
    with pytest.raises(TypeError, match="at most a target"):
        m.LossAdapter(nn.TripletMarginLoss())


def test_a_loss_of_classes_has_pytorchs_value_with_an_unlabelled_image_and_a_mask(pair):
    x, classes = pair[0].clone().requires_grad_(), torch.randint(3, (2, 1, 12, 15)).byte()
    classes[0, :, :5] = 255
    loss = nn.CrossEntropyLoss(x.new_tensor([1, 2, 5]), ignore_index=255, label_smoothing=0.1)
    mask, metric = torch.rand(2, 1, 12, 15) < 0.5, m.LossAdapter(loss)
    expected = loss(x, classes.masked_fill(~mask, 255)[:, 0].long())
    assert value(metric, x, classes.masked_fill(~mask, 9), mask) == approx(expected.item())
    classes[0] = 255
    both = metric(x=x, y=classes)["CrossEntropyLoss"].final_value(), loss(x, classes[:, 0].long())
    assert_close(*both)
    assert_close(*(torch.autograd.grad(each, x) for each in both))


OWN = """\
import torch
from srforge.metrics import Metric

class Named(torch.nn.Module):
    def forward(self, prediction, truth):
        return torch.nn.functional.smooth_l1_loss(prediction, truth, beta=0.01)

class Short(Named):
    def forward(self, x, y):
        return super().forward(x, y)

class Holder(Metric):
    best_min = True

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def pointwise(self, x, y):
        return self.loss(x, y)
"""
BOUND = "io: {inputs: {x: sr, y: hr}}"


def test_a_plain_module_is_a_loss_wherever_a_config_wants_a_metric(project, tmp_path):  # noqa: F811
    (tmp_path / "own_losses.py").write_text(OWN)
    smooth = "_target: torch.nn.SmoothL1Loss, params: {beta: 0.01"
    unreduced = f"{{{smooth}, reduction: none}}}}"
    nodes = [
        f"{{{smooth}}}, {BOUND}}}",
        f"{{{smooth}, weight: 0, name: watched}}, {BOUND}}}",
        f"{{_target: own_losses.Named, {BOUND}}}",
        f"{{_target: own_losses.Short, adapt: {{weight: 0.5, name: half}}, {BOUND}}}",
        f"{{_target: own_losses.Holder, params: {{loss: {unreduced}}}, {BOUND}}}",
    ]
    more = (
        f"validation_metrics: {{_target: LossCombiner, params: {{losses: [{', '.join(nodes)}]}}}}"
    )
    run = experiment.train(project(more, {"L1": "own_losses.Short", "epochs: 2": "epochs: 1"}))
    (record,) = read_history(run.folder)
    assert list(record["training"]) == ["Short"]
    found = record["validation"]
    same = dict.fromkeys(["SmoothL1Loss", "watched", "Named", "half", "Holder"], found["Named"])
    assert found == approx(same, rel=1e-5)

    network = {"_target": "own_losses.Short", "io": {"inputs": {"x": "a", "y": "b"}}}
    assert isinstance(ConfigResolver({"it": network}).get("it"), Model)

    masked = {"L1": "own_losses.Named", "y: hr": "y: hr, y_mask: hr"}
    with pytest.raises(UserError, match=r"(?s)train.yaml:\d+.*no value for each pixel"):
        experiment.train(project(replace=masked), out="other")
