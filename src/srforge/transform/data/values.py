"""Transforms of each pixel's value."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from srforge.data import Call, FieldSpec
from srforge.files import to_float
from srforge.ops.color import quantize
from srforge.transform.base import DataTransform, Link


class Pointwise(DataTransform):
    """A deterministic transform that looks at no neighbouring pixel."""

    random = False
    reach = 0
    batched = True
    role = "prepare"
    keeps_units = True


class _Decision(Pointwise):
    def written(self, spec: FieldSpec) -> FieldSpec:
        return replace(spec, kind="mask")


def floating(image: Tensor) -> Tensor:
    """The same values in a type that cannot wrap around."""
    return image if image.is_floating_point() else image.float()


class Multiply(Pointwise):
    """`image × value`, in floating point."""

    keeps_units = False
    uniform = True

    def __init__(self, value: float) -> None:
        self.value = value

    def inverse(self) -> DataTransform | None:
        return Divide(self.value) if self.value else None

    def transform(self, image: Tensor) -> Tensor:
        return floating(image) * self.value


class Divide(Pointwise):
    """`image / value`, in floating point."""

    keeps_units = False
    uniform = True

    def __init__(self, value: float) -> None:
        self.value = value
        self._require(value != 0, "value", "other than zero")

    def inverse(self) -> DataTransform:
        return Multiply(self.value)

    def transform(self, image: Tensor) -> Tensor:
        return floating(image) / self.value


class ToFloat(Pointwise):
    """To float32 as files are read: integers over `max_value` or their 8 or 16-bit maximum."""

    def __init__(self, max_value: float | None = None) -> None:
        self.max_value = max_value
        self._require(max_value is None or max_value > 0, "max_value", "positive")

    def transform(self, image: Tensor) -> Tensor:
        return to_float(image, self.max_value)


class Clamp(Pointwise):
    """Limit values to `[min, max]`. Either may be None."""

    def __init__(self, min: float | None = 0.0, max: float | None = 1.0) -> None:
        self.min, self.max = min, max
        self._require(min is not None or max is not None, "max", "a number if min is not")
        self._require(min is None or max is None or min <= max, "max", f"at least min ({min})")

    def transform(self, image: Tensor) -> Tensor:
        return floating(image).clamp(self.min, self.max)


class Quantize(Pointwise):
    """Clamp to [0, 1] and round to `levels` steps, as saving does. Gradients skip the rounding."""

    def __init__(self, levels: int = 255) -> None:
        self.levels = levels
        self._require(levels >= 1, "levels", "at least 1")

    def transform(self, image: Tensor) -> Tensor:
        return quantize(image, self.levels)


class Sigmoid(_Decision):
    """Logits to probabilities, each on its own."""

    def transform(self, image: Tensor) -> Tensor:
        return floating(image).sigmoid()


class Softmax(_Decision):
    """Logits to probabilities that add up to 1 over the channels."""

    per_frame = True

    def transform(self, image: Tensor) -> Tensor:
        return floating(image).softmax(-3)


class Threshold(_Decision):
    """1.0 from `threshold` up, as the metrics count it, and 0.0 below. NaN stays NaN."""

    decides = True

    def __init__(self, threshold: float = 0.5) -> None:
        self.threshold = threshold

    def transform(self, image: Tensor) -> Tensor:
        image = floating(image).detach()
        return torch.where(image.isnan(), image, image >= self.threshold)


class IgnoreValue(Pointwise):
    """Labels with `value` replaced by `fill`, and a mask that is False there.

    Unless `io.outputs` names both, the mask goes to the labels' field with `_mask` added. A mask
    that is already in that field is kept as well.
    """

    def __init__(self, value: float = 255, fill: int = 0) -> None:
        self.value, self.fill = value, fill
        self.set_io({})

    def set_io(self, io: Mapping[str, Any]) -> Self:
        super().set_io(io)
        self.binding.calls = tuple(
            call
            if call.outputs[1:]
            else Call(call.inputs, (*call.outputs, f"{call.outputs[0]}_mask"))
            for call in self.binding.calls
        )
        return self

    def links(self) -> list[Link]:
        masks = {call.outputs[1] for call in self.binding.calls}
        return [
            link._replace(sources=(link.result, *link.sources)) if link.result in masks else link
            for link in super().links()
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if isinstance(result, Mapping):
            for field in {call.outputs[1] for call in self.binding.calls} & args[0].keys():
                result[field] = _Both()(args[0][field], result[field])  # type: ignore[index]
        return result

    def transform(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        # In a narrow type, -1 would wrap around and match 255.
        labels = labels if labels.is_floating_point() else labels.long()
        valid = labels != self.value if self.value == self.value else ~labels.isnan()
        return labels.masked_fill(~valid, self.fill), valid


class _Both(Pointwise):
    def transform(self, mask: Tensor, valid: Tensor) -> Tensor:
        return mask * valid
