"""Scale, offset and no-data, from the file to the result."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch

from srforge import experiment, files
from srforge.data import FieldSpec
from srforge.dataset import ImageFolders, LazyDataset, LazyMultiSpectralDataset, TrainingBatches
from srforge.errors import UserError
from srforge.evaluation import score
from srforge.files.weights import read_description, read_weights, save_model
from srforge.inference import Predictor, predict
from srforge.metrics import L1
from srforge.models import Bicubic
from tests.satellite.rasters import (
    LANDSAT,
    NEW_BASELINE,
    PLAIN,
    config,
    error,
    grid,
    physical,
    raster,
    reflectance,
    stored,
    trained,
)

PER_BAND = ([1e-4, 2e-4, 2.75e-5], [0, -0.1, -0.2])
PAIRS = {"folders": {"lr": "lr", "hr": "hr"}}
SIDECAR = """<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue>
<Offset>-0.2</Offset><Scale>2.75e-5</Scale></PAMRasterBand></PAMDataset>"""


def flat_pair(low, high, value=0.04, dtype="uint16", **options):
    raster("lr/a.tif", stored(np.full((1, 16, 16), value), low), grid(20), low, names=["SR_B4"])
    raster("hr/a.tif", stored(np.full((1, 32, 32), value), high, dtype), units=high, **options)


@pytest.mark.parametrize("max_value", [None, 10000])
def test_equal_reflectances_under_other_tags_have_no_error(max_value):
    for name, units in {"x": PLAIN, "y": NEW_BASELINE}.items():
        raster(f"{name}/a.tif", stored(reflectance(3), units), units=units)
    scored = score("x", "y", protocol="multispectral", max_value=max_value)
    assert scored.results["x"].summary["PSNR"] == 120
    assert "scale and an offset" in scored.protocol["description"]
    entry = ImageFolders({"x": "x", "y": "y"}, max_value=max_value)[0]
    assert torch.equal(entry.x, entry.y)


@pytest.mark.parametrize("gaps", ["value", "band"])
@pytest.mark.parametrize(
    ("units", "dtype", "nodata"),
    [(LANDSAT, "uint16", 0), (PER_BAND, "int16", -9999), (NEW_BASELINE, "float32", -9999)],
)
def test_values_are_gdals_in_samples_batches_and_the_cache(units, dtype, nodata, gaps):
    pixels, mask = stored(reflectance(3), units, dtype), np.tri(24, dtype=bool)
    pixels[:, ~mask] = nodata if gaps == "value" else 77
    marks = {"nodata": nodata} if gaps == "value" else {"mask": mask}
    values, valid = physical(raster("x/a.tif", pixels, units=units, **marks))
    dataset = ImageFolders({"x": "x"}, cache_dir="cache")
    batch = next(iter(TrainingBatches(dataset, 1)))
    for image, known in (dataset[0].x, dataset[0].x_mask), (batch.x[0], batch.x_mask[0]):
        np.testing.assert_allclose(image, values * valid, atol=1e-6)
        assert np.array_equal(known, valid)
    if gaps == "value":
        assert dataset.staged(0).entry.x.dtype == getattr(torch, dtype)


def test_frames_and_bands_keep_their_own_units_and_padding_is_zero():
    for name, units in {"s/F0": LANDSAT, "s/F1": PLAIN, "t/F0": NEW_BASELINE}.items():
        raster(f"in/{name}.tif", stored(reflectance(), units), units=units)
    stacks = LazyDataset("in", {"x": "F*"})
    np.testing.assert_allclose(stacks[0].x[0], reflectance().repeat(2, 0), atol=2e-5)
    assert not stacks[1].x[:, 1].any()
    bands = LazyMultiSpectralDataset("in", {"x": ["F0", "F1"]}, include="s")
    spec = FieldSpec.from_json(json.loads(json.dumps(bands.specs()["x"].to_json())))
    assert [spec.of_band(band).units.offset for band in spec.bands] == [(-0.2,), (0,)]


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jp2"])
def test_a_sidecar_gives_units_and_no_data_and_the_cache_watches_it(suffix):
    pixels = torch.tensor([[7, 10000], [20000, 30000]]).to(torch.uint16)
    files.write_image(f"x/a{suffix}", pixels)
    assert ImageFolders({"x": "x"}, cache_dir="cache")[0].x.max() == pytest.approx(30000 / 65535)
    Path(f"x/a{suffix}.aux.xml").write_text(SIDECAR)
    values, valid = physical(f"x/a{suffix}")
    np.testing.assert_allclose(
        ImageFolders({"x": "x"}, cache_dir="cache")[0].x, values * valid, atol=1e-6
    )
    result, known = physical(*experiment.predict("bicubic", "x", "out", scale=1))
    assert np.array_equal(known, valid) and not valid.all()
    np.testing.assert_allclose(result[known], values[valid])


@pytest.mark.parametrize(
    ("units", "max_value", "expected"),
    [
        (PLAIN, 10000, 0.25),
        (NEW_BASELINE, 10000, 0.15),
        ((1, -1000), 10000, 0.15),
        (PLAIN, 5000, 0.5),
        (PLAIN, 1, 2500),
        ((0.1, 0), 10000, 0.25),
    ],
)
def test_max_value_does_not_scale_twice(units, max_value, expected):
    raster("x/a.tif", np.full((1, 8, 8), 2500, "uint16"), units=units)
    assert ImageFolders({"x": "x"}, max_value=max_value)[0].x.mean() == pytest.approx(expected)
    files.write_image("zero/a.tif", torch.zeros(1, 8, 8, dtype=torch.uint16))
    assert error("zero", "x", max_value=max_value) == pytest.approx(expected)


def test_options_speak_only_where_the_file_is_silent(srforge):
    pixels = stored(reflectance(), LANDSAT)
    pixels[0, 0] = 0
    (
        raster("x/a.tif", pixels),
        raster("x/b.tif", stored(reflectance(), PLAIN), units=PLAIN, nodata=1),
    )
    (
        raster("y/a.tif", reflectance().astype("float32")),
        raster("y/b.tif", reflectance().astype("f4")),
    )
    assert "value_scale" in str(ImageFolders({"x": "x"}).problems()[0])
    silent, tagged = ImageFolders({"x": "x"}, value_scale=2.75e-5, value_offset=-0.2, nodata=0)
    np.testing.assert_allclose(silent.x[:, 1:], tagged.x[:, 1:], atol=2e-5)
    assert not silent.x_mask[0, 0].any() and not silent.x[0, 0].any() and tagged.x_mask.all()
    options = "--value-scale", "2.75e-5", "--value-offset", "-0.2", "--nodata", "0"
    _, out, _ = srforge("score", "y", "--target", "x", "--metrics", "L1", "--json", *options)
    assert json.loads(out)["results"]["y"]["summary"]["L1"] < 1e-5
    assert srforge("predict", "bicubic", "x", "out", "--scale", "1", *options)[0] == 0
    values, valid = physical("out/a.tif")
    assert np.array_equal(valid, pixels != 0)
    np.testing.assert_allclose(values[valid], reflectance()[valid], atol=2e-5)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"value_scale": 1e-4, "max_value": 10000}, "only one"),
        ({"value_scale": 0}, "not be 0"),
        ({"value_offset": "low"}, "must be a number"),
        ({"value_scale": [1, 2]}, "one for each"),
        ({"nodata": {"z": 0}}, "only to x"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(options, said):
    raster("x/a.tif", np.ones((3, 8, 8), "uint16"))
    with pytest.raises(UserError, match=said):
        ImageFolders({"x": "x"}, **options)[0]


def test_a_bare_file_is_not_guessed_to_have_its_partners_offset():
    for name, units in {"plain": PLAIN, "shifted": NEW_BASELINE, "bare": None}.items():
        raster(f"{name}.tif", stored(reflectance(), units or PLAIN), units=units)
    assert error("bare.tif", "plain.tif") == error("bare.tif", "shifted.tif", max_value=10000) == 0
    with pytest.raises(UserError, match=r"--value-scale 0\.0001 --value-offset -0\.1"):
        error("bare.tif", "shifted.tif")


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_a_result_has_the_units_and_names_of_its_target(dtype):
    flat_pair(LANDSAT, PLAIN, dtype=dtype, names=["B04"], roles=["red"])
    run = trained(PAIRS)
    (path,) = experiment.predict(run, "lr", "out")
    assert physical(path)[0] == pytest.approx(0.04, abs=1e-4)
    with rasterio.open(path) as file:
        assert (file.scales, file.offsets, file.dtypes) == ((1e-4,), (0,), (dtype,))
        assert (file.descriptions, file.colorinterp[0].name) == (("B04",), "red")


def test_a_result_like_an_untagged_target_gets_no_tags_of_the_input():
    flat_pair(LANDSAT, PLAIN)
    raster("hr/a.tif", np.full((1, 32, 32), 400, "uint16"))
    run = trained(PAIRS | {"max_value": {"hr": 10000}})
    (path,) = experiment.predict(run, "lr", "out")
    with rasterio.open(path) as file:
        assert (file.offsets, file.descriptions, file.read().mean()) == ((0,), (None,), 400)


def test_test_scores_what_predict_saves_and_options_travel_with_the_model():
    raster("lr/a.tif", stored(reflectance(3, 16), LANDSAT), grid(20))
    raster("hr/a.tif", stored(reflectance(3, 32), PER_BAND), units=PER_BAND)
    run = trained(PAIRS | {"value_scale": 2.75e-5, "value_offset": -0.2}, channels=3)
    (tested,) = experiment.evaluate_run(run)
    (path,) = experiment.predict(run, "lr", "out")
    expected = np.abs(physical(path)[0] - physical("hr/a.tif")[0]).mean()
    assert expected < 0.2
    assert tested.results["model"].summary["L1"] == pytest.approx(expected, abs=1e-7)
    assert error("out", "hr") == pytest.approx(expected, abs=1e-7)


def test_sets_in_other_units_are_refused():
    flat_pair(LANDSAT, LANDSAT)
    raster("bare/a.tif", np.full((1, 16, 16), 8727, "uint16"), grid(20))
    other = {"folders": {"lr": "bare", "hr": "hr"}}
    with pytest.raises(UserError, match="lacks value_scale"):
        experiment.check(config(PAIRS, validation=other))
    with pytest.raises(UserError, match="lacks value_scale"):
        experiment.evaluate_run(trained(PAIRS, test=other))


@pytest.mark.parametrize("released", [False, True])
def test_a_stored_model_keeps_the_units_that_it_was_trained_in(released):
    for folder, metres in {"lr": 20, "hr": 10}.items():
        raster(
            f"{folder}/a.tif",
            np.full((1, 320 // metres, 320 // metres), 2500, "uint16"),
            grid(metres),
        )
    model = trained(PAIRS | {"max_value": 10000} if released else PAIRS) / "model_best.safetensors"
    if released:
        description = read_description(model)
        for field in description["scaling"].values():
            del field["reads_units"]
        save_model(
            model := Path("old.safetensors"),
            read_weights("runs/run/model_best.safetensors"),
            description,
        )
    raster("new/a.tif", np.full((1, 16, 16), 2500, "uint16"), units=NEW_BASELINE)
    predictor, seen = experiment.load_predictor(model), []
    predictor.transforms.append(lambda entry: seen.append(entry.lr.mean()) or entry)
    (path,) = predict(predictor, "new", "out")
    assert seen[-1] == pytest.approx(0.25 if released else 2500 / 65535)
    assert physical(path)[0] == pytest.approx(0.15)


def test_a_run_of_the_release_goes_on_reading_what_it_read():
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        pixels, mask = np.full((1, 8, 8), 2500, "uint16"), np.tri(8, dtype=bool)
        raster("x/a.tif", pixels, units=NEW_BASELINE, mask=mask)
    for had_mask in False, True:
        dataset = ImageFolders({"x": "x"}, max_value=10000)
        then = FieldSpec.from_json({"dtype": "uint16", "max_value": 10000, "nodata": had_mask})
        dataset.read_as_trained({"x": then}, reads_units=False)
        assert np.array_equal(dataset[0].x[0], 0.25 * (mask | (not had_mask)))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_bicubic_is_the_same_in_every_command_in_any_units(dtype):
    units = (0.5, -30)
    raster(
        "lr/a.tif", np.random.default_rng(0).integers(60, 200, (1, 16, 16), dtype), grid(20), units
    )
    (path,) = predict(Predictor(Bicubic(2)), "lr", "out")
    experiment.predict("bicubic", "lr", "same", scale=2)
    assert physical(path)[0].mean() == pytest.approx(physical("lr/a.tif")[0].mean(), abs=0.1)
    assert error("same", "out") == 0
    assert score("out", "out", lr="lr", metrics=[L1()]).results["bicubic"].summary["L1"] == 0


def test_plain_files_do_not_wait_for_gdal():
    for suffix in "png", "tif":
        for folder in "x", "y":
            files.write_image(
                f"{folder}/{suffix}.{suffix}", torch.ones(4, 16, 16).byte(), alpha=True
            )
    (
        raster("x/geo.tif", np.ones((3, 16, 16), "uint8")),
        raster("y/geo.tif", np.ones((3, 16, 16), "u1")),
    )
    program = """
