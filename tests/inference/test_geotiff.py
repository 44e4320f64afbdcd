import signal
import sys

import numpy as np
import pytest
import tifffile
import torch

from srforge import experiment, files, models
from srforge.data import FieldSpec
from srforge.errors import UserError
from srforge.inference import Predictor, predict
from srforge.ops.resize import resize

rasterio = pytest.importorskip("rasterio")


def scene(path, pixels, driver="GTiff", crs="EPSG:32633", **profile):
    if not profile.keys() & {"gcps", "rpcs"}:
        profile["transform"] = rasterio.Affine(10, 1, 500_000, 2, -10, 4_000_000)
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", driver, width, height, count, crs, dtype=pixels.dtype, **profile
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
    scaling = {"image": FieldSpec(nodata=trained_on_zeros)}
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
    sizes, read = [], files.ImageFile.read

    def read_window(*window):
        sizes.append((raster := read(*window)).pixels.numel())
        if len(sizes) == 7:
            raise KeyboardInterrupt
        return raster

    monkeypatch.setattr(files.ImageFile, "read", read_window)
    with pytest.raises(KeyboardInterrupt):
        predict(bicubic(), source, tmp_path / "b.tif", overwrite=True)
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
        if done < 0.5:  # Writing lags behind.
            return
        assert list((tmp_path / "out").iterdir())
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    source = scene(tmp_path / "a.tif", np.ones((1, 40, 50), "uint16"))
    with pytest.raises(SystemExit):
        experiment.predict(
            "bicubic", source, tmp_path / "out", scale=2, tile=16, progress=terminate
        )
    assert not list((tmp_path / "out").iterdir())


def test_rational_polynomials_move_with_the_pixels(tmp_path):
    one, east, north = np.eye(20)[:3].tolist()
    terms = {f"{axis}_off": 4 for axis in ("height", "lat", "long", "line", "samp")}
    terms |= {key.replace("off", "scale"): 3 for key in terms}
    terms |= {"line_num_coeff": north, "samp_num_coeff": east}
    rpcs = rasterio.rpc.RPC(**terms, line_den_coeff=one, samp_den_coeff=one)
    source = scene(tmp_path / "a.tif", np.ones((1, 8, 8), "uint8"), crs=None, rpcs=rpcs)
    places = []
    for path in source, *predict(bicubic(), source, tmp_path / "b.tif"):
        with rasterio.open(path) as file, rasterio.transform.RPCTransformer(file.rpcs) as ground:
            places.append(np.array(ground.rowcol(5.2, 2.9, op=float)))
    assert places[1] == pytest.approx(2 * places[0])


def test_a_crs_that_geotiff_cannot_hold_is_kept_until_the_result_is_replaced(tmp_path):
    result = tmp_path / "out" / "b.tif"
    for index, crs in enumerate(["+proj=eqearth +datum=WGS84", "EPSG:32633"]):
        source = scene(tmp_path / f"{index}.tif", np.ones((1, 8, 8), "uint8"), crs=crs)
        predict(bicubic(), source, result)
        with rasterio.open(result) as after:
            assert after.crs == rasterio.CRS.from_user_input(crs)
            assert sorted(after.files) == sorted(map(str, result.parent.glob("[!.]*")))


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("a.tif", {"profile": "baseline", "tfw": "yes"}),
        ("a.png", {"driver": "PNG", "worldfile": "yes"}),
    ],
)
def test_a_world_file_gives_the_coordinates(tmp_path, name, profile):
    source = scene(tmp_path / name, np.ones((3, 8, 8), "uint8"), **profile)
    (tmp_path / f"{name}.aux.xml").unlink()
    with rasterio.open(*predict(bicubic(), source, tmp_path / "out")) as after:
        assert after.transform == rasterio.Affine(5, 0.5, 500_000, 1, -5, 4_000_000)


def test_a_mask_band_and_the_colours_of_four_bands_are_kept(tmp_path):
    source = scene(tmp_path / "a.tif", np.ones((4, 40, 50), "uint8"), photometric="rgb")
    with rasterio.open(source, "r+") as file:
        file.write_mask(mask := np.triu(np.full((40, 50), 255, "uint8")))
    with rasterio.open(*predict(bicubic(), source, tmp_path / "b.tif")) as after:
        assert np.array_equal(after.read_masks(1), mask.repeat(2, 0).repeat(2, 1))
        assert [band.name for band in after.colorinterp] == ["red", "green", "blue", "undefined"]


PLACED = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0))]


@pytest.mark.parametrize(
    "write",
    [
        lambda path, pixels: scene(path, pixels[:1], photometric="miniswhite"),
        lambda path, pixels: scene(path, pixels[:1], nbits=4),
        lambda path, pixels: scene(path, pixels[:1].astype("float32"), nbits=16),
        lambda path, pixels: scene(path, pixels.astype("float32"), nodata=np.finfo("f4").min),
        lambda path, pixels: tifffile.imwrite(path, pixels, extratags=PLACED),
    ],
    ids=["white is zero", "4 bits", "half floats", "lowest float", "pages"],
)
def test_coordinates_change_no_pixel(tmp_path, write, caplog):
    write(tmp_path / "a.tif", np.random.default_rng(0).integers(16, size=(5, 12, 14), dtype="u1"))
    files.write_image(tmp_path / "plain.npy", files.read_image(tmp_path / "a.tif").pixels)
    placed, plain = (
        files.read_image(*predict(bicubic(), tmp_path / name, tmp_path / "out")).pixels
        for name in ("a.tif", "plain.npy")
    )
    torch.testing.assert_close(placed, plain)
    assert not caplog.records


def test_coordinates_are_never_dropped_or_misplaced_silently(tmp_path, monkeypatch):
    pixels = np.ones((1, 32, 40), "uint8")
    tifffile.imwrite(tmp_path / "a.tif", pixels[0], extratags=[*PLACED, (274, "H", 1, 6)])
    with pytest.raises(UserError, match="orientation tag"):
        predict(bicubic(), tmp_path / "a.tif", tmp_path / "out")
    sources = [
        scene(tmp_path / f"{box}.jp2", pixels, "JP2OpenJPEG", **{box: "no"})
        for box in ("geojp2", "gmljp2")
    ]
    for sidecar in tmp_path.glob("*.xml"):
        sidecar.unlink()
    monkeypatch.setitem(sys.modules, "rasterio", None)
    for source in sources:
        with pytest.raises(UserError, match="pip install rasterio"):
            predict(bicubic(), source, tmp_path / "out")


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"], ids=["windows", "whole"])
@pytest.mark.parametrize("trained_on_zeros", [False, True])
def test_what_lies_under_a_mask_band_is_no_data(tmp_path, photometric, trained_on_zeros):
    mask = np.triu(np.full((40, 50), 255, "uint8"))
    stored = np.where(mask, 100 if photometric == "minisblack" else 155, 222).astype("uint8")
    source = scene(tmp_path / "a.tif", stored[None], photometric=photometric)
    with rasterio.open(source, "r+") as file:
        file.write_mask(mask)
    scaling = {"image": FieldSpec(nodata=trained_on_zeros)}
    predictor = Predictor(models.Bicubic(2), scaling, tile=16, device="cpu")
    result = files.read_image(*predict(predictor, source, tmp_path / "b.tif"))
    seen = np.where(mask | (not trained_on_zeros), 100, 0).astype("uint8")
    expected = resize(torch.from_numpy(seen)[None], 2)
    assert torch.equal(result.pixels[result.valid()], expected[result.valid()])
