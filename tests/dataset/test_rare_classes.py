from collections import Counter

import pytest
import torch

from srforge.dataset import Dataset, TrainingBatches
from srforge.dataset.batching import decoded
from srforge.errors import UserError


class Scenes(Dataset):
    """Class 0, but for one pixel of class 1 in the first scene and of 255 in the second."""

    random = False

    def __init__(self, at=(40, 9)):
        super().__init__()
        self.at, self.reads = at, Counter()

    def __len__(self):
        return 8

    def load(self, index):
        self.reads[index] += 1
        label = torch.zeros(1, 64, 48, dtype=torch.int64)
        label[0, *self.at] = {0: 1, 1: 255}.get(index, 0)
        return {"image": torch.arange(128 * 96.0).view(1, 128, 96) + index / 8, "label": label}


def batches(dataset, favour_rare="label", **options):
    options = {"steps_per_epoch": 50, "patch_size": 16, "favour_rare": favour_rare} | options
    return TrainingBatches(dataset, 16, **options)


def joined(epoch, field):
    return torch.cat([batch[field] for batch in epoch])


@pytest.mark.parametrize("at", [(40, 9), (0, 0), (63, 47)])
def test_a_quarter_of_the_patches_show_the_rarer_of_two_classes(at):
    labels = joined(batches(Scenes(at)), "label").flatten(1)
    assert (labels == 1).any(1).float().mean() == pytest.approx(0.25, abs=0.05)
    assert (labels == 255).any(1).float().mean() < 0.02
    assert (joined(batches(Scenes(at), None), "label") == 1).sum() < 16


def test_the_rare_pixel_is_not_always_in_one_place():
    labels = joined(batches(Scenes(), augment=False), "label")
    assert len({tuple(place[2:].tolist()) for place in (labels == 1).nonzero()}) > 30


def test_any_step_and_rank_gets_the_same_patches_from_one_reading(monkeypatch, tmp_path):
    whole = joined(batches(Scenes()), "image")
    assert torch.equal(joined(batches(Scenes()).starting_at(20), "image"), whole[320:])
    monkeypatch.setattr(decoded, "SMALL_COUNT", 0)
    large = Scenes()
    lazy = batches(large, spill_dir=tmp_path)
    assert torch.equal(joined(lazy, "image"), whole)
    lazy.set_epoch(1)
    assert not torch.equal(joined(lazy, "image"), whole)
    assert large.reads == dict.fromkeys(range(8), 1)
    second = batches(Scenes(), steps_per_epoch=25, rank=1, world_size=2, spill_dir=tmp_path)
    assert torch.equal(joined(second, "image"), whole[1::2])


@pytest.mark.parametrize(("field", "message"), [("lable", "image, label"), ("image", "no map")])
def test_it_needs_a_field_of_labels(field, message):
    with pytest.raises(UserError, match=message):
        batches(Scenes(), field).prepare()
