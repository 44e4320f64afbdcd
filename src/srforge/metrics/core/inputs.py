"""Make a metric's inputs safe for maths that knows nothing of bands, types or masks."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from srforge.data import named_tensors
from srforge.errors import BadValueError
from srforge.files import to_float
from srforge.metrics.core.masks import fits
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import Pair
from srforge.ops.masking import blank, weights
from srforge.ops.precision import working_dtype

# Squares of larger values overflow float32. No-data is often stored as -3.4e38.
_LARGEST_HARMLESS = 1e15
_PLAIN = {Tensor, type(None)}


def band_dicts(inputs: dict[str, Any]) -> list[str]:
    """The inputs that are dicts of bands."""
    if set(map(type, inputs.values())) <= _PLAIN:
        return []
    return [
        name
        for name, value in inputs.items()
        if isinstance(value, Mapping) and all(isinstance(band, Tensor) for band in value.values())
    ]


def split_bands(
    inputs: dict[str, Any], banded: list[str], owner: str
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """The inputs of each band that all dicts share, in the first one's order; and the others."""
    dicts = [inputs[name] for name in banded]
    common = [band for band in dicts[0] if all(band in each for each in dicts)]
    if not common:
        held = "; ".join(f"{name} has {list(inputs[name])}" for name in banded)
        raise BadValueError(f"{owner} found no band to score: {held}. Name the bands alike.")
    split = {band: inputs | {name: inputs[name][band] for name in banded} for band in common}
    return split, [f"{name}[{b!r}]" for name in banded for b in inputs[name] if b not in split]


def join_bands(split: dict[str, dict[str, Any]], banded: list[str]) -> dict[str, Any]:
    """The reverse of `split_bands`."""
    first = next(iter(split.values()))
    return first | {name: {band: each[name] for band, each in split.items()} for name in banded}


def check_size(owner: str, images: Tensor, smallest: int) -> None:
    """Refuse anything but a batch of images of at least `smallest` pixels a side."""
    shape = images.shape
    if len(shape) < 3 or shape[-1] < smallest or shape[-2] < smallest:
        raise BadValueError(
            f"{owner} needs a batch of images, [B, C, H, W], of at least {smallest}x{smallest} "
            f"pixels, but got shape {list(shape)}."
        )


def check_batched(owner: str, inputs: dict[str, Any]) -> None:
    """Refuse an `x` whose first axis may be the channels or the rows of one image.

    A band of a dict may be `[B, H, W]`, and so may `x` beside a mask that is `[B, 1, H, W]`.
    `[B, 1]` is one value for each sample.
    """
    x, mask = inputs["x"], inputs.get(MASK)
    for _, image in named_tensors({"x": x}):
        unclear = image.ndim < (4 if image is x else 3) and image.shape[1:] != (1,)
        if unclear and getattr(mask, "ndim", 0) < 4:
            one, many = "x[None]", "x[:, None]"
            if image.ndim < 3:
                one, many = "x[None, None]", "x[:, None, None]"
            raise BadValueError(
                f"{owner} needs a batch of images, [B, C, H, W], and cannot tell whether shape "
                f"{list(image.shape)} is one image or a batch. Pass {one} for one image, or {many} "
                "for a batch with one channel, and the target and the mask likewise."
            )


def mixed_types(inputs: dict[str, Any]) -> tuple[Pair, ...]:
    """The pair to check for an error in the inputs' own units: only types can show a mix-up."""
    x, y = inputs.get("x"), inputs.get("y")
    if x is None or y is None:  # A subclass has named its inputs otherwise.
        return ()
    alike = x.dtype is y.dtype or (x.is_floating_point() and y.is_floating_point())
    return () if alike else (Pair(x, y, inputs.get(MASK)),)


def scale_integers(inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with an integer `x` or `y` divided by the largest value of its type."""
    return inputs | {n: to_float(inputs[n]) for n in "xy" if not inputs[n].is_floating_point()}


def prepare(
    inputs: dict[str, Any], labels: Collection[str], fill: float, hide_all: bool
) -> dict[str, Any]:
    """Promote the tensors to their working type, and put `fill` under a zero mask.

    Without `hide_all`, only values that would poison `mask · error` are replaced, since a metric
    that applies its own mask may have a use for the rest. A boolean mask is left as it is with
    `hide_all`; any other mask becomes float.
    """
    mask = inputs.get(MASK)
    tensors = {n: v for n, v in inputs.items() if isinstance(v, Tensor) and n != MASK}
    numbers = [
        value for name, value in tensors.items() if name not in labels and not value.is_complex()
    ]
    dtype = working_dtype(*numbers) if numbers else torch.float32
    prepared = dict(inputs)
    for name, value in tensors.items():
        if name not in labels and not value.is_complex():
            value = value.to(dtype)
        elif not value.dtype.is_signed and value.itemsize > 1:  # Few operations take these.
            value = value.long()
        covering = None if mask is None else _mask_for_input(mask, value)
        if covering is not None and not hide_all:
            covering = covering.bool() | (value.abs() < _LARGEST_HARMLESS)
        value = blank(value, covering, fill if hide_all and name not in labels else 0)
        prepared[name] = value.contiguous()  # A user's code may call `view`.
    if mask is not None and not (hide_all and mask.dtype == torch.bool):
        prepared[MASK] = weights(mask, dtype).contiguous()
    return prepared


def _mask_for_input(mask: Tensor, value: Tensor) -> Tensor | None:
    """Where `value` is in use. An input without channels is, wherever any channel is valid."""
    if value.ndim == 0 or value.is_complex():
        return None
    if fits(mask.shape, value.shape, grid_axes=0):
        return mask
    if mask.ndim > 1:
        anywhere = mask.bool().any(1, keepdim=value.ndim == mask.ndim)
        if fits(anywhere.shape, value.shape, grid_axes=0):
            return anywhere
    return None
