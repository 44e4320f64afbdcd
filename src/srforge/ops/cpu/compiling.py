"""How the CPU kernels and their parts are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import numba

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}

_njit: Any = numba.njit  # Its type hints lack the options that make small parts compile faster.

_callbacks: list[Any] = []  # An address does not keep its code alive.

inline = _njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
subroutine = _njit(no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable[..., Any], any_order: bool = False) -> Any:
    """Compile a function that Python calls. With `any_order`, its sums may be regrouped."""
    options = _OPTIONS | {"nogil": True, "fastmath": {"reassoc"} if any_order else False}
    return _cached(lambda cache: _njit(function, cache=cache, **options))


def callback(function: Callable[..., Any], signature: Any) -> int:
    """Compile a function that kernels call by its address, and so need not compile again."""
    compile_ = functools.partial(numba.cfunc, signature, error_model="numpy")
    _callbacks.append(_cached(lambda cache: compile_(cache=cache)(function)))
    return _callbacks[-1].address


def _cached(build: Callable[[bool], Any]) -> Any:
    try:
        return build(True)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return build(False)
