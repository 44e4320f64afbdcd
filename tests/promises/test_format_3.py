"""A run folder of checkpoint format 3, stopped in mid-epoch, and the scores of an unbroken twin.

Never write these files again: they stand for the runs on users' disks.
"""

import json
import shutil
from pathlib import Path

import pytest

from srforge import experiment
from srforge.tracking import read_history
from srforge.training import read_checkpoint
from tests.promises.test_stored_runs import ON_CPU, release  # noqa: F401

FROZEN = Path(__file__).parent / "format_3"
EXPECTED = json.loads((FROZEN / "scores.json").read_text())


@pytest.fixture(autouse=True)
def _beside_the_data(release):  # noqa: F811
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)


def test_it_resumes_within_its_epoch(caplog):
    caplog.set_level("INFO", "srforge")
    assert read_checkpoint("run/checkpoint_last.pth")["format_version"] == 3
    assert experiment.train("run.yaml", [ON_CPU], "run").epochs_trained == 1
    assert "at epoch 1, after step 14" in caplog.text
    for now, then in zip(read_history("run"), EXPECTED["unbroken"], strict=True):
        for part in then:
            assert now[part] == pytest.approx(then[part], rel=2e-4)


def test_its_snapshot_is_tested():
    (scored,) = experiment.evaluate_run("run/model_step_00000012.safetensors", [ON_CPU])
    assert scored.results["model"].summary == pytest.approx(EXPECTED["snapshot"], rel=1e-3)


def test_a_released_run_moves_on_to_it_with_a_new_hook_and_test_set():
    hook = "hooks=[{_target: GradientClip, params: {max_norm: 9}}]"
    more = hook, "dataset.test.params.folders.hr=data/val", "training.snapshot_every=1"
    before = read_history("runs/finished")
    run = experiment.train("finished.yaml", [ON_CPU, "training.epochs=3", *more]).folder
    state = read_checkpoint(run / "checkpoint_last.pth")
    assert state["format_version"] == 3 and read_history(run)[:2] == before
    # Its snapshots count the steps of the release too.
    steps = int(state["runner"]["updates"][0]["optimizer"]["state"][0]["step"])
    assert max(run.glob("model_step_*")).stem == f"model_step_{steps:08}"
