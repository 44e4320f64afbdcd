import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from srforge.data import Entry


def sample(name, side=4):
    return Entry(name, lr=torch.rand(3, side, side), bands={"red": torch.rand(1, 2, 2)}, gain=2.5)


def test_fields_are_items_and_attributes():
    entry = Entry({"lr": 1}, hr=2)
    entry.sr = 3
    assert (entry.lr, entry["hr"], entry["sr"], entry.name) == (1, 2, 3, None)
    with pytest.raises(KeyError, match=r"no field 'hrr'; it holds lr, hr, sr. Did you mean 'hr'"):
        entry["hrr"]
    assert not hasattr(entry, "mask")


def test_to_converts_nested_tensors_into_a_new_entry():
    entry = Entry("a", bands={"red": torch.ones(1)}, pair=(torch.ones(1), ["text", torch.ones(1)]))
    converted = entry.to(torch.float64)
    assert converted.bands["red"].dtype == converted.pair[1][1].dtype == torch.float64
    assert (converted.name, converted.pair[1][0]) == ("a", "text")
    assert entry.bands["red"].dtype == torch.float32


@given(st.integers(1, 5), st.integers(1, 6))
def test_unbatch_undoes_collate(count, side):
    entries = [sample(f"n{i}", side) for i in range(count)]
    batch = Entry.collate(entries)
    assert batch.lr.shape == (count, 3, side, side)
    assert batch.bands["red"].shape == (count, 1, 2, 2)
    assert batch.gain == [2.5] * count
    for before, after in zip(entries, batch.unbatch(), strict=True):
        assert after.pop("name") == before.pop("name")
        assert_close(after, before)


def test_unequal_samples_are_refused_by_field_and_name():
    with pytest.raises(ValueError, match=r"'lr' has shape \[3, 4, 4\] in a but .*5, 5\] in b"):
        Entry.collate([sample("a"), sample("b", 5)])
    other = Entry(sample("b"), bands={"nir": torch.rand(1, 2, 2)})
    with pytest.raises(ValueError, match="'bands' holds red in a but holds nir in b"):
        Entry.collate([sample("a"), other])


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_an_entry_survives_copying(clone):
    cloned = clone(Entry("a", gain=2))
    assert type(cloned) is Entry
    assert cloned == {"name": "a", "gain": 2}


def test_a_plain_data_loader_yields_entries():
    (batch,) = torch.utils.data.DataLoader([sample("a"), sample("b")], batch_size=2)
    assert (batch.name, batch.lr.shape) == (["a", "b"], (2, 3, 4, 4))
