import math

import pytest
import torch

from srforge.dataset import ImageFolders
from srforge.evaluation import as_table, score, score_model
from srforge.files import to_stored, write_image
from srforge.metrics import L1, PSNR, LossCombiner, Metric, protocol
from srforge.models import Compact, HighResNet
from srforge.ops.resize import resize
from srforge.transform import Divide, Multiply, Standardize

SCORED = {"inputs": {"x": "sr", "y": "hr"}}


def compact(channels=3):
    return Compact(2, channels, 4, 0).set_io({"inputs": {"image": "lr"}, "outputs": "sr"})


@pytest.mark.parametrize(
    "step", [lambda: Multiply(255), lambda: Divide(255), lambda: Standardize(mean=0.5, std=0.2)]
)
@pytest.mark.parametrize("fields", [["lr"], ["lr", "hr"]])
def test_bicubic_competes_only_in_the_targets_units(folders, step, fields, caplog):
    folders("ab")
    steps = [step().set_io({"inputs": [{"image": field} for field in fields]})]
    dataset = ImageFolders({"hr": "hr", "lr": "lr"}, transforms=steps)
    scored = score_model(compact(), dataset, L1().set_io(SCORED), device="cpu")
    assert list(scored.results) == ["model", "bicubic"][: len(fields)]
    assert ("no bicubic row" in caplog.text) == (fields == ["lr"])


def test_bicubic_competes_on_points_of_light_that_it_cannot_restore():
    stars = (torch.rand(1, 64, 64) > 0.98).float()
    dataset = [{"hr": stars, "lr": resize(stars, 1 / 4)}]
    model = Compact(4, 1, 4, 0).set_io({"inputs": {"image": "lr"}, "outputs": "sr"})
    assert score_model(model, dataset, L1().set_io(SCORED), device="cpu").baseline == "bicubic"


def test_no_data_in_the_inputs_does_not_handicap_bicubic(tmp_path):
    for name, side in ("lr", 12), ("hr", 24):
        flat = torch.full((1, side, side), 30000).index_fill(2, torch.arange(side // 3), 0)
        write_image(tmp_path / name / "a.tif", flat.to(torch.uint16), nodata=0)
    dataset = ImageFolders({"hr": tmp_path / "hr", "lr": tmp_path / "lr"})
    metric = L1().set_io({"inputs": SCORED["inputs"] | {"y_mask": "hr_mask"}})
    scored = score_model(compact(1), dataset, metric, device="cpu")
    assert scored.results["bicubic"].summary["L1"] == pytest.approx(0, abs=1e-6)


def test_the_baseline_of_a_stack_is_not_passed_off_as_esas():
    frames = torch.tensor([0.3, 0.5]).view(1, 2, 1, 1).expand(1, 2, 8, 8)
    dataset = [{"lrs": frames, "hr": torch.full((1, 24, 24), 0.5)}]
    model = HighResNet(3, features=4).set_io({"inputs": {"lrs": "lrs"}, "outputs": "sr"})
    plain = score_model(model, dataset, L1().set_io(SCORED), device="cpu")
    assert plain.baseline == "bicubic of mean frame"
    assert plain.results[plain.baseline].summary["L1"] == pytest.approx(0.1, abs=1e-5)
    probav = score_model(model, dataset, protocol("probav").set_io(SCORED), device="cpu")
    assert "not ESA's baseline" in " ".join(as_table(probav).split())


def test_each_file_of_a_set_that_mixes_depths_keeps_its_own(tmp_path):
    # Each target is one level of its own depth above its flat input.
    for name, dtype, white in ("a", torch.uint8, 255), ("b", torch.uint16, 65535):
        for folder, side, level in ("lr", 12, 100), ("hr", 24, 101):
            pixels = to_stored(torch.full((3, side, side), level / white), dtype)
            write_image(tmp_path / folder / f"{name}.png", pixels)
    hr, lr = tmp_path / "hr", tmp_path / "lr"
    dataset = ImageFolders({"hr": hr, "lr": lr})
    for scored in (
        score(hr, hr, lr=lr),
        score(hr, hr, lr=lr, metrics=[PSNR()]),
        score_model(compact(), dataset, PSNR().set_io(SCORED), device="cpu"),
    ):
        found = [values["PSNR"] for values in scored.results["bicubic"].images.values()]
        assert found == pytest.approx([20 * math.log10(white) for white in (255, 65535)], abs=0.01)


@pytest.mark.parametrize("beside_l1", [False, True])
def test_the_picture_is_that_of_a_metric_with_a_target(beside_l1):
    class Brightness(Metric):
        best_min = False

        def pointwise(self, x):
            return x

    metrics = [Brightness().set_io({"inputs": {"x": "sr"}}), L1().set_io(SCORED)]
    sample = {"name": "a", "lr": torch.rand(3, 8, 8), "hr": torch.rand(3, 16, 16)}
    criterion = LossCombiner(metrics[: 1 + beside_l1])
    view = score_model(compact(), [sample], criterion, device="cpu").view("a")
    assert torch.equal(view.target[""], sample["hr"]) if beside_l1 else view is None
