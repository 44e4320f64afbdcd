from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from torch import nn

from srforge import evaluation, experiment
from srforge.config import load
from srforge.data import FieldSpec
from srforge.data.colours import class_table
from srforge.dataset import ImageFolders
from srforge.errors import UserError
from srforge.experiment.build.parts import Split
from srforge.experiment.checks.no_data import refuse_unmasked
from srforge.files import write_image
from srforge.inference import Predictor, predict
from srforge.metrics import CrossEntropy

CLASSES = {"land": "8429F6", "water": "#e2a929", "road": [110, 193, 228]}
COLOURS = np.array([[132, 41, 246], [226, 169, 41], [110, 193, 228]], np.uint8)
LABELS = np.array([[0, 1, 2, 2], [1, 1, 0, 2]], np.uint8)


def with_palette(order):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[LABELS])
    image.putpalette(COLOURS[order].ravel().tolist())
    return image


FORMS = {
    "rgb.png": lambda: Image.fromarray(COLOURS[LABELS]),
    "rgba.png": lambda: Image.fromarray(COLOURS[LABELS]).convert("RGBA"),
    "palette.png": lambda: with_palette([2, 0, 1]),
    "other_palette.png": lambda: with_palette([1, 2, 0]),
    "palette_tiff.tif": lambda: with_palette([1, 0, 2]),
    "palette_bmp.bmp": lambda: with_palette([2, 1, 0]),
    "numbers.png": lambda: Image.fromarray(LABELS),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels").mkdir()


def saved(*names):
    for name in names:
        FORMS[name]().save(Path("labels", name))


def dataset(classes=CLASSES, **options):
    return ImageFolders({"label": "labels"}, labels=["label"], classes=classes, **options)


def test_files_of_every_coding_give_the_same_classes():
    saved(*FORMS)
    write_image(
        "labels/deep.png", torch.from_numpy(COLOURS[LABELS].astype("u2") * 257).movedim(2, 0)
    )
    labels = dataset()
    assert [entry.label.tolist() for entry in labels] == [[LABELS.tolist()]] * (len(FORMS) + 1)
    spec = labels.specs()["label"]
    assert spec.classes == ("land", "water", "road")
    assert FieldSpec.from_json(spec.to_json()).colours == spec.colours


def test_the_shades_of_grey_classes_are_no_numbers():
    Image.fromarray(np.array([[255, 0, 1]], np.uint8)).save("labels/a.png")
    labels = dataset({"white": "white", "black": "000000", "nearly": [1, 1, 1]})
    assert labels[0].label.tolist() == [[[0, 1, 2]]]


def test_shades_stored_as_floats_are_looked_up_in_a_table_from_a_loaded_config():
    Path("table.yaml").write_text("classes: {a: white, b: black}\nothers: ['808080']")
    table = load("table.yaml")
    write_image("labels/a.tif", torch.tensor([[[255, 0, 128, torch.nan]]]))
    labels = dataset(table["classes"], ignore_colours=table["others"])
    assert labels[0].label.tolist() == [[[0, 1, 255, 255]]]
    write_image("labels/b.tif", torch.tensor([[[0.5]]]))
    with pytest.raises(UserError, match=r"1 of the value 0\.5"):
        dataset(table["classes"])[1]


@pytest.mark.parametrize(
    ("written", "colour"),
    [
        *((form, 0x8429F6) for form in ("8429F6", "'#8429f6'", "0x8429F6", "[132, 41, 246]")),
        *((form, 0x8429F6) for form in ("132, 41, 246", "(132, 41, 246)", "rgb(132,41,246)")),
        *[("000000", 0), ("000100", 0x100), ("123456", 0x123456), ("'00E676'", 0xE676)],
    ],
)
def test_colours_as_people_write_them_in_yaml(written, colour):
    Path("c.yaml").write_text(f"a: {written}\nno: white\n")
    names, table = class_table(dict(load("c.yaml")), False)
    assert (names, table.colours) == (("a", "no"), (colour, 0xFFFFFF))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("#8429F6", "starts a comment"),
        ("00E676", "as a number"),
        ("1234E5", "as a number"),
        ("8429F", "no colour"),
        ("[1, 2, 300]", "no colour"),
        ("FFFFFF", "both a and b"),
    ],
)
def test_what_yaml_has_spoilt_is_refused(written, message):
    Path("c.yaml").write_text(f"a: {written}\nb: white\n")
    with pytest.raises(UserError, match=message):
        class_table(dict(load("c.yaml")), False)


def stray():
    pixels = COLOURS[LABELS]
    pixels[0, :2], pixels[1, 0] = 0, 155
    Image.fromarray(pixels).save("labels/stray.png")


def test_an_unknown_colour_is_reported_or_ignored():
    stray()
    with pytest.raises(UserError, match=r"stray\.png.* 2 of #000000, 1 of #9B9B9B\."):
        dataset()[0]
    with pytest.raises(UserError, match=r"no class: 1 of #9B9B9B\."):
        dataset(ignore_colours=[0, 0, 0])[0]
    for ignored in True, ["000000", [155, 155, 155]]:
        assert dataset(ignore_colours=ignored)[0].label.tolist() == [
            [[255, 255, 2, 2], [255, 1, 0, 2]]
        ]


