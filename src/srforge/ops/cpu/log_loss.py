"""`ops.log_loss` on a CPU."""

import functools

import numpy as np
import torch
from torch import Tensor

from srforge.ops.cpu import elementwise, simd
from srforge.ops.cpu.compiling import inline
from srforge.ops.cpu.elementwise import Rows, row_function
from srforge.ops.cpu.logarithms import exp, log, log1p
from srforge.ops.cpu.means import COUNT, PEAK, SUM, gradient_of_sums
from srforge.ops.cpu.simd import LANES, Pointer, Vector, full, load_within, maximum, total, where
from srforge.ops.log_loss import LogLoss
from srforge.ops.primitive import Reduced

_EPS, _NO, _YES = range(3)


def forward(
    loss: LogLoss, x: Tensor, y: Tensor, mask: Tensor | None, keep: bool
) -> tuple[Reduced, None]:
    numbers = np.array([[loss.eps, loss.no, loss.yes]], np.float64)
    means = np.empty(x.shape[0], np.float32)
    count, excess = elementwise.walk(_sum_rows(loss.from_logits), numbers, x, y, mask, means)
    return Reduced(torch.from_numpy(means), count, (-excess[0], -excess[1])), None


def backward(
    loss: LogLoss,
    x: Tensor,
    y: Tensor,
    mask: Tensor | None,
    count: Tensor | None,
    upstream: Tensor,
    kept: None,
    of_y: bool,
) -> Tensor:
    scale = gradient_of_sums(upstream, count, x.numel() // len(x))
    numbers = np.stack([np.full_like(scale, loss.eps), loss.no * scale, loss.yes * scale], 1)
    return elementwise.gradient(_gradient_rows(loss.from_logits), numbers, x, y, mask)


@inline
def _clipped(p: Vector, eps: float) -> Vector:
    return simd.minimum(maximum(p, eps), 1 - eps)


@inline
def _slope_of_log(p: Vector, eps: float) -> Vector:
    return where(p < eps, 0, where(p > 1 - eps, 0, 1 / p))


@functools.cache
def _sum_rows(from_logits: bool) -> Rows:
    def add(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        eps, no, yes = numbers[_EPS], numbers[_NO], numbers[_YES]
        losses = count = x_excess = y_excess = full(0)
        for j in range(0, length, LANES):
            weight = load_within(mask, j, length)
            given = where(weight > 0, load_within(x, j, length), 0.5)
            target = where(weight > 0, load_within(y, j, length), 0.5)
            if from_logits:
                rest = log1p(exp(0 - simd.absolute(given)))
                if_no, if_yes = maximum(given, 0) + rest, maximum(0 - given, 0) + rest
            else:
                if_no, if_yes = 0 - log(_clipped(1 - given, eps)), 0 - log(_clipped(given, eps))
            losses += weight * ((1 - target) * if_no * no + target * if_yes * yes)
            count += weight
            x_excess = maximum(maximum(x_excess, given - 1), 0 - given)
            y_excess = maximum(maximum(y_excess, target - 1), 0 - target)
        out[SUM] += total(losses)
        out[COUNT] += total(count)
        out[PEAK] = max(out[PEAK], simd.largest(x_excess))
        out[PEAK + 1] = max(out[PEAK + 1], simd.largest(y_excess))

    return Rows(row_function(add, "float64"))


@functools.cache
def _gradient_rows(from_logits: bool) -> Rows:
    def gradients(
        x: Pointer, y: Pointer, mask: Pointer, length: int, numbers: Pointer, out: Pointer
    ) -> None:
        eps, no, yes = numbers[_EPS], numbers[_NO], numbers[_YES]
        for j in range(0, length, LANES):
            weight, given = load_within(mask, j, length), load_within(x, j, length)
            target = load_within(y, j, length)
            if from_logits:
                odds = exp(0 - simd.absolute(given))
                likely = 1 / (1 + odds)
                if_no = where(given > 0, likely, odds * likely)
                if_yes = where(given > 0, odds * likely, likely)
            else:
                if_no, if_yes = _slope_of_log(1 - given, eps), _slope_of_log(given, eps)
            slope = (1 - target) * if_no * no - target * if_yes * yes
            simd.store(out, j, where(weight > 0, weight * slope, 0))

    return Rows(row_function(gradients, "float32"))
