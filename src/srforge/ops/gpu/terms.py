"""What each element adds to a mean, and the slope of that: for errors and for log losses.

`numbers` is `(epsilon,)` for an error, and `(eps, no, yes)` for a log loss.
"""

import triton
import triton.language as tl

from srforge.ops import error_sums, log_loss
from srforge.ops.gpu.means import Block

_SIGNED = tl.constexpr(error_sums.SIGNED)
_ABSOLUTE = tl.constexpr(error_sums.ABSOLUTE)
_SQUARED = tl.constexpr(error_sums.SQUARED)
_OF_LOGITS = tl.constexpr(log_loss.OF_LOGITS)


@triton.jit
def error(kind: tl.constexpr, epsilon: Block, difference: Block) -> Block:
    if kind == _SIGNED:
        result = difference
    elif kind == _ABSOLUTE:
        result = tl.abs(difference)
    elif kind == _SQUARED:
        result = difference * difference
    else:
        result = tl.sqrt_rn(difference * difference + epsilon * epsilon)
    return result


@triton.jit
def error_slope(kind: tl.constexpr, epsilon: Block, difference: Block) -> Block:
    if kind == _SIGNED:
        slope = tl.full(difference.shape, 1, tl.float32)
    elif kind == _ABSOLUTE:
        slope = tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, difference))
    elif kind == _SQUARED:
        slope = 2 * difference
    else:
        slope = difference / error(kind, epsilon, difference)
    return slope


@triton.jit
def _at_least(values: Block, floor: Block) -> Block:
    return tl.where(values < floor, floor, values)  # Unlike `tl.maximum`, this keeps NaN.


@triton.jit
def _clipped_log(p: Block, eps: Block) -> Block:
    return tl.log(tl.where(p > 1 - eps, 1 - eps, _at_least(p, eps)))


@triton.jit
def _slope_of_log(p: Block, eps: Block) -> Block:
    return tl.where((p < eps) | (p > 1 - eps), 0.0, 1 / _at_least(p, eps))


@triton.jit
def loss(kind: tl.constexpr, numbers: Block, x: Block, y: Block) -> Block:
    if kind == _OF_LOGITS:
        odds = tl.exp(-tl.abs(x))
        # log(1 + odds), from its series where the sum would round.
        rest = tl.where(odds < 0.01, odds * (1 - odds * (0.5 - odds / 3)), tl.log(1 + odds))
        if_no, if_yes = _at_least(x, 0.0) + rest, _at_least(-x, 0.0) + rest
    else:
        if_no, if_yes = -_clipped_log(1 - x, numbers[0]), -_clipped_log(x, numbers[0])
    return (1 - y) * if_no * numbers[1] + y * if_yes * numbers[2]


@triton.jit
def loss_slope(kind: tl.constexpr, numbers: Block, x: Block, y: Block) -> Block:
    if kind == _OF_LOGITS:
        odds = tl.exp(-tl.abs(x))
        likely = 1 / (1 + odds)
        if_no = tl.where(x > 0, likely, odds * likely)
        if_yes = tl.where(x > 0, odds * likely, likely)
    else:
        if_no, if_yes = _slope_of_log(1 - x, numbers[0]), _slope_of_log(x, numbers[0])
    return (1 - y) * if_no * numbers[1] - y * if_yes * numbers[2]
