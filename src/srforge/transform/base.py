"""The two kinds of transform that users extend."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from torch import Generator, Tensor

from srforge.data import Bindable, Binding, Entry, FieldSpec, Parameters, map_tensors
from srforge.data.growth import Size
from srforge.errors import BadTypeError, BadValueError
from srforge.transform.geometry import is_batch

Role = Literal["prepare", "degrade", "augment"]


class Link(NamedTuple):
    """A field that a step writes, from the fields that it reads. It is a version of the first."""

    result: str
    sources: tuple[str, ...]
    changes: bool = True
    """False for a copy, or a new name."""
    picture: bool = False
    """Whether the result is sure to be an image, and no kernel."""
    call: int = 0
    """The links of one call hold at once. A later call reads what an earlier one wrote."""


class Use(NamedTuple):
    """How a step stands in its pipeline, for one whose role depends on that."""

    from_target: bool
    also_on_target: bool
    before_degrading: bool


class Transform:
    """What a transform declares of itself. The defaults are safe for any."""

    random: bool = True
    """False promises the same result every time, so that a dataset may cache it."""

    reach: int | None = None
    """How far from a pixel its result looks, so that it can run on a patch; None if unbounded."""

    block: int = 1
    """The side of the squares, counted from the top left, that it treats apart, as JPEG does."""

    batched: bool = False
    """True promises that it works on any device, treats each sample of a batch as it would alone,
    and draws from `generator` only. With a `reach`, training then runs it on whole batches."""

    generator: Generator | None = None
    """The CPU generator to draw from. None stands for PyTorch's default one."""

    role: Role | None = None
    """A new image needs the steps that `prepare` an input, but none that `degrade` or `augment`."""

    keeps_units: bool = False
    """Whether black and white stay where they were. A step that degrades or augments keeps them."""

    uniform: bool = False
    """Whether it only multiplies, and every channel alike."""

    decides: bool = False
    """Whether it cuts a map into yes and no, so that probabilities must be taken before it."""

    traceable: bool = True
    """False says that it branches on values, so that an exported graph must begin after it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.batched and "batched" not in vars(cls) and not cls.__module__.startswith("srforge."):
            cls.batched = False  # A user's subclass makes its own promise.

    def drawing_from(self, generator: Generator) -> Self:
        """A copy with this `generator`. A transform that holds others hands it on to them."""
        twin = copy.copy(self)
        twin.generator = generator
        return twin

    @property
    def label(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        options = (f"{k}={v!r}" for k, v in vars(self).items() if k[0] != "_" and k != "binding")
        return f"{self.label}({', '.join(options)})"

    def role_in(self, use: Use) -> Role | None:
        return self.role

    def inverse(self) -> "DataTransform | None":
        """The transform that takes its result back to the units of its input, if there is one."""
        return None

    def written(self, spec: FieldSpec) -> FieldSpec:
        """What it makes of a field."""
        return spec

    def grown(self, size: Size) -> Size:
        """The largest that it can make a picture. Only a step that enlarges need write this."""
        return size._replace(channels=self.written(FieldSpec()).channels or size.channels)

    def links(self) -> Sequence[Link] | None:
        """The fields that it writes. None says that it may change any."""
        return None

    def options_for(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The options with which it makes only these results, each in place under its new name."""
        return {}

    def same_as(self, other: object) -> bool:
        """Whether the other does the same, to whatever fields."""
        return isinstance(other, Transform) and _equal(self._effect(), other._effect())

    def _effect(self) -> object:
        """All that decides its result."""
        return type(self), {name: value for name, value in vars(self).items() if name != "binding"}

    def _require(self, holds: object, option: str, wanted: str) -> None:
        """Refuse the value of an option, which is already stored, unless `holds`."""
        if not holds:
            raise BadValueError(
                f"The {option} of {type(self).__name__} must be {wanted}, "
                f"not {getattr(self, option)!r}."
            ).at(self, f"params.{option}")


