"""Refusals of images that are not in the units which a metric takes them to be in.

One extreme value says little, so these checks judge a spread of pixels from each image. On a CPU
that happens only when a kernel's extremes look wrong. On a GPU the pixels are set aside, and judged
when the scores are read.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import named_tensors
from srforge.metrics.core.checks import Check, check_range, host_can_read
from srforge.metrics.core.traits import MASK
from srforge.ops.masking import blank
from srforge.torch_internals import is_in_func_transform

# Float images overshoot 1 a little; values beyond this are on another scale.
LARGEST_UNIT_VALUE = 10.0
# Landsat's reflectances go down to -0.2.
LOWEST_UNIT_VALUE = -0.25

_LIKE_PEAKS = 4.0
_PROBES = 1024
_STRAY_SHARE, _STRAY_COUNT = 0.03, 3
_WHITES = (1, 255, 4095, 10000, 65535)
_GAINS = tuple(b / a for a, b in itertools.combinations(_WHITES, 2) if b / a > _LIKE_PEAKS)


class Pair(NamedTuple):
    """A prediction and its target as a metric compares them, and its `data_range` if it has one."""

    x: Tensor
    y: Tensor
    mask: Tensor | None
    data_range: float | None = None


def one_pair(inputs: dict[str, Any]) -> tuple[Pair, ...]:
    """The pair to check for a score that is relative to the range of the images."""
    return (Pair(inputs["x"], inputs["y"], inputs.get(MASK)),) if "y" in inputs else ()


def mixed_types(inputs: dict[str, Any]) -> tuple[Pair, ...]:
    """The pair to check for an error in the inputs' own units: only types can show a mix-up."""
    x, y = inputs.get("x"), inputs.get("y")
    if x is None or y is None:  # A subclass has named its inputs otherwise.
        return ()
    alike = x.dtype is y.dtype or (x.is_floating_point() and y.is_floating_point())
    return () if alike else (Pair(x, y, inputs.get(MASK)),)


def like_peaks(extremes: Tensor | tuple[float, ...], black: float = 0) -> bool:
    """Whether a CPU kernel found `x` and `y` to rise alike above black, and so to share units."""
    if type(extremes) is not tuple:
        return False
    x, y = -extremes[3] - black, extremes[0] - black
    return x <= _LIKE_PEAKS * y and y <= _LIKE_PEAKS * x


def probe(images: Tensor, mask: Tensor | None = None) -> Tensor:
    """`[B, 1024]`: values spread evenly over each image, with NaN for the masked ones."""
    if mask is not None:
        images, mask = torch.broadcast_tensors(images, mask)
        return blank(probe(images), probe(mask), math.nan)
    images = images.detach() if images.ndim > 1 else images.detach()[:, None]
    if not images.dtype.is_signed and images.itemsize > 1:  # A GPU cannot index these.
        images = images.float()
    places = _cached_places if host_can_read() and type(images) is Tensor else _places
    index: tuple[slice | Tensor, ...] = (slice(None), *places(images.shape[1:], images.device))
    return images[index].float()


