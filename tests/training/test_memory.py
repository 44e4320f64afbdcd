"""Large images are validated in tiles, and memory that runs out loses nothing."""

import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from srforge import models
from srforge.data import Entry
from srforge.dataset import EvaluationBatches
from srforge.errors import is_out_of_memory
from srforge.metrics import PSNR, MetricScores
from srforge.tiling import run_in_tiles, tiles
from srforge.training import Hook, PyTorchModelSaver, ValidationEpochRunner
from srforge.training.step.cuda_graph import CudaGraphStep, Outcome
from srforge.training.step.update import Update
from tests.training.toys import Scale, assert_same_run, batch, scale_trainer, train_everything


def shown_to(network):
    """Random weights, and the list that collects how many pixels its first layer is shown."""
    torch.manual_seed(0)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.1)
    seen = []
    first = next(part for part in network.modules() if isinstance(part, nn.Conv2d))
    first.register_forward_hook(lambda _, given, __: seen.append(given[0][0, 0].numel()))
    return seen


def test_a_large_image_is_validated_in_tiles_with_the_score_of_the_whole(monkeypatch):
    monkeypatch.setattr(tiles, "WHOLE_BYTES", 0)
    model = models.Compact(2, channels=1, features=2, depth=1).set_io({"outputs": "x"})
    seen, image, y = shown_to(model), torch.rand(1, 1, 530, 601), torch.rand(1, 1, 1060, 1202)
    scores = ValidationEpochRunner("cpu").run_epoch(model, [Entry(image=image, y=y)], 0, PSNR())
    assert max(seen) < 300**2
    expected = -10 * (model(image) - y).double().square().mean().log10()
    assert scores.mean_raw()["PSNR"].item() == pytest.approx(expected.item(), abs=1e-5)


class Centred(models.Compact):
    def forward(self, image):
        return super().forward(image - image.mean())


def bands():
    return {"lrs": {"a": torch.rand(1, 1, 300, 540), "b": torch.rand(1, 1, 150, 270)}}


def ramp():
    return {"image": torch.rand(1, 1, 40, 600) + torch.linspace(0, 1, 600), "other": torch.ones(3)}


@pytest.mark.parametrize(
    ("make", "inputs", "tiled"),
    [
        (lambda: models.Compact(3, 1, 2, 1, True).set_io({"outputs": ["a", "b"]}), ramp, True),
        (lambda: models.FSRCNN(2, channels=1), ramp, True),
        (lambda: models.DSen2(["a"], ["b"], [], features=2, blocks=1), bands, True),
        (lambda: Centred(2, 1, 2, 1), ramp, False),
        (
            lambda: models.as_model(nn.Sequential(nn.Conv2d(1, 1, 3))).set_io(
                {"inputs": {"input": "image"}}
            ),
            ramp,
            False,
        ),
    ],
)
@torch.no_grad()
def test_tiles_are_used_only_where_they_change_nothing(monkeypatch, make, inputs, tiled):
    monkeypatch.setattr(tiles, "SMALL_PIXELS", 0)
    monkeypatch.setattr(tiles, "WHOLE_BYTES", 0)
    model = make().eval()
    seen, entry = shown_to(model), Entry(inputs())
    assert_close(run_in_tiles(model, entry), model(entry))
    assert (max(seen[:-1]) < seen[-1]) == tiled


def test_the_largest_validation_image_is_tried_before_training():
    class Hungry(Scale):
        def forward(self, input):
            return self.w * input if input.numel() < 9 else torch.empty(2**60, dtype=torch.uint8)

    samples = [{"input": torch.ones(1, n, n), "y": torch.ones(1, n, n)} for n in (1, 3, 2)]
    trainer = scale_trainer(kind=Hungry)
    with pytest.raises(RuntimeError) as caught:
        trainer.train(1, [batch(1)], EvaluationBatches(samples))
    assert is_out_of_memory(caught.value) and "[1, 1, 3, 3]" in caught.value.__notes__[0]
    assert trainer.model.w.item() == 1