class DataTransform(Transform, Bindable):
    """A function of tensors. Write `transform`; `io` binds its parameters and results to fields.

    Given an entry it returns a new entry, and given tensors its result. On a dict of bands it runs
    once for each band.

    >>> class Negate(DataTransform):
    ...     def transform(self, image):
    ...         return -image
    >>> Negate().set_io({"inputs": {"image": "lr"}})(Entry(lr={"red": torch.ones(1)})).lr
    {'red': tensor([-1.])}
    """

    transform: Callable[..., Any]

    per_frame: bool = False
    """True hands frame stacks over as `[..., T, C, H, W]`, so channels are always axis -3."""

    # Made on first use, so a subclass need not call `super().__init__()`.
    @functools.cached_property
    def binding(self) -> Binding:  # type: ignore[override]
        if not hasattr(self, "transform"):
            raise BadTypeError(f"{type(self).__name__} must define transform(self, image).")
        return Binding(type(self).__name__, "transform", Parameters.of(self.transform))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping):
            stack_axes = 4 if self.per_frame and not is_batch(args[0]) else 5
            return self.binding.apply(lambda **inputs: self._run(inputs, stack_axes), args[0], self)
        names = self.binding.parameters.names
        if len(args) > len(names):
            raise BadTypeError(f"{type(self).__name__} takes only {', '.join(names)}.")
        return self._run(dict(zip(names, args, strict=False), **kwargs), 5)

    def __repr__(self) -> str:
        calls = (f"{call.inputs} -> {', '.join(call.outputs)}" for call in self.binding.calls)
        return f"{super().__repr__()}[{'; '.join(calls)}]"

    def links(self) -> list[Link]:
        links, pictorial = [], self.reach is not None or self.keeps_units
        for number, call in enumerate(self.binding.calls):
            reads, alone = tuple(self.binding.required(call).values()), len(call.outputs) == 1
            for result in call.outputs:
                # Of several results, one may be a kernel, and one in place is its own version.
                sources = reads if alone else tuple(sorted(reads, key=result.__ne__))
                picture = pictorial and alone and result not in reads
                links.append(Link(result, sources, picture=picture, call=number))
        return links

    def for_band(self, band: str) -> "DataTransform":
        """The transform to run on one band. Override it where bands are treated differently."""
        return self

    def _run(self, inputs: dict[str, Any], stack_axes: int) -> Any:
        banded = {name: value for name, value in inputs.items() if isinstance(value, Mapping)}
        if not banded:
            return self._run_on_tensors(inputs, stack_axes)
        bands = next(iter(banded.values())).keys()
        if any(value.keys() != bands for value in banded.values()):
            held = "; ".join(f"{name} has {list(value)}" for name, value in banded.items())
            raise BadValueError(
                f"The inputs of {type(self).__name__} need the same bands, but {held}. "
                "Choose them with SelectBands."
            ).at(self, "io.inputs")
        results = {
            band: self.for_band(band)._run(
                inputs | {name: value[band] for name, value in banded.items()}, stack_axes
            )
            for band in bands
        }
        if results and all(isinstance(result, tuple) for result in results.values()):
            columns = zip(*results.values(), strict=True)
            return tuple(dict(zip(bands, column, strict=True)) for column in columns)
        return results

    def _run_on_tensors(self, inputs: dict[str, Any], stack_axes: int) -> Any:
        if not self.per_frame or not any(
            isinstance(value, Tensor) and value.ndim == stack_axes for value in inputs.values()
        ):
            return self.transform(**inputs)

        def swap(tensor: Tensor) -> Tensor:
            return tensor.transpose(-4, -3) if tensor.ndim == stack_axes else tensor

        return map_tensors(swap, self.transform(**map_tensors(swap, inputs)))


class Inverse(DataTransform):
    """Undoes a transform that has an `inverse`, as a model file does to a normalised target."""

    role = "prepare"

    def __init__(self, transform: Transform) -> None:
        inverse = transform.inverse() if isinstance(transform, Transform) else None
        if inverse is None:
            raise BadValueError(f"{transform!r} has no inverse.").at(None, "params.transform")
        self.of, self._inverse = transform, inverse
        self.random, self.reach, self.per_frame = inverse.random, inverse.reach, inverse.per_frame
        self.uniform, self.batched = inverse.uniform, inverse.batched and not inverse.random

    def inverse(self) -> DataTransform | None:
        return self._inverse.inverse()

    def _effect(self) -> object:
        return self._inverse._effect()

    def for_band(self, band: str) -> DataTransform:
        return self._inverse.for_band(band)

    def transform(self, image: Tensor) -> Tensor:
        return self._inverse.transform(image)


class EntryTransform(Transform):
    """A function from entry to entry. Write `transform`, which may add and drop fields."""

    def transform(self, entry: Entry) -> Entry:
        raise BadTypeError(f"{type(self).__name__} must define transform(self, entry).")

    def __call__(self, entry: Mapping[str, Any]) -> Entry:
        # The containers are copied, so the caller's entry and its dicts of bands stay whole.
        result = self.transform(map_tensors(lambda tensor: tensor, Entry(entry)))
        if not isinstance(result, Mapping):
            raise BadTypeError(
                f"{type(self).__name__}.transform must return the entry, "
                f"not {type(result).__name__}."
            ).at(self)
        return Entry(result)


def _equal(first: Any, second: Any) -> bool:
    """`==`, also for what holds arrays or transforms."""
    if isinstance(first, Transform):
        return first.same_as(second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return _equal([*first.items()], [*second.items()])
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    arrays = Tensor | np.ndarray
    return bool(operator.eq(*(v.tolist() if isinstance(v, arrays) else v for v in (first, second))))
