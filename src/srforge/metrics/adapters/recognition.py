"""`adapt`: choose the adapter for an object."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from srforge.data import Bindable, Parameters
from srforge.errors import BadTypeError
from srforge.metrics.adapters.adapter import OPTIONS
from srforge.metrics.adapters.modules import TORCH_LOSSES, LossAdapter
from srforge.metrics.adapters.pyiqa import PyIQAAdapter
from srforge.metrics.adapters.torchmetrics import TorchMetricAdapter
from srforge.metrics.core.criterion import Criterion

_ADAPTERS = (TorchMetricAdapter, PyIQAAdapter)


def adapter_options(maker: Any) -> tuple[str, ...]:
    """The options of `adapt`, if this class or function is of a library that has an adapter."""
    origins = maker.__mro__ if isinstance(maker, type) else [maker]
    modules = {getattr(each, "__module__", None) or "" for each in origins}
    libraries = {module.partition(".")[0] for module in modules}
    known = TORCH_LOSSES in modules or any(adapter.library in libraries for adapter in _ADAPTERS)
    return OPTIONS if known else ()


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


def adapt_node(obj: Any, io: Mapping[str, Any], /, **options: Any) -> Any:
    """`adapt`, and also wrap a plain module whose node in a config fits only a loss."""
    inputs = io.get("inputs")
    if _is_plain(obj) and "outputs" not in io:
        bound = set(inputs) if isinstance(inputs, Mapping) else set()
        if options or ("y" in bound and not bound <= set(Parameters.of(obj.forward).names)):
            return LossAdapter(obj, **options)
    return adapt(obj, **options)


def as_metric(obj: Any) -> Any:
    """What stands in the place of a metric. There, any plain module is a loss."""
    module = obj.original_module() if hasattr(obj, "original_module") else obj
    if not _is_plain(module):
        return adapt(obj)
    metric = LossAdapter(module)
    if module is not obj:  # Its io fitted its own parameters, so a config has bound it as a model.
        bound, own = obj.binding.calls[0].inputs, obj.binding.required()
        names = zip("xy", own or obj.binding.parameters.names, strict=False)
        metric.set_io({"inputs": {ours: bound[name] for ours, name in names if name in bound}})
    return metric


def _is_plain(obj: Any) -> bool:
    known = isinstance(obj, Bindable | Criterion) or any(a.recognises(obj) for a in _ADAPTERS)
    return isinstance(obj, nn.Module) and not known
