"""Stopping a run in every way, and going on as if nothing had happened."""

import json
import logging
import math
import os
import random
import shutil
import signal
import sys
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from srforge.data import Entry
from srforge.errors import BadFileError, BadTypeError
from srforge.files.weights import read_description, read_weights
from srforge.metrics import L1
from srforge.tracking import read_history
from srforge.training import (
    Hook,
    LossLogger,
    PyTorchModelSaver,
    RunFolder,
    TrainingEpochRunner,
    ValidationLossDidNotImprove,
    WarmupCosine,
    read_checkpoint,
)
from tests.training.toys import (
    SCORED,
    ByEpoch,
    Crash,
    Steps,
    assert_same_run,
    batch,
    exit_code,
    network,
    picture_batches,
    scale_trainer,
    start,
    totals,
    train_everything,
)

STEP = [batch(1)]
FORMATS = Path(__file__).parent / "formats"


def halving_trainer(folder, hooks=(), **options):
    hooks = [LossLogger(), PyTorchModelSaver(folder, {"model": "Scale"}), *hooks]
    options.setdefault("schedule", lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))
    return scale_trainer(hooks=hooks, **options)


def files_of(folder):
    return {p.name: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.glob("[!.]*")}


def test_the_checkpoint_holds_the_rate_of_the_next_epoch(tmp_path, device):
    halving_trainer(tmp_path).train(2, STEP, STEP)
    trainer = halving_trainer(tmp_path, device=device)
    assert trainer.train(4, STEP, STEP) == 2
    assert trainer.model.w.item() == pytest.approx(0.8125)
    assert [record["lr"] for record in read_history(tmp_path)] == [0.1, 0.05, 0.025, 0.0125]


