import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from srforge import models
from srforge.errors import UserError
from srforge.files.weights import save_model
from srforge.models.warm_start import start_from
from tests.models.architectures import tiny
from tests.models.networks import SMALL, stirred

spandrel = pytest.importorskip("spandrel")


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def edsr(scale=2):
    return SMALL["EDSR"](scale)


@pytest.fixture
def file(tmp_path):
    def write(contents):
        torch.save(contents, tmp_path / "theirs.pth")
        return tmp_path / "theirs.pth"

    return write


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w, _: w,
        lambda w, _: {"params": w},
        lambda w, other: {"params": other, "params_ema": w},
        lambda w, _: {"epoch": 3, "state_dict": prefixed("module._orig_mod.", w)},
        lambda w, _: {"model": prefixed("generator.", w) | {"critic.weight": torch.ones(3)}},
    ],
)
def test_weights_are_found_however_they_are_wrapped(file, wrap):
    model, weights = edsr(), edsr().state_dict()
    assert start_from(model, file(wrap(weights, edsr().state_dict()))) == []
    assert_close(model.state_dict(), weights)


def test_a_plain_module_starts_from_a_half_precision_safetensors_file(tmp_path):
    model, weights = nn.Conv2d(1, 2, 1), nn.Conv2d(1, 2, 1).half().state_dict()
    save_file(prefixed("module.", weights), tmp_path / "w.safetensors")
    start_from(model, tmp_path / "w.safetensors")
    assert_close(model.state_dict(), weights, check_dtype=False)


def test_another_scale_says_what_starts_afresh(file, caplog):
    model, source = tiny("span", 4), tiny("span", 2)
    fresh = start_from(model, file({"params": source.network.state_dict()}))
    assert fresh == ["network.upsampler.0.weight", "network.upsampler.0.bias"]
    assert "network.upsampler.0.weight (it is [12, 4, 3, 3], not [48, 4, 3, 3])" in caplog.text
    assert_close(model.network.block_3.state_dict(), source.network.block_3.state_dict())


def test_the_scale_that_a_buffer_records_is_not_taken_over(file):
    model = tiny("moesr", 4)
    start_from(model, file(tiny("moesr", 2).network.state_dict()))
    assert spandrel.ModelLoader().load_from_state_dict(model.spandrel_weights()).scale == 4


@pytest.mark.parametrize("other", [lambda: SMALL["FSRCNN"](2), lambda: models.EDSR(2, 3, 8, 2)])
def test_a_file_that_hardly_matches_is_refused_and_changes_nothing(file, other):
    model = edsr()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(UserError, match=r"do not fit the model: they fill only \d of its"):
        start_from(model, file(other().state_dict()))
    assert_close(model.state_dict(), before)


def test_weights_that_fit_but_mean_something_else_are_refused(file):
    path = file(tiny("span", norm=True).network.state_dict())
    with pytest.raises(UserError, match="trained with norm: true"):
        start_from(tiny("span"), path)
    assert start_from(tiny("span", norm=True), path) == []


def esrgan_names(weights, release):
    """The first ESRGAN's weights of one block, as its second release or BasicSR names them."""
    layers = {
        "esrgan": ["RRDB_trunk.0.RDB", "trunk_conv", "upconv1", "upconv2", "HRconv"],
        "basicsr": ["body.0.rdb", "conv_body", "conv_up1", "conv_up2", "conv_hr"],
    }[release]
    old = ["model.1.sub.0.RDB", "model.1.sub.1", "model.3", "model.6", "model.8", "model.10"]
    renamed = {}
    for name, tensor in weights.items():
        name = name.replace("model.0.", "conv_first.").replace(".0.weight", ".weight")
        for before, after in zip(old, [*layers, "conv_last"], strict=True):
            name = name.replace(before, after)
        renamed[name.replace(".0.bias", ".bias")] = tensor
    return renamed


@pytest.mark.parametrize("release", ["first", "esrgan", "basicsr"])
@pytest.mark.parametrize("kind", ["RRDBNet", "Architecture"])
def test_esrgan_loads_under_all_its_names(file, release, kind):
    theirs, image = tiny("esrgan", 4).network, torch.rand(1, 3, 6, 7)
    weights = theirs.state_dict()
    model = models.RRDBNet(4, features=4, blocks=1) if kind == "RRDBNet" else tiny("esrgan", 4)
    path = file(weights if release == "first" else esrgan_names(weights, release))
    assert start_from(model, path) == []
    assert_close(model(image), theirs(image))


def test_an_rrdbnet_of_another_scale_keeps_its_last_layers(tmp_path):
    source, model = stirred(SMALL["RRDBNet"](2)), SMALL["RRDBNet"](4)
    save_model(tmp_path / "m.safetensors", source.state_dict())
    assert start_from(model, tmp_path / "m.safetensors") == ["tail.4.weight", "tail.4.bias"]
    assert_close(model.tail[-3].weight, source.tail[-3].weight)
    assert_close(model.tail[-1].weight, source.tail[-1].weight)


def test_real_esrgans_discriminator_loads(file):
    sizes = [(3, 2), (2, 4), (4, 8), (8, 16), (16, 8), (8, 4), (4, 2), (2, 2), (2, 2), (2, 1)]
    theirs = nn.ModuleDict()
    for i, widths in enumerate(sizes):
        shape = (4, 2, 1) if i in (1, 2, 3) else (3, 1, 1)
        layer = nn.Conv2d(*widths, *shape, bias=i in (0, 9))
        theirs[f"conv{i}"] = layer if i in (0, 9) else nn.utils.spectral_norm(layer)
    model = models.UNetDiscriminatorSN(features=2).eval()
    assert start_from(model, file({"params": theirs.state_dict()})) == []
    image = x = torch.rand(1, 3, 16, 16)
    skips = []
    for i, layer in enumerate(list(theirs.eval().values())[:9]):
        rising = i in (4, 5, 6)
        x = functional.interpolate(x, scale_factor=2, mode="bilinear") if rising else x
        x = functional.leaky_relu(layer(x), 0.2) + (skips.pop() if rising else 0)
        skips += [x] * (i < 3)
    assert_close(model(image), theirs["conv9"](x), rtol=1e-3, atol=1e-4)


def test_esrgans_discriminator_loads(file):
    theirs = nn.ModuleDict({"conv0_0": nn.Conv2d(3, 1, 3)})
    for level, (narrow, wide) in enumerate([(1, 1), (1, 2), (2, 4), (4, 8), (8, 8)]):
        for step in range(level == 0, 2):
            inputs = wide if step else narrow
            theirs[f"conv{level}_{step}"] = nn.Conv2d(inputs, wide, 3 + step, bias=False)
            theirs[f"bn{level}_{step}"] = nn.BatchNorm2d(wide)
    theirs.update({"linear1": nn.Linear(128, 100), "linear2": nn.Linear(100, 1)})
    model = models.VGGStyleDiscriminator(features=1)
    assert start_from(model, file(stirred(theirs).state_dict())) == []
    assert_close(list(model.parameters()), list(theirs.parameters()))


def test_a_published_checkpoint_gives_its_own_result(sample_data):
    path, image = sample_data / "trained/DCTLSA_x4.pth", torch.rand(1, 3, 20, 24)
    model = models.Architecture("dctlsa", 4).eval()
    assert start_from(model, path) == []
    theirs = spandrel.ModelLoader().load_from_file(path)(image)
    assert_close(model(image).clamp(0, 1), theirs, rtol=0, atol=2e-4)  # The layouts round apart.
