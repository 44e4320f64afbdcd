"""From other people's checkpoints, through training, to files that others load."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from srforge.experiment import load_model
from srforge.training.state.checkpoint import read_checkpoint
from tests.models.architectures import tiny

spandrel = pytest.importorskip("spandrel")

COMPACT = "  _target: Compact\n  params: {scale: 2, features: 4, depth: 0}\n"
SPAN = "_target: Architecture, params: {name: span, scale: 2, feature_channels: 4}"
RUNNER = """training_runner:
  _target: GANTrainingRunner
  params: {d_criterion: {_target: GANDiscriminatorLoss}, g_criterion: {_target: GANGeneratorLoss}}
"""


def gan(project, generator=SPAN):
    critic = "{_target: UNetDiscriminatorSN, params: {features: 2}}"
    pair = f"{{generator: {{{generator}}}, discriminator: {critic}}}"
    return project(RUNNER, {COMPACT: f"  _target: GANModel\n  params: {pair}\n"})


@pytest.mark.parametrize(
    ("generator", "file"),
    [
        (SPAN, "out.safetensors"),
        ("_target: Pretrained, params: {path: theirs.pth}", "out.pth"),
        ("_target: RRDBNet, params: {scale: 2, features: 4, blocks: 1}", "out.pth"),
    ],
)
def test_the_averaged_generator_of_a_run_loads_in_spandrel(srforge, project, generator, file):
    torch.save(tiny("srvgg").network.state_dict(), "theirs.pth")
    assert srforge("train", gan(project, generator), "training.ema=0.9", "--out", "run")[0] == 0
    status, output, _ = srforge("export", "run", file)
    assert (status, "In spandrel" in output) == (0, True)
    image = torch.rand(1, 3, 9, 11)
    expected = load_model("run").model(image).clamp(0, 1)
    assert_close(spandrel.ModelLoader().load_from_file(file)(image), expected)
    assert srforge("predict", file, "data/lr", "out")[0] == 0
    assert srforge("test", "run", "dataset.test=${ref:dataset.validation}")[0] == 0


def test_both_networks_of_a_gan_are_warm_started(srforge, project):
    srforge("train", gan(project), "--out", "first")
    starts = (
        "training.init_from=first/checkpoint_last.pth",
        "training.discriminator_init_from=first",
    )
    again = "train", gan(project), *starts, "training.lr=1e-12", "system.seed=5", "--out", "second"
    assert srforge(*again)[0] == 0
    first, second = (
        read_checkpoint(f"{r}/checkpoint_last.pth")["model"] for r in ("first", "second")
    )
    learnt = [name for name in first if not name.endswith(("._u", "._v"))]
    assert_close([second[name] for name in learnt], [first[name] for name in learnt])
    status, _, errors = srforge("check", project(), starts[1])
    assert (status, "has no discriminator" in errors) == (2, True)


def test_export_refuses_its_own_input_and_options_that_mean_nothing(srforge, project):
    torch.save(tiny("srvgg").network.state_dict(), "theirs.pth")
    before = Path("theirs.pth").read_bytes()
    for arguments, message in [
        (["theirs.pth", "--overwrite"], "is an input"),
        (["out.bin"], ".onnx, .safetensors or .pth"),
        (["out.pth", "--size", "64"], "Only an .onnx file"),
        (["out.onnx", "--size", "64by64"], "such as 256x320"),
        (["out.onnx", "--size", "0x8"], "at least 1"),
    ]:
        status, _, errors = srforge("export", "theirs.pth", *arguments)
        assert (status, message in errors) == (2, True)
    assert Path("theirs.pth").read_bytes() == before


def test_a_runs_checkpoint_is_not_taken_for_someone_elses(srforge, project):
    plain = project(replace={COMPACT: "  " + SPAN.replace(", params", "\n  params") + "\n"})
    srforge("train", plain, "training.ema=0.9", "--out", "plain")
    for command, *rest in [("export", "out.pth"), ("predict", "data/lr", "out")]:
        status, _, errors = srforge(command, "plain/checkpoint_last.pth", *rest)
        assert (status, "model_last.safetensors" in errors) == (2, True)
