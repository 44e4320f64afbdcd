import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from srforge.errors import UserError
from srforge.files.weights import load_weights, save_model
from srforge.inference import Predictor
from srforge.models import Pretrained, SequentialModel
from srforge.training import ValidationEpochRunner

spandrel = pytest.importorskip("spandrel")


def network(name):
    from spandrel.architectures import ESRGAN, RCAN, Compact, DnCNN, DRUNet, SwinIR

    if name == "Compact":
        return Compact.Compact(num_feat=8, num_conv=2, upscale=3)
    if name == "DRUNet":  # spandrel adds a noise map to its input.
        return DRUNet.DRUNet(in_nc=4, out_nc=3, nc=[4, 4, 4, 4], nb=4)
    if name == "FDnCNN":
        return DnCNN.DnCNN(in_nc=4, out_nc=3, nc=4, nb=20, act_mode="R", mode="FDnCNN")
    if name == "RCAN":  # It scales its input in place.
        return RCAN.RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=16)
    if name == "ESRGAN":  # Real-ESRGAN's ×2 model, which needs even sizes.
        return ESRGAN.ESRGAN(in_nc=12, num_filters=8, num_blocks=1, scale=4, shuffle_factor=2)
    return SwinIR.SwinIR(
        img_size=16,
        window_size=8,
        embed_dim=12,
        depths=[2],
        num_heads=[2],
        upscale=2,
        upsampler="pixelshuffledirect",
    )


@pytest.fixture(params=["Compact", "ESRGAN", "SwinIR"])
def checkpoint(request, tmp_path):
    path = tmp_path / "weights.pth"
    torch.save({"params_ema": network(request.param).state_dict()}, path)
    return path


@pytest.mark.parametrize("size", [(1, 1), (13, 21)])
def test_it_agrees_with_spandrel_and_can_be_trained(checkpoint, size, device):
    theirs = spandrel.ModelLoader(device).load_from_file(checkpoint)
    model, image = Pretrained(checkpoint).to(device).eval(), torch.rand(1, 3, *size, device=device)
    result = model(image)
    assert result.shape[2:] == (size[0] * model.scale, size[1] * model.scale)
    assert_close(result.clamp(0, 1), theirs(image), atol=1e-3, rtol=0)
    model.train()(image).sum().backward()
    assert all(parameter.grad is not None for parameter in model.trainable_params())


def test_a_precision_that_spandrel_rules_out_is_refused(checkpoint):
    runner = ValidationEpochRunner("cpu", "fp16")
    nested = SequentialModel({"net": Pretrained(checkpoint)}, ["lr -> net -> sr"])
    if spandrel.ModelLoader().load_from_file(checkpoint).supports_half:
        runner.check_precision(nested)
    else:
        with pytest.raises(UserError, match="Use precision: bf16"):
            runner.check_precision(nested)


@pytest.mark.parametrize("name", ["DRUNet", "FDnCNN", "RCAN"])
def test_a_network_with_habits_of_its_own_agrees_and_spares_the_input(name, tmp_path):
    torch.save(network(name).state_dict(), path := tmp_path / "weights.pth")
    image = torch.rand(2, 3, 8, 8)
    given = image.clone()
    result = Pretrained(path).eval()(given)
    assert torch.equal(given, image)
    assert result.requires_grad
    theirs = spandrel.ModelLoader().load_from_file(path)
    assert_close(result.clamp(0, 1), torch.cat([theirs(one) for one in image.split(1)]))


def test_a_model_file_needs_no_checkpoint(checkpoint, tmp_path):
    model, image = Pretrained(checkpoint).eval(), torch.rand(1, 3, 9, 9)
    pipeline = SequentialModel({"net": model}, ["lr -> net -> sr"])
    checkpoint.unlink()
    for owner, prefix in (pipeline, "parts.net."), (model, ""):
        save_model(tmp_path / "model.safetensors", owner.state_dict(), {})
        again = Pretrained(tmp_path / "model.safetensors", prefix).eval()
        assert_close(again(image), model(image))
    load_weights(again, tmp_path / "model.safetensors")


def test_tiles_agree_with_the_whole(checkpoint):
    model, image = Pretrained(checkpoint).eval(), torch.rand(1, 3, 17, 131)
    assert_close(Predictor(model, tile=27, device="cpu")(image), model(image), atol=1e-3, rtol=0)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_is_not_executed(tmp_path):
    torch.save({"params": Touch(tmp_path / "ran")}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"weights\.pth .* could run code"):
        Pretrained(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused_by_name(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "unknown.safetensors")
    torch.save([1], tmp_path / "list.pth")
    torch.save({1: 2}, tmp_path / "numbers.pth")
    for name in "empty.pth", "empty.safetensors":
        (tmp_path / name).touch()
    with warnings.catch_warnings(action="ignore"):
        if hasattr(torch.jit, "trace"):
            torch.jit.trace(network("Compact"), torch.rand(1, 3, 4, 4)).save(tmp_path / "script.pt")
        for path in [*tmp_path.iterdir(), tmp_path / "absent.pth"]:
            with pytest.raises(UserError, match=path.name):
                Pretrained(path)


def test_a_file_in_the_old_format_runs_no_code_and_the_message_says_how_to_convert(tmp_path):
    contents = {"params": Touch(tmp_path / "ran")}
    torch.save(contents, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"before PyTorch 1\.6.*save its state_dict again"):
        Pretrained(tmp_path / "old.pth")
    assert not (tmp_path / "ran").exists()
