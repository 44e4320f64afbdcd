"""What the adapters of other libraries' metrics share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor

from srforge.data import Parameters
from srforge.errors import (
    BadTypeError,
    BadValueError,
    UserError,
    did_you_mean,
    is_out_of_memory,
    require,
)
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.signature import Inputs
from srforge.metrics.core.stages import Measurement
from srforge.metrics.core.traits import MASK
from srforge.ops.precision import promote

OPTIONS = ("weight", "name", "aggregate")


class LibraryError(UserError, RuntimeError):
    """Another library's metric failed on its inputs."""


class Adapter(Metric, any_inputs=True):
    """A metric whose maths is another library's. It takes no mask."""

    best_min = True
    library: ClassVar[str]
    wrapped: ClassVar[str]
    """The name of the library's class of metrics."""

    def __init__(self, inner: Any, default_name: str, inputs: str, options: dict[str, Any]) -> None:
        for option in options:
            if option not in OPTIONS:
                raise BadTypeError(
                    f"The adapter of {default_name} has no option {option!r}."
                    f"{did_you_mean(option, OPTIONS)} It accepts {', '.join(OPTIONS)}; "
                    f"anything else is for {self.library} itself, under params."
                ).at(None, f"adapt.{option}")
        named: dict[str, Any] = options | {"name": options.get("name") or default_name}
        super().__init__(**named)
        self.inner = inner
        self._declare_inputs(Inputs(Parameters(tuple(inputs))))

    @classmethod
    def recognises(cls, obj: Any) -> bool:
        """Whether `obj` is one of the library's metrics. The library is not imported to ask."""
        return any(
            base.__name__ == cls.wrapped and base.__module__.partition(".")[0] == cls.library
            for base in type(obj).__mro__
        )

    @classmethod
    def _check_wrapped(cls, inner: Any) -> None:
        if not cls.recognises(inner):
            require(cls.library, cls.__name__)
            raise BadTypeError(
                f"{cls.__name__} wraps a {cls.library} metric, not a {type(inner).__name__}."
            ).at(None, "params.inner")

    def set_io(self, io: Mapping[str, Any]) -> Self:
        inputs = io.get("inputs") if isinstance(io, Mapping) else None
        if isinstance(inputs, Mapping) and MASK in inputs:
            raise BadValueError(
                f"{self.name} comes from {self.library}, which knows no masks and would score the "
                f"masked pixels too. Use a built-in metric, or leave {MASK} unbound."
            ).at(None, f"io.inputs.{MASK}")
        return super().set_io(io)

    def train(self, mode: bool = True) -> Self:
        """The library's networks stay in eval mode."""
        self.training = mode
        return self

    def _run_stages(self, inputs: dict[str, Any]) -> Measurement:
        # Library code calls `view`, which fails on other memory layouts.
        tensors = (tensor.contiguous() for tensor in self._for_library(*inputs.values()))
        checks = self._check_values(inputs)
        raw = self.calculate_score(**dict(zip(inputs, tensors, strict=True)))
        return Measurement(raw, checks=checks, pairs=self._unit_pairs(inputs))

    def _for_library(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The inputs in the types that the library should get."""
        return promote(*tensors)

    def _guarded(self, call: Callable[..., Any], *tensors: Tensor) -> Any:
        """Call the library, and say which metric and inputs it failed on."""
        try:
            return call(*tensors)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
            subject = f"inputs of shape {shapes}" if shapes else "its pooled states"
            raise LibraryError(
                f"{self.name} ({self.library}) failed on {subject}: {type(error).__name__}: {error}"
            ).at(self) from error

    def _by_image(self, call: Callable[..., Any], *tensors: Tensor) -> Iterator[Any]:
        for image in zip(*(tensor.split(1) for tensor in tensors), strict=True):
            yield self._guarded(call, *image)

    def _one_number(self, result: Any) -> Tensor:
        if not isinstance(result, Tensor) or result.numel() != 1:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise BadValueError(
                f"{self.name} must give one number, but {self.library} returned {found}. Set the "
                "library's own option that averages over classes or pixels."
            ).at(self, "params")
        return result.reshape(())
