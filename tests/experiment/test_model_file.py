from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from srforge import transform
from srforge.data import Entry
from srforge.errors import UserError
from srforge.experiment import (
    Experiment,
    UntrustedModelError,
    check,
    evaluate_run,
    load_model,
    train,
)
from srforge.experiment.model_file.input_steps import InputSteps
from srforge.files import read_image, to_float
from srforge.files.weights import save_model
from srforge.models import Bicubic

PLAIN = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(3, 3, 2, 2)

    def forward(self, image):
        # Such a view fails on the channels-last batches that built-in networks are given.
        return self.up(image - image.view(len(image), -1).mean(1).view(-1, 1, 1, 1))
"""


def validation_l1(loaded):
    """L1 on the validation files, from nothing but the loaded model."""
    errors = []
    for name in "abc":
        lr, hr = (to_float(read_image(f"data/{f}/{name}.png").pixels)[None] for f in ("lr", "hr"))
        entry = Entry(lr=lr)
        for step in [*loaded.transforms, loaded.model, *loaded.postprocessing]:
            entry = step(entry)
        errors.append((entry[loaded.output] - hr).abs().mean().item())
    return sum(errors) / 3


def test_a_model_file_alone_repeats_the_validation_score(project):
    more = """
stats:
  _target: channel_mean_std
  params: {dataset: {_target: ImageFolders, params: {folders: {hr: data/train}}}, field: hr}
_in:
  _target: Standardize
  params: {stats: '${ref:stats}'}
  io: {inputs: [{image: lr}, {image: hr}]}
postprocessing:
  _target: Destandardize
  params: {stats: '${ref:stats}'}
  io: {inputs: [{image: sr}, {image: hr}], outputs: [restored, hr]}
