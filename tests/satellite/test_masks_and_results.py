"""Masks and alpha as GDAL reads them, and results that it reads rightly."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import torch
import yaml
from PIL import Image

from srforge import experiment, files
from srforge.dataset import ImageFolders, LazyDataset, LazyMultiSpectralDataset
from srforge.errors import UserError
from srforge.evaluation import score
from srforge.inference import Predictor, predict
from srforge.metrics import PSNR
from srforge.models import Bicubic, ChangeUNet, Model
from tests.satellite.rasters import LANDSAT, config, error, grid, physical, raster, trained

NOISE = np.random.default_rng(0).integers(1, 250, (4, 32, 32), "uint8")
HALF = np.arange(32)[None].repeat(32, 0) < 16


def doubled(mask):
    return mask.repeat(2, -1).repeat(2, -2)


@pytest.mark.parametrize("placed", [True, False])
@pytest.mark.parametrize("wrong", [255 - NOISE[3], 0, 255], ids=["reversed", "black", "white"])
def test_a_fourth_band_that_gdal_calls_alpha_is_scored(wrong, placed):
    prediction = NOISE.copy()
    prediction[3] = wrong
    for name, pixels in {"x.tif": prediction, "y.tif": NOISE}.items():
        raster(name, pixels) if placed else files.write_image(
            name, torch.tensor(pixels), alpha=True
        )
    expected = -10 * np.log10(np.mean((prediction / 255 - NOISE / 255) ** 2))
    summary = score("x.tif", "y.tif", protocol="multispectral").results["x.tif"].summary
    assert summary["PSNR"] == pytest.approx(expected, abs=1e-4)


def test_such_a_band_is_trained_on_and_predicted_and_masks_nothing():
    raster("x/a.tif", NOISE * HALF)
    assert set(ImageFolders({"x": "x"})[0]) == {"name", "x"}
    assert "4 channel(s) where 3" in str(*ImageFolders({"x": "x"}, channels=3).problems())
    values, valid = physical(*experiment.predict("bicubic", "x", "out", scale=1))
    assert np.array_equal(values, NOISE * HALF) and valid.all()


@pytest.mark.parametrize("own_model", [False, True])
@pytest.mark.parametrize(
    ("roles", "dtype"),
    [
        (["blue", "green", "red", "alpha"], "uint8"),
        (["red", "green", "blue", "alpha"], "uint8"),
        (["blue", "green", "red", "alpha"], "uint16"),
        (["gray", "alpha"], "uint8"),
    ],
)
def test_alpha_is_a_mask_and_a_result_keeps_the_roles_and_the_footprint(roles, dtype, own_model):
    pixels = np.where(HALF, 100, NOISE[: len(roles)]).astype(dtype)
    pixels[-1] = HALF * np.iinfo(dtype).max
    source = raster("x/a.tif", pixels, roles=roles)
    assert np.array_equal(ImageFolders({"x": "x"})[0].x_mask[0], physical(source)[1][0])
    raster("flat/a.tif", np.full_like(pixels[:-1], 100))
    assert error("flat", "x") == 0
    assert "Alpha is not scored" in score("x", "x").protocol["description"]

    model = "bicubic"
    if own_model:
        files.write_image("plain/a.tif", torch.tensor(NOISE[: len(roles) - 1].astype(dtype)))
        model = trained({"folders": {"hr": "plain"}, "scale": 2}, channels=len(roles) - 1)
    with rasterio.open(*experiment.predict(model, "x", "out", scale=2, tile=8)) as result:
        assert [role.name for role in result.colorinterp] == roles
        assert np.array_equal(result.read_masks(1) > 0, doubled(HALF))
        assert np.array_equal(result.read(len(roles)), doubled(pixels[-1]))
        assert (result.read()[:-1, doubled(HALF)] == 100).all()


@pytest.mark.parametrize("kind", ["msk", "internal", "NODATA_VALUES", "no-data of each band"])
def test_whatever_gdal_counts_as_masked_is_masked_in_every_command(kind):
    pixels = np.where(HALF, NOISE[:2], np.array([[[252]], [[253]]])).astype("uint8")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "internal"):
        marks = {"mask": HALF} if kind in ("msk", "internal") else {}
        tags = {"NODATA_VALUES": "252 253"} if kind == "NODATA_VALUES" else None
        target = raster("y/a.tif", pixels, tags=tags, **marks)
    if kind == "no-data of each band":
        band = '<PAMRasterBand band="{}"><NoDataValue>{}</NoDataValue></PAMRasterBand>'
        bands = band.format(1, 252) + band.format(2, 253)
        Path("y/a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    valid = physical(target)[1]
    assert (valid == HALF).all() and Path("y/a.tif.msk").exists() == (kind == "msk")
    raster("x/a.tif", NOISE[:2] + 1)
    assert score("x", "y", metrics=[PSNR()]).results["x"].summary["PSNR"] == pytest.approx(
        48.13, abs=0.01
    )
    assert np.array_equal(ImageFolders({"y": "y"})[0].y_mask, valid)
    (path,) = experiment.predict("bicubic", "y", "out", scale=2, tile=8)
    assert np.array_equal(physical(path)[1], doubled(valid))
    with pytest.raises(UserError, match="y_mask: hr_mask"):
        trained({"folders": {"hr": "y"}, "scale": 2}, channels=2)


def test_a_damaged_mask_is_not_passed_over():
    raster("a.tif", NOISE[:1]), Path("a.tif.msk").write_text("cut off")
    with pytest.raises(UserError, match=r"a\.tif\.msk is damaged"):
        files.read_image("a.tif")


class Constant(Model):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, image):
        return torch.full_like(image, self.value)


@pytest.mark.parametrize(
    ("dtype", "nodata", "value"),
    [
        ("uint8", 0, -1),
        ("uint8", 255, 2),
        ("int16", -32768, -5),
        ("int16", 0, 0),
        ("int32", -9999, -9999),
        ("float32", 0, 0),
        ("float32", -9999, -9999),
        ("float32", -9999, -9998.999),
        ("float64", -9999, -9999),
        ("float32", np.finfo("f4").min, np.finfo("f4").min),
    ],
)
@pytest.mark.parametrize("cog", [False, True])
def test_no_valid_pixel_becomes_no_data(dtype, nodata, value, cog):
    source = raster("a.tif", np.where(HALF, 5, nodata).astype(dtype)[None], nodata=nodata)
    (path,) = predict(Predictor(Constant(float(value))), source, "out", cog=cog)
    values, valid = physical(path)
    assert (valid == HALF).all() and (files.read_image(path).valid().numpy() == HALF).all()
    assert values[valid] == pytest.approx(max(nodata, -1e30), rel=1e-3, abs=1)


def test_classes_get_the_palette_of_their_labels_and_no_units():
    palette = {0: (10, 20, 30, 255), 1: (200, 0, 0, 255)}
    for folder in "A", "B":
        raster(
            f"in/{folder}/a.tif",
            NOISE[:3].astype("uint16") * HALF,
            units=LANDSAT,
            nodata=0,
            names="abc",
        )
    raster("in/label/a.tif", NOISE[:1] % 2, palette=palette)
    folders = {"before": "in/A", "after": "in/B", "label": "in/label"}
    specs = ImageFolders(folders, labels=["label"]).specs()
    specs = {field: type(spec).from_json(spec.to_json()) for field, spec in specs.items()}
    model = ChangeUNet(features=2).set_io(
        {
            "inputs": dict(
                zip(ChangeUNet(features=2).binding.parameters.names, folders, strict=False)
            ),
            "outputs": "map",
        }
    )
    with rasterio.open(*predict(Predictor(model, specs, target="label"), "in", "out")) as result:
        assert [result.colormap(1)[index] for index in palette] == list(palette.values())
        assert (result.scales, result.offsets, result.descriptions) == ((1,), (0,), (None,))
        assert np.array_equal(result.read_masks(1) > 0, HALF)


def test_a_palette_shows_the_same_colours_and_its_no_data_index_is_none_of_them():
    options = {"palette": {0: (9, 9, 9), 1: (0, 0, 255)}, "nodata": 0}
    raster("a.tif", HALF.astype("uint8")[None], photometric="palette", **options)
    values, valid = physical(*predict(Predictor(Bicubic(2)), "a.tif", "out"))
    assert (valid == doubled(HALF)).all() and (values[:, doubled(HALF)].T == (0, 0, 255)).all()
    raster("b.tif", HALF.astype("uint8")[None], **options)  # Values, with a ramp of colours.
    with rasterio.open(*predict(Predictor(Bicubic(2)), "b.tif", "out")) as result:
        assert result.colormap(1)[result.read(1)[0, 0]] == (0, 0, 255, 255)


@pytest.mark.parametrize("marks", [{"nodata": 0}, {"mask": np.tri(400, 600, dtype=bool)}])
def test_a_cloud_optimized_result_has_overviews_first_and_the_same_content(srforge, marks):
    pixels = np.tri(400, 600, dtype="uint16")[None] * np.uint16(9000)
    tags = {"STATISTICS_MAXIMUM": "1"}
    raster("a.tif", pixels, units=LANDSAT, names=["SR_B4"], tags=tags, **marks)
    for name, options in {"plain.tif": (), "cog.tif": ("--cog",)}.items():
        assert srforge("predict", "bicubic", "a.tif", name, "--scale", 2, *options)[0] == 0
    assert all(map(np.array_equal, physical("plain.tif"), physical("cog.tif")))
    with rasterio.open("cog.tif") as file, tifffile.TiffFile("cog.tif") as tiff:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and file.overviews(1) == [2, 4]
        assert (file.descriptions, file.transform, file.offsets) == (("SR_B4",), grid(5), (-0.2,))
        assert "STATISTICS" not in str([file.tags(), file.tags(1)])
        starts = [page.dataoffsets[0] for page in tiff.pages if not page.is_mask]
        assert max(page.offset for page in tiff.pages) < min(starts)
        assert starts == sorted(starts, reverse=True)
    assert sorted(p.name for p in Path().glob("*.*")) == [
        ".srforge-results",
        "a.tif",
        "cog.tif",
        "plain.tif",
    ]
    assert "Use .tif" in srforge("predict", "bicubic", "a.tif", "b.png", "--scale", 2, "--cog")[2]


def test_a_model_of_bands_in_subfolders_predicts_from_that_layout():
    for band, metres in ("B02", 10), ("B05", 20):
        pixels = NOISE[:1, : 320 // metres, : 320 // metres].astype("uint16")
        raster(f"in/scene/R{metres}m/T_{band}_{metres}m.jp2", pixels, grid(metres))
    fine, coarse = "R10m/*_B02_10m.jp2", {"B05": "R20m/*_B05_20m.jp2"}
    mappings = {"lrs": {"B02": fine, **coarse}, "hr": {"B05": fine}}
    path = config({"root": "in", "mappings": mappings}, kind="LazyMultiSpectralDataset")
    model = "{_target: DSen2, params: {bands_10m: [B02], bands_20m: [B05], features: 2}}"
    tree = yaml.safe_load(Path(path).read_text()) | {"model": yaml.safe_load(model)}
    tree["model"]["io"] = {"inputs": {"lrs": "lrs"}, "outputs": "sr"}
    Path(path).write_text(yaml.safe_dump(tree))
    run = experiment.train(path).folder
    assert experiment.predict(run, "in", "out") == [Path("out/scene/B05.tif")]
    assert experiment.predict(run, "in/scene", "one") == [Path("one/B05.tif")]


@pytest.mark.parametrize("second", ["imgset0000", "imgset0001"])
def test_what_predict_writes_of_nested_samples_score_pairs(second):
    for index, folder in enumerate(["train/RED/imgset0000", f"train/NIR/{second}"]):
        for name in "LR0", "HR":
            files.write_image(f"{folder}/{name}.png", torch.tensor(NOISE[index]))
        files.write_image(f"{folder}/SM.png", torch.tensor(HALF))
    specs = LazyDataset("train", {"image": "LR*"}, depth=1).specs()
    names = [path.stem for path in predict(Predictor(Bicubic(1), specs), "train", "out")]
    assert names == [f"NIR_{second}", "RED_imgset0000"]
    for target in "train/*/*/HR.png", "train/*/*/H*.png":
        assert error("out", target, mask="train/*/*/SM.png") == 0
    assert error("out", "train/RED/*/HR.png", allow_missing=True) == 0
    shutil.copy("out/RED_imgset0000.png", Path("out/imgset0000.png"))
    assert error("out/img*.png", "train/RED/*/HR.png") == 0

    specs = LazyMultiSpectralDataset("train", {"image": ["HR"]}, depth=1).specs()
    predict(Predictor(Bicubic(1), specs), "train", "bands")
    assert error("bands", "train") == error("bands", "train/*/*") == 0


def test_a_tree_that_predict_mirrors_is_scored_as_one():
    names = ["a", "2020/a", "2020/may/b", "2021/c"]
    for index, name in enumerate(names):
        files.write_image(f"in/{name}.png", torch.tensor(NOISE[index]))
    experiment.predict("bicubic", "in", "out", scale=1)
    images = score("out", "in").results["out"].images
    assert {name: each["PSNR"] for name, each in images.items()} == dict.fromkeys(names, 120)
    shutil.rmtree("out/2021")
    with pytest.raises(UserError, match="2021"):
        score("out", "in")
    assert "in/2021" in score("out", "in", allow_missing=True).protocol["description"]


@pytest.mark.parametrize("gaps", [True, False])
def test_nan_is_no_data_in_a_result_of_integers(gaps):
    values = NOISE[:1] / np.float32(255)
    raster("lr/a.tif", values, grid(20))
    raster("hr/a.tif", doubled(NOISE[:1]))
    run = trained({"folders": {"lr": "lr", "hr": "hr"}})
    known = HALF.T | (not gaps)
    raster("x/a.tif", np.where(known, values, np.nan))
    with rasterio.open(*experiment.predict(run, "x", "out", tile=8)) as result:
        assert (result.dtypes, result.nodata) == (("uint8",), 0 if gaps else None)
        assert np.array_equal(result.read_masks(1) > 0, doubled(known))


def test_statistics_that_a_gis_leaves_beside_a_result_do_not_stop_a_second_call():
    raster("x/a.tif", NOISE[:1])
    with rasterio.open(*experiment.predict("bicubic", "x", "out", scale=2)) as result:
        result.stats()
    raster("x/b.tif", NOISE[:1])
    assert experiment.predict("bicubic", "x", "out", scale=2).kept == 1
    assert Path("out/a.tif.aux.xml").exists()
    with pytest.raises(UserError, match=r"a\.tif\.aux\.xml"):
        experiment.predict("bicubic", "x", "out", scale=3)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_transparent_colour_of_a_png_with_a_world_file_is_no_data(channels):
    pixels = NOISE[:channels] * HALF
    pixels[1:] = 0  # Red is not transparent, though two of its bands are 0.
    Path("x").mkdir()
    clear = 0 if channels == 1 else (0, 0, 0)
    Image.fromarray(pixels.transpose(1, 2, 0).squeeze()).save("x/a.png", transparency=clear)
    Path("x/a.pgw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    assert (physical("x/a.png")[1] == HALF).all()
    assert (ImageFolders({"x": "x"})[0].x_mask.numpy() == HALF).all()
    assert (physical(*experiment.predict("bicubic", "x", "out", scale=2))[1] == doubled(HALF)).all()


SCALED = '<PAMDataset><PAMRasterBand band="1"><Scale>0.01</Scale></PAMRasterBand></PAMDataset>'


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.pgw", b"10\n0\n0\n-10\n", "world file"),
        ("a.pgw", "10\n0\n0\n-10\n5\n5\n".encode("utf-8-sig"), "world file"),
        ("a.png.aux.xml", SCALED[:-20].encode(), "cut off"),
        ("a.png.aux.xml", SCALED.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_sidecar_that_gdal_passes_over_is_refused(name, content, said):
    files.write_image("a.png", torch.tensor(NOISE[:1]))
    Path("a.png.aux.xml").write_text("<PAMDataset />")
    assert experiment.predict("bicubic", "a.png", "out", scale=1) == [Path("out/a.png")]
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=said):
        experiment.predict("bicubic", "a.png", "out", scale=1)


SNOW = np.stack([*NOISE[:3], np.where(HALF, 255, NOISE[3] * HALF.T)]).astype("uint8")


@pytest.mark.parametrize("placed", [True, False])
def test_near_infrared_that_looks_like_alpha_in_one_file_is_scored_as_in_the_others(placed):
    place = {} if placed else {"crs": None, "transform": rasterio.Affine.identity()}
    expected = []
    for name, pixels in {"a": SNOW, "b": NOISE, "c": NOISE}.items():
        with warnings.catch_warnings(action="ignore"):
            raster(f"y/{name}.tif", pixels, **place)
            raster(f"x/{name}.tif", np.stack([*pixels[:3], pixels[0]]), **place)
        expected.append(-10 * np.log10(np.mean((pixels[3] / 255 - pixels[0] / 255) ** 2) / 4))
    scored = score("x", "y", protocol="multispectral")
    assert scored.results["x"].summary["PSNR"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert "Alpha" not in scored.protocol["description"]


def test_and_is_a_band_to_the_dataset_and_to_the_model_that_it_trains():
    for name, pixels in {"a": SNOW, "b": NOISE}.items():
        raster(f"y/{name}.tif", pixels)
    assert files.probe("y/a.tif").alpha
    assert set(ImageFolders({"y": "y"})[0]) == {"name", "y"}
    run = trained({"folders": {"hr": "y"}, "scale": 2}, channels=4)
    with rasterio.open(*experiment.predict(run, "y/a.tif", "out")) as result:
        assert result.read_masks().all() and result.colorinterp[3].name == "undefined"


def test_one_feathered_file_keeps_the_alpha_of_the_others():
    for name, opacity in {"a": 100, "b": 255, "c": 255}.items():
        raster(f"y/{name}.tif", np.stack([*NOISE[:3], HALF * np.uint8(opacity)]))
    raster("x/a.tif", NOISE[:3] * HALF)
    entry = ImageFolders({"y": "y"}, channels=3)[0]
    assert (entry.y_mask.numpy() == HALF).all()
    for name in "bc":
        shutil.copy("x/a.tif", f"x/{name}.tif")
    assert error("x", "y") == 0
