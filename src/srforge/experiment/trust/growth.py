"""Refuse steps that are each within their limits, but together ask for too much."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from srforge.data import Bindable
from srforge.data.growth import MAX_SCALE, Size
from srforge.errors import BadFileError
from srforge.models import GANModel, SequentialModel

MAX_WORK = 20_000
"""In passes over the input, where a pass covers up to `_PER_PASS` channels, layers or taps."""
_PER_PASS = 8


class Growth:
    """Follows the size of each field through steps, without running them."""

    def __init__(self) -> None:
        self._work = 0.0

    def through(self, steps: Iterable[Any], start: Size) -> Size:
        """The largest field after `steps`, if none is larger than `start` before them."""
        return self._through(((step, getattr(step, "binding", None)) for step in steps), start)

    def _through(self, steps: Iterable[tuple[Any, Any]], start: Size) -> Size:
        sizes: dict[str, Size] = defaultdict(lambda: start)
        for step, binding in steps:
            while isinstance(step, GANModel):
                step = step.generator
            if isinstance(step, Bindable) and not isinstance(step, SequentialModel):
                for call in binding.calls:
                    read = largest(sizes[field] for field in binding.fields(call).values())
                    sizes.update(dict.fromkeys(call.outputs, self._after(step, read)))
            else:  # It takes the whole entry, so any field may come out under any name.
                start = self._after(step, largest([start, *sizes.values()]))
                sizes.clear()
        return largest([start, *sizes.values()])

    def _after(self, step: Any, before: Size) -> Size:
        if isinstance(step, SequentialModel):
            return self._through(step.bound_steps(), before)
        after = before._replace(side=before.side * (getattr(step, "scale", None) or 1))
        if isinstance(step, nn.Module):
            after = largest([after, Size(channels=getattr(step, "channels", 1))])
        after = step.grown(before) if hasattr(step, "grown") else after
        depth = len([*step.modules()]) if isinstance(step, nn.Module) else getattr(step, "reach", 0)
        copies = len(getattr(step, "mapping", ())) or 1
        self._work += copies * _passes(after) + _passes(before) * (depth or 0) / _PER_PASS
        if after.side > MAX_SCALE or self._work > MAX_WORK:
            raise BadFileError(
                f"With {type(step).__name__}, the steps enlarge an image more than {MAX_SCALE} "
                f"times or pass over it more than {MAX_WORK:,} times, which are the limits. If you "
                "trust where they came from, pass trust=True or add --trust."
            )
        return after


def largest(sizes: Iterable[Size]) -> Size:
    return Size(*map(max, zip(Size(), *sizes, strict=True)))


def _passes(size: Size) -> float:
    return size.side**2 * max(1, size.channels / _PER_PASS)
