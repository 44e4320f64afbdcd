"""MATLAB's bicubic `imresize`, with which the super-resolution literature makes its data."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from srforge.errors import BadTypeError, BadValueError, one_of
from srforge.ops.color import round_half_up
from srforge.torch_internals import is_traced

Edges = Literal["mirror", "clamp"]

_BAND_VALUES, _THINNEST_BAND = 1 << 20, 32


def resize(
    image: Tensor,
    scale: float | None = None,
    *,
    size: Sequence[int] | None = None,
    levels: int | None = None,
    edges: Edges = "mirror",
) -> Tensor:
    """Resize the last two axes by `scale` (sides are rounded up) or to `size = (height, width)`.

    The kernel is the cubic with a = -0.5 on half-pixel centres, widened when reducing. Beyond the
    border the image is mirrored, or with `edges="clamp"` its outermost pixels go on.

    With `levels`, an image in [0, 1] is treated as MATLAB treats an integer file: it is rounded to
    that many steps and clipped, before and after each axis. Gradients pass straight through the
    rounding. uint8 and uint16 images are always treated so. The result has the type of the input.

    >>> resize(torch.tensor([[0, 100, 200, 100]], dtype=torch.uint8), size=(1, 2))
    tensor([[ 55, 145]], dtype=torch.uint8)
    """
    one_of("resize", "edges", edges, ("mirror", "clamp"))
    passes = _passes(image, scale, size)
    integer = not image.is_floating_point()
    if integer:
        if image.dtype not in (torch.uint8, torch.uint16):
            raise BadTypeError(
                f"Cannot resize {image.dtype} values. Convert them to floating point first."
            )
        levels = torch.iinfo(image.dtype).max
    # Ties only round reliably if the sums are exact, which float32 manages up to eight bits.
    wide = image.dtype == torch.float64 or (levels or 0) > 255
    dtype = torch.float64 if wide and image.device.type != "mps" else torch.float32
    if integer and image.is_cpu and image.numel() and not is_traced():
        return _in_bands(image, passes, dtype, edges)
    result = image.to(dtype)
    if levels is None and passes[0][2] > 1:
        passes.reverse()  # Without rounding the order is free, and the width is the dearer axis.
    if levels is not None and not integer:
        result = round_half_up(result * levels, levels)
    for axis, length, factor in passes:
        result = _resample(result, axis, length, factor, edges)
        if levels is not None:
            result = round_half_up(result, levels)
    if levels is not None and not integer:
        result = result / levels
    return result.to(image.dtype).contiguous()


def mirrored(positions: Tensor, length: int) -> Tensor:
    """Fold positions beyond either end of an axis back into it, repeating the outermost pixel."""
    positions = positions % (2 * length)
    return torch.minimum(positions, 2 * length - 1 - positions)


def _passes(
    image: Tensor, scale: float | None, size: Sequence[int] | None
) -> list[tuple[int, int, float]]:
    """The axis, new length and factor of each pass, in MATLAB's order."""
    if image.ndim < 2 or image.shape[-2] == 0 or image.shape[-1] == 0:
        raise BadValueError(f"Cannot resize shape {list(image.shape)}: it must end in [H, W].")
    if size is not None and scale is None and len(size) == 2 and min(size) > 0:
        passes = [(axis, size[axis], size[axis] / image.shape[axis]) for axis in (-2, -1)]
        return passes if passes[0][2] <= passes[1][2] else passes[::-1]
    if size is None and scale is not None and 0 < scale < math.inf:
        if scale == int(scale):
            return [(axis, image.shape[axis] * int(scale), scale) for axis in (-2, -1)]
        # 30 × 0.1 is a hair above 3.
        return [(a, math.ceil(image.shape[a] * scale * (1 - 1e-12)), scale) for a in (-2, -1)]
    raise BadValueError(
        f"Resizing needs either a positive scale or size=[height, width], not {scale=}, {size=}."
    )


