"""From the fields of any task to plain pictures."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from srforge.evaluation.results import View
from srforge.files import to_grey


def view_of(
    target: Any,
    predictions: Mapping[str, Any],
    valid: Any,
    classes: bool,
    inputs: Mapping[str, Any] | None = None,
) -> View | None:
    """Pictures of batches of one sample. Of a dict of bands, the first that all have is shown."""
    band = None
    if isinstance(target, Mapping):
        banded = [each for each in predictions.values() if isinstance(each, Mapping)]
        band = next((b for b in target if all(b in each for each in banded)), None)

    def picture(value: Any) -> Tensor | None:
        value = value.get(band) if isinstance(value, Mapping) else value
        if not isinstance(value, Tensor) or value.ndim not in (3, 4):
            return None
        return value[0].detach().cpu().float().reshape(-1, *value.shape[-2:])

    truth = picture(target)
    made = {name: p for name, value in predictions.items() if (p := picture(value)) is not None}
    if truth is None or len(made) < len(predictions):
        return None
    if not classes and any(
        len(p) != len(truth) and (len(p), len(truth)) != (3, 1) for p in made.values()
    ):
        return None
    # A target may have the few rows and columns more that the scale did not divide.
    height, width = (min(p.shape[axis] for p in [truth, *made.values()]) for axis in (1, 2))

    def fitted(image: Tensor) -> Tensor:
        image = image[:, :height, :width]
        if classes:
            return (image.argmax(0, keepdim=True) if len(image) > 1 else image).float()
        return to_grey(image) if (len(image), len(truth)) == (3, 1) else image

    mask = picture(valid)
    if mask is not None and (mask.shape[1] < height or mask.shape[2] < width):
        return None
    given = {name: picture(value) for name, value in (inputs or {}).items()}
    return View(
        fitted(truth),
        {name: fitted(image) for name, image in made.items()},
        None if mask is None else (mask[:, :height, :width] != 0).all(0),
        classes,
        {n: p for n, p in given.items() if p is not None and p.shape[1:] == (height, width)},
        band,
    )
