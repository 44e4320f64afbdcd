"""`adapt`: choose the adapter for an object."""

from typing import Any

from srforge.errors import BadTypeError
from srforge.metrics.adapters.adapter import OPTIONS
from srforge.metrics.adapters.pyiqa import PyIQAAdapter
from srforge.metrics.adapters.torchmetrics import TorchMetricAdapter
from srforge.metrics.core.criterion import Criterion

_ADAPTERS = (TorchMetricAdapter, PyIQAAdapter)


def adapter_options(maker: Any) -> tuple[str, ...]:
    """The options of `adapt`, if this class or function is of a library that has an adapter."""
    origins = maker.__mro__ if isinstance(maker, type) else [maker]
    libraries = {(getattr(each, "__module__", None) or "").partition(".")[0] for each in origins}
    return OPTIONS if any(adapter.library in libraries for adapter in _ADAPTERS) else ()


def adapt(obj: Any, **options: Any) -> Any:
    """Wrap a torchmetrics or pyiqa metric, and return anything else as it is.

    The options are `weight`, `name` and `aggregate`.
    """
    for adapter in _ADAPTERS:
        if adapter.recognises(obj):
            return adapter(obj, **options)
    if options:
        remedy = "Give them to its constructor, under params." * isinstance(obj, Criterion)
        raise BadTypeError(
            f"{type(obj).__name__} is not a torchmetrics or pyiqa metric, so the adapter options "
            f"{', '.join(options)} cannot apply to it. {remedy or 'Remove them.'}"
        ).at(None, "adapt")
    return obj