"""
    steps = [f"dataset.{s}.params.transforms=${{_in}}" for s in ("training", "validation")]
    run = train(project(more, {"x: sr": "x: restored"}), steps)
    alone = Path(run.folder, "model_best.safetensors").rename("alone.safetensors")
    Path("data/train").rename("elsewhere")
    loaded = load_model(alone)
    assert validation_l1(loaded) == pytest.approx(run.summary["best_losses"]["raw"]["L1"], rel=1e-5)
    assert (loaded.specs["lr"].max_value, loaded.model.training) == (255, False)


STANDARDIZE = "_target: Standardize, params: {mean: [0.4, 0.5, 0.6], std: 0.25}"


@pytest.mark.parametrize(
    "steps", [[STANDARDIZE], ["_target: Multiply, params: {value: 255}", STANDARDIZE]]
)
def test_a_prediction_gets_back_the_units_of_the_target_s_files(project, steps):
    listed = ", ".join(f"{{{s}, io: {{inputs: [{{image: lr}}, {{image: hr}}]}}}}" for s in steps)
    both = [f"dataset.{s}.params.transforms=[{listed}]" for s in ("training", "validation")]
    run = train(project(), both)
    expected = run.summary["best_losses"]["raw"]["L1"]
    assert validation_l1(load_model(run.folder)) == pytest.approx(expected, rel=1e-4)


def test_a_model_file_says_whether_training_met_no_data(project):
    masked = ["dataset.training.params.always_mask=[hr]", "loss.io.inputs.y_mask=hr_mask"]
    watch = "validation_metrics: {_target: L1, io: {inputs: {x: sr, y: hr}}}\n"
    gaps = train(project(watch), masked, "gaps")
    assert load_model(gaps.folder).specs["lr"].nodata is True
    assert load_model(train(project()).folder).specs["lr"].nodata is False


def test_a_plain_module_trains_and_loads_only_with_trust(project):
    Path("plain.py").write_text(PLAIN)
    run = train(project(), ["model._target=plain.Net"])
    with pytest.raises(UntrustedModelError, match=r"plain\.Net.*--trust"):
        load_model(run.folder)
    expected = run.summary["best_losses"]["raw"]["L1"]
    assert validation_l1(load_model(run.folder, trust=True)) == pytest.approx(expected, rel=1e-5)


def test_a_pretrained_network_in_a_pipeline_needs_only_the_model_file(project):
    compact = pytest.importorskip("spandrel.architectures.Compact").Compact
    torch.save(compact(num_feat=4, num_conv=1, upscale=2).state_dict(), "theirs.pth")
    modules = "{net: {_target: Pretrained, params: {path: theirs.pth}}, clip: {_target: Clamp}}"
    flow = "['lr -> net -> raw', 'raw -> clip -> sr']"
    model = f"model={{_target: SequentialModel, params: {{modules: {modules}, flow: {flow}}}}}"
    run = train(project(), [model, "model.io=null"])
    Path("theirs.pth").unlink()
    expected = run.summary["best_losses"]["raw"]["L1"]
    assert validation_l1(load_model(run.folder)) == pytest.approx(expected, rel=1e-5)


def described(path, **changes):
    model = {"_target": "Bicubic", "params": {"scale": 2}}
    form = {"model": model, "transforms": [], "postprocessing": [], "scaling": {}, "output": "sr"}
    save_model(path, Bicubic(2).state_dict(), form | changes)
    return path


@pytest.mark.parametrize(
    "target",
    ["os.mkdir", "marker.f", "srforge.models.model.nn.Linear", "ImageFolders", "as_model", ["x"]],
)
@pytest.mark.parametrize("where", ["model", "nested", "transforms"])
def test_a_foreign_target_builds_and_imports_nothing(tmp_path, monkeypatch, target, where):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("marker.py").write_text("open('made', 'w').close()")
    node = {"_target": target, "params": {"path": "made"}}
    changes = {
        "model": {"model": node},
        "nested": {"model": {"_target": "Bicubic", "params": {"scale": node}}},
        "transforms": {"transforms": [node]},
    }
    with pytest.raises(UntrustedModelError):
        load_model(described("m.safetensors", **changes[where]))
    assert not Path("made").exists()


@pytest.mark.parametrize("trust", [False, True])
def test_interpolations_in_a_model_file_stay_text(tmp_path, trust):
    model = {"_target": "Bicubic", "params": {"scale": 2}, "io": {"outputs": "${oc.env:PATH}"}}
    loaded = load_model(described(tmp_path / "m.safetensors", model=model), trust)
    assert loaded.model.output_fields() == ["${oc.env:PATH}"]


@pytest.mark.parametrize(
    "changes", [{"model": 3}, {"scaling": None}, {"incomplete": "load_weights"}]
)
def test_a_file_that_does_not_describe_its_model_is_refused(tmp_path, changes):
    with pytest.raises(UserError, match=r"m\.safetensors.*load_weights"):
        load_model(described(tmp_path / "m.safetensors", **changes))


def test_a_small_file_cannot_ask_for_a_huge_model(tmp_path):
    model = {"_target": "Compact", "params": {"scale": 2, "features": 2000, "depth": 1000}}
    with pytest.raises(UserError, match="far larger"):
        load_model(described(tmp_path / "m.safetensors", model=model))


def test_the_steps_before_the_model_can_be_given(project):
    more = "prediction_transforms: [{_target: Clamp, io: {inputs: {image: lr}}}]\n"
    run = train(project(more), ["training.epochs=1"])
    assert [type(step) for step in load_model(run.folder).transforms] == [transform.Clamp]
    assert not Experiment(run.folder / "config.yaml").problems


OWN = """
from srforge.transform import DataTransform, EntryTransform

class Darken(DataTransform):
    def transform(self, image):
        return image / 2

class DarkenEntry(EntryTransform):
    keeps_units = True  # Of the target.

    def transform(self, entry):
        entry.lr = entry.lr / 2
        return entry

class Brighten(DataTransform):
    def transform(self, image):
        return image * 2

class Mirror(DataTransform):
    def transform(self, image):
        return image.flip(-1)[..., [2, 1, 0], :, :]

class Halve(Darken):
    role = "prepare"

    def inverse(self):
        return Brighten()

class Flip(Mirror):
    role = "augment"

class Dim(Darken):
    role = "degrade"

class DarkenBoth(EntryTransform):
    def transform(self, entry):
        return entry | {"lr": entry.lr / 2, "hr": entry.hr / 2}
