"""Runs on sets that are too large to be read before the first step."""

import gc
import json
import logging
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from srforge.dataset.batching import decoded
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.errors import UserError
from srforge.experiment import check, train
from srforge.files import write_image
from srforge.training import TrainingEpochRunner
from tests.dataset.test_large_sets import damage, kept
from tests.training.toys import assert_same_run

ONE_PASS = {"steps_per_epoch: 2, batch_size: 2": "batch_size: 4"}


@pytest.fixture
def large(project, monkeypatch):
    monkeypatch.setattr(decoded, "SMALL_COUNT", 10)
    for n in range(37):
        write_image(f"data/train/{n}.png", torch.randint(256, (3, 24, 24), dtype=torch.uint8))
    return project(replace=ONE_PASS)


@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_the_first_step_comes_before_most_files_are_decoded(suffix, project, monkeypatch):
    monkeypatch.setattr(decoded, "SMALL_COUNT", 10)
    pixels = torch.rand(3, 16, 16) if suffix == "npy" else torch.ones(3, 16, 16).byte()
    write_image(first := Path(f"many/0.{suffix}"), pixels)
    for n in range(1, 400):
        first.with_stem(str(n)).hardlink_to(first)
    reads, read = [], FileDataset._read
    monkeypatch.setattr(FileDataset, "_read", lambda d, i: reads.append(i) or read(d, i))
    monkeypatch.setattr(TrainingEpochRunner, "_guarded_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(project(replace={"data/train": "many"}))
    assert len(reads) < 100


def test_a_run_that_loses_its_disk_is_saved_and_resumes_with_other_budgets(large, monkeypatch):
    train(large, out="whole")
    step, steps = TrainingEpochRunner._guarded_step, []

    def unmounting(*given):
        steps.append(None)
        if len(steps) == 2:
            Path("data/train").rename("away")
        return step(*given)

    monkeypatch.setattr(TrainingEpochRunner, "_guarded_step", unmounting)
    monkeypatch.setattr("srforge.dataset.batching.batches.cores", lambda: 1)
    with pytest.raises(UserError, match="No such file"):
        train(large, ["system.memory_gb=0", "system.scratch_gb=0"], "broken")
    Path("away").rename("data/train")
    train(large, ["system.scratch_gb=0.00003"], "broken")
    assert len(steps) == 20
    assert_same_run(Path("whole"), Path("broken"))


def test_a_damaged_file_is_listed_and_may_be_replaced(large, caplog):
    caplog.set_level(logging.INFO)
    damage(file := Path("data/train/7.png"))
    with pytest.raises(UserError, match=r"7\.png"):
        check(large)
    assert train(large, out="run").epochs_trained == 2
    (line,) = Path("run/skipped.jsonl").read_text().splitlines()
    assert json.loads(line)["file"] == str(file.absolute())
    assert "did without 1 damaged file" in caplog.text
    write_image(file, torch.zeros(3, 24, 24, dtype=torch.uint8))
    assert train(large, ["training.epochs=3"], "run").epochs_trained == 1
    assert "has been replaced" in caplog.text
    write_image("data/train/8.png", torch.zeros(3, 24, 24, dtype=torch.uint8))
    with pytest.raises(UserError, match="This data has changed"):
        train(large, ["training.epochs=4"], "run")


def test_a_run_goes_on_with_files_that_were_repaired_before_it_met_them(large):
    bad = [Path(f"data/train/{n}.png") for n in range(2, 16)]
    for file in bad:
        damage(file)
    with pytest.raises(UserError, match="too many to train without"):
        train(large, ["training.batch_size=2"], "run")
    for file in bad[1:]:
        write_image(file, torch.zeros(3, 24, 24, dtype=torch.uint8))
    bad[0].unlink()
    with pytest.raises(UserError, match=r"delete the line dataset\.training under _data"):
        train(large, ["training.batch_size=2"], "run")
    lines = (config := Path("run/config.yaml")).read_text().splitlines(keepends=True)
    config.write_text("".join(line for line in lines if "  dataset.training: {" not in line))
    assert train(large, ["training.batch_size=2"], "run").epochs_trained == 2
    bad[1].unlink()
    with pytest.raises(UserError, match="It had 39 samples, not 38"):
        train(large, ["training.batch_size=2", "training.epochs=3"], "run")


def test_a_damaged_file_among_those_that_are_tried_is_skipped_too(large, monkeypatch):
    monkeypatch.setattr("srforge.experiment.checks.check.stores_integers", lambda _: False)
    damage(Path("data/train/2.png"))
    assert train(large, out="run").epochs_trained == 2
    assert "2.png" in Path("run/skipped.jsonl").read_text()


def test_scratch_is_kept_for_a_resume_and_removed_when_the_run_has_finished(large, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(TrainingEpochRunner, "_guarded_step", lambda *_: 1 / 0)
        train(large)
    gc.collect()
    assert kept(Path())
    train(large)
    gc.collect()
    assert not kept(Path())


@pytest.mark.parametrize("value", ["-1", "8e9", "lots"])
def test_a_budget_must_be_in_gigabytes(value, project):
    with pytest.raises(UserError, match="memory_gb"):
        check(project(), [f"system.memory_gb={value}"])
