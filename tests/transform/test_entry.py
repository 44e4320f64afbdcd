import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srforge import transform as t
from srforge.data import Entry, named_tensors
from srforge.errors import UserError


def ground(height, width, ratio):
    """A picture whose every pixel holds the number of the cell that it lies in."""
    cells = torch.arange(height * width).view(height, width)
    return cells.repeat_interleave(ratio, 0).repeat_interleave(ratio, 1)


def scene(height, width, name="scene"):
    return Entry(
        name,
        hr=ground(height, width, 6)[None].float(),
        labels=ground(height, width, 6),
        lrs=ground(height, width, 2).expand(1, 4, -1, -1).to(torch.uint16),
        bands={"a": ground(height, width, 3)[None], "b": ground(height, width, 1)[None]},
        alphas=torch.tensor([1.0, 1, 1, 0]),
        place="Kraków",
    )


def assert_aligned(sample):
    cells = sample.bands["b"][0].contiguous()
    for name, picture in named_tensors(sample):
        if name != "alphas":
            ratio = picture.shape[-1] // cells.shape[-1]
            assert (picture.long() == cells.kron(torch.ones(ratio, ratio).long())).all(), name
    assert (sample.alphas.tolist(), sample.place) == ([1, 1, 1, 0], "Kraków")


@given(height=st.integers(2, 6), width=st.integers(3, 6), seed=st.integers(0, 99))
def test_every_picture_moves_together(height, width, seed):
    torch.manual_seed(seed)
    sample = scene(height, width)
    for entry in (sample, Entry.collate([sample] * 4)):
        cropped = t.RandomCrop([12, 18])(entry)
        assert cropped.hr.shape[-2:] == (12, 18) and cropped.lrs.shape[-2:] == (4, 6)
        moved = t.RandomFlipRotate()(cropped)
        for each in [moved] if entry is sample else moved.unbatch():
            assert_aligned(each)
    assert torch.equal(sample.labels, ground(height, width, 6))


@pytest.mark.parametrize(
    ("transform", "outcomes"),
    [(t.RandomCrop(12), 4), (t.RandomFlipRotate(), 8), (t.RandomFlipRotate(rotate=False), 4)],
)
def test_each_sample_of_a_batch_draws_from_all_outcomes(transform, outcomes):
    batch = transform(Entry.collate([scene(3, 3)] * 80))
    assert len(batch.bands["b"].unique(dim=0)) == outcomes


def test_ratios_need_not_be_whole():
    entry = t.RandomCrop(3)(Entry("a", x=ground(5, 5, 3), y=ground(5, 5, 2)))
    assert entry.y.shape == (2, 2) and {*entry.x.flatten().tolist()} == {entry.y[1, 1].item()}


def test_fields_limits_what_moves():
    entry = Entry("a", hr=torch.rand(1, 8, 8), matrix=torch.rand(3, 4))
    assert t.RandomCrop(4, fields=["hr"])(entry).matrix is entry.matrix
    with pytest.raises(UserError, match=r"'matrix' of a has shape \[3, 4\].*in fields"):
        t.RandomCrop(4)(entry)


@pytest.mark.parametrize(("size", "cause"), [(8, "multiple of 6"), (24, "scene is 18×18, too")])
def test_a_crop_that_does_not_fit_is_refused(size, cause):
    with pytest.raises(UserError, match=cause):
        t.RandomCrop(size)(scene(3, 3))


def test_fields_are_renamed_copied_and_removed():
    entry = Entry(a=torch.tensor(1), b=torch.tensor(2))
    assert t.RenameFields({"a": "b", "b": "a"})(entry) == {"a": 2, "b": 1}
    assert t.RemoveFields("a")(entry) == {"b": 2}
    copied = t.CopyFields({"a": "c"})(entry)
    copied.c += 5
    assert (copied, entry) == ({"a": 1, "b": 2, "c": 6}, {"a": 1, "b": 2})
    with pytest.raises(UserError, match="lose the field 'b'"):
        t.RenameFields({"a": "b"})(entry)
    with pytest.raises(UserError, match=r"RemoveFields.*'aa'.*Did you mean 'a'"):
        t.RemoveFields(["aa"])(entry)


def test_bands_are_selected_and_stacked_with_their_masks():
    bands = {name: torch.full((1, 2, 2), value) for value, name in enumerate("rgb")}
    entry = Entry("a", x=bands | {"low": torch.ones(1, 1, 1)}, x_mask={"r": bands["r"].bool()})
    assert list(t.SelectBands("x", ["b", "r"])(entry).x) == ["b", "r"]
    stack = t.StackBands("x", ["b", "r"], output="y")
    assert stack(entry).y[:, 0, 0].tolist() == [2, 0]
    assert stack(entry).y_mask[:, 0, 0].tolist() == [True, False]
    assert stack(Entry.collate([entry] * 3)).y[:, :, 0, 0].tolist() == [[2, 0]] * 3
    with pytest.raises(UserError, match="low is 1×1"):
        t.StackBands("x")(entry)
    with pytest.raises(UserError, match="no band 'Low'"):
        t.SelectBands("x", "Low")(entry)


def frames(clear, alphas):
    masks = torch.arange(4) < torch.tensor(clear)[:, None]
    numbers = torch.arange(len(clear)).view(1, -1, 1, 1).expand(1, -1, 2, 2)
    return Entry("a", lrs=numbers, qms=masks.view(1, -1, 2, 2), alphas=torch.tensor(alphas))


def test_the_clearest_frames_come_first_and_padding_last():
    first, second = frames([1, 3, 4, 3], [1, 1, 1, 1]), frames([0, 2, 4, 4], [1, 1, 0, 0])
    choose = t.ChooseClearestImages(3)
    assert choose(first).lrs[0, :, 0, 0].tolist() == [2, 1, 3]
    batch = choose(Entry.collate([first, second]))
    assert batch.lrs[:, 0, :, 0, 0].tolist() == [[2, 1, 3], [1, 0, 2]]
    assert batch.qms.sum((1, 3, 4)).tolist() == [[4, 3, 3], [2, 0, 4]]
    assert batch.alphas.tolist() == [[1, 1, 1], [1, 1, 0]]
    assert t.ChooseClearestImages(9)(first).lrs.shape == (1, 4, 2, 2)


def test_a_stacks_own_mask_follows_its_frames():
    entry = frames([1, 3, 2], [1, 1, 1])
    entry.lrs_mask = entry.lrs == 1
    assert t.ChooseClearestImages(2)(entry).lrs_mask[0, :, 0, 0].tolist() == [True, False]
