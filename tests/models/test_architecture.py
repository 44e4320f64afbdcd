import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from srforge.errors import UserError
from srforge.experiment import load_model
from srforge.files import write_image
from srforge.files.weights import save_model
from srforge.inference import Predictor, export_weights, predict
from srforge.models import Architecture, Pretrained
from srforge.models.architecture import architectures
from tests.models.architectures import TINY, options, tiny

spandrel = pytest.importorskip("spandrel")
pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid", "ignore:Initializing zero")


def saved(path, params, weights):
    form = {"transforms": [], "postprocessing": [], "scaling": {}, "output": "output"}
    save_model(path, weights, form | {"model": {"_target": "Architecture", "params": params}})
    return path


def seeded(model, image):
    torch.manual_seed(0)  # AuraSR draws noise.
    return model(image)


def test_all_of_spandrels_networks_are_there():
    theirs = {each.architecture.id for each in spandrel.MAIN_REGISTRY.architectures()}
    ours = {entry["network"].partition(".")[0] for entry in architectures().values()}
    assert theirs - ours == {"LaMa"}
    assert set(TINY) == set(architectures())


# GFPGAN has one size only, whose step takes a minute.
@pytest.mark.parametrize("name", [name for name in TINY if name != "gfpgan"])
def test_it_takes_a_step_and_comes_back_from_its_file_and_from_spandrel(name, tmp_path):
    model, image = tiny(name), torch.rand(2, 3, 24, 26)
    before = [parameter.clone() for parameter in model.trainable_params()]
    result = model(image)
    assert result.shape == (2, 3, 24 * model.scale, 26 * model.scale)
    assert result.abs().mean() < 2  # Not in units of 255.
    functional.l1_loss(result, torch.rand_like(result)).backward()
    torch.optim.SGD(model.trainable_params(), lr=0.01).step()
    assert not all(map(torch.equal, before, model.trainable_params()))
    with torch.no_grad():
        expected = seeded(model.eval(), image[:1])
        loaded = load_model(saved(tmp_path / "m.safetensors", options(name), model.state_dict()))
        assert_close(seeded(loaded.model, image[:1]), expected)
    if name != "grl":  # spandrel takes every GRL for a published one.
        export_weights(model, tmp_path / "theirs.pth")
        theirs = spandrel.ModelLoader().load_from_file(tmp_path / "theirs.pth")
        assert_close(seeded(theirs, image[:1].clone()), expected.clamp(0, 1))


@pytest.mark.parametrize(
    ("name", "preset", "millions"),
    [
        ("dat", None, 14.80),
        ("dat", "small", 11.21),
        ("rgt", "small", 10.20),
        ("hat", "small", 9.62),
        ("swinir", None, 11.90),
        ("safmn", None, 0.24),
    ],
)
def test_presets_have_their_published_sizes(name, preset, millions):
    model = Architecture(name, 4, preset=preset)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 2) == millions


@pytest.mark.parametrize("name", ["span", "swinir", "rcan", "omnisr", "srvgg", "drunet"])
def test_scale_and_channels_reach_the_networks_own_options(name):
    model = tiny(name, 3, channels=5)
    scale = 1 if name == "drunet" else 3
    assert model(torch.rand(1, 5, 7, 9)).shape == (1, 5, 7 * scale, 9 * scale)


def test_names_may_be_spelt_as_papers_and_spandrel_do():
    for each in spandrel.MAIN_REGISTRY.architectures():
        for name in {each.architecture.id, each.architecture.name} - {"LaMa"}:
            with pytest.raises(UserError, match="does not support preset"):
                Architecture(name, preset="none")
    assert Architecture(**options("esrgan") | {"name": "Real-ESRGAN"}).title == "ESRGAN"
    assert Architecture(**options("realplksr") | {"name": "Real_PLKSR", "preset": "Small"})


def test_own_names_and_unshuffling_keep_the_scale():
    image = torch.rand(1, 3, 9, 10)
    assert Architecture("SPAN", upscale=3, feature_channels=4)(image).shape[-1] == 30
    assert tiny("esrgan", preset="x2plus")(image).shape[-1] == 20
    assert tiny("esrgan", preset="x2plus", channels=1)(image[:, :1]).shape == (1, 1, 18, 20)
    assert tiny("esrgan", 1, shuffle_factor=4)(image).shape == image.shape
    assert tiny("swinir", start_unshuffle=2)(image).shape[-1] == 20


def test_a_swinir_that_unshuffles_takes_any_size_and_comes_back_once_fine_tuned(tmp_path):
    model = tiny("swinir", start_unshuffle=2, upsampler="pixelshuffle").eval()
    export_weights(model, tmp_path / "theirs.pth")
    theirs, image = tmp_path / "theirs.pth", torch.rand(1, 3, 32, 16)
    assert_close(spandrel.ModelLoader().load_from_file(theirs)(image), model(image).clamp(0, 1))
    assert "network.conv_first.weight" in Pretrained(theirs).state_dict()  # As checkpoints have it.
    save_model(tmp_path / "m.safetensors", Pretrained(theirs).state_dict())
    image = torch.rand(1, 3, 24, 37)
    assert_close(Pretrained(tmp_path / "m.safetensors").eval()(image), model(image))


