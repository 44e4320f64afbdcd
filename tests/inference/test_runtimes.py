"""Half precision and OpenVINO are used where they help, and never give a wrong result."""

import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from srforge import models
from srforge.data import Entry
from srforge.errors import UserError
from srforge.inference import Predictor
from srforge.inference.runtimes import choice, openvino, pytorch
from tests.models.networks import SMALL, bands, small_dsen2, stirred

needs_openvino = pytest.mark.skipif(not openvino.is_installed(), reason="no OpenVINO")


class Layer(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.conv, self.after = nn.Conv2d(1, 1, 1, bias=False), after
        nn.init.ones_(self.conv.weight)

    def forward(self, image):
        return self.after(self.conv(image))


@pytest.fixture
def any_hardware(monkeypatch):
    monkeypatch.setattr(pytorch, "has_hardware", lambda device, precision: True)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_layers_run_in_half_precision(any_hardware, precision, dtype, device):
    image = torch.rand(1, 1, 9, 9)
    result = Predictor(Layer(), precision=precision, device=device)(image)
    assert_close(result, image.to(dtype).float(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("found", "precision", "used"),
    [
        ({"avx2": True, "f16c": True}, "fp16", False),
        ({"avx512_f": True, "avx512_bf16": False}, "bf16", False),
        ({"avx512_bf16": True}, "bf16", True),
        ({"avx512_bf16": True}, "fp16", False),
    ],
)
def test_a_processor_that_would_emulate_it_uses_float32(
    monkeypatch, caplog, found, precision, used
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found, raising=False)
    image = torch.rand(1, 1, 9, 9)
    result = Predictor(Layer(), precision=precision, device="cpu")(image)
    assert torch.equal(result, image) != used
    assert ("float32 is used" in caplog.text) != used


def test_a_model_that_declares_it_cannot_uses_float32(any_hardware):
    network, image = Layer(), torch.rand(1, 1, 9, 9)
    network.supports_half = False
    assert torch.equal(Predictor(network, precision="fp16", device="cpu")(image), image)


@pytest.mark.parametrize(
    "after", [lambda x: x * x / x, lambda x: (x / (x * x).sum().sqrt()).nan_to_num() * 300]
)
@pytest.mark.parametrize("at_once", [True, False])
def test_an_overflow_gives_neither_nan_nor_black(any_hardware, caplog, after, at_once):
    network, image = Layer(after), torch.rand(1, 1, 9, 9) + 1
    predictor = Predictor(network, precision="fp16", device="cpu")
    if not at_once:
        assert not torch.equal(predictor(image / 10), network(image / 10))
    for each in 1000 * image, image:
        assert torch.equal(predictor(each), network(each))
    assert caplog.text.count("fails in fp16") == 1


def test_a_black_image_is_no_overflow(any_hardware, caplog):
    assert not Predictor(Layer(), precision="bf16", device="cpu")(torch.zeros(1, 1, 9, 9)).any()
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("option", [{"precision": "half"}, {"runtime": "onnx"}])
def test_an_unknown_choice_is_refused(option):
    with pytest.raises(UserError, match="Supported"):
        Predictor(Layer(), **option)


@pytest.fixture
def bench(monkeypatch):
    """A clock on which PyTorch takes 1 ms a pixel, and a stand-in for OpenVINO."""
    bench = types.SimpleNamespace(now=0.0, share=0.5, error=0.0, compiled=[], calls=0)

    def in_torch(features):
        bench.now += features.numel() / 1000
        return features

    class Graph:
        def __init__(self, model, batch, precision):
            bench.now += 1
            bench.compiled.append(batch.image.shape[-1])

        def __call__(self, batch):
            bench.now += bench.share * batch.image.numel() / 1000
            bench.calls += 1
            return {("output",): batch.image + bench.error}

        def release_memory(self):
            pass

    monkeypatch.setattr(choice, "Graph", Graph)
    monkeypatch.setattr(choice, "is_installed", lambda: True)
    monkeypatch.setattr(choice, "is_tracer_imported", lambda: True)
    monkeypatch.setattr(choice, "time", types.SimpleNamespace(perf_counter=lambda: bench.now))
    bench.network = Layer(in_torch)
    return bench


@pytest.mark.parametrize(
    ("calls", "share", "error", "compiled", "used"),
    [
        (20, 0.5, 0, 0, False),
        (99, 0.5, 0, 1, True),
        (99, 1, 0, 1, False),
        (99, 0.5, 1e-3, 1, False),
    ],
    ids=["short", "long", "no faster", "wrong"],
)
def test_only_a_long_job_is_handed_over_and_only_if_that_is_right_and_faster(
    bench, caplog, calls, share, error, compiled, used
):
    bench.share, bench.error = share, error
    predictor, image = Predictor(bench.network, device="cpu"), torch.rand(1, 1, 10, 10)
    for _ in range(calls):
        assert torch.equal(predictor(image), image)
    assert (len(bench.compiled), bench.calls > 50) == (compiled, used)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(("runtime", "compiled"), [("auto", [88, 600]), ("torch", [])])
def test_one_large_image_is_tried_on_a_part_of_it(bench, runtime, compiled):
    Predictor(bench.network, tile=0, device="cpu", runtime=runtime)(torch.rand(1, 1, 500, 600))
    assert bench.compiled == compiled
    assert (bench.now < 250) == bool(compiled)


@needs_openvino
@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (lambda: SMALL["Compact"](2), lambda: {"image": torch.rand(2, 3, 11, 13)}),
        (small_dsen2, lambda: {"lrs": bands(3, 4)}),
    ],
)
def test_openvino_gives_the_result_of_pytorch_with_the_present_weights(build, fields, caplog):
    model, entry = stirred(build()), Entry(fields())
    predictor = Predictor(model, device="cpu", runtime="openvino")
    for _ in range(2):
        result = predictor(entry)
        assert_close(result, model(entry).output)
        calls = model.register_forward_hook(lambda *_: pytest.fail("PyTorch ran it"))
        assert predictor(entry) is not result
        calls.remove()
        next(model.parameters()).data.mul_(2)
    assert "WARNING" not in caplog.text


@needs_openvino
def test_a_model_that_cannot_be_traced_is_run_by_pytorch(capfd, caplog):
    network, image = Layer(lambda x: x if x.mean() > 0.5 else -x), torch.rand(1, 1, 4, 4) / 2
    assert_close(Predictor(network, device="cpu", runtime="openvino")(image), -image)
    assert caplog.text.count("OpenVINO cannot") == 1
    assert capfd.readouterr() == ("", "")


@needs_openvino
def test_openvino_is_imported_without_its_telemetry():
    openvino.imported()
    assert "openvino_telemetry" not in sys.modules
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("stub")


def test_bicubic_is_never_handed_over(bench):
    runtime = choice.Runtime(models.Bicubic(2), torch.device("cpu"), "fp32", "openvino")
    runtime(Entry(name=[""], image=torch.zeros(1, 1, 4, 4)))
    assert not bench.compiled
