import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from srforge.errors import UserError
from srforge.ops.resize import resize

SET5 = ["baby", "bird", "butterfly", "head", "woman"]


def dense(before, after, scale, edges):
    """One axis as a float64 matrix, filled a weight at a time."""
    matrix = np.zeros((after, before))
    stretch = max(1, 1 / scale)
    for row in range(after):
        centre = (row + 0.5) / scale - 0.5
        for source in range(math.floor(centre - 2 * stretch), math.ceil(centre + 2 * stretch) + 1):
            d = abs(centre - source) / stretch
            near, far = 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2
            while edges == "mirror" and not 0 <= source < before:
                source = -1 - source if source < 0 else 2 * before - 1 - source
            matrix[row, min(max(source, 0), before - 1)] += near if d <= 1 else far * (d < 2)
    return torch.from_numpy(matrix / matrix.sum(1, keepdims=True))


def expected(image, scale, edges="mirror", finish=lambda values: values):
    rows, columns = (dense(n, math.ceil(n * scale), scale, edges) for n in image.shape[-2:])
    return finish(finish(rows @ image.double().cpu()) @ columns.T)


def to_bytes(values):
    return (values + 0.5).floor().clamp(0, 255)


def load(path):
    return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)


@given(
    height=st.integers(1, 13),
    width=st.integers(1, 13),
    scale=st.sampled_from([1 / 4, 1 / 3, 0.5, 0.75, 1, 1.5, 2, 3, 4]),
    edges=st.sampled_from(["mirror", "clamp"]),
)
def test_matches_dense_matrices_with_and_without_gradients(height, width, scale, edges, device):
    image = torch.rand(2, 3, height, width, device=device)
    wanted = expected(image, scale, edges).to(image)
    assert_close(resize(image, scale, edges=edges), wanted)
    assert_close(resize(image.requires_grad_(), scale, edges=edges), wanted)


def test_a_size_sets_each_axis_on_its_own():
    image = torch.rand(7, 10, dtype=torch.float64)
    wanted = dense(7, 14, 2, "mirror") @ image @ dense(10, 3, 0.3, "mirror").T
    assert_close(resize(image, size=(14, 3)), wanted)


def test_float_error_in_the_scale_adds_no_pixel():
    assert resize(torch.rand(30, 100), 0.1 + 0.2 - 0.2).shape == (3, 10)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("name", SET5)
def test_reproduces_the_benchmark_files_bit_for_bit(sample_data, name, scale, device):
    hr = load(sample_data / "set5" / ("hr_x3" if scale == 3 else "hr") / f"{name}.png").to(device)
    lr = load(sample_data / "set5" / f"lr_x{scale}" / f"{name}.png").to(device)
    assert torch.equal(resize(hr, 1 / scale, edges="clamp"), lr)
    assert torch.equal(resize(hr / 255, 1 / scale, levels=255, edges="clamp"), lr / 255)
    enlarged = expected(lr, scale, finish=to_bytes).to(device, torch.float32) / 255
    assert torch.equal(resize(lr / 255, scale, levels=255), enlarged)
    assert torch.equal(resize((lr / 255).requires_grad_(), scale, levels=255), enlarged)


def test_sixteen_bits_round_as_in_float64():
    image = torch.randint(65536, (40, 40))
    wanted = expected(image, 0.25, finish=lambda v: (v + 0.5).floor().clamp(0, 65535))
    assert torch.equal(resize(image.to(torch.uint16), 0.25), wanted.to(torch.uint16))


@pytest.mark.parametrize("scale", [0.5, 1.5, 3])
def test_first_and_second_gradients(scale):
    image = torch.rand(4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: resize(x, scale), image)
    assert torch.autograd.gradgradcheck(lambda x: resize(x, scale), image, fast_mode=True)


def test_rounding_passes_gradients_through():
    image = torch.rand(4, 4, requires_grad=True)
    resize(image, 2, levels=255).sum().backward()
    assert_close(image.grad, torch.full((4, 4), 4.0))


@pytest.mark.parametrize("scale", [0.5, 2])
def test_autocast_and_layout_change_nothing(scale, device):
    image = torch.rand(2, 3, 8, 8, device=device)
    wanted = resize(image, scale)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(resize(image.to(memory_format=torch.channels_last), scale), wanted)
    assert resize(image.half(), scale).dtype == torch.float16


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("scale", [0.5, 2])
def test_replays_in_a_cuda_graph(scale):
    image = torch.rand(2, 3, 16, 16, device="cuda")
    resize(image, scale)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = resize(image, scale)
    image.uniform_()
    graph.replay()
    assert_close(result, expected(image, scale).to(image))


def test_whole_enlargements_export_with_free_sizes():
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")

    class Enlarge(torch.nn.Module):
        def forward(self, image):
            return resize(image, 3)

    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        Enlarge().eval(), (torch.rand(2, 3, 8, 9),), dynamic_shapes=(free,), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    image = torch.rand(1, 3, 13, 5)
    (result,) = session.run(None, {"image": image.numpy()})
    assert_close(torch.from_numpy(result), expected(image, 3).float())


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0}, {"scale": 2, "size": (4, 4)}, {"size": (0, 3)}, {"scale": 2, "edges": "x"}],
)
def test_impossible_requests_are_refused(options):
    with pytest.raises(UserError):
        resize(torch.rand(4, 4), **options)


@pytest.mark.parametrize("size", [(35, 60), (140, 30), (210, 360), (70, 41)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_bands_of_an_integer_image_leave_no_seams(size, dtype, monkeypatch):
    monkeypatch.setattr("srforge.ops.resize._BAND_VALUES", 1)
    levels = torch.iinfo(dtype).max
    image = torch.randint(levels + 1, (2, 70, 120))
    exact = torch.float32 if dtype == torch.uint8 else torch.float64
    whole = resize(image.to(exact) / levels, size=size, levels=levels)
    assert torch.equal(resize(image.to(dtype), size=size).long(), (whole * levels).round().long())
