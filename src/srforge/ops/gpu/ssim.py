"""`ops.ssim` on a GPU.

Each thread walks down a strip a few columns wide, with its filters in registers. For training,
the forward pass keeps three maps of derivatives, which the backward pass filters in the same way.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from srforge.ops.gpu.filters import (
    blur,
    erode_flags,
    erode_weights,
    half_taps,
    load_columns,
    prefetch,
    repeated,
    store_columns,
)
from srforge.ops.gpu.launch import ceil_div, launch
from srforge.ops.gpu.means import (
    Block,
    arrival_counters,
    arrives_last,
    as_weight,
    empty_means,
    gradient_of_sum,
    store_mean,
    store_partial,
)
from srforge.ops.layout import mask_strides
from srforge.ops.primitive import Reduced
from srforge.ops.ssim import Similarity

_WARPS, _COLUMNS = 2, 2
_LANES = 32 * _WARPS
_THREADS_PER_PROCESSOR = 384  # As many as its registers hold.
_LONGEST_STRIP = 300  # Sums leave float32 after this many rows.


class _Strips(NamedTuple):
    """How the threads of one plane's programs divide an area."""

    programs: int
    across: int
    rows: int
    columns: int
    lanes: int
    ahead: int
    """How many rows ahead a thread prefetches. That does not pay in a short strip."""


@functools.lru_cache(maxsize=256)
def _strips(device: int, planes: int, height: int, width: int, columns: int) -> _Strips:
    """Short strips fill the GPU, and long ones share fewer rows with their neighbours."""
    processors = (
        torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 1
    )
    across = ceil_div(width, columns)

    def programs(rows: int) -> int:
        return ceil_div(ceil_div(height, rows) * across, _LANES)

    def cost(rows: int) -> int:
        waves = ceil_div(planes * programs(rows) * _LANES, processors * _THREADS_PER_PROCESSOR)
        return waves * (rows + 10)

    rows = min(range(min(height, 8), min(height, _LONGEST_STRIP) + 1), key=cost)
    return _Strips(programs(rows), across, rows, columns, _LANES, 2 if rows > 32 else 0)


def _pairs_are_aligned(*images: Tensor) -> bool:
    for image in images:
        sample, channel, row, column = image.stride()
        odd = (sample | channel | row | image.shape[3]) & 1 or image.data_ptr() % 8
        if odd or column != 1 or image.dtype != torch.float32:
            return False
    return True


