"""Stopping within an epoch: no step is lost or taken twice, and the result is the same."""

import multiprocessing
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from srforge import metrics
from srforge.data import Entry
from srforge.dataset import TrainingBatches
from srforge.files.weights import read_description, read_weights
from srforge.metrics import MetricEntry
from srforge.tracking import read_history
from srforge.training import Hook, LossLogger, ProgressBar, PyTorchModelSaver, read_checkpoint
from tests.training.toys import (
    Noisy,
    Send,
    Steps,
    assert_same_run,
    batch,
    exit_code,
    scale_trainer,
    start,
    train_everything,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
ENDS = (KeyboardInterrupt, SystemExit)
TEN = [batch(1)] * 10


@pytest.fixture(autouse=True)
def _ctrl_c_is_not_ignored():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def falling(folder, hooks=(), saving=(), **options):
    """On `TEN`, `w` falls from 1 by 0.01 in each step."""
    hooks = [LossLogger(), PyTorchModelSaver(folder, **dict(saving)), *hooks]
    return scale_trainer(lr=0.01, hooks=hooks, **options)


def saved_steps(folder):
    state = read_checkpoint(folder / "checkpoint_last.pth")
    assert state["model"]["w"].item() == pytest.approx(1 - state["schedules"]["steps"] / 100)
    return state["schedules"]["steps"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_saves_at_the_end_of_its_step(tmp_path, caplog, device, name):
    number = getattr(signal, name)
    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit) as ended:
        falling(tmp_path, [Send(number, epoch=1, batch=2)], device=device).train(2, TEN, TEN[:1])
    assert name == "SIGINT" or ended.value.code == 128 + number
    assert signal.getsignal(number) is before
    assert saved_steps(tmp_path) == 13
    assert "after step 13" in caplog.text and "The same command resumes" in caplog.text
    falling(tmp_path, [steps := Steps()], device=device).train(2, TEN, TEN[:1])
    assert steps.taken == [(1, n) for n in range(3, 10)] and saved_steps(tmp_path) == 20
    assert [r["training"]["L1"] for r in read_history(tmp_path)] == pytest.approx([0.955, 0.855])


def test_a_second_ctrl_c_stops_at_once_but_a_second_sigterm_does_not(tmp_path):
    for number, steps in (signal.SIGINT, 10), (signal.SIGTERM, 13):
        with pytest.raises(ENDS):
            falling(tmp_path, [Send(number, number, epoch=1, batch=2)]).train(2, TEN, TEN[:1])
        assert saved_steps(tmp_path) == steps


def test_a_signal_that_the_program_handles_is_left_to_it(tmp_path):
    seen = []
    usual = signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    try:
        assert falling(tmp_path, [Send(signal.SIGUSR1)]).train(1, TEN, TEN[:1]) == 1
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert seen == [1]


def test_a_signal_ends_a_validation_at_once_and_the_last_saving_after_it(tmp_path):
    class Late(Hook):
        def on_trainer_epoch_finished(self, ctx):
            signal.raise_signal(signal.SIGTERM)

    send = Send(signal.SIGTERM, batch=1, point="on_post_step", training=False)
    with pytest.raises(SystemExit):
        falling(tmp_path, [send]).train(1, TEN, TEN)
    assert saved_steps(tmp_path) == 10 and not (tmp_path / "summary.json").exists()
    with pytest.raises(SystemExit):
        falling(tmp_path, [steps := Steps(), Late()]).train(1, TEN, TEN)
    assert not steps.taken and (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("point", "steps"), [("on_post_step", 1), ("on_trainer_epoch_finished", 10)]
)
def test_a_signal_loses_nothing_while_a_hook_scores_a_set_of_its_own(tmp_path, point, steps):
    def score(_):
        signal.raise_signal(signal.SIGTERM)
        trainer.validation_epoch_runner.run_epoch(trainer.model, TEN, 0, metrics.L1(), hooks=False)

    setattr(hook := Hook(), point, lambda ctx: getattr(ctx, "training", True) and score(ctx))
    trainer = falling(tmp_path, [hook])
    with pytest.raises(SystemExit):
        trainer.train(2, TEN, TEN[:1])
    assert saved_steps(tmp_path) == steps


def test_a_hook_that_is_added_in_mid_epoch_starts_it_and_is_then_restored(tmp_path):
    class Count(Hook):
        seen = None

        def on_epoch_start(self, ctx):
            self.seen = 0 if ctx.training else self.seen

        def on_pre_step(self, ctx):
            self.seen += ctx.training

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    for hooks in [Send(signal.SIGTERM, batch=2)], [Count(), Send(signal.SIGTERM, batch=5)]:
        with pytest.raises(SystemExit):
            falling(tmp_path, hooks).train(1, TEN, TEN[:1])
    falling(tmp_path, [count := Count()]).train(1, TEN, TEN[:1])
    assert count.seen == 7


def test_the_same_trainer_goes_on_after_ctrl_c_also_on_a_thread(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("srforge.progress.QUIET_SECONDS", 0)
    trainer = falling(tmp_path, [Send(signal.SIGINT, batch=2)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train(2, TEN, TEN[:1])
    with ThreadPoolExecutor() as pool:
        assert pool.submit(trainer.train, 2, TEN, TEN[:1]).result() == 2
    assert saved_steps(tmp_path) == 20 and "saved batch: 1/3" in capsys.readouterr().err


class Moody(Hook):
    """Changes the weights and itself as an epoch starts, and pools a score its own way."""

    epochs = 0

    def on_epoch_start(self, ctx):
        if ctx.training:
            self.epochs += 1
            self.mood = self.epochs + random.random()
            self.sums.total = torch.zeros(())
            next(ctx.model.parameters()).data.mul_(0.9)

    def on_post_forward(self, ctx):
        term = ctx.entry.sr.mean((1, 2, 3)) * (self.mood + self.sums.total)
        ctx.scores["mood"] = MetricEntry(term, True, 0.01)
        ctx.scores["most"] = MetricEntry(term, True, 0, torch.max, "cat", "custom")
        self.sums.total += 1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Sums(Hook):
    total = torch.zeros(())

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def moody():
    hook = Moody()
    hook.sums = Sums()
    return [hook, hook.sums]


LOADERS = {
    "own generator": lambda: None,
    "global generator": lambda: DataLoader(Noisy(9), 2, shuffle=True, collate_fn=Entry.collate),
    "batches": lambda: TrainingBatches(Noisy(9), 2, patch_size=6),
}


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ("own generator", {"adversarial": True, "precision": "fp16"}),
        ("global generator", {}),
        ("batches", {"adversarial": True}),
    ],
)
def test_a_run_that_is_stopped_at_every_step_is_bit_identical(tmp_path, loader, options):
    def train(name, *hooks, **saving):
        hooks = [*moody(), *hooks]
        train_everything(tmp_path / name, 3, hooks, loader=LOADERS[loader](), **options, **saving)

    train("whole", whole := Steps())
    steps = Steps()
    for epoch, last in whole.taken:
        with pytest.raises(SystemExit):
            train("broken", steps, Send(signal.SIGTERM, epoch=epoch, batch=last))
    train("broken", steps)
    assert steps.taken == whole.taken
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    # Two Ctrl-Cs leave what the clock has saved: all but the step that they break.
    steps, (epoch, last) = Steps(), whole.taken[-1]
    with pytest.raises(KeyboardInterrupt):
        train("timed", Send(*[signal.SIGINT] * 2, epoch=epoch, batch=last), checkpoint_minutes=0)
    train("timed", steps)
    assert steps.taken == whole.taken[-1:]
    assert_same_run(tmp_path / "timed", tmp_path / "whole")


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, 200, cycle_momentum=False),
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [50, 90]),
    ],
)
def test_long_epochs_keep_their_rates_their_skipped_steps_and_every_digit(tmp_path, schedule):
    values = torch.rand(100, 3) * 10 ** (torch.rand(100, 3) * 12 - 12)
    values[5] = torch.inf
    loader = [batch(*each) for each in values.tolist()]

    def train(name, *hooks):
        loss = metrics.LossCombiner([metrics.L1(), metrics.MSE(aggregate="micro", weight=0)])
        options = {"loss": loss, "schedule": schedule, "lr_scheduler_interval": "step"}
        falling(tmp_path / name, hooks, **options).train(2, loader, TEN[:1])

    train("whole")
    for epoch, at in (0, 30), (1, 70):
        with pytest.raises(SystemExit):
            train("broken", Send(signal.SIGTERM, epoch=epoch, batch=at))
    train("broken")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_loader_without_a_length_resumes_also_after_its_last_batch(tmp_path):
    class Stream:
        def __iter__(self):
            return iter(TEN)

    for at in (3, 9):
        with pytest.raises(SystemExit):
            falling(tmp_path, [Send(signal.SIGTERM, batch=at)]).train(1, Stream(), TEN[:1])
        assert saved_steps(tmp_path) == at + 1
    falling(tmp_path).train(1, Stream(), TEN[:1])
    (record,) = read_history(tmp_path)
    assert (record["lr"], record["training"]["L1"]) == pytest.approx((0.01, 0.955))