@pytest.mark.parametrize("ignore", [None, -100])
def test_score_reads_colours_and_leaves_out_the_ignored(ignore):
    stray()
    Path("made").mkdir()
    with_palette([2, 0, 1]).rotate(180).save("made/stray.png")
    options = {"protocol": "classes", "classes": CLASSES, "ignore": ignore}
    with pytest.raises(UserError, match="2 of #000000"):
        evaluation.score("made", "labels", **options)
    scored = evaluation.score("made", "labels", ignore_colours=True, **options)
    # Actual 2 2 / 1 0 2, predicted 1 1 / 2 1 0.
    assert scored.results["made"].matrix.tolist() == [[0, 1, 0], [0, 0, 1], [1, 2, 0]]
    view = scored.view("stray")
    assert view.valid[""].sum() == 5
    evaluation.write_report(scored, "report.html")
    page = Path("report.html").read_text()
    assert all(text in page for text in ("Confusion matrix", ">66.7<", "#6ec1e4"))


def test_palettes_that_disagree_are_not_taken_for_classes():
    saved("palette.png", "other_palette.png")
    assert "in the palette of" in str(dataset(None).problems()[0])
    with pytest.raises(UserError, match="in the palette of"):
        evaluation.score("labels", "labels/*.png", protocol="classes", classes=3)
    with pytest.raises(UserError, match="in the palette of"):
        evaluation.score(
            "labels/other_palette.png", "labels/palette.png", protocol="classes", classes=3
        )
    shorter = Image.fromarray(LABELS % 2)
    shorter.putpalette([*COLOURS[[2, 0]].ravel().tolist(), 255, 255, 255])
    shorter.save("labels/other_palette.png")
    assert not dataset(None).problems()


def predicted(source):
    """The three channels of an image are the scores of the classes."""
    specs = dataset().specs() | {"image": FieldSpec()}
    model = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(model.weight)
    predictor = Predictor(model, specs, target="label", device="cpu")
    return predict(predictor, source, "out")[0]


@pytest.mark.parametrize(("form", "mode"), [("rgb", "RGB"), ("palette", "P"), ("numbers", "L")])
def test_predictions_are_saved_in_the_coding_of_the_labels(form, mode):
    saved(f"{form}.png")
    Image.fromarray(np.eye(3, dtype=np.uint8)[LABELS] * 255).save("image.bmp")
    with Image.open(predicted("image.bmp")) as result:
        assert result.mode == mode
        assert np.array_equal(result, FORMS[f"{form}.png"]())
        assert mode == "L" or np.array_equal(result.convert("RGB"), COLOURS[LABELS])


def test_colours_on_a_map_keep_their_gaps():
    where = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0), "nodata": 0}
    form = {"driver": "GTiff", "height": 2, "width": 4, "count": 3, "dtype": "uint8"}
    scores = np.eye(3, dtype=np.uint8)[LABELS] * 200 + 1
    for path, pixels in ("labels/a.tif", COLOURS[LABELS]), ("image.tif", scores):
        pixels[0, 1] = 0
        with rasterio.open(path, "w", **form, **where) as file:
            file.write(pixels.transpose(2, 0, 1))
    valid = np.arange(8).reshape(2, 4) != 1
    for _ in "the labels", "the prediction in their place":
        entry = dataset()[0]
        assert np.array_equal(entry.label_mask[0], valid)
        assert np.array_equal(entry.label[0][valid], LABELS[valid])
        predicted("image.tif").replace("labels/a.tif")


def test_a_run_does_not_resume_with_its_classes_in_another_order():
    config = experiment.init("segmentation")
    brief = ["training={epochs: 1, steps_per_epoch: 1}", "model.params.features=2"]
    experiment.train(config, brief)
    one, other = 'land: "#D2B48C"', 'water: "#1E90FF"'
    config.write_text(config.read_text().replace(f"{one}, {other}", f"{other}, {one}"))
    with pytest.raises(
        UserError, match=r"water is class 0 in dataset.training, but class 1 in the"
    ):
        experiment.train(config, [*brief, "training.epochs=2"])


def test_a_geotiff_is_read_by_a_colour_map_that_came_last_and_its_no_data_is_ignored():
    stored, place = np.array([2, 3, 1], np.uint8)[LABELS], rasterio.Affine(1, 0, 5e5, 0, -1, 4e6)
    stored[0, 0] = 0
    profile = {"crs": "EPSG:32633", "transform": place, "nodata": 0}
    with rasterio.open("labels/a.tif", "w", "GTiff", 4, 2, 1, dtype="uint8", **profile) as file:
        file.write(stored, 1)
        file.write_colormap(1, dict(zip((2, 3, 1), map(tuple, COLOURS.tolist()), strict=True)))
    labels = dataset()
    assert labels[0].label.tolist() == [np.where(stored, LABELS, 255).tolist()]

    split, io = Split(("training",), labels, [], []), {"inputs": {"x": "logits", "y": "label"}}
    refuse_unmasked(CrossEntropy(ignore=255).set_io(io), split)
    with pytest.raises(UserError, match="y_mask: label_mask"):
        refuse_unmasked(CrossEntropy().set_io(io), split)
