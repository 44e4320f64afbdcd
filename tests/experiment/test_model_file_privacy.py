"""Model files get published, so they say nothing of the machine that made them."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from srforge.errors import UserError
from srforge.experiment import UntrustedModelError, export, load_model, train
from srforge.files.weights import read_description, read_weights, save_model

SECRET = "s3cr3t"
OWN = """
from torch import nn

from srforge.models import Compact
from srforge.transform import DataTransform

class Net(Compact):
    def __init__(self, token="", more=None):
        super().__init__(2, features=4, depth=0)
        self.token, self.more = token, more

class Plain(nn.Module):
    def __init__(self, token):
        super().__init__()
        self.token, self.up = token, nn.ConvTranspose2d(3, 3, 2, 2)

    def forward(self, image):
        return self.up(image)

class Step(DataTransform):
    def __init__(self, token=""):
        self.token = token

    def transform(self, image):
        return image

def upper(text):
    return text.upper()
"""


@pytest.fixture
def own(project, monkeypatch):
    """Train a model of one's own class, from a config that is given by its absolute path."""
    monkeypatch.setenv("SR_TOKEN", SECRET)
    Path("private_net.py").write_text(OWN)

    def run(*overrides, more="", out=None):
        config = Path(project(more)).absolute()
        first = ["model._target=private_net.Net", "training.epochs=1"]
        return train(config, [*first, *overrides], out).folder.absolute()

    yield run
    sys.modules.pop("private_net", None)


def assert_private(*files):
    for file in files:
        contents = file.read_bytes().lower()
        assert SECRET.encode() not in contents
        assert json.dumps(str(Path.cwd()))[1:-1].lower().encode() not in contents


def forget_modules(monkeypatch, folder):
    del sys.modules["private_net"]
    monkeypatch.setattr(sys, "path", [p for p in sys.path if p not in ("", str(Path.cwd()))])
    monkeypatch.chdir(folder)


def test_text_from_the_environment_and_absolute_paths_are_left_out(own, monkeypatch):
    here = Path.cwd()
    monkeypatch.setenv("SR_TABLE", f"{{{SECRET}_key: 2}}")
    monkeypatch.setenv("SR_PIN", "907153")
    options = {
        "inside": "Bearer ${_t}!",
        "shared": ["${ref:_t}"],
        "selected": "${oc.select:_t}",
        "table": "${oc.decode:${oc.env:SR_TABLE}}",
        "worked_out": {"_target": "private_net.upper", "params": {"text": "${_t}"}},
        "pin": "${oc.env:SR_PIN}",
        "path": str(here / "a b"),
        "flag": f"--from={here}",
        "plain": "a/b",
    }
    step = "{_target: private_net.Step, params: {token: 'x${_t}'}, io: {inputs: {image: lr}}}"
    more = f"_t: ${{oc.env:SR_TOKEN}}\nprediction_transforms: [{step}]\n"
    run = own("model.params.token=${_t}", f"model.params.more={json.dumps(options)}", more=more)
    assert_private(*run.glob("*.safetensors"), run / "summary.json", run / "report.html")
    assert "907153" not in str(read_description(run))
    assert SECRET not in (run / "config.yaml").read_text()

    forget_modules(monkeypatch, "data")
    loaded = load_model(run, trust=True)
    assert (loaded.model.token, loaded.transforms[0].token) == (SECRET, f"x{SECRET}")
    assert loaded.model.more == options | {
        "inside": f"Bearer {SECRET}!",
        "shared": [SECRET],
        "selected": SECRET,
        "table": {f"{SECRET}_key": 2},
        "worked_out": SECRET.upper(),
        "pin": "907153",
    }


def test_a_file_on_its_own_asks_for_what_was_left_out(own, monkeypatch):
    run = own("model.params.token=${oc.env:SR_TOKEN}")
    alone = shutil.copy(run / "model_best.safetensors", "alone.safetensors")
    with pytest.raises(UntrustedModelError):
        load_model(alone)
    monkeypatch.setenv("SR_TOKEN", "mine")
    assert load_model(alone, trust=True).model.token == "mine"
    monkeypatch.delenv("SR_TOKEN")
    for path in alone, run:
        with pytest.raises(UserError, match=r"model\.params\.token.*variable SR_TOKEN"):
            load_model(path, trust=True)


