"""`test` on a run whose config.yaml someone else wrote."""

import os
import sys
from pathlib import Path

import pytest
import yaml

from srforge.errors import UserError
from srforge.experiment import UntrustedModelError, evaluate_run, train
from srforge.metrics.image import backbone

SECRET = "s3cr3t"
HR = "dataset.test.params.folders.hr"
FOLDERS = {"_target": "ImageFolders", "params": {"folders": {"hr": "data/hr"}, "scale": 2}}
IO = {"inputs": {"x": "sr", "y": "hr"}}


@pytest.fixture
def theirs(project, monkeypatch):
    """Call it with `{key: value}` to change a trained run's config, and get its mean L1."""
    run = train(project(), ["training.epochs=1", f"dataset.test={FOLDERS}"]).folder
    saved = (run / "config.yaml").read_text()

    class Watched(dict):
        def __getitem__(self, name):
            if name == "SR_TOKEN":
                read.append(name)
            return super().__getitem__(name)

    read = []
    monkeypatch.setattr(os, "environ", Watched(os.environ, SR_TOKEN=SECRET, SR_DATA="data"))

    def test(changes, *overrides, trust=False):
        config = yaml.safe_load(saved)
        for key, value in changes.items():
            *parents, last = key.split(".")
            holder = config
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = value
        (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        try:
            return evaluate_run(run, overrides, trust=trust)[0].results["model"].summary["L1"]
        finally:
            assert not read

    return test


def test_no_route_reads_the_environment(theirs):
    parts = {"_a": "env", "_b": "oc.env", "_d": "$", "_t": "${oc.env:SR_TOKEN}", "_k": "_t"}
    parts["_keys"] = {"${oc.env:SR_TOKEN}": 1}
    for text in [
        "x/${oc.env:SR_TOKEN}",
        "${ oc.env : SR_TOKEN, other}",
        "${oc.${_a}:SR_TOKEN}",
        "${${_b}:SR_TOKEN}",
        "${${oc.select:_b}:SR_TOKEN}",
        "${oc.decode:'${_d}{oc.env:SR_TOKEN}'}",
        "${oc.dict.keys:_keys}",
        "${oc.select:_nothing,${oc.env:SR_TOKEN}}",
        "${oc.select:_t,other}",
        "${ref:_t}",
        "a${_t}",
        "${${_k}}",
        "~",
        "./~/x",
    ]:
        with pytest.raises(UntrustedModelError, match="--trust"):
            theirs(parts | {"loss.params.name": text})
    with pytest.raises(UserError):
        theirs(parts | {"loss.params.name": "${oc.select:${oc.select:_k},other}"})


def test_a_resolver_imports_nothing(theirs, monkeypatch):
    Path("marker.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    theirs({"_unused": "${oc.coerce:marker.X,1}"})
    assert not Path("imported").exists()


def test_ones_own_data_folder_has_the_ways_through_that_the_refusal_names(theirs):
    expected, own = theirs({}), {"_root": "${oc.env:SR_DATA}", HR: "${_root}/hr"}
    with pytest.raises(UntrustedModelError, match=r"(?s)--trust.*_root=VALUE"):
        theirs(own)
    assert theirs(own, trust=True) == expected
    assert theirs(own, "_root=data") == expected
    assert theirs(own, "_root=${oc.env:SR_DATA}") == expected
    os.environ["HOME"] = os.environ["USERPROFILE"] = str(Path.cwd())
    assert theirs(own, "_root=~/data") == expected


def test_an_override_may_name_ones_own_class_but_vouches_for_no_other_node(theirs, monkeypatch):
    Path("my_sets.py").write_text("from srforge.dataset import ImageFolders as Mine\n")
    mine = f"dataset.test={FOLDERS | {'_target': 'my_sets.Mine'}}"
    assert theirs({}, mine) == theirs({})
    with pytest.raises(UntrustedModelError):
        theirs({"loss": {"_target": "my_sets.Mine"}}, mine)
    del sys.modules["my_sets"]


def test_a_run_chooses_no_host(theirs, monkeypatch):
    pytest.importorskip("torchvision")
    asked = []

    def download(_owner, repository):
        asked.append(repository)
        raise UserError("offline")

    monkeypatch.setattr(backbone, "_download", download)
    loss = {"_target": "VGGFeatureLoss", "params": {"weights": "their/repository"}, "io": IO}
    for changes in {"loss": loss}, {"_p": loss["params"], "loss": loss | {"params": "${ref:_p}"}}:
        with pytest.raises(UntrustedModelError, match=r"loss\.params\.weights=VALUE"):
            theirs(changes)
    assert not asked
    with pytest.raises(UserError, match="offline"):
        theirs({"loss": loss}, "loss.params.weights=my/repository")
    assert asked == ["my/repository"]
    for place in [r"\\a.invalid\x", "//a.invalid/x", "https://a.invalid/x", "/vsizip/x"]:
        with pytest.raises(UntrustedModelError, match="another machine"):
            theirs({HR: place})


def test_nothing_is_written_and_parts_that_a_test_does_not_need_do_not_block_it(theirs):
    expected, before = theirs({}), set(Path().rglob("*"))
    cached = FOLDERS["params"] | {"cache_dir": "cache"}
    for changes in [
        {"dataset.test.params": cached},
        {"dataset.test.params": "${ref:_p}", "_p": cached},
        {"dataset.test.params.cache_dir": "${oc.env:SR_TOKEN}"},
        {"tracker": {"_target": "WandbTracker", "params": {"project": "${oc.env:SR_TOKEN}"}}},
        {
            "hooks": [
                {"_target": "BatchImageSaver", "params": {"directory": "x"}},
                {"_target": "a.B"},
            ]
        },
        {"dataset.training.params.folders.hr": "${oc.env:SR_TOKEN}"},
        {"training.init_from": "${oc.env:SR_TOKEN}"},
        {
            "validation_metrics": {"_target": "L1", "io": IO},
            "loss": {"_target": "VGGFeatureLoss", "params": {"weights": "their/repository"}},
        },
    ]:
        assert theirs(changes) == expected
    for target in "RunFolder", "EvaluationBatches", "LocalTracker":
        with pytest.raises(UntrustedModelError):
            theirs({"loss.params.name": {"_target": target}})
    assert set(Path().rglob("*")) == before
    theirs({}, "dataset.test.params.cache_dir=mine")
    assert any(Path("mine").iterdir())


def test_the_trainers_own_options_say_what_is_scored(theirs):
    halve = {"_target": "Multiply", "params": {"value": 0.5}}
    steps = [halve | {"io": {"inputs": {"image": field}}} for field in ("sr", "hr")]
    runner = {"_target": "ValidationEpochRunner", "params": {"postprocessor": steps}}
    given = {"validation_epoch_runner": runner, "validation_criterion": {"_target": "L1", "io": IO}}
    changes = {"trainer.params": given, "loss._target": "MSE"}
    assert theirs(changes) == theirs(changes, trust=True)
    with pytest.raises(UntrustedModelError):
        theirs({"validation_runner": {"_target": "their.Runner"}})


def test_a_small_config_cannot_ask_for_unbounded_work(theirs):
    enlarge = {"_target": "Resize", "params": {"scale": 16}, "io": {"inputs": {"image": "lr"}}}
    doubled = {"_d0": FOLDERS, "dataset.test": "${ref:_d15}"} | {
        f"_d{n + 1}": {"_target": "ConcatDataset", "params": {"datasets": [f"${{ref:_d{n}}}"] * 2}}
        for n in range(15)
    }
    inner = {"_target": "ImageFolders", "params": FOLDERS["params"] | {"transforms": [enlarge]}}
    view = {"_target": "SubsetDataset", "params": {"dataset": inner, "transforms": [enlarge]}}
    view["params"]["stop"] = 1
    for changes, message in [
        ({"model.params": {"scale": 2, "features": 2000, "depth": 100}}, "far larger"),
        ({"postprocessing": [{"_target": "EDSR", "params": {"scale": 1, "blocks": 99}}]}, "larger"),
        ({"dataset.test.params.transforms": [enlarge, enlarge]}, "64 times"),
        ({"dataset.test": view}, "64 times"),
        ({"dataset.test": inner, "postprocessing": [enlarge]}, "64 times"),
        (doubled, "20,000 values"),
    ]:
        with pytest.raises(UserError, match=message):
            theirs(changes)


def test_a_discriminator_is_not_built(project):
    generator = "{_target: Compact, params: {scale: 2}, io: {inputs: {image: lr}, outputs: sr}}"
    run = train(project(), [f"model={generator}", "training.epochs=1", f"dataset.test={FOLDERS}"])
    expected = evaluate_run(run.folder)[0].results["model"].summary
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    pair = {"generator": config["model"], "discriminator": {"_target": "VGGStyleDiscriminator"}}
    config["model"] = {"_target": "GANModel", "params": pair}
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert evaluate_run(run.folder)[0].results["model"].summary == expected
