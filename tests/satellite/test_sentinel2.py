"""`.SAFE` products, with the real metadata of two baselines where the sample data has it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

from srforge import experiment
from srforge.dataset import LazyMultiSpectralDataset, Sentinel2Products, TrainingBatches
from srforge.errors import UserError
from srforge.inference import Predictor, predict
from srforge.models import Model
from tests.satellite.rasters import error, grid, physical, raster

METRES = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "B01": 60, "B09": 60}
METRES |= dict.fromkeys(["B05", "B06", "B07", "B8A", "B11", "B12"], 20)
CLASSES = np.arange(60, dtype="uint8")[None, None].repeat(60, 1) // 5
CLEAR = np.isin(CLASSES, [2, 4, 5, 6, 7, 11])


@pytest.fixture
def truth(sample_data):
    """Makes an old and a new product of one scene, and gives its reflectances."""
    scene = sample_data / "sentinel2/S2A_MSIL2A_20170617T113321_36_85"
    numbers = {band: physical(scene / f"{band}.tif")[0].astype("uint16") for band in METRES}
    for source in (sample_data / "safe").iterdir():
        product = Path("in", source.name)
        product.mkdir(parents=True)
        text = Path(
            shutil.copyfile(source / "MTD_MSIL2A.xml", product / "MTD_MSIL2A.xml")
        ).read_text()
        for name, band, metres in re.findall(r"<IMAGE_FILE>(.*_(B..|SCL)_(..)m)<", text):
            path, side = product / f"{name}.jp2", 1200 // int(metres)
            pixels = np.full((1, side, side), 4, "uint16")  # A copy at another resolution.
            if (band, metres) == ("SCL", "20"):
                pixels = CLASSES
            elif METRES.get(band) == int(metres):
                pixels = numbers[band] + np.uint16(1000 * ("N0400" in source.name))
                pixels[0, 0, side // 2 - 1], pixels[0, 1, side // 2 - 1] = 0, 65535
            raster(path, pixels, grid(int(metres)))
    return {band: each / 10000 for band, each in numbers.items()}


def known(side, clouds):
    clear = CLEAR.repeat(2, 1).repeat(2, 2).reshape(1, side, 120 // side, side, -1).all((2, 4))
    valid = clear | (not clouds)
    valid[0, :2, side // 2 - 1] = False
    return valid


@pytest.mark.parametrize("clouds", [True, False])
def test_both_baselines_give_the_same_reflectance_and_masks(truth, clouds):
    options = {} if clouds else {"mask_clouds": False}
    dataset = Sentinel2Products("in", {"hr": ["B02", "B05", "B01"]}, cache_dir="cache", **options)
    assert dataset.names == sorted(path.stem for path in Path("in").iterdir())
    batch = next(iter(TrainingBatches(dataset, 2)))
    for entry in [
        *dataset,
        *(
            {key: {b: batch[key][b][k] for b in batch.hr} for key in ("hr", "hr_mask")}
            for k in (0, 1)
        ),
    ]:
        for band, image in entry["hr"].items():
            side = image.shape[-1]
            np.testing.assert_allclose(image, truth[band] * known(side, False), atol=1e-7)
            assert np.array_equal(entry["hr_mask"][band], known(side, clouds))
    assert dataset.staged(1).entry.hr["B05"].dtype == torch.uint16


def test_windows_of_a_product_have_its_values_and_clouds(truth):
    options = {"region": [0.3, 0, 1, 1], "window": 60, "include": "S2B*"}
    first, *_, last = Sentinel2Products("in", {"hr": ["B02", "B05", "B01"]}, **options)
    for band, image in last.hr.items():
        height, width = image.shape[1:]
        np.testing.assert_allclose(image, truth[band][:, -height:, -width:], atol=1e-7)
        assert np.array_equal(
            last.hr_mask[band], known(len(truth[band][0]), True)[:, -height:, -width:]
        )
    assert first.name.endswith("_0_0")


def test_a_band_file_has_its_products_offset_in_any_dataset(truth):
    (root,) = Path("in").glob("S2B*/GRANULE/*")
    entry = LazyMultiSpectralDataset(root, {"hr": {"B05": "R20m/*_B05_20m.jp2"}}, max_value=10000)[
        0
    ]
    np.testing.assert_allclose(entry.hr["B05"], truth["B05"] * known(60, False), atol=1e-7)


@pytest.mark.parametrize("clouds", [True, False])
def test_score_takes_products_and_gives_the_ergas_of_reflectance(truth, srforge, clouds):
    bands, valid, terms = ["B05", "B11"], known(60, clouds), []
    for band in bands:
        guess = np.roll(truth[band], 1, 2)
        terms.append(np.mean((guess - truth[band])[valid] ** 2) / truth[band][valid].mean() ** 2)
        for product in Path("in").iterdir():
            raster(f"out/{product.stem}/{band}.tif", guess.astype("float32"), grid(20))
    options = "--protocol", "multispectral", "--scale", 2, *["--no-mask-clouds"] * (not clouds)
    images = json.loads(srforge("score", "out", "--target", "in", "--json", *options)[1])[
        "results"
    ]["out"]["images"]
    assert [each["ERGAS"] for each in images.values()] == pytest.approx(
        [50 * np.mean(terms) ** 0.5] * 2, rel=1e-5
    )
    assert error(*sorted(Path("in").iterdir())) == 0


def test_level_1c_has_an_offset_for_each_band_and_no_classes():
    product, offsets = Path("in/deep/S2A_MSIL1C.SAFE"), {"B8A": -1008, "B10": -1010}
    listed = "".join(
        f'<RADIO_ADD_OFFSET band_id="{k}">{-1000 - k}</RADIO_ADD_OFFSET>' for k in range(13)
    )
    for band, metres in {"B8A": 20, "B10": 60, "TCI": 10}.items():
        pixels = np.full((1, 360 // metres, 360 // metres), 3000, "uint16")
        raster(product / f"GRANULE/L1C/IMG_DATA/T33XWJ_2022_{band}.jp2", pixels, grid(metres))
    steps = '<QUANTIFICATION_VALUE unit="none">10000</QUANTIFICATION_VALUE>'
    text = f'<n1:P xmlns:n1="x">{steps}{listed}</n1:P>'
    (product / "MTD_MSIL1C.xml").write_text(text)
    for root in "in", product:
        (entry,) = Sentinel2Products(root, {"hr": list(offsets)})
        for band, offset in offsets.items():
            assert entry.hr[band].numpy() == pytest.approx((3000 + offset) / 10000)
            assert entry.hr_mask[band].all()


def test_the_template_predicts_from_products_and_from_bare_bands(truth, sample_data):
    run = experiment.train(
        experiment.init("multispectral"), ["training={epochs: 1, steps_per_epoch: 1, lr: 1e-9}"]
    ).folder
    paths = experiment.predict(run, "in", "out")
    old, new = (physical(path) for path in paths if path.name == "B05.tif")
    assert np.array_equal(old, new)
    assert np.array_equal(new[1], known(60, False).repeat(2, 1).repeat(2, 2))  # Clouds are kept.
    assert new[0][new[1]].mean() == pytest.approx(truth["B05"].mean(), rel=0.02)
    with rasterio.open(paths[0]) as file:
        assert (file.transform, file.descriptions) == (grid(10), ("B05",))
    assert experiment.predict(run, next(Path("in").iterdir()), "one")[0] == Path("one/B05.tif")
    bare = experiment.predict(
        run, sample_data / "sentinel2/S2A_MSIL2A_20170617T113321_36_85", "bare"
    )
    np.testing.assert_allclose(physical(bare[0])[0][:, 40:], new[0][:, 40:], atol=1e-9)


def test_bicubic_enlarges_each_band_of_a_product(truth):
    assert len(experiment.predict("bicubic", "in", "out", scale=1)) == 2 * len(METRES)
    product = next(Path("in").iterdir())
    experiment.predict("bicubic", product, "one", scale=1)
    assert error("out", "in") == error("one", product) == 0


@pytest.mark.parametrize(
    ("removed", "bands", "said"),
    [
        ("**/*SCL*", ["B05"], "mask_clouds: false"),
        ("*/MTD_MSIL2A.xml", ["B05"], "has no MTD_MSIL2A.xml"),
        ("nothing", ["B10"], "no file.* for the band B10"),
        ("nothing", ["B5"], "Did you mean 'B05'"),
    ],
)
def test_an_incomplete_product_is_refused(truth, removed, bands, said):
    for path in list(Path("in").glob(removed)):
        path.unlink()
    with pytest.raises(UserError, match=said):
        Sentinel2Products("in", {"hr": bands})[0]


def test_a_product_with_a_quicklook_or_inside_a_folder_of_its_name(truth):
    first, second = sorted(Path("in").iterdir())
    Image.new("RGB", (8, 8)).save(first / f"{first.stem}-ql.jpg")
    second.rename("moved")
    second.mkdir()
    Path("moved").rename(second / second.name)
    assert Sentinel2Products("in", {"hr": ["B05"]}).names == [first.stem, second.stem]
    paths = experiment.predict("bicubic", first, "one", scale=1)
    assert {path.stem for path in paths} == set(METRES)
    experiment.predict("bicubic", "in", "out", scale=1)
    assert error("out", "in") == error("one", first) == 0


class MaskedB05(Model):
    def forward(self, lrs, lrs_mask):
        return {"B05": lrs["B05"] * lrs_mask["B05"]}


@pytest.mark.parametrize("change", ["nothing", "metadata", "clouds", "alone", "cog", "nodata"])
def test_a_second_call_sees_what_has_changed_in_a_product(truth, change):
    source, product = Path("in"), max(Path("in").iterdir())
    model = MaskedB05().set_io({"inputs": {"lrs": "lrs", "lrs_mask": "lrs_mask"}, "outputs": "sr"})
    predictor = Predictor(model, Sentinel2Products("in", {"lrs": ["B05"]}).specs(), device="cpu")
    predict(predictor, source, "out")
    if change == "metadata":
        metadata = product / "MTD_MSIL2A.xml"
        metadata.write_text(metadata.read_text().replace(">-1000<", ">-900<"))
    elif change == "clouds":
        raster(next(product.rglob("*SCL_20m.jp2")), CLASSES * 0 + 4, grid(20))
    elif change == "alone":
        source = product
    options = {"cog": {"cog": True}, "nodata": {"nodata": 7}}.get(change, {})
    again = predict(predictor, source, "out", **options)
    assert again.kept == {"nothing": 2, "metadata": 1, "clouds": 1}.get(change, 0)
