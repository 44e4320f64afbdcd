"""Runs that cannot do what was asked are refused, or end with an error. Honest ones go on."""

import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr

from srforge.data import Entry
from srforge.dataset import TrainingBatches
from srforge.errors import BadValueError, DivergedError
from srforge.metrics import L1, MSE, PSNR, SSIM, CrossEntropy, LossCombiner, LossScheduler
from srforge.models import SequentialModel, as_model
from srforge.training import (
    PyTorchModelSaver,
    PyTorchTrainer,
    TrainingEpochRunner,
    ValidationEpochRunner,
    WarmupCosine,
    read_checkpoint,
)
from srforge.training.divergence import Fit, divergence
from tests.training.toys import Scale, batch, scale_trainer, totals

STEP = [batch(1)]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr.MultiStepLR(o, [12, 25]),
        lambda o: lr.StepLR(o, 10),
        lambda o: lr.ConstantLR(o, total_iters=10),
        lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.9)], [10]),
        lambda o: lr.SequentialLR(o, [lr.LinearLR(o, total_iters=1), lr.StepLR(o, 10)], [1]),
        lambda o: lr.ChainedScheduler([lr.ExponentialLR(o, 0.9), lr.StepLR(o, 10)]),
        lambda o: lr.CosineAnnealingLR(o, 30),
    ],
)
def test_a_schedule_written_in_steps_is_refused_until_steps_are_counted(schedule):
    with pytest.raises(BadValueError, match="lr_scheduler_interval: step"):
        scale_trainer(schedule=schedule, lr=0.01).train(3, STEP * 10, STEP)
    trainer = scale_trainer(schedule=schedule, lr=0.01, lr_scheduler_interval="step")
    assert trainer.train(3, STEP * 10, STEP) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": lambda o: lr.StepLR(o, 500), "lr_scheduler_interval": "step"}, "30 steps"),
        ({"loss": LossScheduler({0: L1(), 20: MSE()})}, "would never switch"),
        ({"schedule": lambda o: [WarmupCosine(o), lr.ReduceLROnPlateau(o)]}, "undoes the work"),
    ],
)
def test_other_schedules_that_cannot_act_are_refused(options, message):
    with pytest.raises(BadValueError, match=message):
        scale_trainer(**options).train(3, STEP * 10, STEP)
    assert scale_trainer(**options, check_schedules=False).train(3, STEP * 10, STEP) == 3


@pytest.mark.parametrize("lengths", [(1, 3), (7, 14)])
def test_a_trial_and_a_run_in_parts_are_not_refused(lengths):
    trainer = scale_trainer(schedule=lambda o: lr.MultiStepLR(o, [12, 25]), lr=0.001)
    assert sum(trainer.train(epochs, STEP * 2, STEP) for epochs in lengths) == lengths[-1]


