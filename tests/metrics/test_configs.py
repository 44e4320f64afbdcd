"""Criteria written in YAML, each inside a whole experiment, with what its run must record."""

import json
import math

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from srforge import metrics as m
from srforge.config import ConfigResolver, load
from srforge.errors import UserError
from srforge.experiment import train
from tests.metrics.examples import value
from tests.metrics.toys import HR, SR

# The rate is too small to move the model, so every score is that of SR against HR.
EXPERIMENT = """
model:
  _target: tests.metrics.toys.Model
  io: {inputs: {image: lr}, outputs: [sr, sr_edges, log_var, attention_map, classes]}
dataset:
  training: {_target: tests.metrics.toys.Scenes}
  validation: {_target: tests.metrics.toys.Scenes}
training: {epochs: 1, batch_size: 2, lr: 1e-12, augment: false}
system: {device: cpu}
"""
L1, PSNR = 0.125, -10 * math.log10(0.75 * 0.01 + 0.25 * 0.04)


@pytest.fixture
def ssim():
    return value(m.SSIM(), SR[None], HR[None])


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "train.yaml").write_text(EXPERIMENT + text)
        return tmp_path / "train.yaml"

    return write


@pytest.fixture
def run(config, tmp_path):
    def summary(text, *overrides):
        train(config(text), overrides, tmp_path / "run")
        return json.loads((tmp_path / "run/summary.json").read_text())

    return summary


def check(summary, total, **raw):
    assert summary["best_losses"]["total"] == approx(total, rel=1e-4)
    assert {name: summary["best_losses"]["raw"][name] for name in raw} == approx(raw, rel=1e-4)


def test_one_metric(run):
    summary = run("""
loss:
  _target: srforge.metrics.regression.L1
  io:
    inputs:
      x: sr
      y: hr
""")
    check(summary, L1, L1=L1)
    assert summary["best_epoch"] == 0
    assert summary["best_per_metric"]["L1"] == {"value": approx(L1), "epoch": 0}


def test_a_library_metric_beside_built_in_ones_has_weight_one_too(run, ssim):
    summary = run("""
loss:
  _target: srforge.metrics.LossCombiner
  params:
    losses:
      - _target: srforge.metrics.regression.L1
        io: {inputs: {x: sr, y: hr}}
      - _target: srforge.metrics.image.SSIM
        params: {weight: 0.0}
        io: {inputs: {x: sr, y: hr}}
      - _target: torchmetrics.image.PeakSignalNoiseRatio
        params: {data_range: 1.0}
        io: {inputs: {x: sr, y: hr}}
""")
    check(summary, L1 - PSNR, L1=L1, SSIM=ssim, PeakSignalNoiseRatio=PSNR)


def test_weights_and_signs(run, ssim):
    summary = run("""
loss:
  _target: srforge.metrics.LossCombiner
  params:
    losses:
      - _target: srforge.metrics.regression.L1
        params: {weight: 1.0}
        io: &io {inputs: {x: sr, y: hr}}
      - {_target: srforge.metrics.image.SSIM, params: {weight: 0.01}, io: *io}
      - {_target: srforge.metrics.regression.PSNR, params: {weight: 0.0}, io: *io}
""")
    check(summary, L1 - 0.01 * ssim, PSNR=PSNR)


def combined(members):
    listed = "\n".join(f"      {line}" for line in members.splitlines())
    return f"loss:\n  _target: srforge.metrics.LossCombiner\n  params:\n    losses:{listed}\n"


def test_names(run):
    members = """
- _target: srforge.metrics.regression.L1
  params: {name: L1_image}
  io:
    inputs: {x: sr, y: hr}
- _target: srforge.metrics.regression.L1
  params: {name: L1_edges, weight: 0.1}
  io:
    inputs: {x: sr_edges, y: hr_edges}
"""
    check(run(combined(members)), 1.3 * L1, L1_image=L1, L1_edges=3 * L1)


def test_the_validation_weights_choose_the_checkpoint(run, ssim):
    summary = run("""
loss: {_target: L1, io: {inputs: {x: sr, y: hr}}}
trainer:
  _target: srforge.training.PyTorchTrainer
  params:
    training_criterion: ${ref:loss}
    validation_criterion: ${ref:validation_metrics}
validation_metrics:
  _target: srforge.metrics.LossCombiner
  params:
    losses:
      - _target: srforge.metrics.regression.PSNR
        params: {weight: 1.0}
        io:
          inputs: {x: sr, y: hr}
      - _target: srforge.metrics.image.SSIM
        params: {weight: 0.0}
        io:
          inputs: {x: sr, y: hr}
""")
    check(summary, -PSNR, PSNR=PSNR, SSIM=ssim)


def test_masks_pooling_shifts_and_penalties(run):
    members = """
- _target: srforge.metrics.regression.L1
  io:
    inputs: {x: sr, y: hr, y_mask: valid_mask}
- _target: srforge.metrics.regression.PSNR
  params:
    aggregate: micro
  io:
    inputs: {x: sr, y: hr, y_mask: valid_mask}
- _target: srforge.metrics.wrappers.CorrectedLoss
  params:
    base_metric:
      _target: srforge.metrics.regression.PSNR
    border: 3
    do_correction: true
  io:
    inputs: {x: sr, y: hr, y_mask: valid_mask}
- _target: srforge.metrics.regularization.Regularizer
  params: {penalty: abs, weight: 0.001}
  io:
    inputs: {x: attention_map}
"""
    total = 0.1 - 20 - 120 + 0.002
    check(run(combined(members)), total, L1=0.1, PSNR=20, CorrectedLoss=120, Regularizer=2)


