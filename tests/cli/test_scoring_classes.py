"""`srforge score --protocol classes`."""

import json

import pytest
import torch
from pytest import approx
from sklearn import metrics as sklearn

from srforge.files import write_image

CLASSES = "--target", "truth", "--protocol", "classes"


@pytest.fixture
def maps(tmp_path, monkeypatch):
    """The flat target and prediction of each image, without the ignored pixels."""
    monkeypatch.chdir(tmp_path)
    found = {}
    for width, name in enumerate(["city_a", "city_b", "farm_c"], 8):
        y = torch.tensor([0, 1, 2, 255], dtype=torch.uint8)[torch.randint(4, (1, 7, width))]
        x = torch.where(torch.rand(y.shape) < 0.6, y, 1)
        for folder, labels in ("truth", y), ("ours", x), ("flat", y * 0):
            write_image(f"{folder}/{name}.png", labels)
        found[name] = y[y != 255], x[y != 255]
    return found


def test_the_set_and_its_groups_are_pooled_as_by_scikit_learn(srforge, maps):
    options = "--classes", 4, "--ignore", 255, "--groups", "city", "--json"
    status, out, _ = srforge("score", "ours", *CLASSES, *options)
    assert status == 0
    results = json.loads(out)["results"].values()
    for result, names in zip(results, (list(maps), ["city_a", "city_b"]), strict=True):
        pair = [torch.cat(side) for side in zip(*map(maps.get, names), strict=True)]
        summary = result["summary"]
        assert summary["mIoU"] == approx(sklearn.jaccard_score(*pair, average="macro"))
        assert summary["OA"] == approx(sklearn.accuracy_score(*pair))
        assert summary["Kappa"] == approx(sklearn.cohen_kappa_score(*pair))
        each = [summary[f"mIoU.{label}"] for label in range(4)]
        assert each == approx([*sklearn.jaccard_score(*pair, average=None), None])
        assert result["matrix"] == sklearn.confusion_matrix(*pair, labels=range(4)).tolist()


def test_named_classes_get_a_row_each_and_methods_an_interval(srforge, maps):
    names = "--classes", "land", "water", "road", "snow"
    status, out, _ = srforge("score", "flat", "ours", *CLASSES, *names, "--ignore", 255)
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert status == 0 and rows["snow"] == ["n/a", "n/a"] and float(rows["water"][1]) == 0
    assert any("mIoU" in line and " to " in line for line in out.splitlines())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (CLASSES, "--classes 6"),
        ((*CLASSES, "--classes", 3), "truth/city_a.png"),
        ((*CLASSES[:2], "--classes", 3), "Add --protocol classes"),
        ((*CLASSES[:3], "binary", "--ignore", 255), "ignores no label"),
    ],
)
def test_mistakes_are_refused(srforge, maps, options, message):
    status, _, error = srforge("score", "ours", *options)
    assert status != 0 and message in error
