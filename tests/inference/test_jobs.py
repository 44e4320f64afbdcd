"""Small images are batched, and files are read and written while the model computes."""

import threading
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from srforge import files
from srforge.data import Entry
from srforge.errors import BadValueError
from srforge.inference import Predictor, UnfinishedError, predict
from srforge.inference.jobs import job, sample
from srforge.inference.result_file import ResultFile
from srforge.inference.scene import Scene


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*widths):
    images = [torch.randint(20 * i + 9, (1, 5, w), dtype=torch.uint8) for i, w in enumerate(widths)]
    for index, image in enumerate(images):
        files.write_image(f"in/{index}.png", image)
    return images


class Noting(nn.Module):
    def __init__(self, function=lambda image: 1 - image):
        super().__init__()
        self.function, self.batches = function, []

    def forward(self, image):
        if image.shape[-2] == 5:  # No trial.
            self.batches.append((len(image), image.shape[-1]))
        return self.function(image)


def results(network, **options):
    paths = predict(Predictor(network, device="cpu", **options), "in", "out")
    assert paths == sorted(paths)
    return [files.read_image(path).pixels for path in paths]


def test_small_images_of_one_size_are_computed_together():
    images = saved(6, 7, 6, 6, 7, 8)
    assert all(map(torch.equal, results(network := Noting()), (255 - each for each in images)))
    assert network.batches == [(3, 6), (2, 7), (1, 8)]


def test_a_model_that_mixes_the_images_of_a_batch_gets_them_one_by_one():
    images = saved(6, 6, 6)
    for result, image in zip(results(Noting(lambda x: 0 * x + x.max())), images, strict=True):
        assert (result == image.max()).all()


def test_a_model_that_takes_the_darkest_of_a_batch_gets_its_images_one_by_one():
    for index, least in enumerate([0, 100]):
        files.write_image(f"in/{index}.png", torch.full((1, 5, 5), least, dtype=torch.uint8))
    assert not any(each.any() for each in results(Noting(lambda image: image - image.min())))


def test_a_failure_in_a_batch_costs_only_its_own_sample():
    def refuses_white(image):
        if image.shape[-2] == 5 and image.max() == 1:
            raise BadValueError("Too bright.")
        return image

    saved(6, 6, 6, 6)
    files.write_image("in/1.png", torch.full((1, 5, 6), 255, dtype=torch.uint8))
    Path("in/2.png").write_bytes(Path("in/2.png").read_bytes()[:-20])
    with pytest.raises(UnfinishedError) as caught:
        results(Noting(refuses_white))
    assert list(caught.value.failures) == ["1", "2"]
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["0.png", "3.png"]


@pytest.mark.parametrize("tile", [None, 8])
def test_reading_and_writing_go_on_while_the_model_computes(monkeypatch, tile):
    """Each waits for the other, so that one after the other they would never end."""
    computing, written, read = threading.Event(), threading.Event(), threading.Event()
    add, read_scene = ResultFile.add, Scene.read

    def late_add(*arguments):
        assert computing.wait(60)
        add(*arguments)
        written.set()

    def noted_read(scene, window):
        entry = read_scene(scene, window)
        if scene.name == "2":
            read.set()
        return entry

    def second_waits(image):
        if len(network.batches) == 2 and not computing.is_set():
            computing.set()
            assert written.wait(60) and (tile or read.wait(60))
        return image

    monkeypatch.setattr(ResultFile, "add", late_add)
    monkeypatch.setattr(Scene, "read", noted_read)
    monkeypatch.setattr(job, "BATCH_PIXELS", 0)
    images, network = saved(20) if tile else saved(6, 6, 6), Noting(second_waits)
    assert all(map(torch.equal, results(network, tile=tile), images))


def test_a_gpu_copies_on_other_streams_once_the_result_is_there(monkeypatch):
    cuda = mock.Mock()
    cuda.Stream.side_effect = up, down = cuda.up, cuda.down
    cuda.stream.side_effect = lambda stream: nullcontext()
    monkeypatch.setattr(sample.torch, "cuda", cuda)
    monkeypatch.setattr(Entry, "to", lambda batch, device: cuda.to(device) and batch)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: cuda.used_on(stream))
    transfers, main = sample.Transfers(gpu := torch.device("cuda:0")), cuda.current_stream()
    cuda.mock_calls.clear()
    transfers.start_thread()
    transfers.upload(Entry(image=torch.ones(1)))
    transfers.download({("x",): cuda.picture})()
    assert cuda.mock_calls == [
        mock.call.set_device(gpu),
        mock.call.stream(up),
        mock.call.to(gpu),
        mock.call.used_on(main),
        mock.call.current_stream().record_event(),
        mock.call.down.wait_event(main.record_event.return_value),
        mock.call.stream(down),
        mock.call.picture.cpu(),
    ]
