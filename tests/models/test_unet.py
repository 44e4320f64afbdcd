"""`UNet`, with its own encoder and with timm's."""

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from srforge import experiment
from srforge.config.options import with_stored_weights
from srforge.errors import UserError
from srforge.files import write_image
from srforge.files.weights import read_description
from srforge.models import UNet

CONFIG = """\
model:
  _target: UNet
  params: {classes: 3, features: 2, encoder: test_resnet.r160_in1k}
  io: {inputs: {image: image}, outputs: logits}
dataset:
  training:
    _target: ImageFolders
    params: {folders: {image: image, label: label}, labels: [label]}
  validation: ${dataset.training}
  test: ${dataset.training}
loss:
  _target: LossCombiner
  params:
    losses:
      - {_target: CrossEntropy, params: {from_logits: true, ignore: 255}}
      - {_target: DiceLoss, params: {from_logits: true, classes: 3, ignore: 255}}
  io: {inputs: {x: logits, y: label}}
validation_metrics:
  _target: protocol
  params: {name: classes, classes: [land, water, road], ignore: 255}
  io: {inputs: {x: logits, y: label}}
training: {epochs: 1, steps_per_epoch: 1, batch_size: 2, patch_size: 32}
"""


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.mark.parametrize("encoder", [None, "test_resnet", "test_convnext"])
def test_it_takes_any_size_and_any_channels(encoder, request):
    if encoder:
        request.getfixturevalue("timm")
    model = UNet(5, 4, features=2, encoder=encoder, pretrained=False)
    for size in (1, 1), (37, 70):
        for training in True, False:
            assert model.train(training)(torch.rand(1, 5, *size)).shape == (1, 4, *size)
    model.train()(torch.rand(2, 5, 40, 40)).square().mean().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_no_pixel_beyond_its_reach_matters():
    model = UNet(1, 2, features=2).double().eval()
    for weight in model.parameters():
        weight.detach().abs_()  # No ReLU then hides a path.
    image = torch.rand(1, 1, 1, 512, dtype=torch.float64)
    reached = 0
    with torch.no_grad():
        plain = model(image)
        for place in range(256, 272):
            changed = model(image + 1e6 * (torch.arange(512) == place)) != plain
            reached = max(reached, int((changed.nonzero()[:, 3] - place).abs().max()))
    assert model.reach - 16 < reached <= model.reach


@torch.no_grad()
def test_its_encoder_is_the_network_of_the_file_on_standardised_images(timm, tmp_path):
    original = timm.create_model("test_resnet").eval()
    save_file(original.state_dict(), file := tmp_path / "encoder.safetensors")
    model, image = (
        UNet(encoder="test_resnet", pretrained=str(file)).eval(),
        torch.rand(1, 3, 64, 64),
    )
    mean, std = (torch.tensor(original.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    assert_close(model.encoder(image)[-1], original.forward_features((image - mean) / std))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "resnet81"}, "no network 'resnet81'. Did you mean 'resnet"),
        ({"encoder": "hf-hub:timm/resnet18.a1_in1k"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"encoder": "test_vit"}, "does not halve images"),
        ({"encoder": "test_resnet", "pretrained": "none.pth"}, "could not read them from none.pth"),
        ({"pretrained": "some.pth"}, "needs the name of the network"),
    ],
)
def test_an_unsuited_encoder_is_refused(timm, options, message):
    with pytest.raises(UserError, match=message):
        UNet(**{"pretrained": False} | options)


def test_only_a_new_run_downloads(timm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_image(f"image/{name}.png", torch.randint(256, (3, 33, 40), dtype=torch.uint8))
        labels = torch.tensor([0, 1, 2, 255], dtype=torch.uint8)[torch.randint(4, (1, 33, 40))]
        write_image(f"label/{name}.png", labels)
    (tmp_path / "train.yaml").write_text(CONFIG)
    downloads = []
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda *_, **__: downloads.append(1)
    )
    run = experiment.train("train.yaml")
    assert len(downloads) == 1

    best = run.summary["best_losses"]["raw"]
    for trust in False, True:
        assert experiment.load_model(run.folder, trust).model(torch.rand(1, 3, 9, 9)).shape[1] == 3
    [scored] = experiment.evaluate_run(run.folder)
    assert scored.results["model"].summary["mIoU.water"] == pytest.approx(best["mIoU.water"])
    [again] = experiment.compare({"model": run.folder}, protocol="classes", classes=3, ignore=255)
    assert again.results["model"].summary["OA"] == pytest.approx(best["OA"])
    assert experiment.train("train.yaml", ["training.epochs=2"]).epochs_trained == 1
    assert len(downloads) == 1
    node = read_description(run.folder / "model_best.safetensors")["model"]
    assert node["params"]["pretrained"] is False


def test_a_subclass_is_given_no_option_that_it_lacks():
    class Fixed(UNet):
        def __init__(self):
            super().__init__(classes=5)

    assert with_stored_weights(UNet) == {"pretrained": False} and not with_stored_weights(Fixed)
