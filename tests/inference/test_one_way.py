"""Datasets, `score` and `predict` find, read and judge files alike."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from torch.testing import assert_close

from srforge import files
from srforge.data import FieldSpec, named_tensors
from srforge.dataset import ImageFolders, LazyDataset, LazyMultiSpectralDataset
from srforge.errors import UserError
from srforge.evaluation import score, score_model
from srforge.inference import Predictor, predict
from srforge.metrics import L1, TotalVariation
from srforge.models import Bicubic, ChangeUNet, Compact, Model, SequentialModel
from srforge.ops.color import luma
from srforge.ops.resize import resize
from srforge.transform import Clamp, Resize, Standardize

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(path, side=12, dtype=torch.uint16, channels=1, **options):
    pixels = torch.randint(4, (channels, side, side)).mul(60).to(dtype)
    files.write_image(path, pixels, **options)
    return pixels


class Watcher(Model):
    """Keeps what it is given."""

    def __init__(self, *fields):
        super().__init__()
        self.seen = []
        self.set_io({"inputs": dict(zip("ab", fields, strict=False)), "outputs": "sr"})

    def forward(self, a, b=None):
        self.seen.append({"a": a} if b is None else {"a": a, "b": b})
        first = next(named_tensors({"a": a}))[1]
        return first.mean(2) if first.ndim == 5 else first


def assert_predicts_as_it_trains(dataset, source, *fields):
    specs = json.loads(json.dumps({f: spec.to_json() for f, spec in dataset.specs().items()}))
    specs = {field: FieldSpec.from_json(each) for field, each in specs.items()}
    trained, predicting = Watcher(*fields), Watcher(*fields)
    score_model(trained, dataset, L1().set_io({"inputs": {"x": "sr", "y": "sr"}}), device="cpu")
    paths = predict(
        Predictor(predicting, specs, tile=0, device="cpu"), source, "out", overwrite=True
    )
    assert [path.stem for path in paths] == dataset.names[: len(paths)]
    assert_close(predicting.seen, trained.seen[: len(paths)], rtol=0, atol=0)
    return paths


@pytest.mark.parametrize(
    ("kind", "mappings", "fields"),
    [
        (LazyMultiSpectralDataset, {"x": {"B2": "R10m/*_B2.jp2", "B5": "R20m/*_B5.jp2"}}, ["x"]),
        (LazyMultiSpectralDataset, {"x": "R10m/*.jp2", "y": "guide.png"}, ["x", "y"]),
        (LazyMultiSpectralDataset, {"x": ["LR0", "LR1"], "y": "R20m/*.jp2"}, ["x", "y"]),
        (LazyDataset, {"x": "LR*.tif", "y": "guide"}, ["x", "y"]),
        (LazyDataset, {"x": "R20m/*", "y": "R10m/*_B2.jp2"}, ["x", "y"]),
        (LazyDataset, {"x": "LR*.tif"}, ["x", "x_mask"]),
        (LazyDataset, {"x": "LR*.tif", "x_mask": "QM*.png"}, ["x", "x_mask"]),
        (LazyDataset, {"x": "guide.png", "kernel": "k.npy"}, ["x", "kernel"]),
    ],
)
@pytest.mark.parametrize("above", ["", "2021/"])
def test_whatever_layout_of_sample_folders_trains_predicts(kind, mappings, fields, above):
    saved("in/overview.png")
    for folder in f"in/{above}s", f"in/{above}t":
        for name, side in {"R10m/T_B2.jp2": 12, "R10m/T_B3.jp2": 12, "R20m/T_B5.jp2": 6}.items():
            saved(f"{folder}/{name}", side)
        saved(f"{folder}/guide.png", 25 if "y" in mappings and kind is LazyDataset else 24)
        files.write_image(f"{folder}/k.npy", torch.full((1, 5, 5), 1 / 25))
        for frame in range(2):
            saved(f"{folder}/LR{frame}.tif", nodata=0), saved(f"{folder}/QM{frame}.png")
    masks = [field for field in mappings if field.endswith("_mask")]
    dataset = kind("in", mappings, depth=len(Path(above).parts), masks=masks, max_value=200)
    assert len(assert_predicts_as_it_trains(dataset, "in", *fields)) == 2
    if not above:
        assert len(assert_predicts_as_it_trains(dataset, "in/s", *fields)) == 1


@pytest.mark.parametrize("folders", [("A", "B"), ("2019/images", "2020/images")])
def test_whatever_layout_of_field_folders_trains_predicts(folders):
    for folder in folders:
        saved(f"in/{folder}/a.png"), saved(f"in/{folder}/b.png")
    dataset = ImageFolders({"x": f"in/{folders[0]}", "y": f"in/{folders[1]}"})
    assert [spec.folder for spec in dataset.specs().values()] == list(folders)
    assert_predicts_as_it_trains(dataset, "in", "x", "y")


@pytest.mark.parametrize("gaps", ["value", "nan", "band"])
def test_a_mask_that_one_command_honours_all_do(gaps):
    valid = np.random.default_rng(0).random((1, 16, 16)) < 0.7
    dtype, full, empty = ("float32", 0.5, np.nan) if gaps == "nan" else ("uint8", 100, 7)
    Path("in").mkdir()
    profile = {"dtype": dtype, "nodata": 7 if gaps == "value" else None, "crs": "EPSG:32633"}
    with rasterio.open("in/a.tif", "w", "GTiff", 16, 16, 1, **profile) as file:
        file.write(np.where(valid, full, empty).astype(dtype))
        if gaps == "band":
            file.write_mask(valid[0])
    assert np.array_equal(ImageFolders({"x": "in"})[0].x_mask, valid)
    files.write_image("flat/a.tif", torch.from_numpy(np.full((1, 16, 16), full, dtype)))
    assert score("flat", "in", metrics=[L1()]).results["flat"].summary["L1"] == 0
    result = files.read_image(*predict(Predictor(Bicubic(2), tile=8), "in", "out"))
    assert np.array_equal(result.valid(), valid.repeat(2, 1).repeat(2, 2))
    assert_close(result.pixels[result.valid()].float().mean().item(), float(full))


@pytest.mark.parametrize("nodata", [None, 0])
@pytest.mark.parametrize("normalised", [False, True])
def test_all_commands_have_one_bicubic(nodata, normalised):
    saved("lr/a.tif", dtype=torch.uint8, nodata=nodata)
    predict(Predictor(Bicubic(2), tile=8), "lr", "hr")
    if nodata is not None:  # A result's valid pixels are kept off the no-data value.
        gaps = files.read_image("hr/a.tif").pixels <= 1
        files.write_image("hr/a.tif", files.read_image("hr/a.tif").pixels * ~gaps, nodata=0)
    assert score("hr", "hr", lr="lr", metrics=[L1()]).results["bicubic"].summary["L1"] == 0
    steps = [Standardize(mean=0.4, std=0.3).set_io({"inputs": [{"image": "lr"}, {"image": "hr"}]})]
    dataset = ImageFolders(
        {"lr": "lr", "hr": "hr"}, always_mask="hr", transforms=steps * normalised
    )
    model = Compact(2, 1, 4, 0).set_io({"inputs": {"image": "lr"}, "outputs": "sr"})
    metric = L1().set_io({"inputs": {"x": "sr", "y": "hr", "y_mask": "hr_mask"}})
    tested = score_model(model, dataset, metric, device="cpu")
    assert tested.results["bicubic"].summary["L1"] == pytest.approx(0, abs=1e-6)


def test_a_range_beyond_8_bits_leaves_8_bit_files_alone():
    files.write_image("in/a.png", torch.full((1, 4, 4), 51, dtype=torch.uint8))
    files.write_image("wide/a.png", torch.full((1, 4, 4), 2000).to(torch.uint16))
    dataset = ImageFolders({"x": "in", "y": "wide"}, max_value=10000)
    assert_close(dataset[0].x, dataset[0].y)
    scored = score("in", "wide", metrics=[L1()], max_value=10000)
    assert scored.results["in"].summary["L1"] == pytest.approx(0, abs=1e-7)
    assert_predicts_as_it_trains(dataset, "in", "x")


@pytest.mark.parametrize(
    ("pixels", "max_value", "expected"),
    [(torch.tensor(50, dtype=torch.uint8), 10000, 0.005), (torch.tensor(5000.0), 1, 5000)],
)
def test_a_stored_model_keeps_the_units_that_it_learnt(pixels, max_value, expected):
    files.write_image("in/a.tif", pixels.expand(1, 4, 4))
    dataset = ImageFolders({"x": "in"}, max_value=10000)
    dataset.read_as_trained({"x": FieldSpec("image", pixels.dtype, max_value)})
    assert dataset[0].x.mean().item() == pytest.approx(expected)
    assert dataset.specs()["x"].max_value == max_value


def test_a_diverged_network_is_scored_against_integers():
    saved("y.png", dtype=torch.uint8)
    for values in torch.randn(1, 12, 12) * 1e3, torch.rand(1, 12, 12) * 1e9:
        files.write_image("x.tif", values)
        assert score("x.tif", "y.png", metrics=[L1()]).results["x.tif"].summary["L1"] > 100


def test_saved_luma_is_not_made_luma_again():
    colour = resize(torch.randint(256, (3, 8, 8), dtype=torch.uint8), 4)
    blurred = resize(resize(colour, 0.5), 2)
    files.write_image("y.png", colour)
    files.write_image("grey.png", files.to_grey(blurred))
    files.write_image("luma.png", luma(blurred, 255, rounded=True).byte())
    assert score("grey.png", "y.png", protocol="sr-y", scale=2).ranking()
    with pytest.raises(UserError, match=r"luma\.png holds luma"):
        score("luma.png", "y.png", protocol="sr-y", scale=2)


def test_metrics_without_a_target_give_no_picture():
    model = Bicubic(2).set_io({"inputs": {"image": "lr"}, "outputs": "sr"})
    metric = TotalVariation().set_io({"inputs": {"x": "sr"}})
    scored = score_model(model, [{"name": "a", "lr": torch.rand(1, 8, 8)}], metric, device="cpu")
    assert scored.view("a") is None


@pytest.mark.parametrize("any_layout", [False, True])
def test_a_network_of_one_s_own_is_run_and_saved_as_it_declares(any_layout):
    class Own(torch.nn.Module):
        output_kinds = ("logits",)

        def input_spec(self, parameter):
            return FieldSpec(channels=3)

        def forward(self, image):
            assert image.is_contiguous(memory_format=torch.channels_last) == any_layout
            return image.mul_(2)[:, :1] - 0.7

    Own.any_layout, grey = any_layout, saved("a.png", dtype=torch.uint8)
    (path,) = predict(Predictor(Own(), tile=4, device="cpu"), "a.png", "out")
    assert torch.equal(files.read_image(path).pixels, (grey > 90) * torch.tensor(255).byte())


def test_a_pipeline_declares_what_its_parts_do():
    net = Compact(2, features=4, depth=1)
    twice = ["lr -> net -> a", "a -> net -> sr", "sr -> last ->"]
    pipeline = SequentialModel({"net": net, "last": Clamp(0, 1)}, twice)
    assert pipeline.reach == 2 * net.reach and pipeline.input_spec("lr").channels == 3
    assert SequentialModel({"net": net, "last": Resize(0.5)}, twice).reach is None
    change = SequentialModel({"net": ChangeUNet(features=2)}, "a, b -> net -> map")
    assert Predictor(change).gives_logits()