def test_training_batches_are_not_read_again_up_to_the_place(tmp_path):
    class Counted(Noisy):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    def train(*hooks):
        train_everything(tmp_path, 1, hooks, loader=TrainingBatches(Counted(12), 1))

    class Forget(Hook):
        def on_training_began(self, ctx):
            read.clear()  # The trial before training reads too.

    read = []
    with pytest.raises(SystemExit):
        train(Forget(), Send(signal.SIGTERM, batch=8))
    first = set(read)
    train(Forget())
    assert len(first) == 10 and sorted(read) == sorted(set(range(12)) - first)


@pytest.mark.parametrize("kind", ["global generator", "batches"])
def test_a_batch_that_cannot_be_read_costs_no_step(tmp_path, kind):
    class Spoil(Hook):
        def on_post_step(self, ctx):
            if (ctx.epoch, ctx.training) == (1, True):
                type(loader.dataset).__getitem__ = fail_second

    class Mine(Noisy):
        pass

    def fail_second(dataset, index):
        dataset.bad = index if len(calls) == 2 else None  # In the step's second batch.
        calls.append(index)
        return Noisy.__getitem__(dataset, index)

    train_everything(tmp_path / "whole", 2, [whole := Steps()], loader=LOADERS[kind]())
    loader, calls, steps = LOADERS[kind](), [], Steps()
    loader.dataset.__class__ = Mine
    with pytest.raises(OSError, match="cannot be read"):
        train_everything(tmp_path / "run", 2, [steps, Spoil()], loader=loader)
    assert steps.taken[-1] == (1, 1)
    train_everything(tmp_path / "run", 2, [steps], loader=LOADERS[kind]())
    assert steps.taken == whole.taken
    assert_same_run(tmp_path / "run", tmp_path / "whole")


