"""Evaluation turns TF32 off in a way that both of PyTorch's sets of flags can read."""

import pytest
import torch
from torch.backends import cudnn

from srforge.models import as_model

FLAGS = {"all": torch.backends, "cudnn": cudnn, "conv": cudnn.conv, "rnn": cudnn.rnn}


class UsesFlags(torch.nn.Module):
    def forward(self, image):
        self.seen = [cudnn.allow_tf32, cudnn.conv.fp32_precision]
        with cudnn.flags(enabled=True, allow_tf32=False):
            self.seen.append(cudnn.allow_tf32)
        with cudnn.flags(enabled=True):
            self.seen.append(cudnn.allow_tf32)
        self.seen += [cudnn.allow_tf32, cudnn.conv.fp32_precision]
        return image


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    yield
    torch.backends.fp32_precision = cudnn.fp32_precision = "none"
    cudnn.allow_tf32 = True


def evaluate():
    network = UsesFlags()
    with torch.no_grad():
        as_model(network).eval()(torch.ones(1, 1, 2, 2))
    assert network.seen == [False, "ieee", False, True, False, "ieee"]


@pytest.mark.parametrize("allowed", [True, False])
def test_a_program_that_sets_allow_tf32(allowed):
    cudnn.allow_tf32 = allowed
    evaluate()
    assert cudnn.allow_tf32 is allowed


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
@pytest.mark.parametrize("flag", FLAGS)
def test_a_program_that_sets_fp32_precision(flag, precision, allowed):
    cudnn.allow_tf32 = allowed
    FLAGS[flag].fp32_precision = precision
    before = [each.fp32_precision for each in FLAGS.values()]
    evaluate()
    assert [each.fp32_precision for each in FLAGS.values()] == before


def test_a_flag_that_inherited_goes_on_inheriting():
    cudnn.allow_tf32, torch.backends.fp32_precision = False, "tf32"
    evaluate()
    torch.backends.fp32_precision = "ieee"
    assert cudnn.fp32_precision == cudnn.conv.fp32_precision == "ieee"
