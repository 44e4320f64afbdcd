"""Exercise the Triton kernels on a machine without a GPU: `interpret` them, or `compile` them.

Triton picks its interpreter when it is imported, so each of the two needs a process of its own.
"""

import importlib
import os
import sys
from unittest import mock

import torch
from torch.testing import assert_close

from srforge.ops import shift_search, window_error
from srforge.ops.confusion import Cells
from srforge.ops.error_sums import ABSOLUTE, CHARBONNIER, SIGNED, SQUARED, MeanError
from srforge.ops.log_loss import LogLoss
from srforge.ops.ssim import Similarity
from tests.ops.cases import LAYOUTS, assert_matches_definition, make_images, make_mask

CASES = [
    (MeanError(ABSOLUTE), (2, 3, 20, 22), "none", "channels_last"),
    (MeanError(SQUARED), (3, 2, 37, 53), "bool", "contiguous"),
    (MeanError(CHARBONNIER, 0.05), (3, 2, 9, 7), "soft", "cropped"),
    (MeanError(SIGNED), (1, 2, 9, 7), "per_channel", "transposed"),
    (MeanError(SQUARED, peak=255.0), (3, 1, 9, 7), "bool", "contiguous"),
    (LogLoss(True, 1e-7), (3, 2, 9, 7), "soft", "cropped"),
    (LogLoss(False, 1e-3, 0.5, 2.0), (2, 1, 9, 7), "none", "contiguous"),
    (Cells(0.4), (3, 2, 37, 53), "uint8", "contiguous"),
    (Cells(None), (1, 2, 9, 7), "soft", "contiguous"),
    (Similarity(), (1, 1, 29, 24), "none", "contiguous"),
    (Similarity(), (1, 2, 14, 23), "bool", "channels_last"),
    (Similarity(5, structure_only=True, per_channel=True), (2, 2, 8, 7), "soft", "cropped"),
]
WINDOW_CASES = [("bool", MeanError(ABSOLUTE), True), ("none", MeanError(SQUARED, peak=1.0), False)]


def gpu_module(name):
    return importlib.import_module(f"srforge.ops.gpu.{name}")


def inputs(shape, mask_kind, layout):
    mask = make_mask(mask_kind, shape)
    return *(LAYOUTS[layout](image) for image in make_images(shape, mask)), mask


def shift_arguments():
    x, y, mask = inputs((3, 2, 12, 29), "bool", "contiguous")
    x = shift_search.crop(torch.rand_like(x), 1)
    return MeanError(ABSOLUTE), x, y, mask, 1, torch.rand(3, 9)


def in_windows(mask_kind, error, correct):
    """The value and the gradient of an error in windows, by the kernel and by its definition."""
    x, y, mask = inputs((3, 2, 12, 29), mask_kind, "contiguous")
    x = torch.rand_like(x).requires_grad_()
    task = window_error.WindowError(torch.tensor([7, 0, 2]), 1, correct, error)
    with mock.patch.object(window_error, "kernel_for", lambda name, *_: gpu_module(name)):
        found = window_error.run_in_windows(task, x, y, mask).value
    expected = task.definition(x.double(), y.double(), mask).value.float()
    return [(value, *torch.autograd.grad(value.sum(), x)) for value in (found, expected)]


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    for primitive, *description in CASES:
        assert_matches_definition(gpu_module(primitive.kernel), primitive, *inputs(*description))
    arguments = shift_arguments()
    expected = shift_search.definition(*arguments)
    assert_close(gpu_module("shift_search").means(*arguments), expected, check_dtype=False)
    for case in WINDOW_CASES:
        assert_close(*in_windows(*case))
    print(f"interpreted {len(CASES) + 1 + len(WINDOW_CASES)} cases")


def compile_only(report):
    """Make Triton build each kernel for an H100 in place of running it."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    def build(kernel, programs, tensors, scalars, warps=4):
        report(kernel.warmup(*tensors, *scalars, grid=(programs,), num_warps=warps))

    triton.runtime.driver.set_active(Driver())
    gpu_module("launch").launch = build


def compile():
    binaries = {}
    compile_only(lambda compiled: binaries.update({compiled.name: compiled.asm["cubin"]}))
    for primitive, *description in CASES:
        kernel, (x, y, mask) = gpu_module(primitive.kernel), inputs(*description)
        result, kept = kernel.forward(primitive, x, y, mask, True)
        kernel.backward(primitive, x, y, mask, result.count, result.value, kept, False)
    gpu_module("shift_search").means(*shift_arguments())
    for case in WINDOW_CASES:
        in_windows(*case)
    assert all(binary.startswith(b"\x7fELF") for binary in binaries.values())
    print("compiled", *sorted(binaries))


if __name__ == "__main__":
    torch.manual_seed(0)
    {"interpret": interpret, "compile": compile}[sys.argv[1]]()
