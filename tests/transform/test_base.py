import pytest
import torch

from srforge import transform as t
from srforge.data import Entry
from srforge.errors import UserError


class Difference(t.DataTransform):
    def __init__(self, gain):
        self.gain = gain

    def transform(self, a, b):
        return self.gain * (a - b), a + b


def test_a_users_transform_maps_over_bands_with_several_inputs_and_outputs():
    transform = Difference(2).set_io({"inputs": {"a": "x", "b": "y"}, "outputs": ["d", "s"]})
    entry = Entry(x={"r": 5, "g": 7}, y={"g": 1, "r": 2})
    result = transform(entry)
    assert (result.d, result.s) == ({"r": 6, "g": 12}, {"r": 7, "g": 8})
    assert transform(Entry(x={"r": 5}, y=1)).d == {"r": 8}
    assert transform(5, b=2) == (6, 7)
    assert list(entry) == ["x", "y"]
    assert transform.random
    with pytest.raises(UserError, match="same bands"):
        transform(Entry(x={"r": 5}, y={"g": 1}))


def test_a_list_of_inputs_works_in_place():
    double = t.Multiply(2).set_io({"inputs": [{"image": "lr"}, {"image": "hr"}]})
    result = double(Entry(lr=torch.tensor(1), hr=torch.tensor(2)))
    assert (result.lr, result.hr) == (2, 4)


def test_options_and_fields_show_in_the_repr():
    other_field = t.Divide(10).set_io({"inputs": {"image": "hr"}})
    assert len({repr(t.Divide(10)), repr(t.Divide(100)), repr(other_field)}) == 3


def test_an_entry_transform_cannot_change_its_callers_entry():
    class Drop(t.EntryTransform):
        def transform(self, entry):
            del entry.bands["r"], entry["other"]
            return entry

    entry = {"bands": {"r": 1}, "other": 2}
    assert Drop()(entry) == {"bands": {}}
    assert entry == {"bands": {"r": 1}, "other": 2}


def test_a_forgotten_return_is_explained():
    class Forgetful(t.EntryTransform):
        def transform(self, entry):
            entry.x = 1

    with pytest.raises(UserError, match="must return the entry"):
        Forgetful()(Entry())


@pytest.mark.parametrize(
    ("build", "option"),
    [
        (lambda: t.Divide(0), "value"),
        (lambda: t.Clamp(1, 0), "max"),
        (lambda: t.Resize("half"), "scale"),
        (lambda: t.Resize(size=[4]), "size"),
        (lambda: t.Standardize(mean=0, std=[1, 0]), "std"),
        (lambda: t.Standardize(mean=[0, 0], std=1)(torch.rand(3, 2, 2)), "mean"),
        (lambda: t.SelectChannels(3)(torch.rand(3, 2, 2)), "channels"),
        (lambda: t.CropBorder(2)(torch.rand(1, 4, 9)), "border"),
        (lambda: t.MakeShapeDivisibleBy(5)(torch.rand(1, 4, 9)), "divisor"),
        (lambda: t.GaussianBlur([2, 1]), "sigma"),
        (lambda: t.GaussianNoise(0.1, probability=2), "probability"),
        (lambda: t.JpegCompression([0, 50]), "quality"),
        (lambda: t.RandomCrop([1, 2, 3]), "size"),
        (lambda: t.RenameFields({"a": "c", "b": "c"}), "mapping"),
    ],
)
def test_a_bad_option_is_named(build, option):
    with pytest.raises(UserError, match=option) as caught:
        build()
    assert caught.value.key == f"params.{option}"
