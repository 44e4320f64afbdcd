"""A small model file cannot ask for much memory or time, or for files outside the input."""

import sys
from pathlib import Path

import pytest
import torch

from srforge.errors import UserError
from srforge.experiment import UntrustedModelError, load_model, load_predictor
from srforge.files.weights import read_weights, save_model


def node(target, field=None, output=None, **params):
    io = {"io": {"inputs": {"image": field}, "outputs": output or field}} if field else {}
    return {"_target": target, "params": params, **io}


def pipeline(module, times):
    flow = [f"f{n} -> step -> f{n + 1}" for n in range(times)]
    return node("SequentialModel", modules={"step": module}, flow=flow)


@pytest.fixture
def load(tmp_path):
    def load(trust=False, **changes):
        form = {"transforms": [], "postprocessing": [], "scaling": {}, "output": "sr"}
        model = {"model": node("Bicubic", "lr", "sr", scale=2)}
        save_model(tmp_path / "m.safetensors", {}, model | form | changes)
        return load_model(tmp_path / "m.safetensors", trust)

    return load


COPY = node("CopyFields", mapping={"sr": "lr"})
TOO_MUCH = [
    ({"model": node("Bicubic", scale=500)}, "at most 64"),
    ({"model": node("Compact", scale=500, channels=1, features=1)}, "at most 64"),
    ({"model": node("RRDBNet", scale=2**20, features=1, blocks=1)}, "at most 64"),
    ({"model": node("EDSR", scale=2, features=10**9)}, "at most 4096"),
    ({"model": node("FSRCNN", scale=2, shrunk=1, depth=10**6)}, "at most 1024"),
    ({"model": node("RRDBNet", scale=2, features=1, growth=1, blocks=1000)}, "far larger"),
    ({"transforms": [node("Compact", scale=1, features=2000, depth=100)]}, "far larger"),
    ({"transforms": [node("Resize", "lr", scale=400)]}, "to 64"),
    ({"transforms": [node("Resize", "lr", scale=1e-9)]}, "from 1/1024"),
    ({"transforms": [node("Resize", "lr", scale="1e999999999")]}, "to 64"),
    ({"transforms": [node("Resize", "lr", size=10**5)]}, "to 16384"),
    ({"transforms": [node("Resize", "lr", size=16384)]}, "64 times"),
    (
        {"model": node("Bicubic", scale=1), "postprocessing": [node("Resize", "sr", size=8192)]},
        "64",
    ),
    ({"transforms": [node("Resize", "lr", scale=s) for s in (0.001, 64, 64)]}, "64 times"),
    ({"transforms": [node("GaussianBlur", "lr", sigma=1000)]}, "to 100"),
    ({"transforms": [node("GaussianBlur", "lr", sigma=100)] * 1000}, "20,000 times"),
    ({"postprocessing": [node("Resize", "sr", scale=8)] * 2}, "64 times"),
    ({"postprocessing": [COPY, node("Resize", "lr", scale=64)]}, "64 times"),
    ({"postprocessing": [node("Resize", "sr", f"a{n}", scale=32) for n in range(9)]}, "20,000"),
    (
        {
            "transforms": [node("SelectChannels", "lr", channels=[0] * 5000)],
            "postprocessing": [node("Resize", "sr", scale=8)],
        },
        "20,000 times",
    ),
    (
        {
            "transforms": [
                node("SelectChannels", "lr", channels=[0] * 512),
                node("Resize", "lr", size=4096),  # 34 GB, from an input of any size.
            ],
            "model": node("Bicubic", "lr", "sr", scale=1),
        },
        "20,000 times",
    ),
    ({"model": pipeline(node("Bicubic", scale=4), 4)}, "64 times"),
    ({"model": pipeline(pipeline(pipeline(node("Clamp"), 99), 99), 99)}, "20,000 times"),
    ({"model": pipeline(node("Clamp"), 2000)}, "at most 1024"),
    ({"scaling": {"lr": {"channels": 10**9}}}, "4096 channels"),
    ({"scaling": {"lr": {"bands": [f"b{n}" for n in range(5000)]}}}, "4096 channels"),
]


@pytest.mark.parametrize(("changes", "message"), TOO_MUCH)
def test_too_much_is_refused_on_loading(load, changes, message):
    with pytest.raises(UserError, match=message):
        load(**changes)


def test_the_baseline_has_the_same_limit():
    assert load_predictor("bicubic", scale=64, device="cpu").model.scale == 64
    with pytest.raises(UserError, match="at most 64"):
        load_predictor("bicubic", scale=500)


def test_branches_and_round_trips_do_not_multiply(load):
    modules = {"up": node("Bicubic", scale=16), "down": node("Resize", scale="1/16")}
    flow = ["lr -> up -> a", "lr -> up -> b", "b -> down -> c", "c -> up -> sr"]
    model = load(model=node("SequentialModel", modules=modules, flow=flow)).model
    assert model(torch.rand(1, 1, 2, 2)).shape == (1, 1, 32, 32)
    load(model=node("Bicubic", "lr", "sr", scale=8), scaling={"lr": {"channels": 400}})
    load(postprocessing=[node("Resize", "sr", scale=8)] * 2, trust=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"scaling": {"lr": {"pattern": "../*.png"}}},
        {"scaling": {"lr": {"pattern": {"red": "/elsewhere/*"}}}},
        {"scaling": {"lr": {"folder": r"\\a.invalid\x"}}},
        {"inputs": ["lr", "../other"]},
    ],
)
def test_inputs_are_not_looked_for_outside_their_folder(load, changes):
    with pytest.raises(UntrustedModelError, match="out of the input folder"):
        load(**changes)
    load(trust=True, **changes)
    load(scaling={"lr": {"pattern": "R10m/*.jp2"}, "hr": {"pattern": "../HR.png"}})


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's list of mapped files.")
def test_weights_that_were_read_do_not_keep_their_file_mapped(tmp_path):
    path = tmp_path / "m.safetensors"
    save_model(path, {"weight": torch.ones(5000)})
    weights = read_weights(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert weights["weight"].sum() == 5000
