from pathlib import Path

import pytest
import torch

from srforge.errors import UserError
from srforge.experiment import Experiment, check, train
from srforge.files import read_image, write_image


def refusals(call, *args):
    """The place and the text of each problem."""
    with pytest.raises(UserError) as caught:
        call(*args)
    problems = getattr(caught.value, "problems", [caught.value])
    return [tuple(str(problem).split("\n", 1)) for problem in problems]


def test_a_sound_config_is_described_and_nothing_is_written(project):
    checked = check(project())
    assert checked.samples == {"training": 3, "validation": 3}
    assert checked.fields["validation"]["lr"].shapes == {(3, 12, 12)}
    assert checked.parameters == (3 * 9 + 1) * 4 + (4 * 9 + 1) * 12
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("more", "replace", "place", "text"),
    [
        ("system:\n  sed: 1\n", {}, "17: system.sed", "Did you mean 'seed'"),
        ("system: {precision: fp64}\n", {}, "16: system.precision", "'bf16'"),
        ("system: {device: gpu}\n", {}, "16: system.device", "not a device"),
        ("system: {compile: no}\n", {}, "16: system.compile", "true or false"),
        ("optimiser: {}\n", {}, "16: optimiser", "Did you mean 'optimizer'"),
        ("system: {seed: {_target: L1}}\n", {}, "16: system.seed", "plain value"),
        ("trainer: 3\n", {}, "16: trainer", "PyTorchTrainer"),
        ("prediction_transforms: [x]\n", {}, "16: prediction_transforms", "lists transforms"),
        ("epochs: 3\n", {}, "16: epochs", "training.epochs"),
        ("", {"epochs: 2": "epochs: 0"}, "15: training.epochs", "from 1"),
        ("", {"epochs: 2, ": ""}, "15: training.epochs", "needs 'epochs'"),
        ("", {"epochs: 2": "epochs: 2, init_from: no"}, "15: training.init_from", "no model file"),
        ("", {"patch_size: 16": "patch_size: 15"}, "15: training.patch_size", "15"),
        ("", {"patch_size: 16": "patch_size: 64"}, "15: training.patch_size", "64"),
        ("", {"loss:": "_loss:"}, "1: loss", "needs loss"),
        ("", {"  validation:": "  _validation:"}, "5: dataset.validation", "needs dataset.val"),
        ("", {"loss:": "  tets: null\nloss:"}, "12: dataset.tets", "Did you mean 'test'"),
        ("", {"image: lr": "image: low"}, "4: model.io.inputs.image", "holds"),
        ("", {"y: hr": "y: hr, y_mask: valid_msk"}, "14: loss.io.inputs.y_mask", "valid_msk"),
        ("", {"y: hr": "y: hr, y_mask: hrr"}, "14: loss.io.inputs.y_mask", "Did you mean 'hr'"),
        ("", {"  params: {scale": "  parms: {scale"}, "3: model.parms", "Did you mean 'params'"),
        ("", {"x: sr": "x: rs"}, "14: loss.io.inputs.x", "'rs'"),
        ("", {"x: sr": "x: hr"}, "12: loss", "no gradient flows"),
        ("", {"scale: 2, f": "scale: 4, f"}, "14: loss.io", "one shape"),
        (
            "",
            {"L1": "F1Score\n  params: {threshold: 0.5}"},
            "14: loss.params.weight",
            "cannot be trained on",
        ),
        ("", {"L1": "Clamp", "x: sr, y: hr": "image: sr"}, "12: loss", "one metric"),
        ("", {"data/train": "data/trian"}, "8: dataset.training.params.folders.hr", "trian"),
        ("hooks: [{_target: L1}]\n", {}, "16: hooks", "Hook"),
        (
            "optimizer: {_target: torch.optim.SGD, params: {lr: 1}}\n",
            {"epochs: 2": "epochs: 2, lr: 2"},
            "16: optimizer.params.lr",
            "Keep one",
        ),
        (
            "lr_scheduler: {_target: WarmupCosine}\n"
            "trainer: {_target: PyTorchTrainer, params: {lr_scheduler: null}}\n",
            {},
            "16: lr_scheduler",
            "Nothing uses",
        ),
        (
            "trainer: {_target: PyTorchTrainer, params: {model: '${model}'}}\n",
            {},
            "16: trainer.params.model",
            "${ref:model}",
        ),
    ],
)
def test_one_mistake_stops_training_before_anything_is_written(project, more, replace, place, text):
    found = refusals(train, project(more, replace))
    assert {where.removesuffix("._target") for where, _ in found} == {f"train.yaml:{place}"}
    assert text in found[0][1]
    assert not Path("runs").exists()