class SignalTheJob(Hook):
    """Signals this process's workers and then itself, within a step, as a scheduler does."""

    def __init__(self, number, itself=True):
        self.number, self.itself = number, itself

    def on_post_forward(self, ctx):
        if (ctx.epoch, ctx.batch_index) == (1, 2):
            workers = multiprocessing.active_children()
            assert workers
            for worker in workers:
                if not (sender := os.fork()):  # A worker spares its parent's SIGTERM an error.
                    os.kill(worker.pid, self.number)
                    os._exit(0)
                os.waitpid(sender, 0)
                os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            signal.raise_signal(signal.SIGCHLD)  # By now it has come, or this stands for it.
            if self.itself:
                signal.raise_signal(self.number)


def _stop_with_workers(folder):
    def train(name, kind, *hooks):
        forked = {"collate_fn": Entry.collate, "multiprocessing_context": "fork"}
        loader = TrainingBatches(Noisy(16), 2, num_workers=1)
        if kind == "loader":
            loader = DataLoader(Noisy(16), 2, shuffle=True, num_workers=1, **forked)
        train_everything(folder / kind / name, 2, hooks, loader=loader)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    cases = [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt), (9, RuntimeError)]
    for kind in ("batches", "loader"):
        train("whole", kind, whole := Steps())
        for number, error in cases:
            steps = Steps()
            with pytest.raises(error):
                train(str(number), kind, steps, SignalTheJob(number, itself=number != 9))
            train(str(number), kind, steps)
            assert steps.taken == whole.taken
            assert_same_run(folder / kind / str(number), folder / kind / "whole")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_workers_that_die_within_a_step_do_not_break_it(tmp_path):
    assert exit_code(start(_stop_with_workers, tmp_path), timeout=300) == 0


def test_a_checkpoint_is_written_every_ten_minutes(tmp_path, monkeypatch):
    class Slow(Hook):
        def on_pre_step(self, ctx):
            found.append(saved_steps(tmp_path) if any(tmp_path.glob("*.pth")) else 0)

    found = []
    clock = SimpleNamespace(monotonic=lambda: 60 * 3 * len(found))
    monkeypatch.setattr("srforge.training.preemption.time", clock)
    falling(tmp_path, [Slow()]).train(1, TEN, TEN[:1])
    assert found == [0, 0, 0, 0, 4, 4, 4, 4, 8, 8]


def test_snapshots_count_the_steps_of_all_calls_and_hold_the_average(tmp_path):
    def train(*hooks):
        saving = {"description": {"model": "Scale"}, "snapshot_every": 3, "snapshots_kept": 2}
        options = {"ema": 0.1, "runner": {"gradient_accumulation_steps": 2}}
        falling(tmp_path, hooks, saving, **options).train(2, TEN, TEN[:1])

    (mine := tmp_path / "model_step_00000001.safetensors.bak").touch()
    with pytest.raises(SystemExit):
        train(Send(signal.SIGTERM, epoch=1, batch=2))
    train()
    average, expected = 1, {}
    for step in range(1, 11):
        expected[step] = average = 0.1 * average + 0.9 * (1 - step / 100)
    kept = sorted(tmp_path.glob("model_step_*.safetensors"))
    assert [path.stem for path in kept] == ["model_step_00000006", "model_step_00000009"]
    assert [read_weights(p)["w"].item() for p in kept] == pytest.approx([expected[6], expected[9]])
    assert read_description(kept[0]) == {"model": "Scale"} and mine.exists()


def test_the_progress_of_a_resumed_epoch_is_paced_by_its_own_steps(tmp_path, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        falling(tmp_path, [Send(signal.SIGTERM, batch=5)]).train(2, TEN, TEN[:1])
    steps = Steps()
    clock = SimpleNamespace(monotonic=lambda: 2.0 * len(steps.taken))
    monkeypatch.setattr("srforge.training.hooks.progress.time", clock)
    falling(tmp_path, [steps, ProgressBar(0)]).train(2, TEN, TEN[:1])
    shown = capsys.readouterr().err
    assert "7/10  0.50 samples/s  0:26 left" in shown and "0.50 samples/s, 0:20 left" in shown