def masked(mask):
    images = torch.rand(2, 1, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    return Entry(input=images[0], y=images[1], y_mask=mask.expand(1, 1, 16, 16))


NOTHING, ALL = masked(torch.zeros(1)), masked(torch.ones(1))
STRIPES = masked(torch.arange(16) % 8 > 0)


@pytest.mark.parametrize("stage", ["training", "validation"])
@pytest.mark.parametrize(("empty", "names"), [(NOTHING, "L1 or SSIM"), (STRIPES, "SSIM")])
def test_a_set_with_nothing_to_score_is_refused_before_training(stage, empty, names):
    both = LossCombiner([L1(), SSIM()])
    trainer, loaders = scale_trainer(both, both), {"training": [ALL], "validation": [ALL]}
    with pytest.raises(BadValueError, match=f"The {stage} set has nothing for {names} to score"):
        trainer.train(1, *(loaders | {stage: [empty] * 3}).values())
    assert trainer.model.w.item() == 1
    assert trainer.train(1, *(loaders | {stage: [empty, empty, ALL]}).values()) == 1


def test_patches_are_sought_beyond_an_epoch_that_misses_what_is_valid():
    samples = [*NOTHING.unbatch() * 30, *ALL.unbatch()]
    batches = TrainingBatches(samples, 1, steps_per_epoch=1, patch_size=8)
    assert not next(iter(batches)).y_mask.any()
    scale_trainer().check(batches, STEP)
    assert batches.epoch == 0


HALVE = [Entry(batch(0.5), y=torch.full((1, 1, 1, 1), 0.45))]


@pytest.mark.parametrize(("loss", "rate"), [(L1(), 1000), (MSE(), 100), (PSNR(), 10)])
def test_a_run_that_diverged_is_saved_and_says_so_each_time(tmp_path, loss, rate):
    for _ in range(2):
        with pytest.raises(DivergedError, match="The run diverged"):
            scale_trainer(loss, lr=rate, hooks=[PyTorchModelSaver(tmp_path)]).train(1, HALVE, HALVE)
        assert read_checkpoint(tmp_path / "checkpoint_last.pth")["epochs_done"] == 1


@pytest.mark.parametrize(
    ("start", "end", "diverged"),
    [
        ((0.018, 0.018, 0.5), (0.4, 0.4, 0.5), True),  # From 34 dB to 14.
        ((0.9, 0.45, 0.11), (144, 0.75, 0.11), True),  # Probabilities, sure and wrong.
        ((0.82, 0.43, 0.11), (23, 0.39, 0.11), True),  # Sure, and no better than chance.
        ((0.74, 0.43, 0.1), (90, 0.084, 0.084), True),  # Sure that nothing has changed.
        ((0.02, 0.02, 0.5), (0.13, 0.13, 0.5), False),  # A rough first step.
        ((0.45, 0.45, 0.5), (0.6, 0.6, 0.5), False),  # The same from random weights.
        ((-30, 0.02, 0.5), (-22, 0.06, 0.5), False),  # A GAN gives up PSNR.
        ((1, 0.02, 0.5), (0.5, 9, 0.5), False),  # The loss ignores brightness.
        ((0.9, 0.45, 0.11, 0), (0.8, 0.4, 0.11, 1), True),  # One answer to every input.
        ((0.9, 0.45, 0.11, 0), (0.01, 0.01, 0, 1), False),  # One answer, which is right.
    ],
)
def test_what_counts_as_diverged(start, end, diverged):
    assert bool(divergence(Fit(*start), Fit(*end))) == diverged


def test_a_resumed_run_is_judged_against_its_very_start(tmp_path):
    def make():
        schedule = lambda o: lr.StepLR(o, 1, gamma=0)  # noqa: E731
        return scale_trainer(lr=1000, schedule=schedule, hooks=[PyTorchModelSaver(tmp_path)])

    for epochs in (1, 2):
        with pytest.raises(DivergedError, match=r"from 0\.05 to 250"):
            make().train(epochs, HALVE, HALVE)


def test_a_run_without_a_finite_validation_score_fails():
    with pytest.raises(DivergedError, match="No epoch had a finite validation score"):
        scale_trainer().train(2, STEP, totals(math.nan, math.inf))


@pytest.mark.parametrize("loss", [L1(), PSNR()])
def test_a_run_that_only_gets_worse_has_not_diverged(loss):
    trainer = scale_trainer(loss, lr=1 if isinstance(loss, L1) else 0.005)
    trainer.train(1, HALVE, HALVE)
    assert trainer.history[0]["validation"]["L1"] > 3 * 0.05


def test_logits_may_grow_while_validation_gets_worse():
    model = as_model(nn.Conv2d(1, 2, 1)).set_io({"outputs": "x"})
    runners = TrainingEpochRunner(torch.optim.SGD(model.parameters(), 100), "cpu")
    loss = CrossEntropy(from_logits=True)
    trainer = PyTorchTrainer(model, runners, ValidationEpochRunner("cpu"), loss, loss)
    loaders = [[Entry(batch(1), y=torch.full((1, 1, 1), label))] for label in (0, 1)]
    trainer.train(2, *loaders)
    assert trainer.history[-1]["validation"]["CrossEntropy"] > 10


def test_an_epoch_that_skips_nearly_every_step_is_an_error():
    with pytest.raises(BadValueError, match="hardly any step"):
        scale_trainer().train(1, [batch(math.nan)] * 19 + STEP, STEP)


@pytest.mark.parametrize(
    ("trait", "precision", "remedy"),
    [("supports_half", "fp16", "bf16 or fp32"), ("supports_bfloat16", "bf16", "fp16 or fp32")],
)
def test_a_precision_that_a_nested_network_does_not_support_is_refused(trait, precision, remedy):
    def nested():
        plain = nn.Conv2d(1, 1, 1)
        setattr(plain, trait, False)
        return SequentialModel({"a": Scale(), "b": plain}, ["input -> a -> t", "t -> b -> x"])

    with pytest.raises(BadValueError, match=f"Use precision: {remedy}"):
        scale_trainer(kind=nested, runner={"precision": precision}).train(1, STEP, STEP)
