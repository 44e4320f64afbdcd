"""The choice between a kernel and its definition, and the kernels' place in autograd."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from skimage.metrics import structural_similarity
from torch.autograd import forward_ad
from torch.testing import assert_close

from srforge.ops.confusion import Cells
from srforge.ops.cpu import compiling
from srforge.ops.error_sums import ABSOLUTE, CHARBONNIER, SQUARED, MeanError
from srforge.ops.primitive import kernel_for, run
from srforge.ops.ssim import Similarity
from tests.ops.cases import make_images, make_mask

SMOOTH = [MeanError(SQUARED), MeanError(CHARBONNIER, 0.1), Similarity(), Cells(None)]
SHAPE = (3, 2, 19, 23)


def test_the_definition_of_ssim_is_that_of_scikit_image():
    x, y = (image.double() for image in make_images((1, 3, 40, 31)))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = structural_similarity(x[0].numpy(), y[0].numpy(), data_range=1, **options)
    assert Similarity().definition(x, y, None).value.item() == pytest.approx(expected, abs=1e-12)


def test_the_definition_of_the_cells_by_hand():
    x, y = torch.tensor([[0.9, 0.8, 0.3, 0.1, 0.7]]), torch.tensor([[1.0, 0, 1, 0, 1]])
    mask = torch.tensor([[1.0, 0.5, 1, 1, 0]])
    for dtype in torch.float32, torch.float64:
        hard = run(Cells(0.5), x.to(dtype), y, mask).value
        assert hard.flatten().tolist() == [1, 0.5, 1, 1]
        soft = run(Cells(None), x.to(dtype), y, mask).value
        assert soft.flatten().tolist() == pytest.approx([1.2, 0.5, 0.8, 1.0])


def test_kernels_are_the_default_and_float64_is_not_narrowed(device):
    x = torch.rand(SHAPE, device=device)
    backend = "cpu" if device.type == "cpu" else "gpu"
    assert kernel_for("ssim", x, x.half(), x > 0).__name__ == f"srforge.ops.{backend}.ssim"
    assert kernel_for("ssim", x, x.double(), None) is None
    assert kernel_for("ssim", x.long(), x.long(), None) is None


@pytest.mark.parametrize("primitive", SMOOTH, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_first_and_second_derivatives_are_those_of_the_definition(primitive, dtype, device):
    mask = make_mask("soft", SHAPE).to(device)
    images = [image.to(device, dtype) for image in make_images(SHAPE, mask.cpu())]

    def derivatives(dtype):
        x, y = (image.to(dtype).clone().requires_grad_() for image in images)
        loss = run(primitive, x, y, mask).value.square().sum()
        first = torch.autograd.grad(loss, (x, y), retain_graph=True, materialize_grads=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        return *first, *torch.autograd.grad(again.square().sum(), x)

    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for actual, expected in zip(derivatives(dtype), derivatives(torch.float64), strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).norm() <= tolerance * expected.norm()


def test_a_mask_that_wants_a_gradient_gets_one():
    mask = torch.tensor([[1.0, 1.0]], requires_grad=True)
    run(MeanError(ABSOLUTE), torch.tensor([[2.0, 4.0]]), torch.zeros(1, 2), mask).value.backward()
    assert mask.grad.tolist() == [[-0.5, 0.5]]


def test_function_transforms_and_forward_mode_see_the_maths():
    x, y = make_images(SHAPE)

    def loss(x):
        return run(MeanError(SQUARED), x, y, None).value.sum()

    slope = 2 * (x - y) / x[0].numel()
    assert_close(torch.func.grad(loss)(x), slope)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    assert_close(tangent, slope.sum())


def test_an_input_changed_before_backward_is_noticed():
    x, y = make_images(SHAPE)
    value = run(Similarity(), x.requires_grad_(), y, None).value
    y.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()


def value_and_gradient(primitive, x, y):
    x = x.detach().requires_grad_()
    value = run(primitive, x, y, None).value
    return value.detach(), *torch.autograd.grad(value.square().sum(), x)


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("primitive", SMOOTH[1:], ids=repr)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(primitive, device, restore_threads):
    x, y = (image.to(device) for image in make_images((2, 3, 400, 420)))
    results = []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        results.append(value_and_gradient(primitive, x, y))
        assert torch.get_num_threads() == threads
    assert_close(results[1], results[0], atol=0, rtol=0)
    assert_close(results[2], results[0], atol=0, rtol=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_use_the_kernels(restore_threads):
    x, y = make_images((2, 3, 100, 100))
    torch.set_num_threads(2)
    expected = run(Similarity(), x, y, None).value.tolist()

    def work():
        torch.set_num_threads(1)  # As a DataLoader does.
        os._exit(int(run(Similarity(), x, y, None).value.tolist() != expected))

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_kernels_compile_where_nothing_can_be_cached():
    namespace = {}
    exec("def double(value): return 2 * value", namespace)  # Has no folder for a cache.
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(namespace["double"], cache=True)
    assert compiling.kernel(namespace["double"])(21) == 42


def test_counts_stay_exact_past_the_range_of_float32(device):
    ones = torch.ones(1, 1, 4099, 4099, dtype=torch.bool, device=device)
    assert run(Cells(0.5), ones, ones, None).value.flatten().tolist() == [4099**2, 0, 0, 0]
    assert run(MeanError(ABSOLUTE), ones, ones, ones).count.item() == 4099**2


@pytest.mark.parametrize("shape", [(3,), (3, 7), (3, 5, 7), (3, 2, 4, 5, 7)])
def test_any_number_of_axes(shape):
    x, y = make_images(shape)
    mask = torch.rand(shape[:1] + (1,) * (len(shape) > 3) + shape[1 + (len(shape) > 3) :]) + 0.1
    weights = mask.expand(shape).reshape(3, -1)
    expected = ((x - y).abs().reshape(3, -1) * weights).sum(1) / weights.sum(1)
    assert_close(run(MeanError(ABSOLUTE), x, y, mask).value, expected)


FORKED_AFTER_TORCH_USED_ITS_THREADS = """
import multiprocessing, os, torch
from srforge.metrics import L1