def test_options_that_spandrel_cannot_load_still_train():
    model = tiny("swinir", qkv_bias=False)
    assert model(torch.rand(2, 3, 5, 9)).shape == (2, 3, 10, 18)
    assert tiny("swinir", qkv_bias=False, in_chans=1)(torch.rand(1, 1, 5, 9)).shape[1] == 1
    assert tiny("esrgan", preset="x2plus", norm="batch")(torch.rand(2, 3, 5, 9)).shape[-1] == 18


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"name": "swinr", "scale": 2}, "Did you mean 'swinir'"),
        ({"name": "lama"}, "needs a mask"),
        ({"name": "span"}, "needs a scale"),
        ({"name": "span", "scale": 2, "upscale": 4}, "Give only scale"),
        ({"name": "span", "scale": 2, "feature_chanels": 8}, "Did you mean 'feature_channels'"),
        ({"name": "span", "scale": 2, "norm": "no"}, "a value like True"),
        ({"name": "swinir", "scale": 2, "preset": "lite"}, "Did you mean 'light'"),
        ({"name": "nafnet", "scale": 2}, "Supported: 1"),
        ({"name": "safmn", "scale": 2, "channels": 1}, "Supported: 3"),
        (options("swinir", 3) | {"preset": "real"}, "enlarges by 2, not 3"),
        (options("swinir") | {"depths": [1, 1]}, r"depths: \[1, 1\], num_heads: \[2\]"),
        (options("hat") | {"squeeze_factor": 30}, "no channels in .*squeeze_factor: 30"),
        (options("drunet") | {"act_mode": "BR"}, "steps around it"),
    ],
)
def test_a_mistake_is_named(params, message):
    with pytest.raises(UserError, match=message):
        Architecture(**params)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"name": "span", "upscale": 4000}, "at most 64"),
        (options("swinir") | {"window_size": 1000}, "from 0 to 32"),
        (options("swinir") | {"img_size": 4096}, "from 0 to 256"),
        (options("swinir") | {"depths": [1] * 1000}, "at most 64"),
        (options("swinir") | {"depths": [[4096] * 64] * 64}, "at most 64"),
        (options("swinir") | {"norm_layer": "os.system"}, "no option 'norm_layer'"),
        (options("hat") | {"overlap_ratio": 1000}, "from 0 to 1,"),
        (options("seemore") | {"recursive": 4096}, "from 0 to 8"),
        (options("swinir") | {"embed_dim": 4096}, "far larger"),
        (options("swinir") | {"depths": [4096]}, "far larger"),
        (options("dncnn") | {"act_mode": "Rvvvv"}, "Supported: 'R'"),  # Each v enlarges 4 times.
        (options("grl") | {"stripe_groups": [4096, 4096]}, "from 0 to 16"),
        (
            options("nafnet")
            | {"width": 0, "middle_blk_num": 0, "enc_blk_nums": [0] * 15, "dec_blk_nums": [0] * 15},
            "has no channels",
        ),
        # Masks, and weights that are drawn before they are registered.
        (options("swinir") | {"img_size": 256, "window_size": 16, "depths": [64]}, "far larger"),
        (options("aurasr") | {"dim": 16, "num_conv_kernels": 4096}, "far larger"),
    ],
)
def test_a_small_model_file_cannot_ask_for_much(params, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_model(saved(tmp_path / "m.safetensors", params, {}))


def test_the_channels_of_a_result_count_as_work(tmp_path):
    params = options("esrgan", 16) | {"num_filters": 1, "out_nc": 4096}
    with pytest.raises(UserError, match="pass over it more than"):
        load_model(saved(tmp_path / "m.safetensors", params, Architecture(**params).state_dict()))


def test_span_folds_once_in_a_block_and_follows_its_weights_afterwards():
    model, image = tiny("span"), torch.rand(1, 3, 8, 8)
    with torch.no_grad():
        unfolded = model(image)
        with model.eval().weights_fixed():
            assert_close(model(image), unfolded)
            model.network.conv_1.sk.weight.mul_(2)
            assert_close(model(image), unfolded)
        assert_close(model(image), model.train()(image))


def test_span_does_not_fold_for_each_tile(monkeypatch):
    model, image, folds = tiny("span"), torch.rand(1, 3, 40, 40), []
    layer, fold = model.network.conv_1, type(model.network.conv_1).update_params
    monkeypatch.setattr(type(layer), "update_params", lambda self: folds.append(self) or fold(self))
    result = Predictor(model, tile=16, device="cpu")(image)
    assert not folds
    assert_close(result, model(image), atol=1e-4, rtol=0)  # In training mode nothing is folded.


def test_a_span_that_has_predicted_still_knows_its_results(tmp_path):
    write_image(tmp_path / "in/a.png", torch.randint(256, (3, 8, 8), dtype=torch.uint8))
    predictor = Predictor(tiny("span"), device="cpu")
    assert [predict(predictor, tmp_path / "in", tmp_path / "out").kept for _ in "12"] == [0, 1]
