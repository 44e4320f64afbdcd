"""Tiles give the result of the whole image, or are not used while memory suffices."""

import platform
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from srforge import models
from srforge.data import Entry
from srforge.inference import Predictor
from srforge.tiling import run_in_tiles, tiles
from srforge.tiling.probe import Probe
from tests.models.networks import stirred


@pytest.fixture(autouse=True)
def _nothing_is_small(monkeypatch):
    for name in "SMALL_PIXELS", "WHOLE_BYTES", "GPU_TILE":
        monkeypatch.setattr(tiles, name, 0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    """`after` a convolution of reach 1. It notes the sizes that it is shown."""

    def __init__(self, after):
        super().__init__()
        self.conv, self.after, self.shown = nn.Conv2d(1, 2, 3, padding=1), after, []

    def forward(self, image):
        self.shown.append(image.shape[-2:])
        return self.after(self.conv(image))


def probe_of(module):
    model = models.as_model(module).eval()
    return Probe(model, Entry({"name": [""], model.input_fields()[0]: torch.ones(1, 1, 1, 1)}))


def photograph(height, width):
    return torch.rand(1, 1, height, width) / 2 + torch.linspace(0, 0.5, width)


def blur(size, dilation=1, gain=1.0):
    layer = nn.Conv2d(2, 2, size, padding="same", dilation=dilation, bias=False)
    nn.init.constant_(layer.weight, gain / layer.weight[0].numel())
    return layer


def pyramid(x):
    coarse = blur(3)(functional.avg_pool2d(x, 4, ceil_mode=True))
    return x + functional.interpolate(coarse, scale_factor=4)[..., : x.shape[-2], : x.shape[-1]]


def warp(x):
    grid = functional.affine_grid(torch.eye(2, 3)[None], x.shape, align_corners=False)
    return functional.grid_sample(x, grid + 1e-9 * x.movedim(1, -1), align_corners=False)


LOCAL = {
    "plain": (blur(5), 3, 1),
    "dilated": (blur(3, dilation=40), 41, 1),
    "dilated twice": (nn.Sequential(blur(3, dilation=40), blur(3, dilation=40)), 81, 1),
    "tall": (blur((41, 1)), 21, 1),
    "hidden by zeros": (lambda x: x + blur(21, gain=0)(x), 11, 1),
    "strided": (pyramid, None, 4),
    "largest channel": (lambda x: blur(5)(x * x.max(1, keepdim=True).values), 3, 1),
    "constant in Python": (lambda x: blur(5)(x) * torch.ones(()).item(), 3, 1),
}
GLOBAL = {
    "faint attention": lambda x: x * (1e-9 * x.mean((2, 3), keepdim=True)).sigmoid(),
    "normalised": functional.instance_norm,
    "threshold": lambda x: (x > x.mean()).float(),
    "along columns": lambda x: x.cumsum(-2),
    "coordinates": lambda x: x + torch.linspace(0, 0.1, x.shape[-1]),
    "stretched": lambda x: functional.interpolate(
        x, scale_factor=2, mode="bilinear", align_corners=True
    ),
    "warp": warp,
    "table": lambda x: x + x.flatten()[(1e-9 * x).long()] * 0,
    "branch": lambda x: x / 255 if x.max() > 9 else x,
    "smaller": lambda x: functional.avg_pool2d(x, 2),
}


@pytest.mark.parametrize("name", LOCAL)
def test_a_convolutional_network_gets_exact_tiles_without_declaring_anything(name, caplog):
    after, pixels, step = LOCAL[name]
    network, image = Net(after), photograph(101, 203)
    reach = probe_of(network).reach(512)
    assert (reach.pixels, reach.step) == (pixels or reach.pixels, step)
    tiled = Predictor(network, tile=30, device="cpu")(image)
    assert network.shown[-1][1] < 170 and not caplog.records
    assert_close(tiled, network(image))


def test_a_kernel_that_passes_over_the_first_strip_is_seen():
    assert probe_of(Net(blur(3, dilation=150))).reach(512).pixels == 151


def test_the_reach_of_a_mask_counts_too():
    class Masked(nn.Module):
        def forward(self, image, mask):
            return image * functional.avg_pool2d(mask.float(), 21, 1, 10)

    entry = Entry(image=photograph(30, 90), mask=torch.rand(1, 1, 30, 90) > 0.5)
    assert_close(Predictor(Masked(), tile=16, device="cpu")(entry), Masked()(**entry))


def test_frames_get_exact_tiles_whatever_padding_came_first(caplog):
    model = stirred(models.HighResNet(2, features=4, blocks=0), 0.2).eval()
    predictor, lrs = Predictor(model, tile=16, device="cpu"), torch.rand(1, 1, 8, 9, 70)
    for real in 1, 8:
        alphas = (torch.arange(8) < real).float()[None]
        assert_close(
            predictor(Entry(lrs=lrs, alphas=alphas)), model(lrs, alphas), atol=1e-4, rtol=0
        )
    assert not caplog.records


def test_trials_leave_no_trace_in_the_statistics_of_a_model():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, image):
            self.total += image.sum()
            return image

    assert probe_of(network := Counting()).reach(100).pixels == 0
    assert network.total == 0


