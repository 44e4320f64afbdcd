"""What every built-in model must do. A new one needs one line in `CASES`."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from srforge import models as m
from srforge.data import Entry, map_tensors, named_tensors
from srforge.files.weights import load_weights, save_model
from tests.models.networks import SMALL, small_dsen2, stirred


def pretrained(folder):
    compact = pytest.importorskip("spandrel.architectures.Compact").Compact
    torch.save(compact(num_feat=4, num_conv=1, upscale=2).state_dict(), folder / "other.pth")
    return m.Pretrained(folder / "other.pth")


def architecture(_):
    pytest.importorskip("spandrel")
    return m.Architecture("srvgg", 2, num_feat=4, num_conv=1)


def images(*names, channels=(3,)):
    return {name: torch.rand(2, *channels, 32, 64) for name in names or ["image"]}


def bands():
    ratios = {"B02": 6, "B03": 6, "B05": 3, "B01": 1}
    return {"lrs": {band: torch.rand(2, 1, 3 * r, 5 * r) for band, r in ratios.items()}}


# How to build a small one, given a scratch folder, and how to make a batch of two for it.
CASES = {
    **{name: (lambda _, build=build: build(2), images) for name, build in SMALL.items()},
    "HighResNet": (lambda _: m.HighResNet(2, features=4), lambda: images("lrs", channels=(1, 3))),
    "TRMISR": (
        lambda _: m.TRMISR(2, features=4, blocks=0, depth=1, heads=2),
        lambda: images("lrs", channels=(1, 3)),
    ),
    "FrameFusion": (lambda _: m.FrameFusion(2, features=4), lambda: images("lrs", channels=(1, 3))),
    "DSen2": (lambda _: small_dsen2(), bands),
    "ChangeUNet": (lambda _: m.ChangeUNet(features=2), lambda: images("before", "after")),
    "UNet": (lambda _: m.UNet(classes=3, features=2), images),
    "Architecture": (architecture, images),
    "Pretrained": (pretrained, images),
    "SequentialModel": (
        lambda _: m.SequentialModel({"net": SMALL["Compact"](2)}, "image -> net -> sr"),
        images,
    ),
    "GANModel": (
        lambda _: m.GANModel(SMALL["Compact"](2), m.UNetDiscriminatorSN(features=2)),
        images,
    ),
    "UNetDiscriminatorSN": (lambda _: m.UNetDiscriminatorSN(features=2), images),
    "VGGStyleDiscriminator": (lambda _: m.VGGStyleDiscriminator(features=2), images),
}


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def model(name, tmp_path, device):
    model = CASES[name][0](tmp_path)
    assert type(model).__name__ == name
    return stirred(model).to(device).eval()


@pytest.fixture
def batch(name, device):
    return Entry(CASES[name][1]()).to(device)


def outputs(model, batch):
    entry = model(batch)
    return dict(named_tensors({field: entry[field] for field in model.output_fields()}))


def test_every_built_in_model_is_under_contract():
    exported = {name for name in m.__all__ if inspect.isclass(getattr(m, name))}
    exported = {name for name in exported if issubclass(getattr(m, name), m.Model)}
    assert exported - {"Model"} == set(CASES)


@torch.no_grad()
def test_it_adds_its_outputs_and_leaves_its_inputs_whole(model, batch):
    before = map_tensors(torch.clone, batch)
    assert model.input_fields() == list(batch)
    entry = model(batch)
    assert list(entry) == [*batch, *model.output_fields()]
    assert_close(batch, before)
    assert_close(model(*batch.values()), entry[model.output_fields()[0]])


@torch.no_grad()
def test_a_result_depends_on_neither_the_batch_nor_its_layout(model, batch):
    together = outputs(model, batch)
    alone = outputs(model, map_tensors(lambda tensor: tensor[1:], batch))
    assert_close(alone, {name: tensor[1:] for name, tensor in together.items()})
    channels_last = map_tensors(lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1), batch)
    assert_close(outputs(model, channels_last), together)


def test_its_inputs_are_what_it_declares(model, batch):
    model = model.predicting_part()
    for parameter, field in model.binding.fields().items():
        if field in batch:
            spec, value = model.input_spec(parameter), batch[field]
            pictures = value if isinstance(value, dict) else {"": value}
            assert list(pictures) == list(spec.bands or [""])
            for band, picture in pictures.items():
                assert (picture.ndim == 5) == spec.frames
                assert spec.channels in (None, picture.shape[1])
                coarsest = min(each.shape[-1] for each in pictures.values())
                assert picture.shape[-1] == coarsest * (spec.band_ratios or {"": 1})[band]


def test_a_finite_gradient_reaches_every_weight_that_predicts(model, batch):
    batch = map_tensors(torch.Tensor.requires_grad_, batch)
    sum(result.square().mean() for result in outputs(model.train(), batch).values()).backward()
    for name, weight in getattr(model, "generator", model).named_parameters():
        assert weight.grad is not None, name
        assert weight.grad.isfinite().all(), name


@torch.no_grad()
def test_it_comes_back_from_its_weights(name, model, batch, tmp_path, device):
    save_model(tmp_path / "model.safetensors", model.state_dict())
    fresh = CASES[name][0](tmp_path).to(device).eval()
    load_weights(fresh, tmp_path / "model.safetensors")
    assert_close(outputs(fresh, batch), outputs(model, batch))
