"""One step: accumulation, precision, clipping, and losses that are not finite."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from srforge.data import Entry
from srforge.errors import BadValueError
from srforge.metrics import L1, MSE, PSNR, LossCombiner, MetricEntry
from srforge.models import as_model
from srforge.training import GradientClip, Hook, TrainingEpochRunner
from srforge.training.step.update import Update
from tests.training.toys import SCORED, Scale, batch, network, picture_batches, scale_trainer


def test_accumulated_batches_count_as_the_joined_batch(device):
    trainer = scale_trainer(device=device, runner={"gradient_accumulation_steps": 2})
    trainer.train(1, [batch(1, 1), batch(4)], [batch(1)])
    assert trainer.model.w.item() == pytest.approx(0.8)
    assert trainer.history[0]["training"] == {"L1": 2}


def test_a_last_incomplete_group_of_batches_makes_a_full_step():
    trainer = scale_trainer(runner={"gradient_accumulation_steps": 2})
    trainer.train(1, [batch(1), batch(1), batch(4)], [batch(1)])
    assert trainer.model.w.item() == pytest.approx(1 - 0.1 - 0.4)


@given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.integers(0, 99))
def test_accumulation_is_exact_for_masked_macro_and_micro_terms(sizes, seed):
    torch.manual_seed(seed)
    shape = sum(sizes), 1, 4, 4
    mask = torch.rand(shape) < torch.rand(shape[0], 1, 1, 1)
    joined = Entry(input=torch.rand(shape), y=torch.rand(shape), y_mask=mask)
    parts = [Entry({k: v.split(sizes)[i] for k, v in joined.items()}) for i in range(len(sizes))]
    loss = LossCombiner([L1(), MSE(aggregate="micro"), PSNR(aggregate="micro", weight=0.1)])
    model = as_model(nn.Conv2d(1, 1, 1)).set_io({"outputs": "x"})
    reference = copy.deepcopy(model)
    loss(reference(joined)).total_weighted().mean().backward()

    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    runner = TrainingEpochRunner(optimizer, "cpu", gradient_accumulation_steps=len(sizes))
    runner.run_epoch(model, parts, 0, loss)

    for actual, before in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual, before - before.grad)


def test_training_equals_a_plain_loop():
    batches, model = picture_batches(6), network(dropout=0)
    plain = copy.deepcopy(model.wrapped)
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-3, foreach=False)
    for each in batches:
        optimizer.zero_grad()
        nn.functional.l1_loss(plain(each.lr), each.hr).backward()
        optimizer.step()

    runner = TrainingEpochRunner(torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), "cpu")
    runner.run_epoch(model, batches, 0, L1().set_io(SCORED))

    assert runner.optimizer.param_groups[0]["fused"]
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 1])
def test_a_batch_that_is_not_finite_is_skipped_and_named(device, caplog, poison, place):
    bad = batch(1, name=["cloud.png"])
    bad.y.fill_(poison)
    batches = [batch(1), batch(1)]
    batches.insert(place, bad)
    trainer = scale_trainer(device=device)
    trainer.train(1, batches, [batch(1)])
    assert trainer.model.w.item() == pytest.approx(0.8)
    assert trainer.history[0]["training"]["L1"] == pytest.approx(0.95)
    assert f"L1 is {poison} in batch {place} of epoch 0 (cloud.png)" in caplog.text
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.1, 0.9)])
@pytest.mark.parametrize("place", [0, 2, 6])
def test_a_skipped_step_leaves_no_trace_in_statistics_or_optimizer(device, make, place):
    batches, model = picture_batches(8), network(dropout=0)
    clean = copy.deepcopy(model)
    bad = Entry(batches[0], lr=torch.full_like(batches[0].lr, math.nan))
    for each, loader in ((model, [*batches[:place], bad, *batches[place:]]), (clean, batches)):
        runner = TrainingEpochRunner(make(each.parameters()), device)
        runner.run_epoch(each, loader, 0, MSE().set_io(SCORED))
        each.wrapped[0].bias.data.zero_()  # Before a batch norm its gradient is rounding noise.
    assert_close(model.state_dict(), clean.state_dict(), atol=2e-3, rtol=0)
    if device.type == "cpu":
        assert_close(model.state_dict(), clean.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["RMSprop", "NAdam", "Rprop", "SGD", "AdamW"])
def test_a_flag_on_another_device_skips_the_step_of_any_optimizer(name):
    class OnAGpu(torch.Tensor):
        is_cpu = False

    def make():
        weight = nn.Parameter(torch.ones(3))
        options = {"momentum": 0.9, "weight_decay": 0.1} if name in ("RMSprop", "SGD") else {}
        return weight, getattr(torch.optim, name)([weight], lr=0.01, **options)

    (weight, optimizer), (expected, plain) = make(), make()
    update = Update(optimizer, torch.device("cpu"), False)
    update.prepare()
    for gradient in ([1.0, 0.0, -1.0], [math.nan, math.inf, 1e30], [3.0, 2.0, 1.0]):
        weight.grad, expected.grad = torch.tensor(gradient), torch.tensor(gradient)
        update.step(update.unscale().as_subclass(OnAGpu))
        if expected.grad.isfinite().all():
            plain.step()
    assert_close(weight, expected)
    assert_close(optimizer.state[weight], plain.state[expected])


def test_complex_weights_train_under_the_default_optimizer(device):
    class Turn(Scale):
        def forward(self, input):
            return (self.w * input).real

    model = Turn()
    model.w = nn.Parameter(torch.tensor([1 + 0j]))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0)
    TrainingEpochRunner(optimizer, device).run_epoch(model, [batch(1)], 0, L1())
    assert model.w.item() == pytest.approx(0.9)


class Root(Hook):
    def on_post_forward(self, ctx):
        ctx.scores["root"] = MetricEntry(ctx.entry.x.sqrt().flatten(), True, 1.0)


def test_an_infinite_slope_of_a_finite_loss_is_skipped(caplog):
    trainer = scale_trainer(hooks=[Root()])
    trainer.train(1, [batch(0), batch(1)], [batch(1)])
    assert trainer.model.w.item() == pytest.approx(1 - 0.1 * 1.5)
    assert "gradient is not finite in batch 0" in caplog.text


def test_an_epoch_without_a_finite_step_stops_the_run(device):
    trainer = scale_trainer(device=device)
    with pytest.raises(BadValueError, match="L1 is nan in batch 0 of epoch 0"):
        trainer.train(3, [batch(math.nan)] * 2, [batch(1)])
    assert trainer.model.w.item() == 1


def test_a_watched_nan_is_logged_and_skips_nothing():
    watched = L1(weight=0, name="watched").set_io({"inputs": {"y": "broken"}})
    trainer = scale_trainer(LossCombiner([L1(), watched]))
    trainer.train(1, [batch(1, broken=torch.full((1, 1, 1, 1), math.nan))], [batch(1)])
    assert trainer.model.w.item() == pytest.approx(0.9)
    assert math.isnan(trainer.history[0]["training"]["watched"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_sees_the_unscaled_gradient_of_the_whole_step(device, precision):
    runner = {"precision": precision, "gradient_accumulation_steps": 2}
    trainer = scale_trainer(device=device, runner=runner, hooks=[GradientClip(2.0)])
    trainer.train(1, [batch(9), batch(1), batch(1), batch(2)], [batch(1)])
    assert trainer.model.w.item() == pytest.approx(1 - 0.1 * 2 - 0.1 * 1.5)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_lowers_the_model_but_not_the_scores(device, precision, dtype):
    seen, losses = set(), {}
    for each in ("fp32", precision):
        torch.manual_seed(0)
        model = network(dropout=0)
        model.wrapped[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
        runner = TrainingEpochRunner(torch.optim.SGD(model.parameters(), 0.1), device, each)
        for epoch in range(4):
            scores = runner.run_epoch(model, picture_batches(10), epoch, L1().set_io(SCORED))
        losses[each] = scores["L1"].final_value()
    assert seen == {torch.float32, dtype}
    assert_close(losses[precision], losses["fp32"], rtol=0.05, atol=0)


def test_loss_scaling_follows_grad_scaler(device, caplog):
    model = as_model(nn.Linear(1, 1, bias=False)).set_io({"outputs": "x"}).to(device)
    plain, batches = copy.deepcopy(model.wrapped), [batch(20).to(device)] * 9
    optimizer, scaler = torch.optim.SGD(plain.parameters(), 1e-3), torch.GradScaler(device.type)
    for each in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.half):
            output = plain(each.input)
        scaler.scale(output.float().abs().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    runner = TrainingEpochRunner(torch.optim.SGD(model.parameters(), 1e-3), device, "fp16")
    runner.run_epoch(model, batches, 0, L1())

    assert runner.updates[0].scale.item() == scaler.get_scale() == 2048
    assert_close(model.wrapped.weight, plain.weight)
    assert "skipped" not in caplog.text


def test_many_bad_batches_do_not_take_the_loss_scale_to_zero(device):
    trainer = scale_trainer(device=device, runner={"precision": "fp16"})
    trainer.train(1, [batch(math.nan)] * 170 + [batch(1)] + [batch(0)] * 20, [batch(1)])
    assert trainer.model.w.item() == pytest.approx(0.9)


def test_a_gradient_that_no_loss_scale_makes_finite_stops_the_run(device):
    trainer = scale_trainer(device=device, runner={"precision": "fp16"}, hooks=[Root()])
    with pytest.raises(BadValueError, match="gradient is not finite in batch 0 of epoch 2"):
        trainer.train(3, [batch(0)] * 8, [batch(1)])  # 16 halvings take 65536 to 1.


def test_the_average_leaves_an_infinite_buffer_as_it_is():
    trainer = scale_trainer(ema=0.9)
    trainer.model.register_buffer("mask", torch.tensor([0, -math.inf]))
    trainer.train(1, [batch(1)], [batch(1)])
    assert trainer.kept_weights()["mask"].tolist() == [0, -math.inf]


def test_the_postprocessor_stands_between_model_and_criterion():
    def double(entry):
        return Entry(entry, x=2 * entry.x)

    trainer = scale_trainer(runner={"postprocessor": [double, double]})
    trainer.train(1, [batch(1)], [batch(1)])
    assert trainer.model.w.item() == pytest.approx(0.6)


def test_a_parameter_moves_only_while_it_is_not_frozen(device):
    class Thaw(Hook):
        def on_pre_step(self, ctx):
            ctx.model.wrapped.bias.requires_grad_(ctx.epoch == 0 and ctx.batch_index > 0)

    model = as_model(nn.Linear(1, 1)).set_io({"outputs": "x"})
    nn.init.constant_(model.wrapped.bias, 5).requires_grad_(False)
    runner = TrainingEpochRunner(
        torch.optim.SGD(model.parameters(), 0.1, 0.5), device, hooks=Thaw()
    )
    for epoch in range(2):
        runner.run_epoch(model, [batch(1)] * 3, epoch, L1())
    assert model.wrapped.bias.item() == pytest.approx(5 - 0.1 - 0.15)


def test_compiling_applies_to_training_alone(monkeypatch):
    calls = []

    def compile(function):
        return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", compile)
    trainer = scale_trainer(runner={"compile": True})
    trainer.train(2, [batch(1)] * 3, [batch(1)] * 5)
    assert len(calls) == 6