class Exhaust(Hook):
    """Fails in the validation of one epoch, and notes the epochs that are trained."""

    def __init__(self, epoch=None):
        self.epoch, self.trained = epoch, []

    def on_epoch_end(self, ctx):
        if ctx.training:
            self.trained.append(ctx.epoch)
        elif ctx.epoch == self.epoch:
            raise torch.OutOfMemoryError


@pytest.mark.parametrize("epoch", [0, 2])
def test_an_epoch_whose_validation_fails_is_not_trained_again(tmp_path, epoch):
    train_everything(tmp_path / "unbroken", 4, adversarial=True)
    with pytest.raises(torch.OutOfMemoryError, match="the same command resumes there"):
        train_everything(tmp_path / "run", 4, [Exhaust(epoch)], adversarial=True)
    train_everything(tmp_path / "run", 4, [watch := Exhaust()], adversarial=True)
    assert watch.trained == list(range(epoch + 1, 4))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


class Meddle(Hook):
    """Changes the weights during validation, and notes whether the epoch is on disk by then."""

    def __init__(self, folder, fails=False):
        self.path, self.fails = folder / "checkpoint_last.pth", fails

    def on_epoch_end(self, ctx):
        self.saved = self.path.exists() and "record" in torch.load(self.path)
        if self.fails and not ctx.training:
            ctx.model.w.zero_()
            raise KeyboardInterrupt


@pytest.mark.parametrize(("at_risk", "ahead"), [(60, False), (0, True)])
def test_only_a_long_epoch_is_saved_ahead_of_its_validation(tmp_path, monkeypatch, at_risk, ahead):
    monkeypatch.setattr("srforge.training.hooks.saver.SECONDS_AT_RISK", at_risk)

    def train(epochs, hook):
        trainer = scale_trainer(hooks=[PyTorchModelSaver(tmp_path), hook])
        trainer.train(epochs, [batch(1)], [batch(1)])
        return trainer.model.w.item()

    train(1, watch := Meddle(tmp_path))
    assert watch.saved == ahead
    with pytest.raises(KeyboardInterrupt):
        train(2, Meddle(tmp_path, fails=True))
    assert "record" in torch.load(watch.path) and train(2, watch) == pytest.approx(0.8)


def test_a_graph_gives_up_its_memory_before_a_short_batch_runs(monkeypatch):
    pool, alive_in_step = [], []

    class Graph:
        def __init__(self):
            pool.append(weakref.ref(self))

        def replay(self):
            pass

    def step(batches):
        alive_in_step[:] = [each() is not None for each in pool]
        model.w.grad, output = torch.ones(()), torch.ones(1)
        pool.extend(map(weakref.ref, [model.w.grad, output] if pool else []))
        return Outcome(Entry(x=output), [MetricScores()], torch.zeros(()))

    for name in ("graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    for name in ("current_stream", "get_sync_debug_mode", "set_sync_debug_mode", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    model = Scale()
    update = Update(torch.optim.SGD(model.parameters(), 0.1), torch.device("cpu"), False)
    update.prepare()
    update.has_stepped = True
    replay = CudaGraphStep(step, [update], mock.Mock(device="cpu"), print)
    for each in [batch(1, 2)] * 4 + [batch(1)]:
        replay([each])
    assert replay.replays == 2 and alive_in_step == [False] * 3
    torch.cuda.empty_cache.assert_called_once()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_short_last_batch_does_not_add_to_the_memory_of_a_graph():
    class Wide(Scale):
        replayable = True

        def forward(self, input):
            return (self.w * input).expand(-1, 2**22, 1, 1).exp().mean(1, keepdim=True)

    peaks = []
    for last in (8, 7):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        batches = [batch(*[1] * size) for size in [8] * 5 + [last]]
        scale_trainer(kind=Wide, lr=0.01, device="cuda").train(1, batches, [batch(1)])
        peaks.append(torch.cuda.max_memory_reserved())
    assert peaks[1] < 1.2 * peaks[0]
