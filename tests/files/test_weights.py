import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from srforge.errors import BadFileError
from srforge.files.weights import load_weights, read_description, read_weights, save_model


def tied():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 3))
    model[2].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


def test_tied_and_channels_last_weights_come_back(tmp_path, device):
    model, other, path = tied().to(device), tied(), tmp_path / "model_best.safetensors"
    save_model(path, model.state_dict(), {"name": "é", "scale": [2]})
    load_weights(other, tmp_path)
    assert_close(other.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)
    assert_close(load_file(path), dict(model.state_dict()), rtol=0, atol=0)
    assert read_description(path) == {"name": "é", "scale": [2]}


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    path, model = tmp_path / "m.safetensors", nn.Linear(2, 3)
    save_model(path, {"weight": torch.zeros(3, 5), "bias": torch.zeros(3)})
    with pytest.raises(BadFileError, match=r"weight is \[3, 5\], not \[3, 2\]"):
        load_weights(model, path)
    assert model.bias.any()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no model file"),
        (lambda path: path.write_bytes(b""), "not a readable"),
        (lambda path: torch.save({}, path), "not a readable"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "no description"),
        (
            lambda path: save_file({"w": torch.ones(1)}, path, {"format_version": "9"}),
            "version '9'",
        ),
    ],
)
def test_a_bad_file_is_named(tmp_path, write, message):
    write(tmp_path / "odd.safetensors")
    with pytest.raises(BadFileError, match=message) as caught:
        read_description(tmp_path / "odd.safetensors")
    assert "odd.safetensors" in str(caught.value)


def test_plain_safetensors_files_serve_as_weights(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "plain.safetensors")
    assert read_weights(tmp_path / "plain.safetensors") == {"w": 1}
