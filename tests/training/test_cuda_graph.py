"""A replayed step does what an eager one would, or is not replayed."""

import logging
import math
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from srforge import metrics, models, transform
from srforge.data import Entry
from srforge.metrics import L1, MSE, LossCombiner, LossScheduler
from srforge.training import (
    GANTrainingRunner,
    GradientClip,
    Hook,
    ProgressBar,
    PyTorchTrainer,
    R1GradientPenalty,
    TrainingEpochRunner,
    ValidationEpochRunner,
    WarmupCosine,
    seed_everything,
)
from srforge.training.step.replayable import unknown_code
from tests.training.toys import SCORED, Crash, Scale, batch, critic, network, scale_trainer

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Steady(Scale):
    replayable = True


class Counting(Steady):
    calls = 0

    def forward(self, input):
        self.calls += 1
        return self.w * input * (2 if self.calls > 6 else 1)


def test_built_in_parts_are_known():
    pair = models.GANModel(models.Compact(2), models.UNetDiscriminatorSN(features=4))
    loss = LossScheduler({0: L1(), 1: LossCombiner([metrics.SSIM(), metrics.CorrectedLoss(L1())])})
    known = [pair, loss, network(), critic(), models.FSRCNN(2), transform.Clamp(), Steady()]
    assert unknown_code([*known, metrics.Regularizer("huber")]) is None


def test_the_code_of_users_is_found_wherever_it_hides():
    def mine(*_):
        raise NotImplementedError

    hooked, watched = network(), network()
    hooked.wrapped[0].register_forward_hook(mine)
    watched.wrapped[0].weight.register_hook(mine)
    for part in (hooked, watched, [mine], LossCombiner([metrics.Regularizer(mine)])):
        assert unknown_code([part]) == "mine"
    assert unknown_code([models.as_model(nn.Sequential(Scale()))]) == "Scale"
    assert unknown_code([Counting()]) == "Counting"
    changing = transform.Clamp()
    changing.replayable = False
    assert unknown_code([changing]) == "Clamp"

    class Mine(transform.DataTransform):
        def transform(self, image):
            return image

    for part, found in ((Mine(), "Mine"), (transform.Clamp(), None)):
        assert unknown_code([models.SequentialModel({"f": part}, ["a -> f -> b"])]) == found


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": Steady}, None),
        ({"kind": Steady, "hooks": [GradientClip(1.0)], "ema": 0.9}, None),
        ({"kind": Steady, "hooks": [Crash(9)]}, "Crash may run Python"),
        ({}, "Scale may run Python"),
        ({"runner": {"cuda_graph": True}}, None),
    ],
)
def test_a_runner_on_a_gpu_asks_for_a_graph_or_says_why_not(monkeypatch, caplog, options, reason):
    caplog.set_level("INFO", "srforge")
    trainer, asked = scale_trainer(**options), []
    runner = trainer.training_epoch_runner
    runner.optimizer.param_groups[0]["fused"] = True
    choose = runner._fastest_step

    def as_on_a_gpu(*given):
        with mock.patch.object(runner, "device", torch.device("cuda")):
            return choose(*given)

    def graph(step, *_):
        asked.append(mock.Mock(side_effect=step, replays=1, failed=False))
        return asked[-1]

    monkeypatch.setattr(runner, "_fastest_step", as_on_a_gpu)
    monkeypatch.setattr("srforge.training.step.cuda_graph.CudaGraphStep", graph)
    trainer.train(2, [batch(1)], [batch(1)])
    assert (
        runner.graphs.replays == sum(each.release.call_count for each in asked) == 2 * (not reason)
    )
    assert caplog.text.count(reason or "eagerly") == bool(reason)


def train_twice(make, batches, epochs=3):
    """The trainers of an eager run and of one that may use a graph."""
    trainers = []
    for cuda_graph in (False, None):
        seed_everything(0)
        trainers.append(make(cuda_graph))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            trainers[-1].train(epochs, batches, batches[:1])
    return trainers


def photographs(count):
    targets = torch.rand(count, 2, 1, 24, 24)
    return [Entry([f"{i}a", f"{i}b"], hr=hr, lr=hr[..., ::2, ::2]) for i, hr in enumerate(targets)]


def assert_same_training(eager, replayed):
    assert_close(replayed.state_dict()["model"], eager.state_dict()["model"], atol=2e-4, rtol=1e-3)
    for ours, theirs in zip(replayed.history, eager.history, strict=True):
        for stage in ("training", "validation"):
            assert ours[stage] == pytest.approx(theirs[stage], rel=2e-3, abs=1e-5)


