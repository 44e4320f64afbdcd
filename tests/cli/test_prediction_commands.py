import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from srforge.experiment import TEMPLATES
from srforge.files import read_image, to_float, to_stored, write_image
from srforge.files.weights import read_description, read_weights, save_model
from srforge.ops.resize import resize

# How to score what `predict` saves, from the template's validation folder.
SCORING = {
    "sisr": "--target data --protocol sr-y --scale 2",
    "uncertainty": "--target data",
    "gan": "--target data",
    "change": "--target data/label --protocol binary",
    "segmentation": "--target data/labels --protocol classes --classes land=D2B48C water=#1e90ff "
    "road=64,64,64 building=crimson",
    "multiframe": "--target data/*/HR.png --mask data/*/SM.png --protocol probav",
    "multispectral": "--target data --protocol multispectral --scale 2",
}


def reduce(template):
    """The inputs that validation made from the files."""
    if template in ("change", "multiframe"):
        return "data"
    if template == "segmentation":
        return "data/images"
    if template == "multispectral":
        shutil.copytree("data", "inputs")
    for path in [*Path("data").glob("*.png"), *Path("data").rglob("*_B*.jp2")]:
        pixels = read_image(path).pixels
        if template == "multispectral":
            small = to_stored(resize(to_float(pixels), 1 / 2), pixels.dtype)
        else:
            small = resize(pixels, 1 / 2, edges="clamp")
        write_image(Path("inputs", path.relative_to("data")), small)
    return "inputs"


# The inputs of realworld's validation are random degradations, which no file holds.
@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "realworld"])
def test_a_model_file_alone_predicts_what_validation_scored(
    srforge, template, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    srforge("init", template)
    brief = "training.epochs=2", "training.steps_per_epoch=1", "training.batch_size=2"
    assert srforge("train", f"{template}.yaml", *brief, "--out", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert '"role": "input"' in page
    assert "integers divided" not in page
    assert ("bicubic" in page) == (template not in ("change", "segmentation"))
    assert ("<h3>Bands</h3>" in page) == (template == "multispectral")

    validation = json.loads(Path("run/summary.json").read_text())["best_losses"]["raw"]
    Path("run/model_best.safetensors").rename("alone.safetensors")
    Path("synthetic_data", template, "validation").rename("data")
    shutil.rmtree("run"), shutil.rmtree("synthetic_data"), Path(f"{template}.yaml").unlink()
    assert srforge("predict", "alone.safetensors", reduce(template), "out")[0] == 0
    status, out, errors = srforge("score", "out", "--json", *SCORING[template].split())
    assert status == 0, errors
    summary = json.loads(out)["results"]["out"]["summary"]
    shared = summary.keys() & validation.keys()
    assert shared
    # This protocol scores floats, which the files round to steps of 1/10000.
    tolerance = 1e-3 if template == "multispectral" else 1e-4
    for name in shared:
        assert summary[name] == pytest.approx(validation[name], abs=tolerance), name


def test_a_foreign_target_builds_nothing_without_trust(srforge, project):
    srforge("train", project(), "--out", "run")
    Path("theirs.py").write_text(
        "open('imported', 'w').close()\nfrom srforge.models import Compact as Network\n"
    )
    description = read_description("run")
    description["model"]["_target"] = "theirs.Network"
    save_model("theirs.safetensors", read_weights("run"), description)
    predict = "predict", "theirs.safetensors", "data/lr", "out"
    for command in predict, ("export", "theirs.safetensors", "out.onnx"):
        status, _, errors = srforge(*command)
        assert status == 2
        assert f"srforge {' '.join(command)} --trust" in errors
    assert not any(Path(name).exists() for name in ("imported", "out", "out.onnx"))
    assert srforge(*predict, "--trust")[0] == 0
    assert Path("imported").exists()
    del sys.modules["theirs"]


def test_an_exported_run_gives_what_predict_saves(srforge, project):
    onnxruntime = pytest.importorskip("onnxruntime")
    srforge("train", project(), "--out", "run")
    assert srforge("export", "run", "model.onnx")[0] == 0
    assert srforge("predict", "run", "data/lr/a.png", "a.png", "--tile", 8)[1] == "Wrote a.png\n"
    image = to_float(read_image("data/lr/a.png").pixels)[None].numpy()
    (result,) = onnxruntime.InferenceSession("model.onnx").run(None, {"lr": image})
    saved = to_float(read_image("a.png").pixels)
    assert (torch.from_numpy(result[0]).clamp(0, 1) - saved).abs().max() < 0.51 / 255


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_checkpoint_that_spandrel_knows_predicts(srforge, project, suffix):
    architecture = pytest.importorskip("spandrel.architectures.Compact")
    from safetensors.torch import save_file

    network = architecture.Compact(num_feat=4, num_conv=1, upscale=2)
    (torch.save if suffix == ".pth" else save_file)(network.state_dict(), f"theirs{suffix}")
    assert srforge("predict", f"theirs{suffix}", "data/lr/a.png", "a.png")[0] == 0
    expected = to_stored(
        network(to_float(read_image("data/lr/a.png").pixels)[None])[0], torch.uint8
    )
    assert (read_image("a.png").pixels.int() - expected).abs().max() <= 1
    assert "is not 3" in srforge("predict", f"theirs{suffix}", "data/lr", "out", "--scale", 3)[2]


def test_mistakes_write_nothing(srforge, project):
    before = Path("data/lr/a.png").read_bytes()
    for arguments, message in [
        (("bicubic", "data/lr", "out"), "--scale 2"),
        (("bicubic", "data/lr", "data/lr", "--scale", 2), "holds the inputs"),
        (("nowhere", "data/lr", "out"), "no model file at nowhere"),
        (("data/lr/a.png", "data/lr", "out"), "a.png"),
    ]:
        status, _, errors = srforge("predict", *arguments)
        assert status == 2
        assert message in errors
    assert not Path("out").exists()
    assert Path("data/lr/a.png").read_bytes() == before
