"""Refuse steps that are each within their limits, but together ask for too much."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from srforge.data import Bindable, Binding
from srforge.data.growth import MAX_SCALE, Size
from srforge.experiment.trust.filter import TRUST, UntrustedModelError
from srforge.models import Model
from srforge.transform.lineage import declared

MAX_WORK = 20_000
"""In passes over the input, where a pass covers up to `_PER_PASS` channels, layers or taps."""
_PER_PASS = 8


class Growth:
    """Follows the size of each field through steps, without running them."""

    def __init__(self) -> None:
        self._work = 0.0

    def through(self, steps: Iterable[Any], start: Size) -> Size:
        """The largest field after `steps`, if none is larger than `start` before them."""
        bound = ((step, step.binding if isinstance(step, Bindable) else None) for step in steps)
        return self._through(bound, start)

    def _through(self, steps: Iterable[tuple[Any, Binding | None]], start: Size) -> Size:
        sizes: dict[str, Size] = defaultdict(lambda: start)
        for step, binding in steps:
            part = step.predicting_part() if isinstance(step, Model) else declared(step)
            inner = part.bound_steps() if isinstance(part, Model) else []
            if binding and not inner:
                for call in binding.calls:
                    read = largest(sizes[field] for field in binding.fields(call).values())
                    sizes.update(dict.fromkeys(call.outputs, self._after(part, read)))
            else:  # It takes the whole entry, so any field may come out under any name.
                read = largest([start, *sizes.values()])
                start = self._through(inner, read) if inner else self._after(part, read, whole=True)
                sizes.clear()
        return largest([start, *sizes.values()])

    def _after(self, step: Any, before: Size, whole: bool = False) -> Size:
        after = step.grown(before)
        depth = len([*step.modules()]) if isinstance(step, Model) else step.reach or 0
        copies = len(step.links() or [None]) if whole else 1
        self._work += copies * _passes(after) + _passes(before) * depth / _PER_PASS
        if after.side > MAX_SCALE or self._work > MAX_WORK:
            raise UntrustedModelError(
                f"With {type(step).__name__}, the steps enlarge an image more than {MAX_SCALE} "
                f"times or pass over it more than {MAX_WORK:,} times, which are the limits. {TRUST}"
            )
        return after


def largest(sizes: Iterable[Size]) -> Size:
    return Size(*map(max, zip(Size(), *sizes, strict=True)))


def _passes(size: Size) -> float:
    return size.side**2 * max(1, size.channels / _PER_PASS)