def test_uncertainty_with_its_regulariser(run):
    members = """
- _target: srforge.metrics.wrappers.UncertaintyLoss
  params:
    base_metric:
      _target: srforge.metrics.regression.MSE
  io:
    inputs: {x: sr, y: hr, log_var: log_var, y_mask: valid_mask}
- _target: srforge.metrics.regularization.Regularizer
  params: {penalty: identity}
  io:
    inputs: {x: log_var, y_mask: valid_mask}
"""
    check(run(combined(members)), 0.01 * math.e - 1, Regularizer=-1)


def test_a_schedule_adds_lpips_at_its_epoch(run, backbones, monkeypatch, tmp_path):
    enum = pytest.importorskip("torchvision.models").WeightsEnum
    monkeypatch.setattr(enum, "get_state_dict", lambda *_, **__: load_file(backbones["alexnet"]))
    text = """
loss:
  _target: srforge.metrics.LossScheduler
  params:
    schedule:
      0:
        _target: srforge.metrics.regression.L1
        io:
          inputs: {x: sr, y: hr}
      50:
        _target: srforge.metrics.LossCombiner
        params:
          losses:
            - _target: srforge.metrics.regression.L1
              io:
                inputs: {x: sr, y: hr}
            - _target: srforge.metrics.image.LPIPS
              params: {weight: 0.1}
              io:
                inputs: {x: sr, y: hr}
"""
    summary = run(text, "training.epochs=51")
    check(summary, L1 + 0.1 * value(m.LPIPS(), SR[None], HR[None]))
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [line["epoch"] for line in lines if "LPIPS" in line["training"]] == [50]


def test_class_weights_come_from_the_training_set(run):
    summary = run("""
class_weights:
  _target: srforge.dataset.stats.get_class_weights
  params:
    dataset: ${ref:dataset.training}
    field: label
    num_classes: 2
criterion:
  _target: srforge.metrics.classification.CrossEntropy
  params:
    class_weights: ${ref:class_weights}
  io: {inputs: {x: classes, y: label}}
loss: ${ref:criterion}
""")
    check(summary, (math.log1p(math.e) + math.log1p(1 / math.e)) / 2)


def test_adapter_options_go_under_params_or_adapt(run):
    pytest.importorskip("pyiqa")
    members = """
- _target: torchmetrics.MeanAbsoluteError
  params: {weight: 2, name: mae}
  io: {inputs: {x: sr, y: hr}}
- _target: torchmetrics.image.TotalVariation
  params: {reduction: sum, weight: 0, aggregate: micro}
  io: {inputs: {x: attention_map}}
- _target: pyiqa.create_metric
  params: {metric_name: psnr, check_input_range: false}
  adapt: {weight: 0}
  io: {inputs: {x: sr, y: hr}}
"""
    check(run(combined(members)), 2 * L1, mae=L1, TotalVariation=0, psnr=PSNR)


def test_a_metric_without_a_gradient_is_not_trained_on(run):
    with pytest.raises(ValueError, match="F1Score has no gradient"):
        run("loss: {_target: F1Score, io: {inputs: {x: sr, y: hr}}}")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            "{_target: SSIM, params: {aggregate: micro}}",
            "SSIM does not support aggregate='micro'. Supported: 'macro'.\\s+"
            "It reports a finished value per image and defines no pooled form.",
        ),
        ("{_target: L1, params: {aggregate: Micro}}", "Supported: 'macro', 'micro'"),
        ("{_target: L1, params: {wieght: 1}}", "Did you mean 'weight'"),
        ("{_target: DiceLoss, params: {soft: true}}", "always soft"),
        ("{_target: PSNR, params: {aggregate: micro, reduction: sum}}", "cannot combine"),
        ("{_target: L1, io: {outputs: score}}", "takes only inputs"),
        ("{_target: L1, adapt: {weight: 0}}", "not a torchmetrics or pyiqa metric"),
        (
            "{_target: LossCombiner, params: {losses: [{_target: L1}, {_target: L1}]}}",
            "two metrics",
        ),
        ("{_target: CorrectedLoss}", "needs 'base_metric'"),
        ("{_target: CorrectedLoss, params: {base_metric: {_target: F1Score}}}", "'macro'"),
        ("{_target: UncertaintyLoss, params: {base_metric: {_target: MGE}}}", "no pointwise"),
        ("{_target: LossScheduler, params: {schedule: {5: {_target: L1}}}}", "include 0"),
        ("{_target: torchmetrics.MeanAbsoluteError, io: {inputs: {y_mask: m}}}", "knows no masks"),
    ],
)
def test_mistakes_are_refused_with_their_line_when_the_config_is_built(config, node, message):
    with pytest.raises(UserError, match=f"(?s)train.yaml:10: loss.*{message}"):
        ConfigResolver(load(config(f"loss: {node}"))).get("loss")


def test_a_wrapped_metric_maps_its_own_names_to_the_wrapper_s(config):
    text = """
loss:
  _target: CorrectedLoss
  params:
    base_metric: {_target: GANGeneratorLoss, io: {inputs: {fake_score: x}}}
    do_correction: false
"""
    zeros = torch.zeros(1, 1, 8, 8)
    assert value(ConfigResolver(load(config(text))).get("loss"), zeros, zeros) == approx(
        math.log(2)
    )
