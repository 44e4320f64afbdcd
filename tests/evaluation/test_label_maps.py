import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter
from sklearn import metrics as sk
from torchmetrics import MinMaxMetric, classification, clustering, nominal, segmentation
from torchmetrics.regression import MeanAbsoluteError

from srforge.errors import UserError
from srforge.evaluation import score, write_report
from srforge.files import write_image
from srforge.metrics import L1, BinaryCrossEntropy, CrossEntropy, F1Score, Metric, adapt


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, values, dtype="uint8"):
    write_image(path, torch.from_numpy(np.array(values, dtype, ndmin=3)))


def summary(x="x", y="y", **options):
    return score(x, y, **options).results[x].summary


def class_maps():
    generator = np.random.default_rng(0)
    y = generator.integers(6, size=(16, 16))
    return np.where(generator.random(y.shape) < 0.5, y, generator.integers(6, size=y.shape)), y


def disc(blur=0):
    image = Image.new("L", (48, 48))
    ImageDraw.Draw(image).ellipse((9, 7, 38, 33), fill=255)
    return np.array(image.filter(ImageFilter.GaussianBlur(blur)))


class Agreement(Metric):
    best_min, labels = False, ("y",)

    def pointwise(self, x, y):
        return ((x == y) & (y > 2)).float()


@pytest.mark.parametrize("stored", ["uint8", "uint16", "float32", "palette"])
def test_class_numbers_are_not_scaled(stored):
    x, y = class_maps()
    suffix = "png" if stored == "palette" else "tif"
    for name, values in {"x": x, "y": y}.items():
        save(f"{name}/a.{suffix}", values, stored.replace("palette", "uint8"))
        if stored == "palette":
            image = Image.open(f"{name}/a.png")
            image.putpalette(bytes(range(255, 0, -3))[:18])
            image.save(f"{name}/a.png")
    x, y = x.ravel(), y.ravel()
    iou = sk.jaccard_score(y, x, average="macro")
    expected = [
        (classification.MulticlassCohenKappa(6), sk.cohen_kappa_score(y, x)),
        (adapt(classification.MulticlassJaccardIndex(6), aggregate="micro"), iou),
        (segmentation.MeanIoU(6), iou),
        (adapt(segmentation.MeanIoU(6, input_format="index"), name="indices"), iou),
        (clustering.AdjustedRandScore(), sk.adjusted_rand_score(y, x)),
        (Agreement(), ((x == y) & (y > 2)).mean()),
    ]
    if stored == "uint8":
        expected += [(L1(), np.abs(x - y).mean() / 255)]
    scored = score("x", "y", metrics=[metric for metric, _ in expected])
    found = list(scored.results["x"].summary.values())
    assert found == pytest.approx([value for _, value in expected], abs=1e-5)
    assert not scored.metrics["AdjustedRandScore"].best_min
    assert 0 < summary(metrics=[nominal.CramersV(6)])["CramersV"] < 1
    write_report(scored, "report.html")


def test_probabilities_meet_class_numbers():
    _, y = class_maps()
    x = torch.rand(6, 16, 16, dtype=torch.float64).softmax(0)
    save("y/a.png", y)
    write_image("x/a.tif", x)
    accuracy = classification.MulticlassAccuracy(6, average="micro")
    expected = sk.log_loss(y.ravel(), x.flatten(1).T), (x.argmax(0).numpy() == y).mean()
    assert list(summary(metrics=[CrossEntropy(), accuracy]).values()) == pytest.approx(expected)


def test_only_a_library_s_metrics_of_classes_take_labels():
    assert not adapt(MinMaxMetric(MeanAbsoluteError())).labels
    assert adapt(MinMaxMetric(classification.MulticlassAccuracy(3))).labels


@pytest.mark.parametrize("yes", [1, 255])
def test_yes_or_no_metrics_get_probabilities(yes):
    generator = np.random.default_rng(0)
    x, y = generator.integers(1, 255, size=64), generator.integers(2, size=64)
    save("x/a.png", x)
    save("y/a.png", y * yes)
    metrics = [F1Score(0.3), BinaryCrossEntropy(), classification.BinaryAUROC(), L1()]
    expected = [sk.f1_score(y, x / 255 >= 0.3), sk.log_loss(y, x / 255), sk.roc_auc_score(y, x)]
    expected.append(np.abs(x - y * yes).mean() / 255)
    assert list(summary(metrics=metrics).values()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("dtype", "top", "place"),
    [
        ("uint8", 255, "a.png"),
        ("uint8", 255, "a/B1.png"),
        ("uint16", 255, "a.png"),
        ("uint16", 65535, "a.png"),
        ("int16", 255, "a.tif"),
        ("float32", 255, "a.tif"),
        ("float32", 5, "a.tif"),
        ("uint8", 5, "a.png"),
    ],
)
def test_classes_are_no_map_of_yes_and_no(dtype, top, place):
    classes, _ = class_maps()
    classes[:2] = top
    save(f"classes/{place}", classes, dtype)
    save(f"binary/{place}", classes > 0)
    for pair in ("binary", "classes"), ("classes", "binary"):
        with pytest.raises(UserError, match=r"classes.a"):
            score(*pair, protocol="binary")
    settled = summary("binary", "classes", protocol="binary", max_value=1)
    assert settled["F1Score"] == pytest.approx(1)


def test_areas_of_many_classes_are_refused():
    save("y/a.png", np.kron([[0, 3, 12], [140, 255, 3]], np.ones((16, 16))))
    with pytest.raises(UserError, match="0, 3, 12, 140, 255"):
        score("y", "y", protocol="binary")


def test_soft_and_compressed_masks_are_scored():
    box = np.pad(np.pad(np.full((30, 30), 255), 1, constant_values=64), 8)
    masks = {"blurred": disc(1), "smooth": disc(6), "box": box, "smoothed": disc() // 5 * 4 + 25}
    for name, mask in masks.items():
        save(f"y/{name}.png", mask)
    Image.fromarray(disc()).convert("RGB").save("y/lossy.jpg")
    masks["lossy"], masks["decoded"] = disc(), np.array(Image.open("y/lossy.jpg").convert("L"))
    save("y/decoded.png", masks["decoded"])
    for name in masks:
        save(f"x/{name}.png", np.roll(disc(2), 3))
    images = score("x", "y", protocol="binary").results["x"].images
    for name, mask in masks.items():
        expected = sk.f1_score(mask.ravel() >= 128, np.roll(disc(2), 3).ravel() >= 128)
        assert images[name]["F1Score"] == pytest.approx(expected, abs=1e-6)


def test_a_faint_map_among_probabilities_is_neither_classes_nor_yes():
    for name, x, y in (
        ("a", [1, 1, 0], [0, 0, 0]),
        ("b", [0, 3, 2], [0] * 3),
        ("c", [9, 200, 0], [0, 1, 0]),
    ):
        save(f"x/{name}.png", x)
        save(f"y/{name}.png", y)
    assert summary(protocol="binary")["Precision"] == pytest.approx(1)
