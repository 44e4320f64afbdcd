"""Make a metric's inputs safe for maths that knows nothing of shapes, types or masks."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from srforge.data import Bindable, named_tensors
from srforge.errors import BadTypeError, BadValueError
from srforge.files import to_float
from srforge.metrics.core.masks import fits
from srforge.metrics.core.traits import MASK
from srforge.ops.masking import blank, weights
from srforge.ops.precision import working_dtype

# Squares of larger values overflow float32. No-data is often stored as -3.4e38.
_LARGEST_HARMLESS = 1e15


def first_tensor(metric: Bindable, owner: str, inputs: dict[str, Any]) -> Tensor:
    """The input whose axes the mask takes. `x` and `y` must be tensors, and one input at least."""
    tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
    for name, value in inputs.items():
        optional = value is None and name in metric.binding.parameters.defaults
        if not (isinstance(value, Tensor) or optional) and (name in ("x", "y") or not tensors):
            raise BadTypeError(
                f"{owner} needs a tensor or a dict of tensors for {name!r}, not a "
                f"{type(value).__name__}."
            ).at(metric, "io")
    return tensors[0]


def check_size(owner: str, images: Tensor, smallest: int) -> None:
    """Refuse anything but a batch of images of at least `smallest` pixels a side."""
    shape = images.shape
    if len(shape) < 3 or shape[-1] < smallest or shape[-2] < smallest:
        raise BadValueError(
            f"{owner} needs a batch of images, [B, C, H, W], of at least {smallest}x{smallest} "
            f"pixels, but got shape {list(shape)}."
        )


def check_batched(owner: str, inputs: dict[str, Any], names: Any) -> None:
    """Refuse an `x` whose first axis may be the channels or the rows of one image.

    A batch has a list of `names`, where a sample has one. Without either, a band of a dict may be
    `[B, H, W]`, and so may `x` beside a `[B, 1, H, W]` mask. `[B, 1]` is a value for each sample.
    """
    if isinstance(names, list):
        return
    x, mask = inputs["x"], inputs.get(MASK)
    for _, image in named_tensors({"x": x}):
        axes = 4 if image is x or isinstance(names, str) else 3
        unclear = image.ndim < axes and image.shape[1:] != (1,)
        if unclear and getattr(mask, "ndim", 0) < 4:
            one, many = "x[None]", "x[:, None]"
            if image.ndim < 3:
                one, many = "x[None, None]", "x[:, None, None]"
            raise BadValueError(
                f"{owner} needs a batch of images, [B, C, H, W], and cannot tell whether shape "
                f"{list(image.shape)} is one image or a batch. Pass {one} for one image, or {many} "
                "for a batch with one channel, and the target and the mask likewise."
            )


def scale_integers(inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with an integer `x` or `y` divided by the largest value of its type."""
    names = [name for name in "xy" if name in inputs and not inputs[name].is_floating_point()]
    return inputs | {n: to_float(inputs[n]) for n in names}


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
