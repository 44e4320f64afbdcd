import pytest
import torch
from torch import nn
from torch.testing import assert_close

from srforge import models, transform
from srforge.data import Entry, named_tensors
from srforge.errors import UserError
from srforge.files.overwrite import RECORD
from srforge.inference import Predictor, export_onnx
from srforge.ops.resize import resize
from tests.models.architectures import tiny
from tests.models.networks import SMALL, stirred

onnxruntime = pytest.importorskip("onnxruntime")


def run(path, entry):
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {name: tensor.numpy() for name, tensor in named_tensors(entry)})
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


def test_the_graph_holds_the_steps_and_takes_any_size(tmp_path):
    model = stirred(SMALL["Compact"](3)).set_io({"inputs": {"image": "lr"}, "outputs": "conv2d"})
    halve = transform.Multiply(0.5).set_io({"inputs": {"image": "lr"}})
    assert export_onnx(Predictor(model, transforms=[halve]), tmp_path / "m.onnx") < 1e-5
    lr = torch.rand(5, 3, 1, 7)
    assert_close(run(tmp_path / "m.onnx", {"lr": lr}), {"conv2d": model.cpu()(lr / 2)})
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", RECORD}
    assert b"compact.py" not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (
            lambda: models.HighResNet(2, features=2, blocks=0),
            lambda: {"lrs": torch.rand(1, 1, 3, 5, 9), "alphas": torch.tensor([[0.0, 1, 1]])},
        ),
        (
            lambda: models.DSen2(["B02"], ["B05"], features=2, blocks=1),
            lambda: {"lrs": {"B02": torch.rand(1, 1, 6, 10), "B05": torch.rand(1, 1, 3, 5)}},
        ),
        (
            lambda: models.ChangeUNet(features=1),
            lambda: {"before": torch.rand(1, 3, 7, 33), "after": torch.rand(1, 3, 7, 33)},
        ),
    ],
)
def test_stacks_bands_and_pairs_export(tmp_path, build, fields):
    model, entry = stirred(build()).eval(), Entry(fields())
    export_onnx(model, tmp_path / "m.onnx", frames=3)
    expected = dict(named_tensors({"output": model(entry).output}))
    assert_close(run(tmp_path / "m.onnx", entry), expected)


class FixedSize(nn.Module):
    def forward(self, image):
        return image / 2 if image.shape[-1] > 50 else image


def test_a_model_tied_to_one_size_leaves_no_file(tmp_path):
    with pytest.raises(UserError, match="FixedSize was not exported"):
        export_onnx(FixedSize(), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_fixed_size_takes_the_branch_of_that_size(tmp_path):
    export_onnx(FixedSize(), tmp_path / "m.onnx", size=(9, 60))
    image = torch.rand(1, 3, 9, 60)
    assert_close(run(tmp_path / "m.onnx", {"image": image})["output"], image / 2)


class SlightlyFixed(nn.Module):
    def forward(self, image):
        return image + 2e-4 if image.shape[-1] > 50 else image + 0


def test_a_small_error_at_other_sizes_is_not_taken_for_rounding(tmp_path):
    with pytest.raises(UserError, match=r"differs by 0\.0002.*--size"):
        export_onnx(SlightlyFixed(), tmp_path / "m.onnx")


@pytest.mark.parametrize(("name", "size"), [("span", None), ("swinir", None), ("safmn", (5, 21))])
def test_spandrels_networks_export(tmp_path, name, size, caplog):
    pytest.importorskip("spandrel")
    model = stirred(tiny(name)).eval()
    with caplog.at_level("INFO", "srforge"):
        export_onnx(model, tmp_path / "m.onnx", size=size)
    assert ("--size 256x256" in caplog.text) == (size is None)
    image = torch.rand(1, 3, *size) if size else torch.rand(4, 3, 19, 64)
    result = run(tmp_path / "m.onnx", {"image": image})["output"]
    assert_close(result, model(image), atol=1e-4, rtol=0)


def test_steps_that_look_beyond_a_pixel_are_in_the_graph_too(tmp_path):
    enlarge = transform.Resize(2).set_io({"inputs": {"image": "image"}})
    export_onnx(Predictor(models.Bicubic(1), transforms=[enlarge]), tmp_path / "m.onnx")
    image = torch.rand(1, 3, 5, 7)
    assert_close(run(tmp_path / "m.onnx", {"image": image})["output"], resize(image, 2))


@torch.no_grad()
def test_the_graph_begins_after_a_step_that_cannot_be_traced(tmp_path, caplog):
    model = stirred(models.FrameFusion(2, features=2, blocks=1, frame_features=2)).eval()
    register = transform.RegisterFrames(masks="masks")
    predictor = Predictor(model, transforms=[register], inputs=["lrs", "masks"], device="cpu")
    export_onnx(predictor, tmp_path / "m.onnx", frames=3, size=(24, 30))
    assert "RegisterFrames. Apply these yourself" in caplog.text

    scene = resize(torch.rand(1, 1, 16, 20), 3)
    lrs = torch.stack([scene.roll(k, -1)[..., ::2, ::2] for k in (0, 1, 4)], 2)
    entry = Entry(lrs=lrs, masks=torch.rand(lrs.shape) > 0.01, alphas=torch.ones(1, 3))
    (result,) = run(tmp_path / "m.onnx", register(entry)).values()
    assert_close(result, predictor(entry), atol=1e-3, rtol=0)
