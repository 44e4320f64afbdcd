"""What `check` and `train` say of runs that cannot do what was asked."""

from pathlib import Path

import pytest
import torch

from srforge import experiment
from srforge.cli.app import main
from srforge.files import write_image

MILESTONES = """\
lr_scheduler: {_target: torch.optim.lr_scheduler.MultiStepLR, params: {milestones: [12, 25]}}
"""
BY_STEP = "trainer: {_target: PyTorchTrainer, params: {lr_scheduler_interval: step}}"
LENGTH = "epochs: 2, steps_per_epoch: 2"


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    "length", ["epochs: 3, steps_per_epoch: 10", "epochs: 1, steps_per_epoch: 30"]
)
def test_a_schedule_that_cannot_act_is_refused_with_a_remedy(project, capsys, command, length):
    assert main([command, project(MILESTONES, {LENGTH: length})]) == 2
    said = capsys.readouterr().err
    assert "lr_scheduler.params" in said and BY_STEP in said and not Path("runs").exists()
    assert main(["check", project(MILESTONES + BY_STEP, {LENGTH: length})]) == 0


def test_a_config_may_be_tried_briefly_and_extended(project):
    config = project(MILESTONES, {"epochs: 2": "epochs: 30"})
    for epochs, added in ((2, 2), (3, 1)):
        assert experiment.train(config, [f"training.epochs={epochs}"]).epochs_trained == added


@pytest.mark.parametrize(("stage", "folder"), [("training", "train"), ("validation", "hr")])
def test_a_set_that_is_all_masked_is_refused(project, capsys, stage, folder):
    for name in "abc":
        for value in (0, 255):
            write_image(f"data/{value}/{name}.png", torch.full((1, 24, 24), value).byte())
    masks = {
        f"hr: data/{each}": f"hr: data/{each}, valid: data/{0 if each == folder else 255}"
        for each in ("train", "hr")
    }
    config = project(replace=masks | {"y: hr}": "y: hr, y_mask: valid}"})
    for command in ("check", "train"):
        assert main([command, config]) == 2
        assert f"The {stage} set has nothing for L1 to score" in capsys.readouterr().err


def test_a_run_that_diverged_fails_each_time_with_everything_saved(project, capsys):
    for _ in range(2):
        assert main(["train", project(), "training.lr=10"]) == 2
        assert "The run diverged" in capsys.readouterr().err
    saved = {path.name for path in Path("runs/train").iterdir()}
    assert {"report.html", "model_last.safetensors", "checkpoint_last.pth"} <= saved


HUGE_RATE = ("optimizer={_target: torch.optim.AdamW, params: {lr: 10}}",)


def test_a_network_that_collapses_fails(tmp_path, capsys):
    config = experiment.init("change", tmp_path)
    assert main(["train", str(config), *HUGE_RATE, "--out", str(tmp_path / "run")]) == 2
    assert "The run diverged" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("CUDA has none left")),
    ],
)
def test_memory_that_runs_out_is_named(project, monkeypatch, capsys, command, exhaust):
    monkeypatch.setattr("srforge.models.Compact._base", lambda *_: exhaust())
    assert main([command, project()]) == 1
    said = capsys.readouterr().err
    assert said.startswith("Out of memory: ") and "training.batch_size" in said
