import signal

import numpy as np
import pytest
import torch

from srforge import experiment, files, models
from srforge.errors import UserError
from srforge.inference import Predictor, geotiff, predict
from srforge.ops.resize import resize

rasterio = pytest.importorskip("rasterio")


def scene(path, pixels, **profile):
    if "gcps" not in profile:
        profile["transform"] = rasterio.Affine(10, 1, 500_000, 2, -10, 4_000_000)
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32633", dtype=pixels.dtype, **profile
    ) as file:
        file.write(pixels)
        file.set_band_description(1, "blue")
    return path


def bicubic():
    return Predictor(models.Bicubic(2), tile=16, device="cpu")


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint16", 0), ("int16", -9999), ("uint8", 255), ("float32", np.nan)]
)
def test_coordinates_bands_and_no_data_are_kept(tmp_path, dtype, nodata):
    pixels = np.random.default_rng(0).choice([1, 254], (4, 40, 50)).astype(dtype)
    pixels[:, 10:20, :7] = pixels[2, 30, 30] = nodata
    source = scene(tmp_path / "a.tif", pixels, nodata=nodata, photometric="minisblack")
    (path,) = predict(bicubic(), source, tmp_path / "out")
    with rasterio.open(source) as before, rasterio.open(path) as after:
        assert (after.crs, after.bounds, after.dtypes) == (before.crs, before.bounds, before.dtypes)
        assert after.transform == rasterio.Affine(5, 0.5, 500_000, 1, -5, 4_000_000)
        assert (after.descriptions, after.colorinterp) == (before.descriptions, before.colorinterp)
        np.testing.assert_equal(after.nodata, nodata)
        assert np.array_equal(after.read_masks(), before.read_masks().repeat(2, 1).repeat(2, 2))
        values = after.read()[:, :, 70:]
    image = torch.from_numpy(pixels)
    image = image if dtype == "uint8" else files.to_float(image).nan_to_num()
    expected = (
        resize(image, 2)
        if dtype == "uint8"
        else files.to_stored(resize(image, 2), getattr(torch, dtype))
    )
    np.testing.assert_allclose(values.astype(float), expected[:, :, 70:].double(), atol=1)


@pytest.mark.parametrize("trained_on_zeros", [False, True])
def test_no_data_leaves_no_dark_fringe(tmp_path, trained_on_zeros):
    pixels = np.triu(np.full((1, 40, 40), 5000, "uint16"))
    scaling = {"image": {"kind": "image", "nodata": trained_on_zeros}}
    predictor = Predictor(models.Bicubic(2), scaling, tile=16)
    (path,) = predict(predictor, scene(tmp_path / "a.tif", pixels, nodata=0), tmp_path / "b.tif")
    values = np.unique(files.read_image(path).pixels).tolist()
    assert (values == [0, 5000]) != trained_on_zeros


def test_control_points_move_with_the_pixels(tmp_path):
    points = [rasterio.control.GroundControlPoint(r, c, c, -r) for r, c in [(0, 0), (8, 0), (3, 5)]]
    source = scene(tmp_path / "a.tif", np.ones((1, 8, 8), "uint8"), gcps=points)
    with rasterio.open(*predict(bicubic(), source, tmp_path / "b.tif")) as after:
        assert (after.gcps[0][2].row, after.gcps[0][2].col, after.gcps[0][2].x) == (6, 10, 5)
        assert after.gcps[1] == "EPSG:32633"


def test_real_scenes_keep_their_place(sample_data, tmp_path):
    for name in "formats/tiff/rgb1.tif", "sentinel2/S2A_MSIL2A_20170617T113321_36_85/B05.tif":
        (path,) = predict(Predictor(models.Bicubic(3)), sample_data / name, tmp_path)
        with rasterio.open(sample_data / name) as before, rasterio.open(path) as after:
            assert (after.crs, after.nodata) == (before.crs, before.nodata)
            assert after.bounds == pytest.approx(before.bounds, abs=1e-6)


def test_only_windows_are_read_and_a_failure_leaves_the_old_file(tmp_path, monkeypatch):
    source = scene(tmp_path / "a.tif", np.ones((1, 64, 64), "uint16"))
    (tmp_path / "b.tif").write_text("earlier")
    sizes = []

    def read_window(*window):
        sizes.append((pixels := geotiff.read_window(*window)).numel())
        if len(sizes) == 7:
            raise KeyboardInterrupt
        return pixels

    monkeypatch.setattr("srforge.inference.scene.read_window", read_window)
    with pytest.raises(KeyboardInterrupt):
        predict(bicubic(), source, tmp_path / "b.tif")
    assert max(sizes) <= 32 * 32
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "b.tif"]
    assert (tmp_path / "b.tif").read_text() == "earlier"


def test_a_cut_off_scene_and_a_format_without_coordinates_are_refused(tmp_path):
    source = scene(tmp_path / "a.tif", np.ones((1, 256, 256), "uint16"))
    with pytest.raises(UserError, match=r"Name a \.tif"):
        predict(bicubic(), source, tmp_path / "b.png")
    source.write_bytes(source.read_bytes()[:70_000])
    with pytest.raises(UserError, match=r"Cannot read .*a\.tif"):
        predict(bicubic(), source, tmp_path / "b.tif")
    assert list(tmp_path.iterdir()) == [source]


def test_sigterm_leaves_no_partial_file(tmp_path):
    def terminate(done, total):
        assert list((tmp_path / "out").iterdir())
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    source = scene(tmp_path / "a.tif", np.ones((1, 40, 50), "uint16"))
    with pytest.raises(SystemExit):
        experiment.predict(
            "bicubic", source, tmp_path / "out", scale=2, tile=16, progress=terminate
        )
    assert not list((tmp_path / "out").iterdir())