@pytest.mark.parametrize("call", [check, train])
def test_every_problem_of_config_and_data_comes_at_once(project, call):
    write_image("data/lr/b.png", torch.zeros(3, 10, 12, dtype=torch.uint8))
    Path("data/train/c.png").write_bytes(b"")
    more = """\
validation_metrics:
  _target: LossCombiner
  params:
    losses:
      - {_target: SSIM, params: {wieght: 0}, io: {inputs: {y: hr}}}
      - {_target: PSRN}
      - {_target: MSE, io: {inputs: {y: rh}}}
      - ${ref:los}
  io: {inputs: {x: sr}}
system: {sed: 1, device: cpu, device: auto}
trakcer: null
"""
    hard = "{_target: F1Score, params: {threshold: 0.5}, io: {inputs: {x: sr, y: hr}}}\n\n"
    old = "\n  _target: L1\n  io: {inputs: {x: sr, y: hr}}"
    found = refusals(call, project(more, {old: f" {hard}"}))
    assert sorted(place.removeprefix("train.yaml:") for place, _ in found) == [
        "12: loss.params.weight",
        "20: validation_metrics.params.losses.0.params.wieght",
        "21: validation_metrics.params.losses.1._target",
        "22: validation_metrics.params.losses.2.io.inputs.y",
        "23: validation_metrics.params.losses.3",
        "25: system.device",
        "25: system.sed",
        "26: trakcer",
        "6: dataset.training",
        "9: dataset.validation",
    ]
    texts = dict(found)
    assert "c.png" in texts["train.yaml:6: dataset.training"]
    assert "b.png" in texts["train.yaml:9: dataset.validation"]


def test_a_misspelt_field_is_found_although_the_model_cannot_be_built(project):
    found = refusals(check, project("", {"depth": "zzz", "x: sr": "x: srr"}))
    assert [place for place, _ in found] == [
        "train.yaml:3: model.params.zzz",
        "train.yaml:14: loss.io.inputs.x",
    ]


def test_a_typo_hides_nothing_else_in_its_node(project):
    typos = {"  params: {scale": "  parms: {scale", "depth": "dept", "image:": "imag:"}
    typos |= {"data/train}, scale": "data/trian}, scael", "y: hr": "y: rh"}
    assert {place.partition(": ")[2] for place, _ in refusals(check, project("", typos))} == {
        "model.parms",
        "model.parms.dept",
        "model.io.inputs.imag",
        "dataset.training.params.scael",
        "dataset.training.params.folders.hr",
        "loss.io.inputs.y",
    }


def test_a_file_without_a_partner_hides_no_unreadable_one(project):
    Path("data/lr/a.png").unlink()
    Path("data/lr/b.png").write_bytes(b"junk")
    texts = [text for _, text in refusals(check, project())]
    assert [("a.png" in text, "b.png" in text) for text in texts] == [(False, True), (True, False)]


def test_an_override_that_an_alias_would_miss_is_refused(project):
    config = project("_c: &c {seed: 3}\nsystem: *c\n")
    [(place, text)] = refusals(check, config, ["_c.seed=5"])
    assert place == "train.yaml (command line): _c"
    assert "${_c}" in text


@pytest.mark.parametrize("call", [check, train])
@pytest.mark.parametrize("folder", ["train", "hr"])
def test_every_file_with_a_sound_header_is_decoded(project, call, folder):
    for path in Path("data", folder).glob("[bc].png"):
        path.write_bytes(path.read_bytes()[:200])
    first, second = (text for _, text in refusals(call, project()))
    assert "b.png" in first
    assert "c.png" in second
    assert not Path("runs").exists()


def float_targets(**values):
    for name in "abc":
        image = torch.rand(3, 24, 24)
        image[:, 0, 0] = values.get(name, 0.5)
        Path(f"data/hr/{name}.png").unlink()
        write_image(f"data/hr/{name}.tif", image)


@pytest.mark.parametrize("call", [check, train])
def test_values_outside_the_assumed_range_are_found_in_any_sample(project, call):
    float_targets(b=5000, c=5000)
    config = project("validation_metrics: {_target: PSNR, io: {inputs: {x: sr, y: hr}}}\n")
    [(place, text)] = refusals(call, config)
    assert place == "train.yaml:16: validation_metrics.params"
    assert "data_range" in text
    assert "for b in" in text
    check(config, ["validation_metrics.params.data_range=10000"])


def test_a_target_with_no_data_must_be_read_with_its_mask(project):
    float_targets(c=float("nan"))
    config = project("validation_metrics: {_target: MSE, io: {inputs: {x: sr, y: hr}}}\n")
    [(place, text)] = refusals(train, config)
    assert place == "train.yaml:16: validation_metrics.io.inputs"
    assert "y_mask: hr_mask" in text
    run = train(config, ["validation_metrics.io.inputs.y_mask=hr_mask"])
    assert 0 < run.summary["best_losses"]["raw"]["MSE"] < 1


