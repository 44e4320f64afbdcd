"""The images go to a GPU only where the network has left room, and can come back."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from srforge.dataset import TrainingBatches
from srforge.dataset.batching.store import Store
from srforge.metrics import L1
from srforge.training import Hook, LossLogger, PyTorchModelSaver
from tests.training.toys import assert_same_run, batch, scale_trainer

IMAGES = torch.rand(4, 1, 16, 16, generator=torch.Generator().manual_seed(0))


def batches(device="cpu"):
    samples = [{"hr": image, "lr": image[:, ::2, ::2]} for image in IMAGES]
    return TrainingBatches(samples, 2, patch_size=8, device=device)


@pytest.fixture
def gpu(monkeypatch):
    """A GPU of a million bytes. `copy` stands for sending a tensor there."""
    gpu = mock.Mock(peak=0, copy=mock.Mock(side_effect=lambda tensor, _: tensor.clone()))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**6, 10**6))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: gpu.peak)
    move = Store.move

    def pretend(store, _):
        with mock.patch.object(torch.Tensor, "to", lambda *given: gpu.copy(*given)):
            move(store, torch.device("cuda"))

    monkeypatch.setattr(Store, "move", pretend)
    return gpu


def test_images_move_after_a_whole_epoch_and_back_with_the_same_batches(gpu):
    loader = batches()
    next(iter(loader))
    expected = list(loader)
    assert not gpu.copy.called
    assert_close(list(loader), expected, atol=0, rtol=0)
    assert gpu.copy.call_count == 1 and loader.keep_on_host()
    assert_close(list(loader), expected, atol=0, rtol=0)
    assert gpu.copy.call_count == 1 and not loader.keep_on_host()


def test_images_stay_on_the_host_if_the_network_needed_nearly_all_at_its_peak(gpu):
    loader, gpu.peak = batches(), 10**6 - IMAGES.nbytes
    assert_close(list(loader), list(loader))
    assert not gpu.copy.called


def test_a_copy_that_runs_out_of_memory_is_dropped(gpu):
    gpu.copy.side_effect = torch.OutOfMemoryError
    loader = batches()
    assert_close(list(loader), list(loader), atol=0, rtol=0)
    assert gpu.copy.call_count == 1 and not loader.keep_on_host()


class OutOfMemory(Hook):
    def __init__(self, full):
        self.full = full

    def on_post_step(self, ctx):
        if ctx.epoch == 2 and self.full():
            raise torch.OutOfMemoryError


def test_a_network_that_grows_later_gets_the_memory_of_the_images(gpu, tmp_path):
    def train(name, full):
        torch.manual_seed(0)
        loader = TrainingBatches([{"input": i, "y": i / 2} for i in IMAGES], 2, patch_size=8)
        hooks = [
            PyTorchModelSaver(tmp_path / name),
            LossLogger(),
            OutOfMemory(lambda: full(loader)),
        ]
        return scale_trainer(L1(), hooks=hooks).train(4, loader, [batch(1)])

    assert train("tight", lambda loader: loader._source.store.on_gpu) == 4
    assert train("roomy", lambda _: False) == 4
    assert_same_run(tmp_path / "tight", tmp_path / "roomy")
    with pytest.raises(torch.OutOfMemoryError):
        train("hopeless", lambda _: True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_going_back_to_the_host_frees_the_memory_of_a_gpu():
    loader = batches("cuda")
    torch.cuda.reset_peak_memory_stats()
    assert_close(list(loader), list(loader), atol=0, rtol=0)
    held = torch.cuda.memory_allocated()
    assert loader.keep_on_host() and torch.cuda.memory_allocated() <= held - IMAGES.nbytes