def _places(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    # Steps of the golden ratio favour no row and no column.
    index = torch.arange(_PROBES, device=device) * 0x9E3779B9 % 2**32 * math.prod(shape) // 2**32
    return tuple(index // math.prod(shape[k + 1 :]) % size for k, size in enumerate(shape))


_cached_places = functools.lru_cache(maxsize=64)(_places)


def check_unit_range(
    y: Tensor,
    mask: Tensor | None,
    owner: str,
    remedy: str,
    peaks: Tensor | tuple[float, ...] | None = None,
) -> tuple[Check, ...]:
    """Refuse a float target that is plainly not in [0, 1]. A kernel may have found its `peaks`."""
    negative = True
    if peaks is None:
        trough, peaks = blank(y.detach(), mask).aminmax()
        negative = not (y.is_cpu and host_can_read() and trough.item() >= LOWEST_UNIT_VALUE)
    found = f"{owner} takes float images in [0, 1], but the target has"
    checks = check_range(peaks, -math.inf, LARGEST_UNIT_VALUE, f"{found} values above 10. {remedy}")
    if not negative:
        return checks
    message = (
        f"{found} many values below {LOWEST_UNIT_VALUE}, as an image in [-1, 1] or a standardised "
        f"one has. Mask any no-data. {remedy}"
    )
    return checks + check_range(probe(y, mask), -math.inf, _STRAY_SHARE, message, _negative_share)


def check_steps(y: Tensor, mask: Tensor | None, reach: float, message: str) -> tuple[Check, ...]:
    """Refuse a target in which more than stray values lie further than `reach` from its median."""
    far_share = functools.partial(_far_share, reach)
    return check_range(probe(y, mask), -math.inf, _STRAY_SHARE, message, far_share)


def check_same_units(
    pairs: tuple[Pair, ...], given: dict[str, Any], names: Any, owner: str
) -> tuple[Check, ...]:
    """Refuse a prediction that is its target's picture on another of the usual scales.

    Any other prediction passes, however bad. A network's output, which has a gradient or a list of
    `names`, may pass through any scale while it learns: it is refused only as 0..1 against bytes.
    """
    x, y = given.get("x"), given.get("y")
    two_bytes = getattr(x, "dtype", None) is getattr(y, "dtype", None) is torch.uint8
    if two_bytes or is_in_func_transform():  # The tensors of such a transform cannot be read.
        return ()
    of_network = isinstance(names, list) or any(t.requires_grad for _, t in named_tensors({"": x}))
    message = (
        f"{owner} got a prediction that shows the target's picture in other units, such as 0..255 "
        "or -1..1 against 0..1. Give both the same values of black and white, as by dividing each "
        "by the value of white."
    )
    checks: tuple[Check, ...] = ()
    for x, y, mask, data_range in pairs:
        gains = (*_GAINS, data_range) if data_range and data_range > _LIKE_PEAKS else _GAINS
        if of_network and not (y.dtype is torch.uint8 and data_range == 255):
            continue
        is_rescaled = functools.partial(_is_rescaled, (255,) if of_network else gains)
        probes = torch.stack([probe(x), probe(y, mask)], 1)
        checks += check_range(probes, 0, 0, message, is_rescaled)
    return checks


def _share(flags: Tensor, probes: Tensor) -> Tensor:
    """Less a few, which may be much of the little that a mask leaves."""
    return (flags.sum(1) - _STRAY_COUNT) / (~probes.isnan()).sum(1)


def _negative_share(probes: Tensor) -> Tensor:
    # No normalisation gives values as low as no-data's.
    return _share((probes < LOWEST_UNIT_VALUE) & (probes > -LARGEST_UNIT_VALUE), probes)


def _far_share(reach: float, probes: Tensor) -> Tensor:
    # NaN sorts last. `nanmedian` is refused where results must be repeatable.
    middle = (~probes.isnan()).sum(1, keepdim=True) // 2
    return _share((probes - probes.sort(1).values.gather(1, middle)).abs() > reach, probes)


def _is_rescaled(gains: tuple[float, ...], probes: Tensor) -> Tensor:
    """1 where `x`, divided by about one of the gains or mapped from [-1, 1], fits `y`.

    To fit is to lie nearer than a flat image does, which noise and blank outputs do not.
    """
    x, y = (probes + 0 * probes.flip(1)).unbind(1)  # Each is NaN where the other is.
    power, contrast = y.square().nanmean(1), _variance(y)
    gain = (x.square().nanmean(1) / power).sqrt()
    misfit = _variance(x / gain[:, None] - y)
    usual = torch.stack([(gain.log().abs() - math.log(each)).abs() < 0.15 for each in gains])
    scaled = usual.any(0) & (misfit < 0.8 * contrast + 1e-4 * power)
    signed = (_variance(x) > 2 * contrast) & (((x + 1) / 2 - y).square().nanmean(1) < contrast / 3)
    return (scaled | (signed & (_negative_share(x) > _STRAY_SHARE))).float()


def _variance(probes: Tensor) -> Tensor:
    return (probes - probes.nanmean(1, keepdim=True)).square().nanmean(1)
