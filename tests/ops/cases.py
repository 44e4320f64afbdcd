"""Inputs for the kernels, and the comparison of a kernel with its definition in float64."""

import torch
from torch.testing import assert_close

from srforge.ops.confusion import Cells
from srforge.ops.error_sums import ABSOLUTE, CHARBONNIER, SIGNED, SQUARED, MeanError
from srforge.ops.log_loss import LogLoss
from srforge.ops.masking import blank
from srforge.ops.ssim import Similarity

ERRORS = [MeanError(SIGNED), MeanError(ABSOLUTE), MeanError(SQUARED), MeanError(CHARBONNIER, 0.05)]
LOG_LOSSES = [LogLoss(True, 1e-7), LogLoss(False, 1e-3, 0.5, 2.0)]
ELEMENTWISE = [*ERRORS, MeanError(SQUARED, peak=2.0), *LOG_LOSSES, Cells(0.4), Cells(None)]
SIMILARITIES = [Similarity(), Similarity(structure_only=True, per_channel=True)]
MASKS = ["none", "bool", "uint8", "soft", "per_channel"]

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "cropped": lambda t: torch.nn.functional.pad(t, (1, 2, 3, 1))[..., 3:-1, 1:-2],
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.mT.contiguous().mT,
}


def make_mask(kind, shape):
    """A mask with a hole and a stray pixel, which leaves whole windows. Sample 1 is empty."""
    if kind == "none":
        return None
    samples, channels, height, width = shape
    mask = torch.ones(samples, channels if kind == "per_channel" else 1, height, width)
    if kind == "soft":
        mask = torch.rand_like(mask) * 0.5 + 0.25
    mask[:, 0, : height // 5, : width // 4] = 0
    if height > 13:
        mask[:, -1, -2, width // 2] = 0
    mask[1:2] = 0
    return {"bool": mask.bool(), "uint8": (mask * 255).byte()}.get(kind, mask)


def make_images(shape, mask=None):
    """Two similar images, with NaN and infinity under the mask."""
    y = torch.rand(shape)
    x = (y + 0.2 * torch.randn(shape)).clamp(0, 1)
    if mask is None:
        return x, y
    return x.masked_fill(mask == 0, torch.inf), y.masked_fill(mask == 0, torch.nan)


def assert_matches_definition(kernel, primitive, x, y, mask, device="cpu", tolerance=1e-5):
    """Compare the value, the count, the extremes and both gradients."""
    exact = [image.cpu().double().requires_grad_() for image in (x, y)]
    expected = primitive.definition(*exact, None if mask is None else mask.cpu())
    x, y, mask = (None if t is None else t.to(device) for t in (x, y, mask))
    actual, kept = kernel.forward(primitive, x, y, mask, True)
    close = {"check_dtype": False, "check_device": False, "rtol": tolerance}

    assert_close(actual.value, expected.value.detach(), atol=tolerance, **close)
    if isinstance(primitive, Cells):
        assert mask is None or (actual.count > 0).tolist() == (expected.count > 0).tolist()
    else:
        assert_close(actual.count, expected.count, atol=0, **close)
    peak = torch.as_tensor(actual.extremes).max().item()
    assert_close(peak, max(expected.extremes.max().item(), 0), atol=0, rtol=1e-6)
    squared = isinstance(primitive, MeanError) and primitive.kind == SQUARED
    if x.is_cpu and type(actual.extremes) is tuple and (squared or type(primitive) is Similarity):
        both = blank(torch.stack([x.double(), y.double()]), mask)
        if y.is_floating_point():  # Bytes are summed without a look at their extremes.
            assert actual.extremes[2:] == (min(both.min(), 0), -max(both[0].max(), 0))
    if not expected.value.requires_grad:
        return

    upstream = torch.randn(actual.value.shape, dtype=actual.value.dtype)
    wanted = torch.autograd.grad(expected.value, exact, upstream.double(), allow_unused=True)
    for of_y, gradient in zip((False, True), wanted, strict=True):
        if of_y and isinstance(primitive, LogLoss):
            continue
        arguments = (actual.count, upstream.to(device), kept, of_y)
        found = kernel.backward(primitive, x, y, mask, *arguments)
        if gradient is None:
            assert found is None
        else:
            assert_close(
                found, gradient, atol=10 * tolerance * gradient.abs().max().item(), **close
            )
