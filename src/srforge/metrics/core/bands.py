"""Inputs that are dicts of bands."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from srforge.errors import BadTypeError, BadValueError

Inputs = dict[str, Any]
_PLAIN = {Tensor, type(None)}


def band_dicts(inputs: Inputs) -> list[str]:
    """The inputs that are dicts of bands."""
    if set(map(type, inputs.values())) <= _PLAIN:
        return []
    return [
        name
        for name, value in inputs.items()
        if isinstance(value, Mapping) and all(isinstance(band, Tensor) for band in value.values())
    ]


def require_dicts(metric: object, owner: str, inputs: Inputs, whole: dict[str, bool]) -> None:
    """Refuse a tensor for an input that takes only a dict."""
    for name, required in whole.items():
        if required and inputs[name] is not None and not isinstance(inputs[name], dict):
            raise BadTypeError(
                f"{owner} needs a dict of bands for {name!r}, not a {type(inputs[name]).__name__}."
            ).at(metric, "io")


def common_bands(inputs: Inputs, banded: list[str], owner: str, reported: set[str]) -> Inputs:
    """Keep the bands that all dicts share, in the first one's order. Warn once of each other."""
    dicts = [inputs[name] for name in banded]
    common = [band for band in dicts[0] if all(band in each for each in dicts)]
    if not common:
        held = "; ".join(f"{name} has {list(inputs[name])}" for name in banded)
        raise BadValueError(f"{owner} found no band to score: {held}. Name the bands alike.")
    unmatched = [f"{name}[{b!r}]" for name in banded for b in inputs[name] if b not in common]
    if not reported.issuperset(unmatched):
        reported.update(unmatched)
        message = f"{owner} skips bands that not every input has: {', '.join(unmatched)}."
        warnings.warn(message, stacklevel=2)
    return inputs | {name: {band: inputs[name][band] for band in common} for name in banded}


def split(inputs: Inputs, banded: list[str] | None = None) -> dict[Any, Inputs]:
    """The inputs of each of the common bands. Plain tensors are the one band None."""
    banded = banded or band_dicts(inputs)
    keys = inputs[banded[0]] if banded else [None]
    return {band: inputs | {name: inputs[name][band] for name in banded} for band in keys}


def each_band(function: Callable[[Inputs], Inputs], inputs: Inputs) -> Inputs:
    """Apply a function to the inputs of each band, and put the bands together again."""
    if not (banded := band_dicts(inputs)):
        return function(inputs)
    results = {band: function(each) for band, each in split(inputs, banded).items()}
    first = next(iter(results.values()))
    return first | {name: {band: each[name] for band, each in results.items()} for name in banded}
