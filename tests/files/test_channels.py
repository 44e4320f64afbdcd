import pytest
import torch

from srforge.errors import BadFileError
from srforge.files import match_channels, read_image, to_grey, write_image


def saved(path, values):
    write_image(path, torch.tensor(values, dtype=torch.uint8).view(-1, 1, 1))
    return read_image(path)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [([7], [7, 7, 7]), ([7, 9], [7, 7, 7]), ([7, 9], [7]), ([1, 2, 3, 4], [1, 2, 3])],
)
def test_photographs_adapt(tmp_path, stored, expected):
    raster = saved(tmp_path / "a.png", stored)
    assert match_channels(raster.pixels, len(expected), raster.info).flatten().tolist() == expected


@pytest.mark.parametrize(
    ("name", "stored", "wanted"),
    [("a.png", 3, 1), ("a.png", 3, 4), ("a.tif", 4, 3), ("a.npy", 1, 3)],
)
def test_any_other_mismatch_names_the_file(tmp_path, name, stored, wanted):
    raster = saved(tmp_path / name, [0] * stored)
    with pytest.raises(BadFileError, match=f"{name} has {stored} .*Convert it to {wanted}, or"):
        match_channels(raster.pixels, wanted, raster.info)


def test_grey():
    assert to_grey(torch.eye(3).mul(255).byte().view(3, 3, 1)).flatten().tolist() == [76, 150, 29]
    grey = torch.rand(2, 1, 4, 4)
    assert torch.equal(to_grey(grey.expand(2, 3, 4, 4)), grey)
