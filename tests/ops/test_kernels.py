"""Each kernel against its definition: numba on a CPU, and Triton where there is a GPU."""

import functools
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from srforge.ops import shift_search
from srforge.ops.confusion import Cells
from srforge.ops.error_sums import ABSOLUTE, SQUARED, MeanError
from srforge.ops.log_loss import LogLoss
from srforge.ops.ssim import Similarity
from srforge.ops.window_error import WindowError, run_in_windows
from tests.ops.cases import (
    ELEMENTWISE,
    ERRORS,
    LAYOUTS,
    MASKS,
    SIMILARITIES,
    assert_matches_definition,
    make_images,
    make_mask,
)

ONE_OF_EACH = [MeanError(ABSOLUTE), Cells(None), Similarity()]


def kernel_of(name, device):
    return importlib.import_module(f"srforge.ops.{'cpu' if device.type == 'cpu' else 'gpu'}.{name}")


def check(primitive, x, y, mask, device, **options):
    kernel = kernel_of(primitive.kernel, device)
    assert_matches_definition(kernel, primitive, x, y, mask, device, **options)


@pytest.mark.parametrize("primitive", ELEMENTWISE + SIMILARITIES, ids=repr)
@pytest.mark.parametrize("mask_kind", MASKS)
def test_kernel_matches_its_definition(primitive, mask_kind, device):
    for shape in (1, 1, 11, 11), (3, 3, 37, 53), (1, 13, 65, 12), (1, 2, 32, 48):
        mask = make_mask(mask_kind, shape)
        check(primitive, *make_images(shape, mask), mask, device)


@pytest.mark.parametrize("primitive", ONE_OF_EACH, ids=repr)
@pytest.mark.parametrize("shape", [(1, 2, 531, 30), (1, 1, 24, 1051), (1, 1, 267, 272)])
def test_images_that_span_many_tiles(primitive, shape, device):
    for mask in None, make_mask("bool", shape):
        check(primitive, *make_images(shape, mask), mask, device)


@pytest.mark.parametrize("primitive", ONE_OF_EACH, ids=repr)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(primitive, layout, device):
    shape, arrange = (3, 3, 21, 39), LAYOUTS[layout]
    for mask in None, make_mask("bool", shape), make_mask("per_channel", shape):
        x, y = (image.to(device) for image in make_images(shape, mask))
        mask = None if mask is None else arrange(mask.to(device))
        check(primitive, arrange(x), arrange(y), mask, device)
        check(primitive, arrange(x), y, mask, device)


@pytest.mark.parametrize(
    "dtype",
    "float16 bfloat16 uint8 int8 uint16 int16 int32 int64 bool".split(),  # noqa: SIM905
)
def test_any_number_format(dtype, device):
    dtype = getattr(torch, dtype)
    top = {torch.uint8: 255, torch.int8: 127, torch.bool: 1, torch.uint16: 65535}.get(dtype, 30000)
    x, y = (image * top for image in make_images((1, 3, 19, 45)))
    y = (y - top / 2 if dtype.is_signed else y.round()).to(dtype)
    for layout in "contiguous", "channels_last":
        for primitive in MeanError(ABSOLUTE), Similarity(data_range=float(top)):
            check(primitive, x, LAYOUTS[layout](y), None, device, tolerance=1e-4)


