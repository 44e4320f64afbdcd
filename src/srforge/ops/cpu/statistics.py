"""Single passes over the flat arrays of a dataset."""

import numpy as np

from srforge.ops.cpu.compiling import kernel

_BLOCK = 1 << 12  # Values that stay in the processor's cache between two passes.
_HISTOGRAMS = 4  # Neighbours count apart, so that a run of one label does not wait for itself.


@kernel
def add_counts(labels: np.ndarray, keep: np.ndarray | None, counts: np.ndarray) -> bool:
    """Count each class where `keep` holds. False if a label there is no class."""
    classes = len(counts)
    found = np.zeros((_HISTOGRAMS, classes), np.int64)
    for index in range(len(labels)):
        kept = True if keep is None else keep[index]
        label = labels[index] if kept else labels.dtype.type(0)
        if not 0 <= label < classes or label != np.int64(label):
            return False
        found[np.uint64(index % _HISTOGRAMS), np.uint64(label)] += kept
    for histogram in found:
        for label in range(classes):
            counts[label] += histogram[label]
    return True


def _add_moments(values: np.ndarray, moments: np.ndarray) -> None:
    """Merge finite values into `(count, mean, squares about the mean)`.

    Each block is taken about its own mean (Chan et al. 1979), so that no offset cancels.
    """
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        total = squares = 0.0
        for index in range(len(block)):
            total += block[index]
        mean = total / len(block)
        for index in range(len(block)):
            squares += (block[index] - mean) ** 2
        before, shift = moments[0], mean - moments[1]
        moments[0] += len(block)
        moments[1] += shift * (len(block) / moments[0])
        moments[2] += squares + shift * shift * before * len(block) / moments[0]


add_moments = kernel(_add_moments, any_order=True)
