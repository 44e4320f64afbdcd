"""Label maps that a yes/no metric would misread as having nothing positive."""

from pathlib import Path

import torch
from torch import Tensor

from srforge.errors import BadFileError


def check_yes_or_no(labels: Tensor, valid: Tensor | None, path: Path, is_target: bool) -> None:
    """Refuse a map that is neither 0 and 1, nor positive from half its type's range."""
    if labels.is_floating_point() or labels.dtype == torch.bool:
        return
    half = 2**15 if labels.dtype == torch.uint16 else 2**7
    values = labels.int()
    if valid is not None and valid.shape == values.shape:
        values = values * valid
    largest = int(values.max())
    # A prediction may be faint probabilities, but hardly ones that end at 255.
    if 1 < largest < half and (is_target or largest == 255):
        raise BadFileError(
            f"The largest value in {path} is {largest}, so nothing in it would count as positive. "
            "These metrics take maps of yes and no, not several classes. Give the value of yes "
            "with --max-value."
        )
    if is_target and largest == 255 and values[values < 255].sum() == (values == 1).sum() > 0:
        raise BadFileError(
            f"{path} holds 0, 1 and 255, so it is unclear which is positive. If 255 means "
            "'ignore', leave those pixels out with --mask; if it means yes, add "
            "--max-value 255."
        )


def check_survives_scaling(labels: Tensor, path: Path) -> None:
    """Beside metrics of images, a map is divided by 255, after which its 1 is no longer yes."""
    if not labels.is_floating_point() and labels.dtype != torch.bool and labels.int().max() == 1:
        raise BadFileError(
            f"{path} holds 0 and 1, which beside metrics of images would be read as nearly black. "
            "Score the yes/no metrics on their own, or add --max-value 1."
        )