@pytest.mark.parametrize("adversarial", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_is_bit_identical(tmp_path, adversarial, precision):
    options = {"adversarial": adversarial, "precision": precision}
    train_everything(tmp_path / "whole", 5, **options)
    for epoch in (0, 1, 3):
        with pytest.raises(KeyboardInterrupt):
            train_everything(tmp_path / "broken", 5, [Crash(epoch)], **options)
    train_everything(tmp_path / "broken", 5, **options)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


class Assassin(Hook):
    """Sends SIGKILL after a share of the function calls that an epoch, or its saving, makes.

    The first epoch of a process measures that number, and the second is hit.
    """

    def __init__(self, share, during_save):
        self.share, self.during_save = share, during_save
        self.calls, self.fatal = 0, math.inf

    def tick(self, *_):
        self.calls += 1
        if self.calls >= self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_start(self, ctx):
        if ctx.training:
            self.fatal = self.share * self.calls if self.calls else math.inf
            self.calls = 0
            sys.setprofile(None if self.during_save else self.tick)

    def on_trainer_epoch_finished(self, ctx):
        if self.during_save:
            # Counting only calls into files spreads the kills over all that is written.
            sys.setprofile(lambda frame, *_: "pathlib" in frame.f_code.co_filename and self.tick())


def _kill_twenty_times(whole, run, epochs):
    train_everything(whole, epochs)  # This also warms up the process from which the others fork.
    shares, cut_off = random.Random(0), 0
    for attempt in range(20):
        assassin = Assassin(shares.uniform(0, 0.9), during_save=attempt % 2)
        victim = get_context("fork").Process(
            target=train_everything, args=(run, epochs, [assassin])
        )
        victim.start()
        assert exit_code(victim) == -signal.SIGKILL
        cut_off += any(run.glob(".partial-*"))
    assert cut_off >= 3
    train_everything(run, epochs)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_twenty_kills_end_where_an_unbroken_run_does(tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "killed"
    assert exit_code(start(_kill_twenty_times, whole, run, 42), timeout=300) == 0
    assert not any(run.glob(".partial-*"))
    assert_same_run(run, whole)


def test_a_checkpoint_is_no_larger_after_more_epochs(tmp_path):
    def size(epochs):
        halving_trainer(tmp_path).train(epochs, STEP, STEP)
        return (tmp_path / "checkpoint_last.pth").stat().st_size

    assert size(2) == size(20)


@pytest.mark.parametrize("deleted", ["metrics.jsonl", "checkpoint_history.jsonl", "*.jsonl"])
def test_either_file_of_the_history_mends_the_other(tmp_path, caplog, deleted):
    halving_trainer(tmp_path).train(2, STEP, STEP)
    for path in tmp_path.glob(deleted):
        path.unlink()
    trainer = halving_trainer(tmp_path)
    trainer.train(3, STEP, STEP)
    lost = deleted == "*.jsonl"
    assert [r["lr"] for r in read_history(tmp_path)] == [
        *([None] * 2 if lost else [0.1, 0.05]),
        0.025,
    ]
    assert ("2 earlier epochs are missing" in caplog.text) == lost
    assert trainer.model.w.item() == pytest.approx(0.825)


def test_the_history_keeps_values_that_are_not_finite_and_follows_an_earlier_checkpoint(tmp_path):
    halving_trainer(tmp_path).train(4, STEP, totals(math.inf, 1, 2, 3))
    shutil.copy(tmp_path / "checkpoint_best.pth", tmp_path / "checkpoint_last.pth")
    for epochs in (3, 4):
        trainer = halving_trainer(tmp_path)
        trainer.train(epochs, STEP, totals(0, 0, 5, 6))
    assert [record["validation"]["L1"] for record in trainer.history] == [math.inf, 1, 5, 6]


def test_an_unvalidated_epoch_of_format_2_is_not_trained_again(tmp_path):
    class Fail(Hook):
        def on_epoch_end(self, ctx):
            assert ctx.training

    def as_format_2(name):
        lines = (tmp_path / "checkpoint_history.jsonl").read_text().strip()
        torch.save(torch.load(last) | {"format_version": 2, "history": lines}, tmp_path / name)

    last = tmp_path / "checkpoint_last.pth"
    halving_trainer(tmp_path).train(1, STEP, STEP)
    as_format_2("finished")
    with pytest.raises(AssertionError):
        halving_trainer(tmp_path, [Fail()]).train(2, STEP, STEP)
    as_format_2("checkpoint_unvalidated.pth")
    (tmp_path / "finished").replace(last)
    trainer = halving_trainer(tmp_path, [steps := Steps()])
    trainer.train(3, STEP, STEP)
    assert steps.taken == [(2, 0)] and trainer.model.w.item() == pytest.approx(0.825)
    assert not (tmp_path / "checkpoint_unvalidated.pth").exists()


def test_a_finished_run_is_left_alone(tmp_path):
    halving_trainer(tmp_path).train(2, STEP, STEP)
    before = files_of(tmp_path)
    assert [halving_trainer(tmp_path).train(epochs, STEP, STEP) for epochs in (2, 1)] == [0, 0]
    assert files_of(tmp_path) == before


def test_files_that_a_crash_kept_from_following_the_last_checkpoint_are_made(tmp_path):
    halving_trainer(tmp_path / "whole").train(2, STEP, STEP)
    halving_trainer(tmp_path / "cut").train(1, STEP, STEP)
    for name in ("metrics.jsonl", "checkpoint_history.jsonl", "checkpoint_last.pth"):
        shutil.copy(tmp_path / "whole" / name, tmp_path / "cut")
    assert halving_trainer(tmp_path / "cut").train(2, STEP, STEP) == 0
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_stopping_plateau_and_best_carry_over(tmp_path):
    def trainer():
        return halving_trainer(
            tmp_path,
            schedule=lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1),
            stop_condition=ValidationLossDidNotImprove(3),
        )

    validation = totals(1, 2, 2, 2, 0, 0)
    assert [trainer().train(epochs, STEP, validation) for epochs in (2, 6, 6)] == [2, 2, 0]
    assert [record["lr"] for record in read_history(tmp_path)] == [0.1, 0.1, 0.1, 0.05]
    assert read_weights(tmp_path)["w"].item() == pytest.approx(0.9)


def test_more_epochs_stretch_the_default_schedule(tmp_path, caplog):
    caplog.set_level(logging.INFO, "srforge")
    for epochs in (2, 4):
        halving_trainer(tmp_path, schedule=WarmupCosine).train(epochs, STEP, STEP)
    expected = [0.1, 0.05, 0.05, 0.05 * (1 + math.cos(0.75 * math.pi))]
    assert [record["lr"] for record in read_history(tmp_path)] == pytest.approx(expected)
    assert caplog.text.count("recomputed for 4 steps instead of 2") == 1


def test_optimizer_state_follows_its_parameters_into_another_layout():
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        model = network(dropout=0)
        model.wrapped[4] = torch.nn.Conv2d(4, 4, 3, padding=1)
        runner = TrainingEpochRunner(torch.optim.AdamW(model.parameters(), 0.01), "cpu")
        for epoch in range(2):
            runner.run_epoch(model, picture_batches(3), epoch, L1().set_io(SCORED))
            model.to(memory_format=layout)
        results.append(model.wrapped[4].weight)
    torch.testing.assert_close(*results)


def _train_on_a_full_disk(folder, size):
    import resource

    for limit in (size - 100, size // 10):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(BadFileError, match=r"could not be saved.*File too large"):
            halving_trainer(folder).train(4, STEP, STEP)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_reported_and_loses_nothing(tmp_path):
    halving_trainer(tmp_path).train(2, STEP, STEP)
    before = files_of(tmp_path)
    size = len(before["checkpoint_last.pth"][0])
    assert exit_code(start(_train_on_a_full_disk, tmp_path, size)) == 0
    unlogged = {"metrics.jsonl": None, "checkpoint_history.jsonl": None}
    assert files_of(tmp_path) | unlogged == before | unlogged
    trainer = halving_trainer(tmp_path)
    trainer.train(4, STEP, STEP)
    assert trainer.model.w.item() == pytest.approx(0.8125)
    assert [record["epoch"] for record in read_history(tmp_path)] == [0, 1, 2, 3]


def test_an_unwritable_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    trainer = halving_trainer(tmp_path / "file" / "run")
    with pytest.raises(BadFileError, match="cannot be written"):
        trainer.train(1, STEP, STEP)
    assert trainer.model.w.item() == 1


def _find_locked(folder):
    with pytest.raises(BadFileError, match="Another process is training"):
        halving_trainer(folder).train(1, STEP, STEP)


def test_two_processes_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path) as folder:
        halving_trainer(folder).train(1, STEP, STEP)
        assert exit_code(start(_find_locked, tmp_path)) == 0
    assert halving_trainer(tmp_path).train(2, STEP, STEP) == 1


def test_state_that_could_not_be_loaded_is_refused_before_training(tmp_path):
    class KeepsPath(Hook):
        def state_dict(self):
            return {"where": tmp_path}

    trainer = halving_trainer(tmp_path, [KeepsPath()])
    with pytest.raises(BadTypeError, match=r"KeepsPath\.0\.where holds a \w*Path"):
        trainer.train(1, STEP, STEP)
    assert trainer.model.w.item() == 1


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save(Payload(path.with_name("executed")), path), "damaged"),
        (lambda path: torch.save(torch.load(path) | {"format_version": 9}, path), "version 9"),
        (lambda path: torch.save(torch.load(path) | {"model": {}}, path), "does not fit"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_kept(tmp_path, damage, message):
    halving_trainer(tmp_path).train(1, STEP, STEP)
    damage(tmp_path / "checkpoint_last.pth")
    before = files_of(tmp_path)
    with pytest.raises(BadFileError, match=message):
        halving_trainer(tmp_path).train(2, STEP, STEP)
    assert files_of(tmp_path) == before


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The file is two epochs of `halving_trainer(folder, ema=0.1)`."""
    shutil.copy(FORMATS / "checkpoint_v1.pth", tmp_path / "checkpoint_last.pth")
    assert read_checkpoint(tmp_path / "checkpoint_last.pth")["format_version"] == 1
    trainer = halving_trainer(tmp_path, ema=0.1)
    assert trainer.train(4, STEP, STEP) == 2
    assert trainer.model.w.item() == pytest.approx(0.8125)
    averages = [record["validation"]["L1"] for record in read_history(tmp_path)]
    assert averages == pytest.approx([0.91, 0.856, 0.8281, 0.81406])


@pytest.mark.parametrize(("later", "best"), [(7, 0), (5, 2)])
def test_the_best_model_of_format_1_is_scored_again_in_the_units_of_files(tmp_path, later, best):
    def train(epochs, steps):
        plateau = lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1)  # noqa: E731
        stop = ValidationLossDidNotImprove(2)
        trainer = halving_trainer(tmp_path, schedule=plateau, stop_condition=stop)
        trainer.validation_epoch_runner.to_file_units = steps
        # The error is w + offset, and w falls by 0.1 in each epoch.
        offsets = [2.1, 4, later / 2 - 0.7, 9]
        loader = ByEpoch(Entry(batch(1), y=torch.full((1, 1, 1, 1), -each)) for each in offsets)
        trainer.train(epochs, STEP, loader)
        return trainer

    def double(entry):
        seen.append(entry.x.item())
        return Entry(entry, x=2 * entry.x, y=2 * entry.y)

    train(2, [])
    path, seen = tmp_path / "checkpoint_last.pth", []
    torch.save(torch.load(path) | {"format_version": 1}, path)
    assert not train(3, [double]).stopped
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["best_epoch"] == best
    assert summary["best_losses"]["total"] == pytest.approx(min(6, later))
    assert summary["best_per_metric"]["L1"] == pytest.approx(
        {"value": min(6, later), "epoch": best}
    )
    assert read_weights(tmp_path)["w"].item() == pytest.approx(0.9 - best / 10)
    assert seen == pytest.approx([0.8, 0.9, 0.7])  # The trial, the best model and epoch 2.
    train(4, [double])
    assert seen[3:] == pytest.approx([0.7, 0.6])


def test_format_1_keeps_its_patience_if_the_scores_are_the_same(tmp_path):
    def train(epochs):
        trainer = halving_trainer(tmp_path, stop_condition=ValidationLossDidNotImprove(2))
        return trainer.train(epochs, STEP, totals(1, 2, 2, 2))

    train(2)
    path = tmp_path / "checkpoint_last.pth"
    torch.save(torch.load(path) | {"format_version": 1}, path)
    assert train(4) == 1


def test_a_model_file_of_format_1_loads():
    assert read_description(FORMATS / "model_v1.safetensors") == {"model": "Scale"}
    assert read_weights(FORMATS / "model_v1.safetensors")["w"].item() == pytest.approx(0.856)