import sys, srforge.dataset, srforge.evaluation
srforge.evaluation.score('x', 'y'), list(srforge.dataset.ImageFolders({'x': 'x', 'y': 'y'}))
assert 'rasterio' not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("learnt", "given"), [("float32", "uint16"), ("uint8", "uint16"), ("uint16", "float32")]
)
def test_options_hold_for_files_of_another_type_than_in_training(learnt, given):
    white = 1 if learnt == "float32" else np.iinfo(learnt).max
    raster("hr/a.tif", (reflectance() * white).astype(learnt))
    run = trained({"folders": {"hr": "hr"}, "scale": 2})
    raster("x/a.tif", stored(np.full((1, 8, 8), 0.04), LANDSAT, given))
    (path,) = experiment.predict(run, "x", "out", value_scale=2.75e-5, value_offset=-0.2)
    assert physical(path)[0] == pytest.approx(0.04, abs=0.01)


@pytest.mark.parametrize("scale", [{"max_value": 10000}, {"value_scale": 1e-4}])
def test_an_offset_in_stored_steps_is_refused_with_the_right_one(scale):
    raster("x/a.tif", stored(reflectance(), NEW_BASELINE))
    with pytest.raises(UserError, match=r"give -0\.1\."):
        error("x", "x", value_offset=-1000, **scale)
    assert error("x", "x", value_scale=0.1, value_offset=-1000) == 0


@pytest.mark.parametrize("beside", [None, "a.tif.aux.xml", "a.tif.msk", "a.TFW", "a.wld"])
def test_a_listing_tells_whether_any_file_can_have_a_sidecar(beside):
    paths = [raster(name, reflectance()) for name in ("a.tif", "x/a.tif")]
    Path(beside or "notes.txt").touch()
    assert files.are_alone(paths) == (beside is None)
    assert files.are_alone(paths[1:])
