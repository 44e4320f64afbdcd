import pytest
import torch

from srforge.dataset import (
    ConcatDataset,
    Dataset,
    ImageFolders,
    PatchedDataset,
    SubsetDataset,
    TrainingBatches,
)
from srforge.errors import UserError
from srforge.transform import GaussianNoise, Multiply

ON_X = {"inputs": {"image": "x"}}


class Numbers(Dataset):
    def __len__(self):
        return 5

    def load(self, index):
        return {"x": torch.tensor(float(index))}


def values(dataset):
    return [entry.x.item() for entry in dataset]


def test_transforms_run_once_through_any_views():
    data = Numbers(Multiply(10).set_io(ON_X))
    assert values(data.take(3) + data.filter(lambda entry: entry.x > 20)) == [0, 10, 20, 30, 40]
    assert values(SubsetDataset(data, [-1, 1], transforms=Multiply(2).set_io(ON_X))) == [80, 20]
    assert values(SubsetDataset(data, start=-2)) == [30, 40]
    assert values([{"x": torch.tensor(7)}] + ConcatDataset([[], data.take(99)])) == [  # noqa: RUF005
        7,
        *values(data),
    ]


def test_a_shuffle_is_a_seeded_permutation():
    data = Numbers()
    assert values(data.shuffle(1)) == values(data.shuffle(1)) != values(data)
    assert sorted(values(data.shuffle(1))) == values(data)


def test_indices_are_checked():
    assert Numbers()[-1].x == 4
    with pytest.raises(IndexError):
        Numbers()[5]
    with pytest.raises(UserError, match="no sample 5"):
        SubsetDataset(Numbers(), [5])
    with pytest.raises(UserError, match="needs a dataset"):
        ConcatDataset(["data/hr"])


@pytest.mark.parametrize("method", ["load", "__getitem__"])
def test_a_subclass_of_a_folder_dataset_keeps_its_own_randomness(png, tmp_path, method):
    def noisy(self, index):
        return {"hr": getattr(ImageFolders, method)(self, index).hr + torch.rand(())}

    png("a.png", [[0]])
    data = type("Noisy", (ImageFolders,), {method: noisy})({"hr": tmp_path})
    (batch,) = TrainingBatches(data.take(1), 5, steps_per_epoch=1)
    assert batch.hr.unique().numel() == 5


def test_a_nameless_frame_stack_is_not_taken_for_a_batch():
    data = SubsetDataset([{"x": torch.zeros(1, 3, 4, 4)}], transforms=Multiply(2).set_io(ON_X))
    assert next(iter(TrainingBatches(data, 1, patch_size=2))).x.shape == (1, 1, 3, 2, 2)


def pair(name, height, width):
    lr = torch.rand(1, height, width)
    hr = lr.repeat_interleave(2, 1).repeat_interleave(2, 2)
    return {"name": name, "lr": {"red": lr}, "hr": hr}


@pytest.mark.parametrize(
    "sizes", [{"hr": [4, 6]}, {"lr": [2, 3], "hr": [4, 6]}, {"lr": {"red": [2, 3]}}]
)
def test_tiles_are_aligned_and_in_reading_order(sizes):
    source = [pair("a", 5, 7), pair("b", 2, 3)]
    tiles = PatchedDataset(source, sizes)
    assert [tile.name for tile in tiles] == ["a_0_0", "a_0_1", "a_1_0", "a_1_1", "b_0_0"]
    assert torch.equal(tiles[3].lr["red"], source[0]["lr"]["red"][:, 2:4, 3:6])
    assert torch.equal(tiles[3].hr, source[0]["hr"][:, 4:8, 6:12])
    tiles[3].hr.zero_()
    assert tiles[3].hr.all()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"hr": 5}, "multiple of 2"),
        ({"hr": 4, "lr": 4}, "different areas"),
        ({"hr": 12}, "a is 14×10, too small"),
        ({"hrr": 4}, "Did you mean 'hr'"),
        ({"hr": 0}, "positive"),
    ],
)
def test_tiles_that_do_not_fit_are_refused(sizes, message):
    with pytest.raises(UserError, match=message):
        len(PatchedDataset([pair("a", 5, 7)], sizes))


def test_tiles_of_a_randomly_transformed_dataset_stay_random():
    noisy = SubsetDataset(
        [{"x": torch.full((1, 2, 2), 0.5)}], transforms=GaussianNoise(0.1).set_io(ON_X)
    )
    (batch,) = TrainingBatches(PatchedDataset(noisy, {"x": 2}).take(1), 4, steps_per_epoch=1)
    assert batch.x.unique().numel() == 16