"""
BOTH = "io: {inputs: [{image: lr}, {image: hr}]}"


AFTER = "prediction_postprocessing"
BRIGHTEN = "{_target: steps.Brighten, io: {inputs: {image: sr}}}"
SCORED = "validation_metrics={_target: PSNR, io: {inputs: {x: sr, y: hr}}}"


def with_steps(project, steps):
    Path("steps.py").write_text(OWN)
    both = [f"dataset.{s}.params.transforms=${{_steps}}" for s in ("training", "validation")]
    return project(f"_steps: {steps}\n"), [*both, "training.epochs=1"]


@pytest.mark.parametrize("step", ["Darken, io: {inputs: {image: lr}}", "DarkenEntry"])
def test_an_own_transform_of_the_input_is_not_guessed_at(project, step, caplog):
    config, overrides = with_steps(project, f"[{{_target: steps.{step}}}]")
    run = train(config, overrides)
    assert "prediction_transforms" in caplog.text
    with pytest.raises(UserError, match=r"Darken.*prediction_transforms"):
        load_model(run.folder, trust=True)

    assert train(config, [*overrides, "prediction_transforms=${_steps}"]).epochs_trained == 0
    expected = run.summary["best_losses"]["raw"]["L1"]
    assert validation_l1(load_model(run.folder, trust=True)) == pytest.approx(expected, rel=1e-5)
    train(config, [*overrides, "prediction_transforms=[]"])
    assert load_model(run.folder / "model_last.safetensors").transforms == []


@pytest.mark.parametrize(("name", "listed"), [("Halve", "null"), ("Darken", "${_steps}")])
def test_a_transform_of_input_and_target_alike_runs_on_the_input_alone(project, name, listed):
    config, overrides = with_steps(project, f"[{{_target: steps.{name}, {BOTH}}}]")
    run = train(config, [*overrides, f"prediction_transforms={listed}", f"{AFTER}={BRIGHTEN}"])
    [step] = load_model(run.folder, trust=True).transforms
    assert step(Entry(lr=torch.ones(1))).lr.item() == 0.5


@pytest.mark.parametrize("step", [f"Darken, {BOTH}", "DarkenBoth"])
def test_a_target_that_an_own_transform_rescales_needs_its_reverse(project, step, caplog):
    config, overrides = with_steps(project, f"[{{_target: steps.{step}}}]")
    overrides += ["prediction_transforms={_target: steps.Darken, io: {inputs: {image: lr}}}"]
    check(config, overrides)
    run = train(config, overrides)
    assert caplog.text.count(AFTER) == 2
    with pytest.raises(UserError, match=f"Darken.*{AFTER}"):
        load_model(run.folder, trust=True)
    test = "dataset.test={_target: ImageFolders, params: {folders: {hr: data/hr}, scale: 2}}"
    with pytest.raises(UserError, match="lacks the transform Darken"):
        evaluate_run(run.folder, [test], trust=True)

    train(config, [*overrides, f"{AFTER}._target=steps.Brighten"])
    with pytest.raises(UserError, match=r"Brighten.*does not write sr"):
        load_model(run.folder, trust=True)
    assert train(config, [*overrides, f"{AFTER}={BRIGHTEN}"]).epochs_trained == 0
    expected = 2 * run.summary["best_losses"]["raw"]["L1"]
    assert validation_l1(load_model(run.folder, trust=True)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("steps", "after", "refusal"),
    [
        (["_target: steps.Flip"], None, None),
        (["_target: steps.Halve"], None, None),
        (["_target: steps.Halve"], "steps.Brighten", None),
        ([STANDARDIZE, "_target: steps.Flip"], None, None),
        (["_target: steps.Mirror"], None, "Mirror may rescale it.*`keeps_units = True`"),
        (["_target: steps.Flip"], "steps.Darken", "Darken may rescale it.*`inverse`"),
        ([STANDARDIZE, "_target: SelectChannels, params: {channels: [2, 1, 0]}"], None, "regroups"),
    ],
)
def test_psnr_needs_a_target_whose_units_are_declared(project, caplog, steps, after, refusal):
    config, overrides = with_steps(project, f"[{', '.join(f'{{{s}, {BOTH}}}' for s in steps)}]")
    if after:
        overrides += [f"postprocessing={{_target: {after}, {BOTH.replace('lr', 'sr')}}}"]
    with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
        check(config, [*overrides, SCORED])
    assert not caplog.messages


def test_own_transforms_that_declare_themselves_need_no_lists(project):
    dim = "{_target: steps.Dim, io: {inputs: {image: lr}}}"
    config, overrides = with_steps(project, f"[{dim}, {{_target: steps.Halve, {BOTH}}}]")
    loaded = load_model(train(config, overrides).folder, trust=True)
    (before,), (after,) = loaded.transforms, loaded.postprocessing
    assert before(Entry(lr=torch.ones(1))).lr.item() == 0.5
    assert after(Entry(sr=torch.ones(1))).sr.item() == 2


def test_a_finished_run_takes_new_steps_but_no_statistics_of_changed_data(project):
    stats = "{_target: channel_mean_std, params: {dataset: '${ref:dataset.training}', field: hr}}"
    step = "prediction_transforms={{{}, io: {{inputs: {{image: lr}}}}}}"
    run = train(project(), ["training.epochs=1"])
    Path("data/train/d.png").write_bytes(Path("data/hr/a.png").read_bytes())
    computed = step.format(f"_target: Standardize, params: {{stats: {stats}}}")
    with pytest.raises(UserError, match="has changed"):
        train(project(), ["training.epochs=1", computed])
    assert load_model(run.folder).transforms == []
    train(project(), ["training.epochs=1", step.format(STANDARDIZE)])
    assert [type(each) for each in load_model(run.folder).transforms] == [transform.Standardize]
    with pytest.raises(UserError, match="has changed"):
        train(project())


def test_an_input_made_by_a_transform_is_read_as_its_source_was(project):
    reduce = "{_target: Resize, params: {scale: 0.5}, io: {inputs: {image: hr}, outputs: lr}}"
    config, overrides = with_steps(project, reduce)
    config = project(f"_steps: {reduce}\n", {", lr: data/lr}": "}, max_value: 200"})
    run = train(
        config, [*overrides, "prediction_transforms=[]", "dataset.training.params.max_value=200"]
    )
    assert load_model(run.folder).specs["lr"].max_value == 200


def bound(step, *pairs):
    return step.set_io(
        {"inputs": [{"image": a} for a, _ in pairs], "outputs": [b for _, b in pairs]}
    )


@pytest.mark.parametrize(
    ("steps", "kept", "source"),
    [
        (
            [
                bound(transform.Multiply(2), ("hr", "hr")),
                bound(transform.MakeShapeDivisibleBy(2), ("hr", "hr")),
                bound(transform.GaussianBlur(1.0), ("hr", "soft")),
                bound(transform.Resize(0.5), ("soft", "lr")),
                bound(transform.GaussianNoise(0.1), ("lr", "lr")),
                transform.RandomFlipRotate(),
                bound(transform.Divide(3), ("lr", "lr"), ("hr", "hr")),
            ],
            ["Multiply", "Divide"],
            "hr",
        ),
        ([bound(transform.Resize(size=8), ("hr", "lr"))], [], "hr"),
        ([bound(transform.Resize(2), ("small", "lr"))], ["Resize"], "small"),
        ([bound(transform.Resize(0.5), ("lr", "lr"), ("hr", "hr"))], ["Resize"], "lr"),
        ([bound(transform.Divide(3), ("hr", "hr"))], [], "lr"),
        (
            [transform.StackBands("bands", ["r"], "x"), transform.RenameFields({"x": "lr"})],
            ["StackBands"],
            "bands",
        ),
    ],
)
def test_only_what_prepares_an_input_is_kept(steps, kept, source):
    found = InputSteps(steps, ["lr"], ["hr"], lambda step: {"_target": type(step).__name__})
    assert [node["_target"] for node in found.nodes] == kept
    assert found.sources == {source: "lr"}
    for node in found.nodes:
        assert (node["io"]["outputs"] if "io" in node else node["params"]["field"]) == "lr"


def test_a_run_of_the_release_keeps_an_undeclared_step_that_the_target_passes_too(project):
    Path("own.py").write_text(OWN)
    step = "{_target: own.Darken, io: {inputs: [{image: lr}, {image: hr}]}}"
    both = [f"dataset.{s}.params.transforms={step}" for s in ("training", "validation")]
    saved = train(project(), [*both, "training.batched_transforms=false"]).folder / "config.yaml"
    saved.write_text(saved.read_text().replace("edition: 3", "edition: 1"))
    back = "prediction_postprocessing={_target: own.Brighten, io: {inputs: {image: sr}}}"
    loaded = load_model(train(project(), [*both, back]).folder, trust=True)
    assert [step.label for step in (*loaded.transforms, *loaded.postprocessing)] == [
        "Darken",
        "Brighten",
    ]
