import pytest
import torch

from srforge.errors import BadValueError
from srforge.files import to_float, to_labels, to_stored


@pytest.mark.parametrize(
    ("dtype", "max_value", "expected"),
    [
        (torch.uint8, None, 100 / 255),
        (torch.uint16, None, 100 / 65535),
        (torch.int16, None, 100 / 32767),
        (torch.uint16, 10000, 0.01),
        (torch.int32, None, 100),
        (torch.float64, 10000, 100),
    ],
)
def test_scaling(dtype, max_value, expected, device):
    image = to_float(torch.tensor([100], dtype=dtype, device=device), max_value)
    assert image.dtype == torch.float32
    assert image.item() == pytest.approx(expected)


@pytest.mark.parametrize("max_value", [None, 10000])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16])
def test_every_stored_value_survives_the_round_trip(dtype, max_value, device):
    stored = torch.arange(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1).to(device, dtype)
    assert torch.equal(to_stored(to_float(stored, max_value), dtype, max_value), stored)


def test_storing_rounds_half_up_and_clips():
    image = torch.tensor([-1, 0.125, 0.625, 99, torch.inf], dtype=torch.float16)
    assert to_stored(image, torch.uint8, max_value=4).tolist() == [0, 1, 3, 255, 255]


def test_nan_is_no_data_or_an_error():
    image = torch.tensor([torch.nan, 1])
    assert to_stored(image, torch.int16, nodata=-9).tolist() == [-9, 32767]
    assert to_stored(image, torch.float32, nodata=-9).tolist() == [-9, 1]
    with pytest.raises(BadValueError, match="NaN"):
        to_stored(image, torch.uint8)


def test_a_label_map_is_applied_all_at_once():
    stored = torch.tensor([0, 1, 255])
    assert to_labels(stored, {0: 1, 1: 0}).tolist() == [1, 0, 255]
    assert stored.tolist() == [0, 1, 255]


@pytest.mark.parametrize("value", [0.5, torch.nan])
def test_fractions_are_not_labels(value):
    with pytest.raises(BadValueError, match="whole"):
        to_labels(torch.tensor([value]))
