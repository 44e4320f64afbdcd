"""How the CPU kernels and their parts are compiled."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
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
    return _cached(functools.partial(_njit, **options), function)


def callback(function: Callable[..., Any], signature: Any) -> int:
    """Compile a function that kernels call by its address, and so need not compile again."""
    compiled = _cached(functools.partial(numba.cfunc, signature, error_model="numpy"), function)
    _callbacks.append(compiled)
    return compiled.address


def _cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    # numba names a cache after its function. It would miss a change in another file, and may swap
    # two variants of a closure if two processes save them at once.
    variant = [cell.cell_contents for cell in function.__closure__ or ()]
    names = [getattr(value, "__name__", str(value)) for value in variant]
    function.__qualname__ = "_".join([function.__qualname__, *names, _digest_of_sources()])
    try:
        return decorator(cache=True)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return decorator(cache=False)(function)


@functools.cache
def _digest_of_sources() -> str:
    folder = Path(__file__).parent
    sources = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"