def test_flipped_tiles_of_a_strided_network_are_exact_too():
    network, image = Net(pyramid), photograph(51, 70)
    tiled, whole = (Predictor(network, tile=t, self_ensemble=True, device="cpu") for t in (16, 0))
    assert_close(tiled(image), whole(image))


def test_attention_windows_get_exact_tiles():
    pytest.importorskip("spandrel")
    options = {"embed_dim": 6, "depths": [2], "num_heads": [1], "window_size": 4}
    model = stirred(models.Architecture("swinir", 2, preset="light", **options), 0.3).eval()
    image = torch.rand(1, 3, 21, 90)
    assert_close(Predictor(model, tile=10, device="cpu")(image), model(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", GLOBAL)
def test_a_network_that_sees_the_whole_image_gets_it(name, caplog):
    network, image = Net(GLOBAL[name]), photograph(20, 700)
    assert probe_of(network).reach(100) is None
    assert torch.equal(Predictor(network, device="cpu")(image), network(image))
    assert not caplog.records


def test_a_reach_that_is_declared_too_short_is_not_believed():
    network, image = Net(blur(15)), photograph(9, 100)
    network.reach = 1
    assert_close(Predictor(network, tile=16, device="cpu")(image), network(image))


def test_large_images_get_tiles_by_default_and_new_weights_are_tried_anew():
    network, image = Net(blur(3)), photograph(9, 850)
    predictor = Predictor(network, device="cpu")
    predictor(image)
    network.shown.clear()
    assert_close(predictor(image), network(image))
    assert [width for _, width in network.shown[:-1]] == [258, 260, 260, 84]
    network.after = blur(9)
    assert_close(predictor(image), network(image))


def test_the_memory_of_a_call_is_measured():
    # The input and its copy, two channels, and twice four, which may be built in another layout.
    network = Net(lambda x: torch.cat([x, x], 1))
    assert probe_of(network).bytes_per_pixel == 4 * (2 + 2 + 2 * 4)


def validated(network, image):
    return run_in_tiles(models.as_model(network).eval(), Entry(name=[""], image=image)).output


def predicted(network, image):
    return Predictor(network, device="cpu")(image)


@pytest.mark.parametrize("run", [predicted, validated])
@pytest.mark.parametrize("foreseen", [True, False])
def test_blended_tiles_are_for_want_of_memory(run, foreseen, monkeypatch, caplog):
    def hungry(x):
        if x[0, 0].numel() > 200**2:
            assert not foreseen
            raise torch.OutOfMemoryError
        return x * x.mean().sigmoid()

    network, image = Net(hungry), photograph(300, 400)
    if foreseen:
        cost = probe_of(network).bytes_per_pixel / tiles.MEMORY_SHARE
        monkeypatch.setattr(tiles, "free_memory", lambda device: cost * 200**2)
    features = network.conv(image)
    assert_close(run(network, image), features * features.mean().sigmoid(), atol=0.05, rtol=0)
    assert caplog.text.count("needs more memory") == 1


def test_a_long_reach_that_does_not_fit_whole_still_gets_exact_tiles(monkeypatch, caplog):
    network, image = Net(blur(3, dilation=60)), photograph(300, 400)
    cost = probe_of(network).bytes_per_pixel / tiles.MEMORY_SHARE
    monkeypatch.setattr(tiles, "free_memory", lambda device: cost * 260**2)
    result = predicted(network, image)
    assert max(height * width for height, width in network.shown) <= 260**2
    assert_close(result, network(image))
    assert not caplog.records


@pytest.mark.parametrize("run", [predicted, validated])
def test_a_span_is_left_as_it_was(run):
    pytest.importorskip("spandrel")
    model = models.Architecture("span", 2, feature_channels=4)
    before = {k: (v.clone(), v.stride(), v.data_ptr()) for k, v in model.state_dict().items()}
    image, random = torch.rand(1, 3, 8, 300), torch.get_rng_state()
    run(model, image)
    for name, weights in model.state_dict().items():
        assert torch.equal(weights, before[name][0])
        assert (weights.stride(), weights.data_ptr()) == before[name][1:]
    assert torch.equal(random, torch.get_rng_state())


REUSING = """
import resource
from srforge.tiling.memory import keeping_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(4):
        bytearray(80 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with keeping_memory():
    faults()
    kept = faults()
    with keeping_memory(False):
        assert kept < faults() / 4
assert kept < faults() / 4
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_large_blocks_are_reused_and_then_given_back():
    # In a process of its own, since what earlier tests did to the heap decides where blocks lie.
    subprocess.run([sys.executable, "-c", REUSING], check=True)
