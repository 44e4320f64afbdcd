"""The hook points, and the built-in hooks."""

import io
import re

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console

from srforge.data import Entry
from srforge.errors import BadTypeError, BadValueError
from srforge.metrics import L1, PSNR, MetricEntry
from srforge.training import (
    BatchImageLogger,
    BatchImageSaver,
    Hook,
    LossLogger,
    ProgressBar,
    PyTorchModelSaver,
)
from srforge.training.hooks import progress
from srforge.training.hooks.hook import POINTS
from tests.training.toys import Crash, batch, scale_trainer, totals

STEP = [batch(1)]


class Witness(Hook):
    def __init__(self):
        self.seen = []
        for point in POINTS:
            setattr(self, point, lambda ctx, point=point: self.seen.append(point[3:]))


def test_the_points_come_in_order_and_once_each():
    everywhere, in_training = Witness(), Witness()
    runner = {"hooks": [in_training, everywhere], "gradient_accumulation_steps": 2}
    scale_trainer(hooks=[everywhere], runner=runner).train(1, STEP * 2, STEP)
    step = ["pre_step"] * 2 + ["post_forward"] * 2 + ["post_backward", "post_step"]
    training = ["training_began", "epoch_start", *step, "epoch_end"]
    ending = ["trainer_epoch_finished", "training_ended"]
    assert in_training.seen == training + ending
    assert everywhere.seen == [*training, "epoch_start", "post_step", "epoch_end", *ending]


def test_the_context_describes_the_batch_and_the_epoch(device):
    seen = []

    class Reader(Hook):
        def on_post_step(self, ctx):
            values = (each["L1"].final_value().item() for each in (ctx.scores, ctx.epoch_scores))
            seen.append((ctx.training, ctx.batch_index, ctx.entry.x.item(), *values))

    scale_trainer(lr=0.5, device=device, hooks=[Reader()]).train(1, [batch(1), batch(4)], STEP)
    assert seen == [(True, 0, 1, 1, 1), (True, 1, 2, 2, 1.5), (False, 0, -1.5, 1.5, 1.5)]


def test_an_injected_term_is_trained_on_and_logged():
    class Decay(Hook):
        def on_post_forward(self, ctx):
            ctx.scores["decay"] = MetricEntry(ctx.model.w**2, best_min=True, weight=0.5)

    trainer = scale_trainer(hooks=[Decay()])
    trainer.train(1, [batch(1, 1)], STEP)
    assert trainer.model.w.item() == pytest.approx(0.8)
    assert trainer.history[0]["training"] == {"L1": 1, "decay": 1}


def test_a_misspelt_point_is_refused():
    class Typo(Hook):
        def on_epoch_ends(self, ctx): ...

    with pytest.raises(BadTypeError, match="Did you mean 'on_epoch_end'"):
        scale_trainer(hooks=[Typo()])
    with pytest.raises(BadTypeError, match="not a hook"):
        scale_trainer(hooks=[ProgressBar])


def test_off_a_terminal_progress_is_plain_lines_of_true_values(capsys):
    loss, judge = L1(weight=7, name="[bold]L1"), PSNR(weight=3)
    trainer = scale_trainer(loss, judge, lr=0, hooks=[ProgressBar(interval=0)])
    trainer.train(2, [batch(1), batch(2)], [*totals(0.1)])
    output = capsys.readouterr()
    lines = re.sub(r"[\d.]+ samples/s", "RATE", re.sub(r"\d+:\d\d left", "LEFT", output.err))
    assert output.out == ""
    assert lines.splitlines()[:4] == [
        "epoch 0 [1/2] training  1/2  RATE  LEFT  [bold]L1 1.000",
        "epoch 0 [1/2] training  2/2  RATE  LEFT  [bold]L1 1.500",
        "epoch 0 [1/2] validation  1/1  RATE  PSNR 20.00",
        "epoch 0 [1/2]  [bold]L1 1.500 | val PSNR 20.00 (best) | RATE, LEFT",
    ]


def test_an_interruption_gives_the_terminal_its_cursor_back(monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "Console", lambda stderr: terminal)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        scale_trainer(hooks=[ProgressBar(), Crash(0)]).train(1, STEP * 2, STEP)
    assert "1/2" in screen.getvalue()
    assert screen.getvalue().rindex("\x1b[?25h") > screen.getvalue().rindex("\x1b[?25l")


@pytest.mark.parametrize("kind", [BatchImageLogger, BatchImageSaver])
def test_pictures_show_the_fields_side_by_side(tmp_path, kind):
    red = torch.tensor([1.0, 0.5, 0.0]).view(1, 3, 1, 1).expand(2, 3, 4, 4)
    frames = {"b1": torch.tensor([0.2, 0.9]).view(1, 1, 2, 1, 1).expand(2, 1, 2, 2, 2)}
    validation = [
        batch(1, 1, name=names, red=red, frames=frames) for names in (["../a", "b"], "cd")
    ]
    validation[1].name = ["c", "d"]
    pictures = kind(fields=["frames", "red"], samples=3, every=2)
    hooks = [pictures, LossLogger(), PyTorchModelSaver(tmp_path)]
    scale_trainer(hooks=hooks).train(3, STEP, validation)

    found = sorted(p.relative_to(tmp_path / "images").as_posix() for p in tmp_path.rglob("*.png"))
    assert found == [f"epoch_000{e}/{name}.png" for e in (0, 2) for name in ("..%2Fa", "b", "c")]
    picture = np.asarray(Image.open(tmp_path / "images" / found[-1]))
    assert picture.shape == (4, 12, 3)
    assert picture[3, [0, 5, 11]].tolist() == [[51] * 3, [255] * 3, [255, 128, 0]]


def test_a_picture_of_a_missing_field_is_refused(tmp_path):
    trainer = scale_trainer(hooks=[BatchImageSaver(tmp_path, ["imput"])])
    with pytest.raises(BadValueError, match="Did you mean 'input'"):
        trainer.train(1, STEP, [Entry(batch(1))])