def test_own_modules_are_found_after_a_move_from_afar_and_by_an_absolute_folder(
    own, monkeypatch, tmp_path_factory
):
    here, elsewhere = Path.cwd(), tmp_path_factory.mktemp("elsewhere")
    far, _ = own(out=elsewhere / "run"), own()
    old = elsewhere / "old.safetensors"
    save_model(old, read_weights(far), read_description(far) | {"modules": str(here)})
    assert_private(*far.glob("*.safetensors"))
    for path in far, old:
        forget_modules(monkeypatch, here)
        monkeypatch.setattr(sys, "path", [p for p in sys.path if p != str(here)])
        monkeypatch.chdir(elsewhere)
        load_model(path, trust=True)
    moved = shutil.copytree(here, elsewhere / "moved")
    (here / "private_net.py").unlink()
    forget_modules(monkeypatch, elsewhere)
    load_model(moved / "runs/train", trust=True)


def test_the_reason_why_a_file_is_incomplete_names_no_path(own):
    thing = "{_target: fractions.Fraction}"
    run = own(f"model.params.more={thing}")
    assert "Fraction" in read_description(run)["incomplete"]
    assert_private(*run.glob("*.safetensors"))


def test_numbers_and_data_folders_from_the_environment_need_no_trust(project, monkeypatch):
    shutil.copytree("data/lr", SECRET)
    for name, value in {"SCALE": "2", "ONE": "1/1", "LR": SECRET, "NAME": "sr"}.items():
        monkeypatch.setenv(f"SR_{name}", value)
    step = "{_target: Resize, params: {scale: '${oc.env:SR_ONE}'}, io: {inputs: {image: lr}}}"
    overrides = [
        "model.params.scale=${oc.decode:${oc.env:SR_SCALE}}",
        "dataset.validation.params.folders.lr=${oc.env:SR_LR}",
        "loss.params.name=${oc.env:SR_NAME}",
        f"prediction_transforms={step}",
    ]
    run = train(Path(project()).absolute(), [*overrides, "training.epochs=1"]).folder
    assert_private(*run.glob("*.safetensors"))
    loaded = load_model(run)
    assert (loaded.model.scale, loaded.transforms[0].scale) == (2, 1)
    assert loaded.specs["hr"].folder == "hr"


def test_an_export_says_as_little(own):
    pytest.importorskip("onnxruntime")
    export(own("model.params.token=${oc.env:SR_TOKEN}"), "model.onnx", trust=True)
    assert_private(Path("model.onnx"))


@pytest.mark.parametrize(
    "token",
    [
        "${oc.env:SR_PIN}",
        "{_target: os.path.expandvars, params: {path: Bearer $SR_PIN}}",
        "sqlite:////907153/x.db",
    ],
)
def test_a_plain_module_keeps_no_pin_and_no_path_in_a_uri(own, monkeypatch, token):
    monkeypatch.setenv("SR_PIN", "907153")
    run = own("model._target=private_net.Plain", f"model.params.token={token}")
    assert "907153" not in str(read_description(run))
    assert "907153" in load_model(run, trust=True).model.wrapped.token


def test_the_default_of_an_unset_variable_stays(own):
    run = own("model.params.token=a${oc.env:SR_UNSET,relu}")
    alone = shutil.copy(run / "model_best.safetensors", "alone.safetensors")
    assert load_model(alone, trust=True).model.token == "arelu"


def test_training_again_cleans_a_model_file_that_holds_private_text(own):
    best = own("model.params.token=${oc.env:SR_TOKEN}") / "model_best.safetensors"
    revealed = load_model(best, trust=True).description
    del revealed["left_out"]
    save_model(best, read_weights(best), revealed)
    assert SECRET.encode() in best.read_bytes()
    own("model.params.token=${oc.env:SR_TOKEN}")
    assert_private(best)
