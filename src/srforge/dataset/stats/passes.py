"""The passes of `ops.cpu.statistics`, each with its definition in NumPy to fall back on."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from srforge.ops.primitive import CPU, disable_kernel, load_kernel


def _with_kernel(definition: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(definition)
    def run(*arrays: np.ndarray | None) -> Any:
        if (kernels := load_kernel("statistics", CPU)) is not None:
            try:
                return getattr(kernels, definition.__name__)(*arrays)
            except Exception as error:
                disable_kernel("statistics", CPU, error)
        return definition(*arrays)

    return run


@_with_kernel
def add_counts(labels: np.ndarray, keep: np.ndarray | None, counts: np.ndarray) -> bool:
    """Count each class where `keep` holds. False if a label there is no class."""
    labels = labels if keep is None else labels[keep.astype(bool)]
    if valid := bool(np.isin(labels, np.arange(len(counts))).all()):
        counts += np.bincount(labels.astype(np.int64), minlength=len(counts))
    return valid


@_with_kernel
def add_moments(values: np.ndarray, moments: np.ndarray) -> None:
    """Merge finite values into `(count, mean, squares about the mean)`."""
    if count := len(values):
        shift, share = values.mean(dtype=np.float64) - moments[1], count / (moments[0] + count)
        squares = count * values.var(dtype=np.float64) + shift * shift * moments[0] * share
        moments += count, shift * share, squares