torch.set_num_threads(2)
x = torch.ones(2, 3, 400, 400)
y = x * 3

def work():
    os._exit(int(L1()(x=x, y=y)["L1"].raw.tolist() != [2, 2]))

child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join(40)
print(child.exitcode)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kernel_first_used_in_a_forked_process_runs_on_several_threads():
    command = [sys.executable, "-c", FORKED_AFTER_TORCH_USED_ITS_THREADS]
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == "0"


def test_each_variant_and_each_state_of_the_sources_has_its_own_cache(tmp_path, monkeypatch):
    (script := tmp_path / "variants.py").write_text("def times(n): return lambda value: n * value")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    times = runpy.run_path(str(script), run_name=__name__)["times"]
    for factor, digest in (2, "old"), (3, "old"), (3, "new"), (3, "new"):
        monkeypatch.setattr(compiling, "_digest_of_sources", lambda digest=digest: digest)
        assert compiling.kernel(times(factor))(7) == 7 * factor
    assert len(list(tmp_path.rglob("*.nbi"))) == 3


@pytest.mark.parametrize("primitive", SMOOTH[1:], ids=repr)
def test_a_pool_stands_in_for_openmp_even_for_many_callers(primitive, monkeypatch, restore_threads):
    x, y = make_images((2, 3, 200, 220))
    expected = value_and_gradient(primitive, x, y)
    monkeypatch.setattr("srforge.ops.cpu.threads._openmp", lambda: 0)
    torch.set_num_threads(3)
    with ThreadPoolExecutor(5) as callers:
        for found in callers.map(lambda _: value_and_gradient(primitive, x, y), range(10)):
            assert_close(found, expected, atol=0, rtol=0)
