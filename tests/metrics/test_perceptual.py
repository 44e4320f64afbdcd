import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

from srforge import metrics as m
from srforge.errors import BadFileError
from tests.metrics.examples import gradient, value

lpips = pytest.importorskip("lpips")
models = pytest.importorskip("torchvision.models")


@pytest.fixture
def alex(backbones):
    return m.LPIPS(weights=backbones["alexnet"])


def features_of(network, file):
    with torch.device("meta"):
        model = models.get_model(network)
    model.load_state_dict(load_file(file), strict=False, assign=True)
    return model


@pytest.mark.parametrize(("net", "network"), [("alex", "alexnet"), ("squeeze", "squeezenet1_1")])
def test_value_map_and_gradient_match_the_lpips_package(net, network, backbones, monkeypatch):
    seeded = features_of(network, backbones[network])
    monkeypatch.setattr(models, network, lambda **_: seeded)
    with mock.patch("torch.load", functools.partial(torch.load, weights_only=False)):
        theirs = lpips.LPIPS(net=net, verbose=False)  # Its own file is in torch's old format.
    x, y = torch.rand(2, 2, 3, 37, 50)
    expected = theirs(x.requires_grad_(), y, normalize=True).flatten()

    ours = m.LPIPS(net, backbones[network])
    assert_close(ours(x, y, None)["LPIPS"].raw, expected)
    assert_close(gradient(ours, x, y), torch.autograd.grad(expected.mean(), x)[0])
    spread = m.LPIPS(net, backbones[network], reduction="none")(x, y, None)["LPIPS"].raw
    assert spread.shape == (2, 1, 37, 50)
    assert_close(spread.mean((1, 2, 3)), expected)

    smallest = ours._smallest
    assert value(ours, x[..., :smallest], y[..., :smallest]) > 0
    with pytest.raises(ValueError, match=f"{smallest}x{smallest}"):
        value(ours, x[..., : smallest - 1], y[..., : smallest - 1])


def test_the_map_lies_where_the_images_differ(alex):
    y = torch.rand(1, 3, 32, 200)
    x = torch.cat([torch.rand(1, 3, 32, 20), y[..., 20:]], -1)
    columns = alex.pointwise(x, y).mean((0, 1, 2))
    assert columns[:20].min() > 0 and columns[-30:].max() < 1e-9


def test_grey_is_repeated_and_other_inputs_are_refused(alex):
    x, y = torch.rand(2, 1, 1, 32, 32)
    assert value(alex, x, y) == approx(value(alex, x.repeat(1, 3, 1, 1), y.repeat(1, 3, 1, 1)))
    with pytest.raises(ValueError, match="grey or RGB"):
        value(alex, x.repeat(1, 4, 1, 1), y.repeat(1, 4, 1, 1))
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        value(alex, x * 255, y * 255)


def test_masked_pixels_are_made_equal_and_the_mask_is_not_eroded(alex):
    (x, y), mask = torch.rand(2, 1, 3, 32, 32), torch.rand(1, 1, 32, 32) > 0.5
    expected = alex.pointwise(x * mask, y * mask)[mask].mean()
    assert value(alex, x, y, mask) == approx(expected.item())


def test_all_zero_features_keep_a_finite_gradient(backbones, tmp_path):
    state = {name: tensor * 0 for name, tensor in load_file(backbones["alexnet"]).items()}
    torch.save(state, tmp_path / "dead.pth")
    assert not gradient(m.LPIPS(weights=tmp_path / "dead.pth"), *torch.rand(2, 1, 3, 32, 32)).any()


def test_a_first_call_in_inference_mode_does_not_stop_later_training(alex):
    x, y = torch.rand(2, 1, 3, 32, 32, dtype=torch.float64)
    with torch.inference_mode():
        value(alex, x, y)
    assert gradient(alex, x, y).any()


def test_the_default_weights_are_torchvision_s(alex, backbones, monkeypatch):
    asked = []

    def download(weights, **_):
        asked.append(weights)
        return load_file(backbones["alexnet"])

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", download)
    x, y = torch.rand(2, 1, 3, 32, 32)
    assert value(m.LPIPS(), x, y) == value(alex, x, y)
    assert asked == [models.AlexNet_Weights.IMAGENET1K_V1]


def test_unusable_weights_are_refused_by_name(backbones, tmp_path):
    torch.save({"features.0.weight": tmp_path}, tmp_path / "objects.pth")
    for weights, problem in [
        (tmp_path / "absent.pth", "no file at .*absent.pth"),
        ("weights/absent.pth", "no file at weights/absent.pth"),
        (tmp_path / "objects.pth", "objects.pth is not a checkpoint of tensors"),
        (backbones["vgg19"], "needs alexnet, but .*vgg19"),
    ]:
        with pytest.raises(BadFileError, match=problem):
            m.LPIPS(weights=weights)


@pytest.mark.parametrize(("criterion", "loss"), [("l1", F.l1_loss), ("l2", F.mse_loss)])
def test_the_vgg_loss_compares_the_named_layers(criterion, loss, backbones):
    layers = features_of("vgg19", backbones["vgg19"]).features
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    x, y = torch.rand(2, 2, 3, 9, 11)

    def distance(depth):
        return loss(*(layers[:depth]((image - mean) / deviation) for image in (x, y))).item()

    options = {"criterion": criterion, "weights": backbones["vgg19"]}
    metric = m.VGGFeatureLoss(layers={"relu2_1": 2, "conv1_2": 0.5}, **options)
    assert value(metric, x, y) == approx(2 * distance(7) + 0.5 * distance(3), rel=1e-5)
    with pytest.raises(ValueError, match="conv5_4"):
        m.VGGFeatureLoss(layers="conv6_1", **options)
    with pytest.raises(BadFileError, match=r"features\.7\.weight"):
        m.VGGFeatureLoss(**options)