@pytest.mark.parametrize(
    ("step", "mask"),
    [
        ("{_target: RenameFields, params: {mapping: {hr: gt}}}", "hr_mask"),
        ("{_target: RenameFields, params: {mapping: {hr: gt, hr_mask: valid}}}", "valid"),
        ("{_target: CopyFields, params: {mapping: {hr: gt}}}", "hr_mask"),
        ("{_target: Clamp, io: {inputs: {image: hr}, outputs: gt}}", "hr_mask"),
    ],
)
@pytest.mark.parametrize("place", ["dataset", "view", "validation_runner"])
def test_no_data_is_followed_through_transforms(project, step, mask, place):
    float_targets(c=float("nan"))
    files = "{_target: ImageFolders, params: {folders: {hr: data/hr, lr: data/lr}}}"
    view = f"{{_target: SubsetDataset, params: {{dataset: {files}, transforms: {step}}}}}"
    runner = f"{{_target: ValidationEpochRunner, params: {{postprocessor: {step}}}}}"
    change = {
        "dataset": f"dataset.validation.params.transforms={step}",
        "view": f"dataset.validation={view}",
        "validation_runner": f"validation_runner={runner}",
    }[place]
    config = project("validation_metrics: {_target: MSE, io: {inputs: {x: sr, y: gt}}}\n")
    [(_, text)] = refusals(check, config, [change])
    assert f"y_mask: {mask} " in text
    check(config, [change, f"validation_metrics.io.inputs.y_mask={mask}"])


@pytest.mark.parametrize("planes", [[0], [0, 1, 2, 0]], ids=["grey", "rgba"])
def test_a_whole_set_of_grey_or_rgba_photographs_suits_an_rgb_model(project, planes):
    for path in Path("data").glob("*/*.png"):
        write_image(path, read_image(path).pixels[planes])

    def channels(*overrides):
        fields = check(project(), overrides).fields
        return {shape[0] for each in fields.values() for f in each.values() for shape in f.shapes}

    assert channels() == {3}
    assert channels(f"model.params.channels={len(planes)}") == {len(planes)}


def test_a_patch_too_large_for_a_dataset_of_one_s_own_gets_its_line(project):
    Path("own.py").write_text(
        "import torch\n"
        "class Noise:\n"
        "    def __len__(self): return 2\n"
        "    def __getitem__(self, i): return dict(lr=torch.rand(3,4,4), hr=torch.rand(3,8,8))\n"
    )
    [(place, _)] = refusals(train, project(), ["dataset.training._target=own.Noise"])
    assert place == "train.yaml:15: training.patch_size"


GAN = [
    "model={_target: GANModel, params: {generator: {_target: Compact, params: {scale: 2}}, "
    "discriminator: {_target: UNetDiscriminatorSN, params: {features: 2}}}}",
    "training_runner={_target: GANTrainingRunner, "
    "params: {d_criterion: {_target: GANDiscriminatorLoss}}}",
]


@pytest.mark.parametrize(
    ("overrides", "key", "text"),
    [
        (GAN, "training_runner.params", "Add g_criterion"),
        (["hooks=[{_target: R1GradientPenalty}]"], "hooks.0", "only a GANTrainingRunner"),
        (["optimizer={_target: torch.optim.LBFGS}"], "optimizer._target", "another optimizer"),
        (["optimizer={_target: Adam}"], "optimizer._target", "'torch.optim.Adam'"),
        (["model={_target: Bicubic, params: {scale: 2}}"], "model._target", "no weights to train"),
    ],
)
def test_a_part_that_cannot_do_its_work_is_refused(project, overrides, key, text):
    [(place, found)] = refusals(check, project(), overrides)
    assert place.endswith(f": {key}")
    assert text in found


def test_a_whole_number_among_the_betas_is_accepted(project):
    adam = "optimizer={_target: torch.optim.Adam, params: {betas: [0, 0.99]}}"
    assert Experiment(project(), [adam]).get("optimizer").defaults["betas"] == (0.0, 0.99)


def test_a_failure_inside_a_foreign_model_gets_the_model_s_line(project):
    conv = "{_target: torch.nn.Conv2d, params: {in_channels: 1, out_channels: 3, kernel_size: 1}}"
    config = project("", {"image: lr": "input: lr"})
    found = refusals(check, config, [f"model={conv}"])
    assert {place for place, _ in found} == {"train.yaml:1: model"}
    assert "RuntimeError" in found[0][1]


def test_named_test_sets_are_checked_too(project):
    good = "{_target: ImageFolders, params: {folders: {hr: data/hr}, scale: 2}}"
    tests = f"dataset.test={{one: {good}, two: {good}}}"
    assert list(check(project(), [tests]).samples)[2:] == ["test.one", "test.two"]
    [(place, _)] = refusals(check, project(), [tests, "dataset.test.two.params.scale=3"])
    assert place == "train.yaml:14: loss.io"
