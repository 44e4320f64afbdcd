import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from srforge import transform as t
from srforge.data import Entry
from srforge.dataset.stats import channel_mean_std
from srforge.errors import UserError


@pytest.mark.parametrize(
    ("transform", "given", "dtype", "expected"),
    [
        (t.Multiply(2), [200], torch.uint8, [400]),
        (t.Divide(10000), [40000], torch.uint16, [4]),
        (t.ToFloat(), [51], torch.uint8, [0.2]),
        (t.ToFloat(1000), [500], torch.uint16, [0.5]),
        (t.Clamp(), [-1, 0.5, 2], None, [0, 0.5, 1]),
        (t.Clamp(max=None), [-1, 2], None, [0, 2]),
        (t.Quantize(4), [0.125, 0.3, 2], None, [0.25, 0.25, 1]),
        (t.Sigmoid(), [math.log(3)], None, [0.75]),
        (t.Softmax(), [0, math.log(3)], None, [0.25, 0.75]),
        (t.Threshold(), [0.4, 0.5, math.nan], None, [0, 1, math.nan]),
        (t.SelectChannels([2, 0]), [1.0, 2, 3], None, [3, 1]),
        (t.ToLuma(255), [255, 0, 0], torch.uint8, [81.481]),
        (t.ToLuma(rounded=True), [1.0, 0, 0], None, [81 / 255]),
        (t.Standardize({"mean": [1, 2], "std": [2, 4]}), [0, 4], torch.uint8, [-0.5, 0.5]),
        (t.Destandardize(SimpleNamespace(mean=[1, 2], std=[2, 4])), [-0.5, 0.5], None, [0, 4]),
    ],
)
def test_hand_worked_pixels(transform, given, dtype, expected):
    result = transform(torch.tensor(given, dtype=dtype).view(-1, 1, 1))
    assert_close(result.flatten(), torch.tensor(expected).float(), equal_nan=True)


def test_crops():
    image = torch.arange(20).view(1, 4, 5)
    assert t.CropBorder(1)(image).tolist() == [[[6, 7, 8], [11, 12, 13]]]
    assert torch.equal(t.CropBorder(0)(image), image)
    assert t.MakeShapeDivisibleBy(3)(image).tolist() == [[[0, 1, 2], [5, 6, 7], [10, 11, 12]]]


def test_resize_takes_a_fraction_or_a_size():
    ramp = torch.arange(30.0).expand(1, 6, 30)
    for transform in (t.Resize("1/3"), t.Resize(size=[2, 10])):
        assert_close(transform(ramp)[0, :, 2:-2], torch.arange(7.0, 23, 3).expand(2, 6))


def test_each_band_can_have_its_own_statistics():
    standardize = t.Standardize({"r": {"mean": 1, "std": 2}, "n": {"mean": [3], "std": [1]}})
    one = torch.ones(1, 1, 1)
    assert standardize(image={"n": one, "r": one}) == {"n": -2, "r": 0}
    for wrong in (one, {"g": one}):
        with pytest.raises(UserError, match="bands r, n"):
            standardize(image=wrong)


def test_statistics_first_used_in_inference_still_train():
    destandardize = t.Destandardize(mean=1, std=2)
    with torch.inference_mode():
        destandardize(torch.ones(1, 1, 1))
    image = torch.ones(1, 1, 1, requires_grad=True)
    destandardize(image).backward()
    assert image.grad == 2


def test_an_ignored_label_becomes_a_mask():
    ignore = t.IgnoreValue(255).set_io({"inputs": {"labels": "y"}})
    entry = Entry(y=torch.tensor([[[1, 255, 2]]], dtype=torch.uint8))
    assert ignore(entry).y.tolist() == [[[1, 0, 2]]]
    assert ignore(entry).y_mask.tolist() == [[[True, False, True]]]
    entry.y_mask = torch.tensor([[[True, True, False]]])
    assert ignore(entry).y_mask.tolist() == [[[True, False, False]]]
    named = t.IgnoreValue(-1).set_io({"inputs": {"labels": "y"}, "outputs": ["z", "valid"]})
    assert named(entry).valid.all()
    assert t.IgnoreValue(math.nan)(torch.tensor([math.nan, 1]))[1].tolist() == [False, True]


def test_a_datasets_own_statistics_standardize_it():
    images = torch.rand(4, 2, 5, 5) * torch.tensor([10.0, 3]).view(2, 1, 1) + 7
    stats = channel_mean_std([Entry("a", image=each) for each in images], "image")
    result = t.Standardize(stats)(images)
    assert_close(torch.std_mean(result, (0, 2, 3), correction=0), (torch.ones(2), torch.zeros(2)))
