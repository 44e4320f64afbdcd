"""A kernel that cannot be compiled leaves its work to the definition."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from srforge.dataset.stats import channel_mean_std, class_counts
from srforge.errors import UserError
from srforge.ops import primitive
from srforge.ops.confusion import Cells
from srforge.ops.error_sums import ABSOLUTE, SQUARED, MeanError
from srforge.ops.primitive import CPU, load_kernel, run
from srforge.ops.shift_search import shift_costs
from srforge.ops.ssim import Similarity
from srforge.ops.variation import mean_step
from srforge.ops.window_error import WindowError, run_in_windows
from tests.ops.cases import make_images, make_mask

SHAPE = (2, 2, 15, 17)
WINDOWS = WindowError(torch.tensor([7, 2]), 1, True, MeanError(ABSOLUTE))
OPERATIONS = {
    "error": ("error_sums", lambda *inputs: run(MeanError(SQUARED, peak=1.0), *inputs)),
    "ssim": ("ssim", lambda *inputs: run(Similarity(), *inputs)),
    "cells": ("confusion", lambda *inputs: run(Cells(None), *inputs)),
    "windows": ("error_sums", lambda x, y, mask: run_in_windows(WINDOWS, x, y.detach(), mask)),
    "variation": ("error_sums", lambda x, _, mask: mean_step(x, mask, -1)),
}


@pytest.fixture(autouse=True)
def forget_failures():
    yield
    primitive._failed.clear()
    primitive._triton_works.cache_clear()
    load_kernel.cache_clear()


def spoil(monkeypatch, name, function, error=RuntimeError):
    broken = mock.Mock(side_effect=error("ptxas failed"))
    monkeypatch.setattr(load_kernel(name, CPU), function, broken)
    return broken


@pytest.mark.parametrize("step", ["forward", "backward"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_failing_kernel_is_tried_once_and_changes_no_result(operation, step, monkeypatch):
    name, function = OPERATIONS[operation]
    mask = make_mask("bool", SHAPE)
    images = make_images(SHAPE)

    def results(dtype):
        x, y = (image.to(dtype).clone().requires_grad_() for image in images)
        value = function(x, y, mask).value + function(x * 0.5, y, mask).value
        slopes = torch.autograd.grad(value.square().sum(), (x, y), materialize_grads=True)
        return [each.double() for each in (value, *slopes)]

    expected, broken = results(torch.float64), spoil(monkeypatch, name, step)
    with pytest.warns(UserWarning, match=f"{name} cannot run here.*ptxas failed") as caught:
        for _ in range(2):
            assert_close(results(torch.float32), expected, rtol=1e-3, atol=1e-4)
    assert broken.call_count == len(caught) == 1
    assert load_kernel("log_loss", CPU) is not None


def test_the_search_of_shifts_falls_back(monkeypatch):
    x, y = make_images(SHAPE)
    expected = shift_costs(MeanError(ABSOLUTE), x.double(), y.double(), None, 1, True)
    broken = spoil(monkeypatch, "shift_search", "means")
    with pytest.warns(UserWarning, match="shift_search cannot run"):
        found = shift_costs(MeanError(ABSOLUTE), x, y, None, 1, True)
    assert_close(found, expected, check_dtype=False)
    assert broken.call_count == 1


def test_statistics_fall_back_where_the_kernels_cannot_be_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "srforge.ops.cpu.statistics", None)
    load_kernel.cache_clear()
    images = np.random.default_rng(0).normal(1e4, 1, (3, 1, 5, 7)).astype(np.float32)
    with pytest.warns(UserWarning, match="statistics cannot run"):
        stats = channel_mean_std([{"x": image} for image in images], "x")
    exact = images.astype(np.float64)
    assert [*stats.mean, *stats.std] == pytest.approx([exact.mean(), exact.std()], rel=1e-10)
    labels = [{"target": torch.tensor([0, 1, 1, 255])}] * 2
    assert class_counts(labels, ignore_index=255).tolist() == [2, 4]
    with pytest.raises(UserError, match="255"):
        class_counts(labels)


def test_running_out_of_memory_is_not_held_against_a_kernel(monkeypatch):
    spoil(monkeypatch, "ssim", "forward", torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        run(Similarity(), *make_images(SHAPE), None)
    assert load_kernel("ssim", CPU) is not None


def test_a_gpu_before_sm_70_gets_the_definition_and_its_newer_neighbour_the_kernel(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(6, 1), (7, 0)].__getitem__)
    monkeypatch.setattr(primitive, "importlib", SimpleNamespace(import_module=mock.Mock()))
    primitive._triton_works.cache_clear()
    load_kernel.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert load_kernel("ssim", 0) is load_kernel("error_sums", 0) is None
        assert load_kernel("ssim", 1) is not None
    assert ["older than" in str(each.message) for each in caught] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_triton_kernel_that_does_not_compile_falls_back(monkeypatch):
    monkeypatch.setattr("srforge.ops.gpu.launch._compiled", {})
    monkeypatch.setattr("triton.JITFunction.run", mock.Mock(side_effect=RuntimeError("ptxas")))
    x, y = (image.cuda() for image in make_images(SHAPE))
    with pytest.warns(UserWarning, match="cannot run here"):
        found = run(MeanError(ABSOLUTE), x, y, None).value
    assert_close(found, (x - y).abs().mean((1, 2, 3)))
