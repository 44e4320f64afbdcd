from dataclasses import replace

import numpy as np
import pytest
import rasterio
import torch

from srforge import files
from srforge.errors import BadFileError, BadValueError
from srforge.files.overwrite import OverwriteError

PIXELS = np.random.default_rng(0).integers(9, size=(3, 40, 50), dtype="uint16")
ROWS, COLUMNS = slice(3, 21), slice(30, None)


def scene(path, mask=None, **profile):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500, 0, -10, 900)}
    with rasterio.open(path, "w", "GTiff", 50, 40, 3, dtype="uint16", **place, **profile) as file:
        file.write(PIXELS)
        file.descriptions = "B2", "B3", "B4"
        if mask is not None:
            file.write_mask(mask)
    return path


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("marks", [{"nodata": 0}, {"mask": PIXELS[0] > 2}], ids=["value", "band"])
def test_a_window_has_the_values_and_validity_that_gdal_reads(tmp_path, marks, decoded):
    with rasterio.open(path := scene(tmp_path / "a.tif", **marks)) as file:
        valid = file.read_masks() > 0
    with files.open_image(path) as image:
        if decoded:
            image.read()
        window = image.read(ROWS, COLUMNS)
    assert np.array_equal(window.pixels, PIXELS[:, ROWS, COLUMNS])
    assert np.array_equal(window.valid(), valid[:, ROWS, COLUMNS])


def test_only_windows_of_a_georeferenced_file_pass_the_pixel_limit(tmp_path):
    with files.open_image(scene(tmp_path / "a.tif"), max_pixels=100) as image:
        assert np.array_equal(image.read(ROWS, COLUMNS).pixels, PIXELS[:, ROWS, COLUMNS])
        with pytest.raises(BadFileError, match="limit of 100"):
            image.read()
    files.write_image(tmp_path / "b.tif", torch.from_numpy(PIXELS))
    with files.open_image(tmp_path / "b.tif", max_pixels=100) as image:
        assert image.place is None
        with pytest.raises(BadFileError, match="limit of 100"):
            image.read(ROWS, COLUMNS)


def test_a_whole_read_does_not_ask_gdal(tmp_path, monkeypatch):
    path = scene(tmp_path / "a.tif")
    monkeypatch.delattr(rasterio, "open")
    assert np.array_equal(files.read_image(path).pixels, PIXELS)


def test_places_can_be_looked_up_in_any_order(tmp_path):
    path = scene(tmp_path / "a.tif")
    with files.open_image(path) as outer:
        with files.open_image(path) as inner:
            assert inner.place and outer.place
        assert np.array_equal(outer.read(ROWS, COLUMNS).pixels, PIXELS[:, ROWS, COLUMNS])
    assert outer.place.dataset.closed and inner.place.dataset.closed


@pytest.mark.parametrize("same_bands", [False, True])
def test_a_result_covers_the_ground_of_its_place(tmp_path, same_bands):
    doubled, mask = PIXELS.repeat(2, 1).repeat(2, 2), PIXELS[0] > 2
    with files.open_image(scene(tmp_path / "a.tif", mask)) as image:
        info = replace(image.info, path=tmp_path / "b.tif", height=80, width=100)
        legend, valid = image.legend() if same_bands else None, mask.repeat(2, 0).repeat(2, 1)
        with files.create_image(info, image.place, legend=legend) as write:
            for rows in slice(32), slice(32, None):
                part, known = torch.from_numpy(doubled[:, rows]), torch.from_numpy(valid[rows])
                write(part, rows, slice(None), known)
        png = replace(info, path=tmp_path / "b.png", mask_band=False)
        assert (files.fitting_suffix(png), files.fitting_suffix(png, image.place)) == (
            ".png",
            ".tif",
        )
        with pytest.raises(BadValueError, match=r"coordinates.*Name a \.tif"):
            files.create_image(png, image.place).__enter__()
    with rasterio.open(info.path) as result:
        assert result.transform == rasterio.Affine(5, 0, 500, 0, -5, 900)
        assert result.descriptions[0] == ("B2" if same_bands else None)
        assert np.array_equal(result.read(), doubled)
        assert np.array_equal(result.read_masks(1) > 0, mask.repeat(2, 0).repeat(2, 1))


def test_a_result_is_refused_before_any_work_if_a_foreign_file_is_in_the_way(tmp_path):
    (path := tmp_path / "a.png").write_text("mine")
    with pytest.raises(OverwriteError):
        files.create_image(files.ImageInfo(path, 2, 2, 1, torch.uint8)).__enter__()
    assert path.read_text() == "mine"
