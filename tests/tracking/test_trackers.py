"""Each tracker, through its real client."""

import json
import math

import pytest

from srforge.errors import DivergedError
from srforge.metrics import L1, MSE, LossScheduler
from srforge.tracking import (
    LocalTracker,
    NullTracker,
    TensorBoardTracker,
    Tracker,
    WandbTracker,
    read_history,
)
from srforge.training import BatchImageLogger, BatchImageSaver, Hook, LossLogger, PyTorchModelSaver
from tests.training.toys import batch, scale_trainer, totals


class CrashBeforeSaving(Hook):
    def on_trainer_epoch_finished(self, ctx):
        if ctx.epoch == 1:
            raise KeyboardInterrupt


def train(folder, tracker, hooks=(), values=(3, 1, 2), judge=None):
    hooks = [LossLogger(tracker), PyTorchModelSaver(folder), BatchImageLogger(["x"]), *hooks]
    return scale_trainer(judge=judge, hooks=hooks).train(len(values), [batch(1)], totals(*values))


def train_in_two_sittings(folder, make):
    with pytest.raises(KeyboardInterrupt):
        train(folder, make(), [CrashBeforeSaving()], values=(3, 99, 99))
    train(folder, make())


def test_the_local_history_has_each_epoch_once(tmp_path):
    train_in_two_sittings(tmp_path, LocalTracker)
    history = read_history(tmp_path)
    assert all(record.pop("seconds") > 0 for record in history)
    assert history == [
        {
            "epoch": e,
            "lr": 0.1,
            "training": {"L1": pytest.approx(1 - e / 10)},
            "validation": {"L1": v},
        }
        for e, v in enumerate([3, 1, 2])
    ]


def test_the_history_is_appended_to_and_mended_after_a_broken_write(tmp_path):
    tracker, path = LocalTracker(), tmp_path / "metrics.jsonl"
    tracker.start(tmp_path, [{"epoch": 0}])
    first = path.stat().st_ino
    tracker.log_epoch({"epoch": 1})
    assert path.stat().st_ino == first
    path.write_bytes(path.read_bytes()[:-4])
    assert read_history(tmp_path) == [{"epoch": 0}]
    tracker.log_epoch({"epoch": 2})
    assert read_history(tmp_path) == [{"epoch": epoch} for epoch in range(3)]


def test_nan_is_written_as_null(tmp_path):
    with pytest.raises(DivergedError):
        train(tmp_path, None, values=[math.nan])
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert read_history(tmp_path)[0]["validation"] == {"L1": None}
    assert json.loads((tmp_path / "summary.json").read_text())["best_epoch"] is None


def test_a_tracker_added_on_resuming_gets_the_whole_history(tmp_path):
    train(tmp_path, NullTracker(), values=(3, 1))
    train(tmp_path, LocalTracker(tmp_path / "elsewhere"))
    assert [record["epoch"] for record in read_history(tmp_path / "elsewhere")] == [0, 1, 2]


@pytest.mark.parametrize("method", ["start", "log_epoch", "log_image", "set_summary", "finish"])
def test_a_failing_tracker_ends_neither_the_run_nor_the_others(tmp_path, caplog, method):
    def fail(*_):
        raise ConnectionError("no route")

    broken = type("Broken", (Tracker,), {method: fail})()
    assert train(tmp_path, [broken, LocalTracker()]) == 3
    assert len(read_history(tmp_path)) == 3
    assert caplog.text.count(f"Broken failed in {method} (ConnectionError: no route)") == 1


def test_tensorboard_shows_each_epoch_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_in_two_sittings(tmp_path, TensorBoardTracker)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("validation/L1")] == [(0, 3), (1, 1), (2, 2)]
    for key in ("best_epoch", "best_losses.raw.L1", "best_per_metric.L1.epoch"):
        assert events.Scalars(f"summary/{key}")[-1].value == 1
    assert events.Images("sample_0")[-1].step == 2


def test_wandb_continues_one_run_with_the_summary_keys(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for place in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{place}_DIR", str(tmp_path / place))
    wandb = pytest.importorskip("wandb")
    seen = []

    class Peek(Hook):
        def on_training_ended(self, ctx):
            seen.append((wandb.run.id, dict(wandb.run.summary)))

    try:
        for values in ((3,), (3, 1, 2)):
            train(tmp_path, WandbTracker("test", mode="offline"), [Peek()], values)
        judge = LossScheduler({0: L1(), 1: MSE()})
        train(tmp_path / "switch", WandbTracker("test", mode="disabled"), [], (3,), judge)
        assert not (tmp_path / "switch" / "wandb_id").exists()
        train(tmp_path / "switch", WandbTracker("test", mode="offline"), [Peek()], judge=judge)
    finally:
        wandb.teardown()

    assert "failed in" not in caplog.text
    (first_id, _), (second_id, summary), (other_id, switched) = seen
    assert first_id == second_id != other_id
    assert switched["validation/L1"] == 3  # Of the epoch in which W&B was disabled.
    assert [key for key in switched if ".raw." in key] == ["best_losses.raw.MSE"]
    expected = {"epoch": 2, "validation/L1": 2, "best_epoch": 1, "best_losses.raw.L1": 1}
    expected |= {"best_per_metric.L1.value": 1, "best_per_metric.L1.epoch": 1}
    assert {key: summary[key] for key in expected} == expected
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/images/**/*.png"))


@pytest.mark.parametrize("text", ["mine", '{"epoch": 0, "loss": 1}\n', '{"epoch": 0}', "[1]\n2\n"])
def test_another_programs_files_are_kept(tmp_path, caplog, text):
    picture = tmp_path / "logs/images/epoch_0000/sample_0.png"
    picture.parent.mkdir(parents=True)
    for path in (picture, tmp_path / "logs/metrics.jsonl"):
        path.write_text(text)
    for run in "ab":
        saver = BatchImageSaver(tmp_path / "logs", ["x"])
        train(tmp_path / run, LocalTracker(tmp_path / "logs"), [saver], values=[1])
    assert picture.read_text() == (tmp_path / "logs/metrics.jsonl").read_text() == text
    assert "will not replace it" in caplog.text
    assert len(list(picture.parent.glob("*.png"))) == 2


def test_a_history_of_our_own_is_renewed_outside_the_run_folder(tmp_path):
    train_in_two_sittings(tmp_path / "run", lambda: LocalTracker(tmp_path / "logs"))
    assert [each["validation"]["L1"] for each in read_history(tmp_path / "logs")] == [3, 1, 2]


def test_another_programs_wandb_id_is_kept(tmp_path):
    pytest.importorskip("wandb")
    (tmp_path / "wandb_id").write_text("mine")
    with pytest.raises(ValueError, match="will not replace it"):
        WandbTracker(mode="offline").start(tmp_path, [])