def _in_bands(
    image: Tensor, passes: list[tuple[int, int, float]], dtype: torch.dtype, edges: Edges
) -> Tensor:
    """Both passes over an integer image, a band at a time, so that no float copy of it is made."""
    (axis, length, factor), second = passes
    levels, shape = torch.iinfo(image.dtype).max, list(image.shape)
    shape[axis], shape[second[0]] = length, second[1]
    result = image.new_empty(shape)
    largest = max(image.numel(), result.numel())
    step = max(_THINNEST_BAND, _BAND_VALUES * length // largest)
    taps = _cpu_taps(image.shape[axis], length, factor, edges)
    for band, sources, weights in zip(
        result.split(step, axis), *(each.split(step) for each in taps), strict=True
    ):
        first, last = map(int, sources.aminmax())
        part = image.narrow(axis, first, last + 1 - first)
        part = _sum_rows(
            part.to(dtype, memory_format=torch.contiguous_format), axis, sources - first, weights
        )
        band.copy_(round_half_up(_resample(round_half_up(part, levels), *second, edges), levels))
    return result


def _resample(image: Tensor, axis: int, length: int, factor: float, edges: Edges) -> Tensor:
    # No path uses a convolution or a matrix product, which autocast and TF32 would coarsen.
    if factor == 1:
        return image.clone()
    if image.is_cpu and not is_traced() and not image.requires_grad and image.numel():
        return _sum_rows(image, axis, *_cpu_taps(image.shape[axis], length, factor, edges))
    if factor == int(factor):
        return _enlarge(image, axis, int(factor), edges)
    # Made on the GPU each time: a captured graph must not point into a cache that evicts.
    where = image.device if image.is_cuda else torch.device("cpu")
    sources, weights = _taps(image.shape[axis], length, factor, edges, where)
    return _sum_taps(image, axis, sources.to(image.device), weights.to(image))


def _cubic(distance: Tensor) -> Tensor:
    d = distance.abs().clamp(max=2)
    return torch.where(d <= 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)


def _taps(
    before: int, after: int, factor: float, edges: Edges, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The positions that each output pixel reads and their weights, both `[after, taps]`."""
    stretch = max(1.0, 1 / factor)
    centres = (
        torch.arange(after, dtype=torch.float64, device=device)[:, None] + 0.5
    ) / factor - 0.5
    steps = torch.arange(1, math.ceil(4 * stretch) + 1, device=device)
    sources = (centres - 2 * stretch).floor().long() + steps
    weights = _cubic((centres - sources) / stretch)
    sources = mirrored(sources, before) if edges == "mirror" else sources.clamp(0, before - 1)
    return sources, weights / weights.sum(1, keepdim=True)


@functools.lru_cache(maxsize=64)
def _cpu_taps(before: int, after: int, factor: float, edges: Edges) -> tuple[Tensor, Tensor]:
    return _taps(before, after, factor, edges, torch.device("cpu"))


def _sum_taps(image: Tensor, axis: int, sources: Tensor, weights: Tensor) -> Tensor:
    """The definition: each output pixel is a weighted sum of input pixels."""
    weights = weights.T[..., None] if axis == -2 else weights.T
    total = image.index_select(axis, sources[:, 0]) * weights[0]
    for tap in range(1, sources.shape[1]):
        total = total + image.index_select(axis, sources[:, tap]) * weights[tap]
    return total


def _sum_rows(image: Tensor, axis: int, sources: Tensor, weights: Tensor) -> Tensor:
    """The same sums in one pass, by PyTorch's vectorised kernel for weighted rows of a table."""
    if axis == -1:
        return _sum_rows(image.mT, -2, sources, weights).mT
    height, width = image.shape[-2:]
    rows = image.contiguous().view(-1, width)
    starts = torch.arange(0, len(rows), height, device=rows.device)
    sums = functional.embedding_bag(
        (starts[:, None, None] + sources).flatten(0, 1),
        rows,
        per_sample_weights=weights.to(rows.dtype).repeat(len(starts), 1),
        mode="sum",
    )
    return sums.view(*image.shape[:-2], -1, width)


def _enlarge(image: Tensor, axis: int, factor: int, edges: Edges) -> Tensor:
    """The same sums for a whole factor, from slices and constants alone, so sizes export freely."""

    def part(values: Tensor, start: int, stop: int | None) -> Tensor:
        return values[..., start:stop, :] if axis == -2 else values[..., start:stop]

    padded = torch.cat([part(image, 0, 1), image, part(image, -1, None)], axis)
    first, last = (2, -3) if edges == "mirror" else (1, -2)
    padded = torch.cat([part(padded, first, first + 1), padded, part(padded, last, last + 1)], axis)
    shifted = [part(padded, start, start - 4 or None) for start in range(5)]
    phases = []
    for phase in range(factor):
        offset = (phase + 0.5) / factor - 0.5
        t, start = offset % 1, int(offset >= 0)
        u = 1 - t
        # The cubic at distances 1 + t, t, 1 - t and 2 - t.
        weights = -t * u * u / 2, (1.5 * t - 2.5) * t * t + 1, (1.5 * u - 2.5) * u * u + 1
        total = shifted[start + 3] * (-u * t * t / 2)
        for tap, weight in enumerate(weights):
            total = total.add(shifted[start + tap], alpha=weight)
        phases.append(total)
    return torch.stack(phases, axis).flatten(axis - 1, axis)


def lanczos_taps(shifts: Tensor, lobes: int) -> Tensor:
    """`[..., 2 * lobes + 1]`: the weights that read a row at each shift from the middle tap."""
    distances = torch.arange(-lobes, lobes + 1, device=shifts.device) - shifts[..., None]
    taps = distances.sinc() * (distances / lobes).sinc() * (distances.abs() < lobes)
    return taps / taps.sum(-1, keepdim=True)


def filtered(images: Tensor, taps: Tensor) -> Tensor:
    """`[N, C, H, W]` images, each through its own `[2, K]` taps down and across. Edges go on."""
    result = functional.pad(images, [taps.shape[-1] // 2] * 4, mode="replicate")
    for axis, weights in zip((2, 3), taps.unbind(1), strict=True):
        first, *others = weights[..., None, None, None].unbind(1)
        source, side = result, images.shape[axis]
        result = source.narrow(axis, 0, side) * first
        for start, weight in enumerate(others, 1):
            result = torch.addcmul(result, source.narrow(axis, start, side), weight)
    return result
