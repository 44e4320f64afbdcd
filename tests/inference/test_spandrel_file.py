import pytest
import torch
from torch.testing import assert_close

from srforge import models, transform
from srforge.errors import UserError
from srforge.inference import Predictor, export_weights
from tests.models.architectures import tiny
from tests.models.networks import SMALL, stirred

spandrel = pytest.importorskip("spandrel")


def on(field, step):
    return [step.set_io({"inputs": {"image": field}})]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(("scale", "growth"), [(1, 32), (2, 2), (4, 32), (8, 5)])
def test_spandrel_loads_an_rrdbnet(tmp_path, suffix, scale, growth):
    model = stirred(models.RRDBNet(scale, features=4, blocks=2, growth=growth))
    model.tail[-1].bias.data += 0.5  # So that clipping hides nothing.
    export_weights(model, path := tmp_path / f"m{suffix}")
    image = torch.rand(1, 3, 5, 7)
    assert_close(spandrel.ModelLoader().load_from_file(path)(image), model(image))


def test_clipping_around_the_model_is_what_spandrel_does_anyway(tmp_path):
    clipped = Predictor(tiny("span"), postprocessing=on("output", transform.Clamp(0, 1)))
    assert export_weights(clipped, tmp_path / "m.pth") < 1e-5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SMALL["Compact"](2), "does not know this network.*Architecture.*onnx"),
        (lambda: SMALL["RRDBNet"](3), "take its weights for a scale of 2"),
        (lambda: models.RRDBNet(2, 3, 4, 1, growth=33), "cannot load it"),
        (lambda: tiny("swinir", qkv_bias=False), "cannot load it"),
        (lambda: tiny("swinir", img_range=2.0), "takes img_range: 1.0"),
        (lambda: tiny("hat", conv_scale=0.5), "takes conv_scale: 0.01"),
        (
            lambda: Predictor(tiny("srvgg"), transforms=on("image", transform.Multiply(0.5))),
            "cannot hold the steps around it: Multiply",
        ),
        (
            lambda: Predictor(tiny("srvgg"), postprocessing=on("output", transform.Multiply(2))),
            "cannot hold the steps around it: Multiply",
        ),
    ],
)
def test_what_spandrel_would_get_wrong_leaves_no_file(tmp_path, build, message):
    with pytest.raises(UserError, match=message):
        export_weights(build(), tmp_path / "m.safetensors")
    assert not list(tmp_path.iterdir())