@on_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_rates_schedules_and_dropout_move_as_in_an_eager_run(precision, accumulation):
    def make(cuda_graph):
        model = network()
        model.wrapped[0].bias = None
        optimizer = torch.optim.AdamW(model.parameters(), 2**-7, eps=1e-3)
        later = LossCombiner([MSE(aggregate="micro"), metrics.SSIM(), metrics.PSNR(weight=0)])
        loss = LossScheduler({0: L1(), 1: later}).set_io(SCORED)
        options = {"gradient_accumulation_steps": accumulation, "cuda_graph": cuda_graph}
        runners = (
            TrainingEpochRunner(optimizer, "cuda", precision, **options),
            ValidationEpochRunner(),
        )
        # Powers of two are the same rates in the graph's float32 as in the eager step's float64.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 2.0 ** -(step % 4))
        hooks = [GradientClip(0.5), ProgressBar()]
        return PyTorchTrainer(model, *runners, loss, loss, schedule, None, hooks, 0.9, "step")

    batches = photographs(24)
    batches.append(Entry.collate(batches[0].unbatch()[:1]))
    eager, replayed = train_twice(make, batches)
    assert eager.training_epoch_runner.graphs.replays == 0
    assert replayed.training_epoch_runner.graphs.replays >= 3 * (24 // accumulation - 4)
    assert_same_training(eager, replayed)


@on_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_adversarial_step_replays(precision):
    def make(cuda_graph):
        model = models.GANModel(network(), critic())
        optimizers = [torch.optim.SGD(part.parameters(), 2**-5) for part in model.children()]
        term, loss = metrics.RaGANGeneratorLoss, L1().set_io(SCORED)
        losses = metrics.RaGANDiscriminatorLoss(), LossScheduler({0: term(weight=0), 1: term()})
        options = {"precision": precision, "hooks": R1GradientPenalty(), "cuda_graph": cuda_graph}
        runner = GANTrainingRunner(*optimizers, *losses, **options)
        return PyTorchTrainer(model, runner, ValidationEpochRunner(), loss, loss)

    eager, replayed = train_twice(make, photographs(10))
    assert replayed.training_epoch_runner.graphs.replays >= 18
    assert_same_training(eager, replayed)


class Reading(Steady):
    replayable = True

    def forward(self, input):
        return self.w * input * input.max().item()


class Drawing(Steady):
    replayable = True

    def forward(self, input):
        return self.w * input * random.random() * (torch.rand_like(input) + 1)


class Labelled(Steady):
    replayable = True

    def forward(self, input, gain=(1,)):
        return self.w * input * gain[0]


class Growing(Hook):
    def on_post_forward(self, ctx):
        raw = ctx.entry.x.flatten() * ctx.batch_index
        ctx.scores["growing"] = metrics.MetricEntry(raw, True, 0.1)


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.001, total_steps=24)


ALIKE = [batch(1 + i / 10) for i in range(12)]


@on_gpu
@pytest.mark.parametrize(
    ("kind", "options", "batches", "reason"),
    [
        (Counting, {}, ALIKE, "Counting may run Python"),
        (Steady, {"hooks": [Growing()]}, ALIKE, "Growing may run Python"),
        (Reading, {}, ALIKE, "cannot be recorded"),
        (Drawing, {}, ALIKE, "draws random numbers on the CPU"),
        (Steady, {}, [batch(*range(i + 1)) for i in range(12)], "differ in shape"),
        (Labelled, {}, [batch(1, gain=[i]) for i in range(12)], "not a tensor"),
        (Steady, {"schedule": one_cycle}, ALIKE, "other than its rate"),
    ],
)
def test_what_a_graph_would_freeze_runs_eagerly_and_says_why(
    caplog, kind, options, batches, reason
):
    caplog.set_level(logging.INFO, "srforge")

    def make(cuda_graph):
        runner = {"cuda_graph": cuda_graph}
        return scale_trainer(kind=kind, lr=0.001, device="cuda", runner=runner, **options)

    eager, fallen_back = train_twice(make, batches, epochs=2)
    assert fallen_back.model.w.item() == eager.model.w.item()
    assert caplog.text.count("runs eagerly") == caplog.text.count(reason) == 1


@on_gpu
def test_a_replayed_step_skips_what_is_not_finite_and_follows_the_default_schedule(caplog):
    def make(cuda_graph):
        options = {"runner": {"cuda_graph": cuda_graph}, "schedule": WarmupCosine}
        return scale_trainer(kind=Steady, lr=0.01, device="cuda", **options)

    eager, replayed = train_twice(make, [*ALIKE, batch(math.nan), *ALIKE], epochs=1)
    assert replayed.training_epoch_runner.graphs.replays > 20
    assert replayed.model.w.item() == pytest.approx(eager.model.w.item())
    assert caplog.text.count("L1 is nan in batch 12") == 2


@on_gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD])
def test_an_eager_fused_step_never_waits_for_the_gpu(precision, make):
    class Forbid(Hook):
        def on_pre_step(self, ctx):
            if ctx.batch_index == 10:
                ctx.cleanup.callback(torch.cuda.set_sync_debug_mode, "default")
                torch.cuda.set_sync_debug_mode("error")

        def on_post_step(self, ctx):
            if ctx.batch_index == 13:
                torch.cuda.set_sync_debug_mode("default")

    model, hooks = network(), [Forbid(), GradientClip(1.0)]
    runner = TrainingEpochRunner(make(model.parameters()), "cuda", precision, hooks=hooks)
    batches = [each.to("cuda") for each in photographs(14)]
    assert runner.run_epoch(model, batches, 0, L1().set_io(SCORED))["L1"].size == 28
