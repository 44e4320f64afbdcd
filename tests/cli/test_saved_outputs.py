import json
import math
from pathlib import Path

import pytest
import torch

from srforge import experiment
from srforge.dataset import ImageFolders
from srforge.files import read_image, to_float, write_image
from srforge.files.weights import read_description, read_weights, save_model
from srforge.metrics import F1Score

BRIEF = "training.epochs=1", "training.steps_per_epoch=6", "model.params.features=4"
PSNR = "{_target: PSNR, io: {inputs: {x: sr, y: hr}}}"
PAIRS = "synthetic_data/change/validation"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(template, *overrides):
    return experiment.train(experiment.init(template), [*BRIEF, *overrides], "run")


def pixels(folder):
    return torch.stack([read_image(p).pixels for p in sorted(Path(folder).glob("synthetic*"))])


def saved(source, **options):
    folder = "_".join(map(str, ["out", *options.values()]))
    experiment.predict("run", source, folder, **options)
    return pixels(folder)


def f1(yes):
    truth = pixels(f"{PAIRS}/label") > 0
    return float(2 * (yes & truth).sum() / (yes.sum() + truth.sum()))


def metric(params, x="change"):
    node = f"{{_target: F1Score, params: {params}, io: {{inputs: {{x: {x}, y: label}}}}}}"
    return "validation_metrics=null", f"validation_metrics={node}"


def test_a_chosen_threshold_is_the_best_and_is_what_predict_and_test_use(srforge):
    trained("change", "dataset.test=${dataset.validation}")
    chances = saved(PAIRS, save="probabilities")
    assert chances.dtype == torch.float32
    assert torch.equal(saved(PAIRS) == 255, chances >= 0.5)

    status, out, errors = srforge("threshold", "run")
    assert status == 0, errors
    chosen = read_description("run")["chosen_threshold"]
    best = max(f1(chances >= step / 100) for step in range(1, 100))
    assert f1(chances >= chosen) == pytest.approx(best, abs=1e-3)
    assert best > f1(chances >= 0.5) + 0.01
    assert f"{chosen:g}" in out
    assert torch.equal(saved(PAIRS) == 255, chances >= chosen)
    assert torch.equal(saved(PAIRS, threshold=0.5) == 255, chances >= 0.5)
    for options in (), ("--metrics", "F1Score"):
        out = srforge("test", "run", "--json", *options)[1]
        assert f"model file: {chosen:g} for run" in out
        (result,) = json.loads(out)["results"].values()
        assert result["summary"]["F1Score"] == pytest.approx(best, abs=1e-3)


def test_predict_cuts_where_validation_did():
    run = trained("change", *metric("{threshold: 0.55}"))
    validated = run.summary["best_losses"]["raw"]["F1Score"]
    assert f1(saved(PAIRS) == 255) == pytest.approx(validated, abs=1e-3)
    assert f1(saved(PAIRS, threshold=0.5) == 255) != pytest.approx(validated, abs=1e-2)

    # A file from before thresholds were stored gains its own when the command is run again.
    without = {key: value for key, value in read_description("run").items() if "thresh" not in key}
    save_model("run/model_best.safetensors", read_weights("run"), without)
    experiment.train("change.yaml", [*BRIEF, *metric("{threshold: 0.55}")], "run")
    assert read_description("run")["threshold"] == 0.55


@pytest.mark.parametrize(
    ("params", "probability"),
    [("{threshold: 0.45, from_logits: true}", 0.45), ("{threshold: -0.1}", 1 / (1 + math.e**0.1))],
)
def test_a_threshold_on_logits(params, probability):
    loss = "{_target: DiceLoss, params: {from_logits: true}, io: {inputs: {x: logits, y: label}}}"
    changes = "model.params.classes=1", "postprocessing=[]", "loss=null", f"loss={loss}"
    config = experiment.init("change")
    config.write_text(config.read_text().replace("class_weights:  #", "_weights:  #"))
    run = experiment.train(config, [*BRIEF, *changes, *metric(params, "logits")], "run")
    yes = saved(PAIRS) == 255
    assert f1(yes) == pytest.approx(run.summary["best_losses"]["raw"]["F1Score"], abs=1e-3)
    assert (yes != (saved(PAIRS, save="probabilities") >= probability)).sum() <= 1
    on_logits, test = F1Score(from_logits=True), "dataset.test=${dataset.validation}"
    (scored,) = experiment.compare(["run"], [test], metrics=[on_logits])
    assert scored.summaries["run"]["F1Score"] == pytest.approx(f1(yes), abs=1e-3)


