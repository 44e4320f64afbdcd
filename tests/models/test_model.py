import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from srforge.data import Entry
from srforge.errors import UserError
from srforge.models import Compact, GANModel, UNetDiscriminatorSN, as_model

IO = {"inputs": {"image": "lr"}, "outputs": "sr"}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("offset", torch.tensor(1.0))
        self.norm = nn.BatchNorm2d(3).requires_grad_(False)
        self.scale, self.learning_rate = 1, 0.5

    def forward(self, image):
        return self.gain * image + (self.offset if self.training else 0)


def test_an_entry_gains_the_output_and_the_original_is_left_alone():
    model, entry = Compact(2).set_io(IO), Entry(lr=torch.rand(1, 3, 5, 5))
    assert_close(model(entry).sr, model(entry.lr))
    assert list(entry) == ["lr"]
    assert (model.input_fields(), model.output_fields()) == (["lr"], ["sr"])
    with pytest.raises(UserError, match="overwrite the field 'sr'"):
        model(model(entry))


def test_a_plain_module_keeps_its_names_traits_and_mode():
    plain = Plain()
    model = as_model(plain).set_io(IO)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert dict(model.named_parameters()) == dict(plain.named_parameters())
    assert model.trainable_params() == [plain.gain]
    assert (model.scale, model.learning_rate) == (1, 0.5)
    assert model(Entry(lr=torch.ones(1))).sr == 3
    assert model.eval()(Entry(lr=torch.ones(1))).sr == 2
    model.double().load_state_dict(plain.state_dict() | {"gain": torch.tensor(5.0)})
    assert (plain.gain.item(), plain.offset.dtype) == (5, torch.float64)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_plain_module_runs_its_own_weights(clone):
    model = as_model(Plain()).eval()
    twin = clone(model)
    dict(twin.named_parameters())["gain"].data.fill_(7)
    assert (model(torch.ones(1)), twin(torch.ones(1))) == (2, 7)


def test_only_modules_are_models():
    with pytest.raises(UserError, match="this is a str"):
        as_model("net")


@pytest.mark.parametrize("on_pair", [False, True])
def test_a_gan_runs_its_generator(on_pair):
    generator = Compact(2) if on_pair else Compact(2).set_io(IO)
    pair = GANModel(generator, UNetDiscriminatorSN(features=2))
    if on_pair:
        pair.set_io(IO)
    entry = Entry(lr=torch.rand(1, 3, 4, 4))
    assert_close(pair(entry).sr, generator(entry).sr)
    assert (pair.scale, pair.input_fields()) == (2, ["lr"])


@pytest.mark.parametrize("any_layout", [False, True])
def test_a_module_gets_contiguous_inputs_unless_it_takes_any_layout(any_layout):
    module = nn.Identity()
    module.any_layout = any_layout
    model = as_model(module).set_io({"inputs": {"input": "lr"}, "outputs": "sr"})
    image = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    for result in (model(image), model(Entry(lr=image)).sr):
        assert torch.equal(result, image)
        assert result.is_contiguous() != any_layout
