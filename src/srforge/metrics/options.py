"""Refusals that many metrics share."""

import math
from numbers import Integral, Real

from torch import Tensor

from srforge.errors import BadValueError


def check_positive(owner: str, option: str, value: object) -> None:
    """Refuse anything but a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise BadValueError(f"{owner} needs a number above 0 for {option}, not {value!r}.").at(
            None, f"params.{option}"
        )


def check_not_negative(owner: str, option: str, value: object) -> None:
    """Refuse anything but a finite number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise BadValueError(
            f"{owner} needs a number of at least 0 for {option}, not {value!r}."
        ).at(None, f"params.{option}")


def check_whole(owner: str, option: str, value: object, minimum: int) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise BadValueError(
            f"{owner} needs a whole number of at least {minimum} for {option}, not {value!r}."
        ).at(None, f"params.{option}")


def check_size(owner: str, images: Tensor, smallest: int) -> None:
    """Refuse anything but a batch of images of at least `smallest` pixels a side."""
    shape = images.shape
    if len(shape) < 3 or shape[-1] < smallest or shape[-2] < smallest:
        raise BadValueError(
            f"{owner} needs a batch of images, [B, C, H, W], of at least {smallest}x{smallest} "
            f"pixels, but got shape {list(shape)}."
        )
