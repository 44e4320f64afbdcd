"""How often each class occurs, and the weights that balance them."""

import warnings

import numpy as np
import torch
from torch import Tensor

from srforge.dataset.base import Samples
from srforge.dataset.stats.passes import add_counts
from srforge.dataset.stats.samples import flat, walk
from srforge.errors import BadValueError, check_whole, one_of


def class_counts(
    dataset: Samples,
    field: str = "target",
    num_classes: int = 2,
    *,
    ignore_index: int | None = None,
    mask_field: str | None = None,
) -> Tensor:
    """The number of elements of each class in `field`, as float64, after the dataset's transforms.

    Labels equal to `ignore_index`, and those where `mask_field` is 0, are left out.

    >>> class_counts([{"target": torch.tensor([0, 1, 1, 255])}], ignore_index=255)
    tensor([1., 2.], dtype=torch.float64)
    """
    check_whole("Counting classes", "num_classes", num_classes, 1, 65536)
    counts = np.zeros(num_classes, np.int64)
    for sample in walk(dataset):
        labels = sample.array(field)
        keep = sample.valid(field, mask_field, labels.shape)
        if ignore_index is not None:
            keep = labels != ignore_index if keep is None else keep & (labels != ignore_index)
        if not add_counts(flat(labels), None if keep is None else flat(keep), counts):
            raise _refusal(labels if keep is None else labels[keep], num_classes, field, sample)
    return torch.from_numpy(counts).double()


def _refusal(labels: np.ndarray, classes: int, field: str, sample: object) -> BadValueError:
    labels = labels.astype(np.float64).ravel()
    where = f"The field {field!r} of {sample} holds"
    if (fractional := labels[~np.isfinite(labels) | (labels != np.floor(labels))]).size:
        return BadValueError(
            f"{where} {fractional[0]:g}, which is not an integer class index. Read the field as "
            f"labels (labels: [{field}]), or threshold it with a transform."
        ).at(None, "params.field")
    outside = int(labels[(labels < 0) | (labels >= classes)][0])
    return BadValueError(
        f"{where} the label {outside}, outside the classes 0 to {classes - 1}. Raise num_classes, "
        f"skip it with ignore_index: {outside}, or give the dataset a label_map such as "
        f"{{{outside}: 1}}."
    ).at(None, "params.num_classes")


def get_class_weights(
    dataset: Samples,
    field: str = "target",
    num_classes: int = 2,
    ignore_index: int | None = None,
    scheme: str = "inverse_freq",
    *,
    mask_field: str | None = None,
) -> list[float]:
    """One weight per class, for the `class_weights` of a cross-entropy.

    With `K` classes whose shares are `p`, the weight of class `c` is `1 / (K p_c)` under
    `inverse_freq`, `1 / (√p_c Σ √p_j)` under `inverse_sqrt_freq` and `K p_c` under
    `proportional`. A class that is absent counts as one element, with a warning.

    >>> get_class_weights([{"target": torch.tensor([0, 0, 0, 0, 1])}])
    [0.625, 2.5]
    """
    schemes = ("inverse_freq", "inverse_sqrt_freq", "proportional")
    one_of("get_class_weights", "scheme", scheme, schemes)
    counts = class_counts(
        dataset, field, num_classes, ignore_index=ignore_index, mask_field=mask_field
    )
    if not counts.any():
        raise BadValueError(
            f"No label was counted in the field {field!r}: the dataset is empty, or every "
            "element is masked or ignored."
        ).at(None, "params.field")
    if absent := (counts == 0).nonzero().flatten().tolist():
        warnings.warn(
            f"The classes {absent} never occur in the field {field!r}. "
            "Each is counted once, to keep its weight finite.",
            stacklevel=2,
        )
    counts = counts.clamp(min=1)
    total = counts.sum()
    if scheme == "inverse_freq":
        return (total / (num_classes * counts)).tolist()
    if scheme == "proportional":
        return (num_classes * counts / total).tolist()
    return (total / (counts.sqrt() * counts.sqrt().sum())).tolist()
