"""What the tracer says of a field must be what running the steps does to it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srforge import transform as t
from srforge.data import Entry, FieldSpec
from srforge.data.growth import Size
from srforge.transform.lineage import Lineage, UnknownUnitsError, images_after

FIELDS = list("abc")
field = st.sampled_from(FIELDS)


def start():
    """Each value is its own history: where it starts, the steps it passed, and all its inputs."""
    return Entry({name: [name, (), {name}] for name in FIELDS})


class Mix(t.DataTransform):
    def transform(self, first, second):
        return [first[0], (*first[1], self), first[2] | second[2]]


class Both(Mix):
    def transform(self, first, second):
        return super().transform(first, second), super().transform(second, first)


def mixing(calls):
    inputs = [{"first": first, "second": second} for first, second, _ in calls]
    return Mix().set_io({"inputs": inputs, "outputs": [call[2] for call in calls]})


def in_place(names):
    return Both().set_io({"inputs": {"first": names[0], "second": names[1]}, "outputs": names[:2]})


any_step = st.one_of(
    st.lists(st.tuples(field, field, field), min_size=1, max_size=3).map(mixing),
    st.permutations(FIELDS).map(in_place),
    st.permutations(FIELDS).map(lambda new: t.RenameFields(dict(zip(FIELDS, new, strict=True)))),
    st.tuples(field, field).map(lambda pair: t.CopyFields(dict([pair]))),
)


@given(st.lists(any_step, max_size=5))
def test_a_lineage_is_the_history_of_the_field(steps):
    entry = start()
    for step in steps:
        entry = step(entry)
    for name in FIELDS:
        found = Lineage.of(name, steps)
        assert [found.source, found.steps, found.ancestors] == entry[name]


RESCALINGS = [t.Multiply(2), t.Divide(2), t.Divide(5), t.Standardize(mean=[1, 2], std=3)]
RESCALINGS += [t.Inverse(each) for each in RESCALINGS] + [t.Destandardize(mean=[1, 2], std=3)]


@given(st.lists(st.sampled_from(RESCALINGS), max_size=6))
def test_undoing_the_rescalings_gives_the_stored_values(steps):
    image = stored = torch.arange(8, dtype=torch.float64).view(2, 2, 2)
    for step in steps:
        image = step(image)
    for step in reversed(Lineage.of("image", steps).rescalings()):
        image = t.Inverse(step)(image)
    torch.testing.assert_close(image, stored)
    undone = [*steps, *map(t.Inverse, reversed(steps))]
    assert Lineage.of("image", undone).rescalings() == []


def test_units_that_cannot_be_traced_are_refused():
    lineage = Lineage.of("image", [lambda entry: entry])
    assert lineage.rescalings(lenient=True) == [] and not lineage.keeps_channels()
    with pytest.raises(UnknownUnitsError, match="keeps_units = True"):
        lineage.rescalings()
    with pytest.raises(UnknownUnitsError, match="ToLuma regroups"):
        Lineage.of("image", [t.Standardize(mean=0, std=2), t.ToLuma()]).rescalings()
    assert len(Lineage.of("image", [t.Divide(2), t.ToLuma()]).rescalings()) == 1


def test_only_the_selected_bands_are_stacked():
    lineage = Lineage.of("y", [t.SelectBands("x", ["b", "r"]), t.StackBands("x", output="y")])
    assert lineage.specs(FieldSpec(bands=tuple("rgb")))[-1].channel_names == ("b", "r")


def test_the_mask_of_ignored_labels_goes_on_from_the_mask_that_was_there():
    lineage = Lineage.of("labels_mask", [t.IgnoreValue()])
    assert (lineage.source, lineage.ancestors) == ("labels_mask", {"labels", "labels_mask"})


class Gain(t.DataTransform):
    def __init__(self, gain):
        self._gain = gain

    def transform(self, image):
        return image * self._gain


def test_steps_are_the_same_by_their_values_and_not_by_how_they_print():
    long = torch.ones(2000)
    other = long.index_fill(0, torch.tensor(1000), 2)
    assert Gain(long).same_as(Gain(long.clone()).set_io({"inputs": {"image": "hr"}}))
    assert not Gain(long).same_as(Gain(other)) and not Gain(2).same_as(Gain(3))
    assert t.Divide(255).same_as(t.Divide(255.0)) and not t.Divide(2).same_as(t.Multiply(2))
    used = t.Standardize(mean=1, std=2)
    used(torch.ones(1, 2, 2))
    assert used.same_as(t.Standardize({"mean": [1], "std": [2]})) and not used.same_as(None)


def test_a_result_is_an_image_by_what_its_step_declares():
    def images(step, **io):
        return images_after(step.set_io(io).links(), frozenset())

    class Local(Gain):
        reach = 0

    assert images(Local(2), outputs="new") == images(t.Resize(size=4), outputs="new") == {"new"}
    assert not images(Gain(2), outputs="new") and not images(Local(2))
    assert images_after(t.CopyFields({"a": "b", "k": "c"}).links(), frozenset("a")) == {"a", "b"}


def test_growth_follows_from_the_channels_that_a_step_writes():
    assert t.SelectChannels([0] * 9).grown(Size(2, 3)) == Size(2, 9)
    assert t.GaussianBlur(1).grown(Size(2, 3)) == Size(2, 3)
