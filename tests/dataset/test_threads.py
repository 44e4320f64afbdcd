import itertools
import threading
import time

import pytest
import torch

from srforge.dataset import Dataset, EvaluationBatches, ImageFolders, TrainingBatches
from srforge.dataset.threads import ask_disk, read_ahead


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def test_reading_ahead_is_ordered_concurrent_and_bounded():
    together, started = threading.Barrier(3, timeout=30), []

    def read(number):
        started.append(number)
        if 1 <= number <= 3:
            together.wait()
        return -number

    results = read_ahead(read, itertools.count())
    assert list(itertools.islice(results, 5)) == [0, -1, -2, -3, -4]
    results.close()
    assert len(started) <= 5 + 6


@pytest.mark.parametrize("slow", [False, True])
def test_only_a_slow_disk_is_asked_on_threads(slow, monkeypatch):
    monkeypatch.setattr("srforge.dataset.threads._LONG_WAIT", -1e9 if slow else 1e9)
    numbers, askers = zip(*ask_disk(lambda n: (n, threading.get_ident()), range(200)), strict=True)
    assert numbers == tuple(range(200)) and (len(set(askers)) > 1) == slow


def test_a_file_that_fails_to_decode_on_a_thread_is_named(png, tmp_path):
    for name in "abcd":
        png(f"{name}.png", (32, 32))
    cut = tmp_path / "c.png"
    cut.write_bytes(cut.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"c\.png"):
        TrainingBatches(ImageFolders({"hr": tmp_path}), 1).prepare()


def test_a_cached_load_that_promises_nothing_never_overlaps_itself(tmp_path):
    class SharedHandle(Dataset):
        def __len__(self):
            return 8

        def load(self, index):
            self.position = index
            time.sleep(0.005)
            return {"x": torch.tensor(self.position)}

    (batch,) = EvaluationBatches(SharedHandle(cache_dir=tmp_path), 8)
    assert batch.x.tolist() == list(range(8))
