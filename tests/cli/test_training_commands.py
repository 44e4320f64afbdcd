import json
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from srforge import experiment
from srforge.errors import UserError
from srforge.files import read_image, write_image
from srforge.tracking import read_history


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "srforge", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "KEY=VALUE" in done.stdout
    assert re.search(r"\| +cyclopts$", done.stderr, re.M)
    assert not re.search(r"\| +(torch|numpy|omegaconf)$", done.stderr, re.M)


def test_training_keeps_both_kinds_of_best(project, srforge):
    # The total rewards a larger error here, so the kept epoch is not where L1 is lowest.
    more = """
validation_metrics:
  _target: LossCombiner
  params: {losses: [{_target: PSNR, params: {weight: -1}}, {_target: L1, params: {weight: 0}}]}
  io: {inputs: {x: sr, y: hr}}
"""
    status, out, err = srforge("train", project(more), "training.epochs=4", "--out", "run")
    assert status == 0
    assert "epoch 3" in err
    assert "Run folder: run" in out

    history = [record["validation"] for record in read_history("run")]
    summary = json.loads(Path("run/summary.json").read_text())
    kept = min(range(4), key=lambda epoch: history[epoch]["PSNR"])
    assert summary["best_epoch"] == kept
    assert summary["best_losses"]["raw"] == history[kept]
    assert summary["best_losses"]["total"] == pytest.approx(history[kept]["PSNR"])
    for name, best in (("PSNR", max), ("L1", min)):
        epoch = best(range(4), key=lambda epoch: history[epoch][name])
        assert epoch != kept
        assert summary["best_per_metric"][name] == {"value": history[epoch][name], "epoch": epoch}

    status, again, err = srforge("train", project(more), "training.epochs=4", "--out", "run")
    assert (status, again) == (0, out)
    assert "already finished" in err


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("replace", "start", "words"),
    [
        ({"data/lr": "data/missing"}, "train.yaml:11: dataset.validation", "data/missing"),
        ({"features": "featurs"}, "train.yaml:3: model.params.featurs", "Did you mean 'features'"),
        ({"x: sr": "x: srr"}, "train.yaml:14: loss.io.inputs.x", "Did you mean 'sr'"),
        ({}, "train.yaml:9: dataset.validation", "should be 12×12"),
    ],
)
def test_a_mistake_is_a_few_lines_and_status_2(project, srforge, command, replace, start, words):
    if not replace:
        write_image("data/lr/b.png", torch.zeros(3, 12, 10, dtype=torch.uint8))
    status, out, err = srforge(command, project("", replace))
    assert (status, out) == (2, "")
    assert err.startswith(start)
    assert words in err
    assert len(err.splitlines()) <= 4
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["trian"],
        ["train"],
        ["train", "none.yaml"],
        ["train", "train.yaml", "--uot", "x"],
        ["init", "x"],
    ],
)
def test_a_bad_command_line_has_status_2(project, srforge, arguments):
    project()
    status, out, err = srforge(*arguments)
    assert (status, out) == (2, "")
    assert 1 <= len(err.splitlines()) <= 3


def test_debug_lets_the_traceback_through(project, srforge):
    with pytest.raises(UserError):
        srforge("check", project(), "--debug", "system.sed=1")


def test_init_says_how_to_go_on_and_check_accepts_it(project, srforge):
    status, out, _ = srforge("init", "sisr", "my work")
    assert (status, out.splitlines()[-1]) == (0, "  srforge train 'my work/sisr.yaml'")
    status, out, _ = srforge("check", "my work/sisr.yaml", "scale=3")
    assert status == 0
    assert re.search(r"lr +float32 +3x32x32", out)


def test_the_demo_compares_with_bicubic_offline(project, srforge, monkeypatch):
    def refuse(*_):
        raise AssertionError("The demo must not use the network.")

    short = ["training={epochs: 1, steps_per_epoch: 40, batch_size: 4}", "model.params.depth=1"]
    monkeypatch.setattr(experiment, "demo", partial(experiment.demo, overrides=short))
    monkeypatch.setattr(socket.socket, "connect", refuse)
    status, out, _ = srforge("demo", "--out", "run")
    assert status == 0

    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.endswith(" dB")}
    assert list(rows) == ["astronaut", "camera", "chelsea", "mean"]
    trained_on = experiment.Experiment("run/config.yaml").get("dataset", "training").names
    assert not set(trained_on) & set(rows)
    validation = read_history("run")[0]["validation"]["PSNR"]
    assert float(rows["mean"][2]) == pytest.approx(validation, abs=0.006)
    assert read_image("run/comparison.png").pixels.shape[-1] > 1200