def test_the_probabilities_of_classes_and_their_entropy(srforge):
    trained("segmentation")
    images = "synthetic_data/segmentation/validation/images"
    with torch.no_grad():
        expected = experiment.load_model("run").model(to_float(pixels(images))).softmax(1)
    torch.testing.assert_close(saved(images, save="probabilities"), expected)
    entropy = torch.distributions.Categorical(expected.movedim(1, -1)).entropy() / math.log(4)
    torch.testing.assert_close(saved(images, save="uncertainty")[:, 0], entropy)

    # Another depth of the input does not change the type of the result.
    write_image("deep/synthetic.png", (pixels(images)[0].int() * 257).to(torch.uint16))
    torch.testing.assert_close(saved("deep", save="probabilities", tile=0), expected[:1])
    for options, message in (
        (("--save", "probabilities", "--format", "png"), "Use .tif"),
        (("--threshold", "0.3"), "cuts one channel"),
        (("--threshold", "30"), "from 0 to 1"),
        (("--save", "probability"), "probabilities"),
    ):
        status, _, errors = srforge("predict", "run", images, "refused", *options)
        assert status == 2 and message in errors, errors
    assert "no threshold to choose" in srforge("threshold", "run")[2]


@pytest.mark.parametrize(("family", "power"), [("laplace", 1), ("gauss", 0.5)])
def test_uncertainty_is_saved_in_the_units_of_the_files(srforge, family, power):
    steps = (
        "[{_target: Standardize, params: {mean: [0.5, 0.5, 0.5], std: [0.1, 0.2, 0.4]}, "
        "io: {inputs: [{image: lr}, {image: hr}]}}]"
    )
    both = [f"dataset.{split}.params.transforms={steps}" for split in ("training", "validation")]
    both += ["validation_metrics=null", f"validation_metrics={PSNR}"]
    trained("uncertainty", f"loss.params.losses.0.params.family={family}", *both)
    images, deviations = "synthetic_data/uncertainty/validation", torch.tensor([0.1, 0.2, 0.4])
    image = ImageFolders({"lr": images})[0].lr[None]
    with torch.no_grad():
        _, s = experiment.load_model("run").model((image - 0.5) / deviations[:, None, None])
    expected = (power * s).exp() * deviations[:, None, None]
    torch.testing.assert_close(saved(images, save="uncertainty")[:1], expected)
    assert "gives an image" in srforge("predict", "run", images, "no", "--save", "classes")[2]


@pytest.mark.parametrize("result", ["change", "decided"])
def test_probabilities_and_another_threshold_come_from_before_a_threshold_step(srforge, result):
    io = f"{{inputs: {{image: change}}, outputs: {result}}}"
    step = f"  - {{_target: Threshold, params: {{threshold: 0.55}}, io: {io}}}\ndataset:"
    config = experiment.init("change")
    config.write_text(config.read_text().replace("dataset:", step, 1))
    experiment.train(
        config, [*BRIEF, "loss.params.losses.1.params={weight: 0}", *metric("{}", result)], "run"
    )
    before, after = (to_float(pixels(f"{PAIRS}/{date}")) for date in "AB")
    with torch.no_grad():
        expected = experiment.load_model("run").model(before, after).softmax(1)[:, 1:]
    chances = saved(PAIRS, save="probabilities")
    torch.testing.assert_close(chances, expected)
    middle = chances.median().item()
    assert torch.equal(saved(PAIRS) == 255, chances >= 0.55)
    assert torch.equal(saved(PAIRS, threshold=middle) == 255, chances >= middle)
    assert "already cuts its map" in srforge("threshold", "run")[2]


def test_runs_with_unlike_metrics_are_each_tested_at_their_own_threshold():
    test = "dataset.test=${dataset.validation}"
    trained("change", test, *metric("{threshold: 0.3}"))
    Path("run").rename("first")
    experiment.train("change.yaml", [*BRIEF, test], "run")
    chosen = experiment.choose_threshold("run")
    (scored,) = experiment.compare(["first", "run"])
    assert chosen.scores[chosen.threshold] != pytest.approx(chosen.scores[0.3], abs=1e-3)
    assert scored.summaries["run"]["F1Score"] == pytest.approx(chosen.scores[chosen.threshold])


def test_an_exported_graph_is_not_called_a_damaged_model(srforge):
    Path("m.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    status, _, errors = srforge("predict", "m.onnx", "in", "out")
    assert status == 2 and "run's folder" in errors and "damaged" not in errors
