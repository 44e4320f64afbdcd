"""Across epochs: the best epoch, schedules, stopping, averaging and the trial batches."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from srforge import metrics
from srforge.data import Entry
from srforge.errors import BadTypeError, BadValueError, MissingFieldError, UserError
from srforge.files.weights import read_weights
from srforge.metrics import L1, MSE, PSNR, LossCombiner, LossScheduler
from srforge.training import (
    Hook,
    PyTorchModelSaver,
    PyTorchTrainer,
    TrainingEpochRunner,
    ValidationEpochRunner,
    ValidationLossDidNotImprove,
    WarmupCosine,
    read_checkpoint,
)
from srforge.training.state.randomness import host_state
from tests.training.toys import (
    SCORED,
    ByEpoch,
    Scale,
    batch,
    comparable,
    network,
    pictures,
    scale_trainer,
    totals,
)

STEP = [batch(1)]


def summary_after(folder, validation, **options):
    trainer = scale_trainer(hooks=[PyTorchModelSaver(folder)], **options)
    trainer.train(len(validation), STEP, validation)
    return json.loads((folder / "summary.json").read_text())


def rates(trainer):
    return [record["lr"] for record in trainer.history]


def test_the_kept_epoch_and_each_peak_are_recorded_apart(tmp_path):
    def errors(*values):
        return Entry(input=torch.zeros(1, 1, 1, 2), y=torch.tensor(values).view(1, 1, 1, 2))

    judge = LossCombiner([L1(weight=2), PSNR(weight=0)])
    validation = ByEpoch([errors(0.5, 0.5), errors(0.0, 0.18), errors(0.1, 0.1), errors(0.3, 0.3)])
    summary = summary_after(tmp_path, validation, judge=judge)

    assert summary["best_epoch"] == 1
    raw = summary["best_losses"].pop("raw")
    assert raw == pytest.approx({"L1": 0.09, "PSNR": -10 * math.log10(0.18**2 / 2)})
    assert summary["best_losses"] == pytest.approx({"L1": 0.18, "PSNR": 0, "total": 0.18})
    assert summary["best_per_metric"] == {
        "L1": {"value": pytest.approx(0.09), "epoch": 1},
        "PSNR": {"value": pytest.approx(20), "epoch": 2},
    }
    assert read_weights(tmp_path)["w"].item() == pytest.approx(0.8)
    assert read_weights(tmp_path / "model_last.safetensors")["w"].item() == pytest.approx(0.6)
    assert read_checkpoint(tmp_path / "checkpoint_best.pth")["epochs_done"] == 2


def test_each_band_has_its_own_peak(tmp_path):
    def errors(red, nir):
        y = {"red": torch.full((1, 1, 1, 1), red), "nir": torch.full((1, 1, 1, 1), nir)}
        return Entry(batch(0), bands={band: 0 * value for band, value in y.items()}, y=y)

    judge = L1().set_io({"inputs": {"x": "bands"}})
    summary = summary_after(tmp_path, ByEpoch([errors(1.0, 5.0), errors(2.0, 3.0)]), judge=judge)
    peaks = {"red": {"value": 1, "epoch": 0}, "nir": {"value": 3, "epoch": 1}}
    assert summary["best_per_metric"] == {"L1": {"value": 2.5, "epoch": 1, **peaks}}


def test_best_plateau_and_stopping_restart_when_the_criterion_switches(tmp_path):
    trainer = scale_trainer(
        judge=LossScheduler({0: L1(), 2: L1(weight=10)}),
        schedule=lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        stop_condition=ValidationLossDidNotImprove(1),
        hooks=[PyTorchModelSaver(tmp_path)],
    )
    assert trainer.train(4, STEP, totals(4, 3, 2, 1)) == 4
    assert json.loads((tmp_path / "summary.json").read_text())["best_epoch"] == 3
    assert rates(trainer) == [0.1] * 4


def test_a_switch_that_only_adds_a_watched_metric_keeps_the_best(tmp_path):
    shared = L1()
    judge = LossScheduler({0: shared, 1: LossCombiner([shared, MSE(weight=0)])})
    assert summary_after(tmp_path, totals(1, 2, 3), judge=judge)["best_epoch"] == 0


@pytest.mark.parametrize("first", [math.nan, math.inf])
def test_a_total_that_is_not_finite_is_never_best(tmp_path, caplog, first):
    summary = summary_after(tmp_path, totals(first, 3, 2, 1))
    assert summary["best_epoch"] == summary["best_per_metric"]["L1"]["epoch"] == 3
    assert "in epoch 0, which cannot be the best" in caplog.text


def test_an_epoch_with_nothing_valid_is_never_best(tmp_path):
    validation = totals(3, 1, 2)
    validation[1].y_mask = torch.zeros(1, 1, 1, 1)
    summary = summary_after(tmp_path, validation)
    assert summary["best_epoch"] == summary["best_per_metric"]["L1"]["epoch"] == 2


def test_without_a_weighted_metric_the_latest_epoch_is_kept(tmp_path, caplog):
    assert summary_after(tmp_path, totals(1, 2, 3), judge=L1(weight=0))["best_epoch"] == 2
    assert caplog.text.count("No validation metric has a weight") == 1


@pytest.mark.parametrize(
    ("values", "patience", "min_delta", "epochs"),
    [
        ((3, 3, 3, 3), 1, 0, 2),
        ((3, 4, 2, 4, 4, 1), 2, 0, 5),
        ((3, 2.75, 2.5, 1), 2, 0.5, 3),
        ((3, 2.625, 2.25, 2, 2, 1), 2, 0.5, 5),
        ((3, math.nan, math.nan, 1), 2, 0, 3),
    ],
)
def test_early_stopping(values, patience, min_delta, epochs):
    trainer = scale_trainer(stop_condition=ValidationLossDidNotImprove(patience, min_delta))
    assert trainer.train(len(values), STEP, totals(*values)) == epochs


@pytest.mark.parametrize("judge", [L1(), PSNR()])
def test_a_plateau_lowers_the_rate_whatever_the_sign_of_the_total(judge):
    def halving(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    trainer = scale_trainer(judge=judge, schedule=halving)
    trainer.train(4, STEP, totals(0.2, 0.1, 0.1, 0.1))
    assert rates(trainer) == [0.1, 0.1, 0.1, 0.05]


@pytest.mark.parametrize(("interval", "w"), [(None, 0.7), ("step", 0.8125)])
def test_a_scheduler_moves_by_epoch_or_by_step(interval, w):
    trainer = scale_trainer(
        schedule=lambda o: lr_scheduler.StepLR(o, 1, 0.5), lr_scheduler_interval=interval
    )
    trainer.train(2, STEP * 2, STEP)
    assert trainer.model.w.item() == pytest.approx(w)


def test_one_cycle_moves_by_step_and_is_not_outrun():
    trainer = scale_trainer(schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10))
    trainer.train(2, STEP * 5, STEP)
    assert rates(trainer)[-1] == pytest.approx(0.1 / 25 / 1e4)
    with pytest.raises(BadValueError, match="laid out for 10 steps"):
        trainer.train(3, STEP * 5, STEP)


@given(st.integers(20, 200))
def test_the_default_schedule_is_a_linear_rise_and_a_cosine(steps):
    ours, theirs = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in range(2))
    schedule, rise = WarmupCosine(ours), steps // 20
    schedule.plan(steps)
    cosine = lr_scheduler.CosineAnnealingLR(theirs, steps - rise)
    theirs.step()
    for step in range(steps):
        expected = 0.1 * (step + 1) / rise if step < rise else cosine.get_last_lr()[0]
        assert ours.param_groups[0]["lr"] == pytest.approx(expected)
        schedule.step()
        if step >= rise:
            cosine.step()


def test_the_training_loss_switches_at_its_epoch():
    trainer = scale_trainer(LossScheduler({0: L1(), 1: LossCombiner([L1(), MSE()])}))
    trainer.train(2, STEP, STEP)
    assert trainer.model.w.item() == pytest.approx(0.9 - 0.1 * (1 + 2 * 0.9))
    assert [list(record["training"]) for record in trainer.history] == [["L1"], ["L1", "MSE"]]


def test_the_average_is_validated_and_saved_while_training_goes_on(tmp_path, device):
    trainer = scale_trainer(ema=0.2, device=device, hooks=[PyTorchModelSaver(tmp_path)])
    trainer.train(2, STEP, STEP)
    first = 2 / 11 * 1 + 9 / 11 * 0.9
    second = 0.2 * first + 0.8 * 0.8
    assert [r["validation"]["L1"] for r in trainer.history] == pytest.approx([first, second])
    assert read_weights(tmp_path)["w"].item() == pytest.approx(second)
    assert trainer.model.w.item() == pytest.approx(0.8)


def test_the_trial_batches_change_nothing(device):
    model, loss = network().to(device), L1().set_io(SCORED)
    runner = TrainingEpochRunner(torch.optim.AdamW(model.parameters(), fused=True), device)
    trainer = PyTorchTrainer(model, runner, ValidationEpochRunner(device), loss, loss)
    loader = torch.utils.data.DataLoader(pictures(4), 2, shuffle=True)
    before = comparable(trainer.state_dict()), host_state()
    trainer.check(loader, loader)
    assert (comparable(trainer.state_dict()), host_state()) == before
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_term_without_a_gradient_path_is_refused_even_in_a_later_stage():
    deaf = MSE().set_io({"inputs": {"x": "input"}})
    trainer = scale_trainer(LossScheduler({0: L1(), 50: LossCombiner([L1(), deaf])}))
    with pytest.raises(BadValueError, match="MSE has a weight, but no gradient"):
        trainer.train(60, STEP, STEP)
    assert trainer.model.w.item() == 1


def test_a_gradient_that_reaches_only_parameters_outside_the_optimizer_is_refused():
    trainer = scale_trainer()
    trainer.model.w = torch.nn.Parameter(torch.ones(()))
    with pytest.raises(BadValueError, match="L1 has a weight, but no gradient"):
        trainer.train(1, STEP, STEP)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_pass_the_trial(reentrant):
    class Frugal(Scale):
        def forward(self, input):
            input = input.clone().requires_grad_()
            return checkpoint(super().forward, input, use_reentrant=reentrant)

    trainer = scale_trainer(kind=Frugal)
    trainer.train(1, STEP, STEP)
    assert trainer.model.w.item() == pytest.approx(0.9)


def test_a_validation_mistake_comes_up_before_the_first_step():
    trainer = scale_trainer(judge=L1().set_io({"inputs": {"y": "target"}}))
    with pytest.raises(MissingFieldError, match="target"):
        trainer.train(1, STEP, STEP)
    assert trainer.model.w.item() == 1


def test_a_field_that_a_hook_adds_does_not_fail_the_trial():
    class AddTarget(Hook):
        def on_pre_step(self, ctx):
            ctx.entry.y = 0 * ctx.entry.input

    trainer = scale_trainer(hooks=[AddTarget()])
    trainer.train(1, [{"input": torch.ones(1, 1, 1, 1)}], STEP)
    assert trainer.model.w.item() == pytest.approx(0.9)


def test_a_metric_without_gradients_is_refused_at_construction_unless_watched():
    with pytest.raises(ValueError, match="F1Score has no gradient"):
        scale_trainer(LossScheduler({0: L1(), 9: metrics.F1Score()}))
    assert scale_trainer(LossCombiner([L1(), metrics.F1Score(weight=0)])).train(1, STEP, STEP) == 1


@pytest.mark.parametrize(("weight", "warnings"), [(0, 1), (1, 0)])
def test_uncertainty_without_its_regulariser_is_warned_of_once(caplog, weight, warnings):
    data_term = metrics.UncertaintyLoss(L1()).set_io({"inputs": {"log_var": "x"}})
    scale_trainer(LossCombiner([data_term, metrics.Regularizer(weight=weight)])).train(
        2, STEP, STEP
    )
    assert caplog.text.count("Add a Regularizer") == warnings


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: scale_trainer(L1(weight=0)).train(1, STEP, STEP), "nothing to train on"),
        (lambda: scale_trainer().train(0, STEP, STEP), "at least 1 for epochs"),
        (lambda: scale_trainer().train(1, [], STEP), "training loader gives no batch"),
        (lambda: scale_trainer().train(1, STEP, []), "validation loader gives no batch"),
        (lambda: scale_trainer().train(1, iter(STEP), STEP), "is an iterator"),
        (lambda: scale_trainer().train(1, [(1, 2)], STEP), "must be an Entry or a dict"),
        (lambda: scale_trainer(torch.nn.L1Loss()), "must be a metric"),
        (lambda: scale_trainer(ema=1.0), "between 0 and 1"),
        (lambda: scale_trainer(runner={"precision": "fp61"}), "Supported: 'fp32'"),
        (lambda: scale_trainer(runner={"gradient_accumulation_steps": 0}), "at least 1"),
        (lambda: scale_trainer(device="gpu"), "not a device"),
        (lambda: scale_trainer(device="cuda:99"), "does not exist"),
        (lambda: scale_trainer(schedule=lambda o: "cosine"), "not a learning-rate scheduler"),
        (lambda: scale_trainer(stop_condition=5), "not a stop condition"),
        (lambda: scale_trainer(schedule=lambda o: lr_scheduler.ReduceLROnPlateau(o, "max")), "min"),
        (lambda: ValidationLossDidNotImprove(0), "patience"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_runners_cannot_change_places():
    parts = scale_trainer()
    runners = parts.validation_epoch_runner, parts.training_epoch_runner
    with pytest.raises(BadTypeError, match="training_epoch_runner must be"):
        PyTorchTrainer(parts.model, *runners, L1(), L1())
