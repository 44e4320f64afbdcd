"""Thinking in steps: milestones, snapshots and their average, and what a run may gain."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from srforge.config import load
from srforge.files import read_image
from srforge.files.weights import read_description, read_weights, save_model
from srforge.tracking import read_history

RUN = Path("runs/train")
TEST_SET = "dataset.test={_target: ImageFolders, params: {folders: {hr: data/hr}, scale: 2}}"
CLIP = "{_target: GradientClip, params: {max_norm: 9}}"
PREEMPT = """
import os, signal
from srforge.training import Hook

class Preempt(Hook):
    def on_post_forward(self, ctx):
        if os.path.exists("preempt"):
            os.remove("preempt")
            signal.raise_signal(signal.SIGTERM)
"""


def snapshot(step):
    return RUN / f"model_step_{step:08}.safetensors"


def preempted(srforge, config, *overrides):
    """Train for one step."""
    Path("preempter.py").write_text(PREEMPT)
    Path("preempt").touch()
    with pytest.raises(SystemExit, match="143"):
        srforge("train", config, "hooks=[{_target: preempter.Preempt}]", *overrides)


def scores(srforge, model, *overrides):
    status, out, errors = srforge("test", model, *overrides, "--json")
    assert status == 0, errors
    return json.loads(out)


def test_a_run_that_stopped_in_its_first_epoch_gains_a_hook_and_a_test_set(project, srforge):
    config = project()
    assert srforge("train", config, "--out", "whole")[0] == 0
    start = "training.init_from=whole/model_last.safetensors"
    assert srforge("train", config, start, "--out", "tuned")[0] == 0
    preempted(srforge, config, start, "training.snapshot_every=1")
    assert scores(srforge, snapshot(1), TEST_SET)
    status, _, errors = srforge("train", config, start, "system.seed=1")
    assert status == 2 and "system.seed: was 0, now 1\nChoose" in errors
    shutil.rmtree("whole")
    status, _, errors = srforge("train", config, start, TEST_SET, f"hooks=[{CLIP}]")
    assert status == 0 and "at epoch 0, after step 1" in errors
    torch.testing.assert_close(read_weights(RUN), read_weights("tuned"), rtol=0, atol=0)
    assert scores(srforge, RUN)


def test_a_hook_may_come_or_go_but_not_change_nor_be_claimed_afterwards(project, srforge):
    config = project("training_runner: {_target: TrainingEpochRunner}\n")
    assert srforge("train", config, "training.epochs=1")[0] == 0
    assert srforge("train", config, f"training_runner.params.hooks=[{CLIP}]")[0] == 0
    changed = f"training_runner.params.hooks=[{CLIP.replace('9', '1')}]"
    status, _, errors = srforge("train", config, changed, "training.epochs=3")
    assert status == 2 and "max_norm: was 9, now 1" in errors
    status, _, errors = srforge("train", config)
    assert status == 0 and "ended with other hooks" in errors
    assert "max_norm" in (RUN / "config.yaml").read_text()
    assert srforge("train", config, "training.epochs=3")[0] == 0
    assert srforge("train", config, "training.epochs=3", TEST_SET)[0] == 0
    assert "test" in load(RUN / "config.yaml").dataset and len(read_history(RUN)) == 3


def test_a_test_set_that_the_run_validates_on_may_not_change(project, srforge):
    validation = "  validation: ${ref:dataset.test}\n  test:\n"
    config = project(replace={"  validation:\n": validation})
    assert srforge("train", config, "training.epochs=1")[0] == 0
    status, _, errors = srforge("train", config, "dataset.test.params.max_value=100")
    assert status == 2 and "dataset.test.params.max_value" in errors


def test_a_run_that_has_lost_its_history_goes_on_and_is_reported(project, srforge):
    assert srforge("train", project())[0] == 0
    for path in RUN.glob("*.jsonl"):
        path.unlink()
    status, out, errors = srforge("train", project(), "training.epochs=3")
    assert status == 0 and "Report:" in out and "2 earlier epochs are missing" in errors


def test_snapshots_are_tested_predicted_and_averaged(project, srforge):
    options = "training.epochs=4", "training.snapshot_every=2", "training.snapshots_kept=3"
    assert srforge("train", project(), *options, TEST_SET)[0] == 0
    assert sorted(RUN.glob("model_step*")) == [snapshot(4), snapshot(6), snapshot(8)]
    last = RUN / "model_last.safetensors"
    assert scores(srforge, snapshot(8)) == scores(srforge, last) != scores(srforge, snapshot(4))
    for name, model in ("a.png", snapshot(8)), ("b.png", last):
        assert srforge("predict", model, "data/lr/a.png", name)[0] == 0
    assert read_image("a.png").pixels.equal(read_image("b.png").pixels)

    for more, steps in ([], (4, 6, 8)), (["--last", 2], (6, 8)):
        assert srforge("average", RUN, *more)[0] == 0
        parts = [read_weights(snapshot(step)) for step in steps]
        for name, weight in read_weights(RUN / "model_average.safetensors").items():
            expected = np.mean([part[name].numpy() for part in parts], 0, np.float64)
            np.testing.assert_allclose(weight, expected, rtol=1e-7)
    assert scores(srforge, RUN / "model_average.safetensors")
    assert srforge("average", snapshot(4), last, "--out", "two.safetensors")[0] == 0
    assert read_description("two.safetensors") == read_description(last)
    assert srforge("predict", "two.safetensors", "data/lr/a.png", "c.png")[0] == 0


def test_runs_are_averaged_only_if_they_started_from_the_same_weights(project, srforge):
    for out, more in ("a", []), ("b", []), ("tuned", ["training.init_from=a"]):
        assert (
            srforge("train", project(), f"system.seed={ord(out[0])}", *more, "--out", out)[0] == 0
        )
    a, b, tuned = (f"{run}/model_last.safetensors" for run in ("a", "b", "tuned"))
    assert srforge("average", a, tuned)[0] == 0
    status, _, errors = srforge("average", a, b)
    assert status == 2 and "unrelated" in errors


def test_an_average_keeps_counters_and_masks_and_refuses_what_does_not_belong(project, srforge):
    def write(name, value, size=1, **description):
        weights = {"w": torch.full([size], value / 1), "n": torch.tensor(value)}
        save_model(f"{name}.safetensors", weights | {"m": torch.tensor(-torch.inf)}, description)
        return f"{name}.safetensors"

    a, b = write("a", 1), write("b", 4)
    assert srforge("average", a, b)[0] == 0
    found = {name: w.tolist() for name, w in read_weights("model_average.safetensors").items()}
    assert found == {"w": [2.5], "n": 4, "m": -torch.inf}
    for arguments, message in [
        ([], "none was named"),
        ([a], "at least two"),
        (["data"], "holds no snapshots"),
        ([a, b, "--last", 1], "no folder"),
        ([a, "train.yaml"], "no model file"),
        ([a, write("wide", 1, size=2)], "another model"),
        ([a, write("other", 1, model="EDSR")], "another model"),
        ([a, write("units", 1, scaling={"lr": {"max_value": 10000}})], "another model"),
        ([a, b, "--out", b, "--overwrite"], "is an input"),
        ([a, b, "--out", "wide.safetensors"], "did not write"),
        ([a, b, "--out", "mean.pth"], "must end in"),
    ]:
        status, _, errors = srforge("average", *arguments)
        assert status == 2 and message in errors


def test_milestones_halve_the_rate_at_their_steps_also_across_a_stop(project, srforge):
    options = "training.lr=0.008", "training.lr_milestones=[1, 4, 5]", "training.epochs=3"
    preempted(srforge, project(), *options)
    assert srforge("train", project(), *options)[0] == 0
    assert [record["lr"] for record in read_history(RUN)] == [0.004, 0.004, 0.001]
    assert srforge("train", RUN / "config.yaml", "--out", "again")[0] == 0
    assert read_history("again")[-1]["lr"] == 0.001


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.lr_milestones=3"], "lists the steps"),
        (["training.lr_milestones=[0.5]"], "lists the steps"),
        (["training.lr_milestones=[4000]"], "never act"),
        (["training.lr_milestones=[2]", "lr_scheduler._target=WarmupCosine"], "of its own"),
        (["training.snapshot_every=0"], "must be from 1"),
        (["training.checkpoint_minutes=-1"], "must be from 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, srforge, overrides, message):
    status, _, errors = srforge("check", project(), *overrides)
    assert status == 2 and message in errors