def _flags_or_weights(mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask
    return (mask if mask.dtype == torch.uint8 else mask.bool()).view(torch.uint8)


def forward(
    similarity: Similarity, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, Tensor | None]:
    samples, channels, height, width = x.shape
    size, planes, mask = similarity.window_size, samples * channels, _flags_or_weights(mask)
    windows = height - size + 1, width - size + 1
    strips = _strips(x.get_device(), planes, *windows, _COLUMNS if windows[1] >= size else 1)
    groups = planes if similarity.per_channel else samples
    partials = x.new_empty((3, planes * strips.programs), dtype=torch.float64)
    means, counts = empty_means(x, groups, mask is not None)
    maps = x.new_empty((planes, windows[0], 3, windows[1]), dtype=torch.float32) if keep else None
    paired = strips.columns > 1 and _pairs_are_aligned(x, y)
    scalars = (
        (x.stride(), y.stride(), mask_strides(mask)),
        *(channels, height, width, *strips, paired, half_taps(size), planes // groups),
        *(*similarity.constants(), similarity.structure_only),
    )
    tensors = x, y, mask, partials, arrival_counters(x, groups), means, counts, maps
    launch(_forward, planes * strips.programs, tensors, scalars, _WARPS)
    return Reduced(means, counts, partials[2]), maps


def backward(
    similarity: Similarity,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: Tensor | None,
    of_y: bool,
) -> Tensor:
    if of_y:
        x, y, kept = y, x, forward(similarity, y, x, mask, True)[1]
    samples, channels, height, width = x.shape
    mask, planes = _flags_or_weights(mask), samples * channels
    result = torch.empty_like(x, dtype=torch.float32)
    strips = _strips(x.get_device(), planes, height, width, _COLUMNS)
    paired = _pairs_are_aligned(x, y, result)
    scalars = (
        (x.stride(), y.stride(), mask_strides(mask), result.stride()),
        *(channels, height, width, *strips, paired),
        half_taps(similarity.window_size),
        *(1 if similarity.per_channel else channels, upstream.stride(0)),
    )
    tensors = x, y, mask, kept, result, count, upstream
    launch(_backward, planes * strips.programs, tensors, scalars, _WARPS)
    return result


@triton.jit
def _plane(image: Block, strides: Block, plane: Block, channels: Block) -> Block:
    return image + (plane // channels * strides[0] + plane % channels * strides[1])


@triton.jit
def _reciprocal(positive: Block) -> Block:
    root = tl.rsqrt(tl.abs(positive))  # As precise as Triton's division, in a third of the steps.
    return root * root


@triton.jit
def _references(
    x: Block,
    y: Block,
    mask: Block,
    strides: Block,
    height: Block,
    width: Block,
    lanes: tl.constexpr,
) -> tl.tuple:
    """Values of a plane about which its maps are kept, so that they survive a large offset."""
    probe = tl.arange(0, lanes).to(tl.int64)
    row, column = probe * height // lanes, probe * 37 % lanes * width // lanes
    xs = tl.load(x + row * strides[0][2] + column * strides[0][3]).to(tl.float32)
    ys = tl.load(y + row * strides[1][2] + column * strides[1][3]).to(tl.float32)
    usable = tl.abs(xs) + tl.abs(ys) < float("inf")
    if mask is not None:
        usable &= tl.load(mask + row * strides[2][2] + column * strides[2][3]) != 0
    found = tl.max(usable.to(tl.int32)) > 0
    reference_x = tl.where(found, tl.max(tl.where(usable, xs, -float("inf"))), 0)
    return reference_x, tl.where(found, tl.max(tl.where(usable, ys, -float("inf"))), 0)


_SIZES = ["channels", "height", "width", "programs", "across", "rows", "group_planes"]


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    x: Block,
    y: Block,
    mask: Block,
    partials: Block,
    counters: Block,
    means: Block,
    counts: Block,
    maps: Block,
    strides: Block,
    channels: Block,
    height: Block,
    width: Block,
    programs: Block,
    across: Block,
    rows: Block,
    columns: tl.constexpr,
    lanes: tl.constexpr,
    ahead: tl.constexpr,
    paired: tl.constexpr,
    taps: Block,
    group_planes: Block,
    c1: Block,
    c2: Block,
    structure_only: tl.constexpr,
) -> None:
    size: tl.constexpr = 2 * len(taps) - 1
    span: tl.constexpr = size - 1 + columns
    plane = (tl.program_id(0) // programs).to(tl.int64)
    thread = tl.program_id(0) % programs * lanes + tl.arange(0, lanes)
    windows_down, windows_across = height - (size - 1), width - (size - 1)
    # A strip that would cross an edge moves back inside and skips what its neighbour scores.
    own_top, own_left = thread // across * rows, thread % across * columns
    top = tl.minimum(own_top, windows_down - rows)
    left = tl.minimum(own_left, windows_across - columns)
    first_own_row = own_top - top + (size - 1)

    x, y = _plane(x, strides[0], plane, channels), _plane(y, strides[1], plane, channels)
    if mask is not None:
        mask = _plane(mask, strides[2], plane, channels)
    if maps is not None:
        reference_x, reference_y = _references(x, y, mask, strides, height, width, lanes)
        maps += (plane * windows_down + top - (size - 1)) * 3 * windows_across + left
    x += top.to(tl.int64) * strides[0][2] + left.to(tl.int64) * strides[0][3]
    y += top.to(tl.int64) * strides[1][2] + left.to(tl.int64) * strides[1][3]

    zeros = tl.zeros([lanes], tl.float32)
    scores, count, peak = zeros, zeros, zeros
    empty = repeated(repeated(zeros, size - 1), columns)
    filter_x, filter_y, filter_xy, filter_dd = empty, empty, empty, empty
    # Moments are taken about a pixel of the strip, since they would cancel on a large offset.
    centre_x = tl.load(x + size // 2 * strides[0][3]).to(tl.float32)
    centre_y = tl.load(y + size // 2 * strides[1][3]).to(tl.float32)
    if mask is not None:
        mask += top.to(tl.int64) * strides[2][2] + left.to(tl.int64) * strides[2][3]
        has_centre = zeros > 0
        if mask.dtype.element_ty.is_floating():
            erosion = empty
        else:
            erosion = repeated(tl.zeros([lanes], tl.int32), columns)

    # Two rows at a time spare the pipelines their moves, if there are registers for that.
    for row in tl.range(rows + size - 1, loop_unroll_factor=2 if maps is None else 1):
        if ahead:
            prefetch(x + ahead * strides[0][2] + (size - 1))
            prefetch(y + ahead * strides[1][2] + (size - 1))
            if mask is not None:
                prefetch(mask + ahead * strides[2][2] + (size - 1))
        xs = load_columns(x, strides[0][3], span, paired, None)
        ys = load_columns(y, strides[1][3], span, paired, None)
        x += strides[0][2]
        y += strides[1][2]
        if mask is not None:
            ms = load_columns(mask, strides[2][3], span, False, None)
            mask += strides[2][2]
            if mask.dtype.element_ty.is_floating():
                weights, erosion = erode_weights([as_weight(m) for m in ms], erosion, size)
            else:
                weights, erosion = erode_flags([m.to(tl.int32) for m in ms], erosion, size)
            # After a masked pixel no unfinished window is valid, so the centre may change.
            centre_x = tl.where(has_centre, centre_x, xs[size // 2].to(tl.float32))
            centre_y = tl.where(has_centre, centre_y, ys[size // 2].to(tl.float32))
            has_centre = ms[size // 2] != 0

        row_x, row_y, row_xy, row_dd = (), (), (), ()
        for k in tl.static_range(span):
            a, b = xs[k].to(tl.float32) - centre_x, ys[k].to(tl.float32) - centre_y
            row_x += (a,)
            row_y += (b,)
            row_xy += (a * b,)
            row_dd += ((a - b) * (a - b),)
            if columns == 1 or (k < columns or k >= size - 1):  # The others are a neighbour's.
                target = ys[k].to(tl.float32)
                if mask is not None:
                    target = tl.where(ms[k] != 0, target, 0)
                peak = tl.maximum(peak, target)
        means_x, filter_x = blur(row_x, filter_x, taps)
        means_y, filter_y = blur(row_y, filter_y, taps)
        means_xy, filter_xy = blur(row_xy, filter_xy, taps)
        means_dd, filter_dd = blur(row_dd, filter_dd, taps)

        owned, map_a, map_b, map_c = (), (), (), ()
        for k in tl.static_range(columns):
            mean_d = means_x[k] - means_y[k]
            variance_d = means_dd[k] - mean_d * mean_d
            contrast = 2 * (means_xy[k] - means_x[k] * means_y[k]) + c2 + variance_d
            per_contrast = _reciprocal(contrast)
            structure = 1 - variance_d * per_contrast
            level_x, level_y = means_x[k] + centre_x, means_y[k] + centre_y
            gap = (level_x - level_y) * (level_x - level_y)
            per_brightness = _reciprocal(level_x * level_x + (level_y * level_y + c1))
            luminance = 1.0 if structure_only else 1 - gap * per_brightness

            own = (row >= first_own_row) & (left + k >= own_left)
            weight = tl.where(own, 1.0 if mask is None else weights[k], 0.0)
            valid = own if mask is None else weight > 0
            scores += weight * tl.where(valid, structure * luminance, 0)
            count += weight
            if maps is not None:
                # The gradient of a pixel is the filter of a + b·y + c·(x − y).
                scale = 2 * weight * luminance * per_contrast
                b, c = scale * variance_d * per_contrast, -scale * structure
                local_y = means_y[k] + (centre_y - reference_y)
                a = -b * local_y - c * (means_x[k] + (centre_x - reference_x) - local_y)
                if not structure_only:
                    a += 2 * weight * structure * (level_y - luminance * level_x) * per_brightness
                owned += (own,)
                map_a += (tl.where(valid, a, 0),)
                map_b += (tl.where(valid, b, 0),)
                map_c += (tl.where(valid, c, 0),)
        if maps is not None:
            store_columns(maps, 1, map_a, paired, owned)
            store_columns(maps + windows_across, 1, map_b, paired, owned)
            store_columns(maps + 2 * windows_across, 1, map_c, paired, owned)
            maps += 3 * windows_across

    store_partial(partials, 0, tl.sum(scores))
    store_partial(partials, 1, tl.sum(count))
    store_partial(partials, 2, tl.max(peak))
    group, sharing = plane // group_planes, group_planes * programs
    if arrives_last(counters, group, sharing):
        store_mean(partials, tl.num_programs(0), group, sharing, means, counts)


@triton.jit(do_not_specialize=[*_SIZES, "upstream_stride"])
def _backward(
    x: Block,
    y: Block,
    mask: Block,
    maps: Block,
    out: Block,
    counts: Block,
    upstream: Block,
    strides: Block,
    channels: Block,
    height: Block,
    width: Block,
    programs: Block,
    across: Block,
    rows: Block,
    columns: tl.constexpr,
    lanes: tl.constexpr,
    ahead: tl.constexpr,
    paired: tl.constexpr,
    taps: Block,
    group_planes: Block,
    upstream_stride: Block,
) -> None:
    size: tl.constexpr = 2 * len(taps) - 1
    span: tl.constexpr = size - 1 + columns
    plane = (tl.program_id(0) // programs).to(tl.int64)
    thread = tl.program_id(0) % programs * lanes + tl.arange(0, lanes)
    windows_down, windows_across = height - (size - 1), width - (size - 1)
    windows = group_planes.to(tl.int64) * windows_down * windows_across
    slope = gradient_of_sum(upstream, upstream_stride, counts, windows, plane // group_planes)

    x, y = _plane(x, strides[0], plane, channels), _plane(y, strides[1], plane, channels)
    if mask is not None:
        mask = _plane(mask, strides[2], plane, channels)
    reference_x, reference_y = _references(x, y, mask, strides, height, width, lanes)
    # The walk starts at the first row of windows that touches the strip.
    top, left = thread // across * rows - (size - 1), thread % across * columns
    start, column = top.to(tl.int64), left.to(tl.int64)
    maps += (plane * windows_down + start) * 3 * windows_across + left - (size - 1)
    x += start * strides[0][2] + column * strides[0][3]
    y += start * strides[1][2] + column * strides[1][3]
    out = _plane(out, strides[3], plane, channels) + start * strides[3][2] + column * strides[3][3]
    if mask is not None:
        mask += start * strides[2][2] + column * strides[2][3]
    empty = repeated(repeated(tl.zeros([lanes], tl.float32), size - 1), columns)
    filter_a, filter_b, filter_c = empty, empty, empty

    for row in range(rows + size - 1):
        has_windows = (top + row >= 0) & (top + row < windows_down)
        has_pixels = (row >= size - 1) & (top + row < height)
        exists, inside = (), ()
        for k in tl.static_range(span):
            exists += (has_windows & (left + k >= size - 1) & (left + k < width),)
        for k in tl.static_range(columns):
            inside += (has_pixels & (left + k < width),)
        if ahead:
            prefetch(x + ahead * strides[0][2])
            prefetch(y + ahead * strides[1][2])
            if mask is not None:
                prefetch(mask + ahead * strides[2][2])
            prefetch(maps + ahead * 3 * windows_across + (size - 1))
            prefetch(maps + (ahead * 3 + 1) * windows_across + (size - 1))
            prefetch(maps + (ahead * 3 + 2) * windows_across + (size - 1))
        row_a = load_columns(maps, 1, span, paired, exists)
        row_b = load_columns(maps + windows_across, 1, span, paired, exists)
        row_c = load_columns(maps + 2 * windows_across, 1, span, paired, exists)
        xs = load_columns(x, strides[0][3], columns, paired, inside)
        ys = load_columns(y, strides[1][3], columns, paired, inside)
        if mask is not None:
            ms = load_columns(mask, strides[2][3], columns, False, inside)
            mask += strides[2][2]
        a, filter_a = blur(row_a, filter_a, taps)
        b, filter_b = blur(row_b, filter_b, taps)
        c, filter_c = blur(row_c, filter_c, taps)
        gradients = ()
        for k in tl.static_range(columns):
            target = ys[k].to(tl.float32) - reference_y
            difference = xs[k].to(tl.float32) - reference_x - target
            gradient = slope * (a[k] + b[k] * target + c[k] * difference)
            gradients += (gradient if mask is None else tl.where(ms[k] != 0, gradient, 0),)
        store_columns(out, strides[3][3], gradients, paired, inside)
        maps += 3 * windows_across
        x += strides[0][2]
        y += strides[1][2]
        out += strides[3][2]
