"""How the CPU kernels and their parts are compiled."""

from collections.abc import Callable
from typing import Any

import numba

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}

_njit: Any = numba.njit  # Its type hints lack the options that make small parts compile faster.

inline = _njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
subroutine = _njit(no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable[..., Any], any_order: bool = False) -> Any:
    """Compile a function that Python calls. With `any_order`, its sums may be regrouped."""
    options = _OPTIONS | {"nogil": True, "fastmath": {"reassoc"} if any_order else False}
    return _cached(lambda cache: _njit(function, cache=cache, **options))


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that kernels call by its `address`, and so need not compile again."""
    return _cached(lambda cache: numba.cfunc(signature, cache=cache, error_model="numpy")(function))


def _cached(build: Callable[[bool], Any]) -> Any:
    try:
        return build(True)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return build(False)