def test_every_float16_is_read_exactly(device):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(-1, 1, 1, 1).to(device)
    result, _ = kernel_of("error_sums", device).forward(ERRORS[0], x, torch.zeros_like(x), None, 0)
    assert_close(result.value, x.float().flatten(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("window_size", [3, 7])
def test_other_windows(window_size, device):
    mask = make_mask("soft", (1, 2, 23, 40))
    check(Similarity(window_size), *make_images((1, 2, 23, 40), mask), mask, device)


@pytest.mark.parametrize("mask_kind", ["none", "bool"])
def test_ssim_keeps_its_digits_on_a_large_offset(mask_kind, device):
    mask = make_mask(mask_kind, (1, 1, 60, 70))
    x, y = make_images((1, 1, 60, 70), mask)
    check(Similarity(), x + 8000, y + 8100, mask, device)


@pytest.mark.parametrize("primitive", [*ONE_OF_EACH, Cells(0.5), *ELEMENTWISE[4:7]], ids=repr)
@pytest.mark.parametrize("poisoned", [0, 1])
def test_a_valid_nan_reaches_only_its_own_sample(primitive, poisoned, device):
    images = [image.to(device) for image in make_images((2, 1, 20, 20))]
    images[poisoned][1, 0, 0, 0] = torch.nan
    result, _ = kernel_of(primitive.kernel, device).forward(primitive, *images, None, False)
    assert result.value[0].isfinite().all()
    assert result.value[1].isnan().all()


@pytest.mark.parametrize("error", ERRORS[1:], ids=repr)
@pytest.mark.parametrize("mask_kind", MASKS)
@pytest.mark.parametrize("correct", [False, True])
def test_shift_search_matches_its_definition(error, mask_kind, correct, device):
    for shape, border in ((3, 2, 41, 27), 3), ((1, 1, 3, 3), 1), ((1, 1, 9, 150), 0):
        mask = make_mask(mask_kind, shape)
        x, y = torch.rand(shape) + 5, make_images(shape, mask)[1]
        expected = shift_search.shift_costs(error, x.double(), y.double(), mask, border, correct)
        moved = (None if t is None else t.to(device) for t in (x, y, mask))
        actual = shift_search.shift_costs(error, *moved, border, correct)
        assert_close(actual, expected, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-6)


@given(st.integers(11, 300), st.integers(11, 300), st.sampled_from(MASKS), st.integers(0, 2))
def test_any_size(height, width, mask_kind, which):
    shape = (1, 1, height, width)
    mask = make_mask(mask_kind, shape)
    check(ONE_OF_EACH[which], *make_images(shape, mask), mask, torch.device("cpu"))


@pytest.mark.parametrize("error", ERRORS, ids=repr)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_errors_of_two_8_bit_images(error, layout, device):
    x, y = (LAYOUTS[layout](t) for t in torch.randint(256, (2, 2, 3, 37, 53), dtype=torch.uint8))
    x[0], y[0] = 0, 255
    result, _ = kernel_of("error_sums", device).forward(error, x.to(device), y.to(device), None, 0)
    expected = error.pointwise(x.double(), y.double()).mean((1, 2, 3))
    assert_close(result.value.cpu().double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("from_logits", [True, False])
def test_log_loss_keeps_its_digits_from_certainty_to_doubt(from_logits, device):
    logits = torch.linspace(-80, 80, 4001)
    x = logits if from_logits else torch.cat([logits.sigmoid(), torch.rand(999)])
    if not from_logits:  # So that 1 − x is exact, and no value lies just where clipping starts.
        x = (x * 2**22).round() / 2**22
    x = x.view(-1, 1, 1, 1)
    loss, kernel = LogLoss(from_logits, 2.0**-23), kernel_of("log_loss", device)
    for y in torch.zeros_like(x), torch.ones_like(x):
        exact = x.double().requires_grad_()
        expected = loss.pointwise(exact, y.double()).flatten()
        inputs = x.to(device), y.to(device), None
        found = kernel.forward(loss, *inputs, False)[0].value
        slope = kernel.backward(loss, *inputs, None, torch.ones_like(found), None, False)
        close = {"rtol": 1e-6 if device.type == "cpu" else 3e-5, "atol": 0, "check_dtype": False}
        assert_close(found.cpu(), expected.detach(), **close)
        assert_close(slope.cpu(), torch.autograd.grad(expected.sum(), exact)[0], **close)


@pytest.mark.parametrize("error", [*ERRORS[1:], MeanError(SQUARED, peak=1.0)], ids=repr)
@pytest.mark.parametrize("mask_kind", MASKS)
@pytest.mark.parametrize("correct", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_an_error_in_windows_matches_its_definition(error, mask_kind, correct, layout, device):
    shape = (3, 2, 21, 37)
    mask = make_mask(mask_kind, shape)
    x, y = torch.rand(shape).to(device) + 0.3, make_images(shape, mask)[1].to(device)
    x, y, mask = LAYOUTS[layout](x), LAYOUTS[layout](y), None if mask is None else mask.to(device)
    task = WindowError(torch.tensor([23, 0, 7], device=device), 2, correct, error)

    def derivatives(function, x, y):
        value = function(x.requires_grad_(), y, mask).value
        (first,) = torch.autograd.grad(value.square().sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(value.square().sum(), x, create_graph=True)
        return value, first, *torch.autograd.grad(again.square().sum(), x)

    expected = derivatives(task.definition, x.double(), y.double())
    found = derivatives(functools.partial(run_in_windows, task), x, y)
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual - wanted).norm() <= 1e-5 * wanted.norm()


@given(st.integers(0, 9), st.integers(1, 70), st.integers(1, 40), st.sampled_from(ERRORS[1:]))
def test_shift_search_at_any_size_with_gaps_in_both_images(border, height, width, error):
    shape = (1, 1, height + 2 * border, width + 2 * border)
    mask = torch.rand(shape) > 0.3
    x, y = torch.rand(shape), torch.rand(shape).masked_fill(~mask, torch.nan)
    x[..., -border - 1, border] = torch.nan  # It spoils only the shifts that find it valid.
    expected = shift_search.shift_costs(error, x.double(), y.double(), mask, border, True)
    actual = shift_search.shift_costs(error, x, y, mask, border, True)
    assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-6, equal_nan=True)
