"""From the fields of any task to plain pictures."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from srforge.data import FieldSpec
from srforge.evaluation.results import Bands, View
from srforge.files import to_grey
from srforge.metrics.core.traits import Traits
from srforge.transform.pictures import is_kernel

_PLAIN, _UNKNOWN = Traits(), FieldSpec()


def view_of(
    target: Any,
    predictions: Mapping[str, Any],
    valid: Any,
    classes: bool,
    inputs: Mapping[str, Any] | None = None,
    lead: Traits = _PLAIN,
    labels: FieldSpec = _UNKNOWN,
) -> View | None:
    """Pictures of batches of one sample, in the bands that all have. None if there are none.

    `target` is None where there is none. `inputs` are the fields that a model was given, with their
    masks and `alphas`, and `lead` is what the metric that ranks declares.
    """
    truth, masks = _bands(target), _bands(valid)
    made = {method: _bands(value) for method, value in predictions.items()}
    every = [*([] if target is None else [truth]), *made.values()]
    palette = getattr(labels.colours or labels.legend, "palette", ())
    empty: dict[str, Bands] = {method: {} for method in made}
    view = View({}, empty, {}, classes, _inputs(inputs or {}), lead, palette)
    for band in [band for band in every[0] if all(band in each for each in every)]:
        images, mask = [each[band] for each in every], masks.get(band, masks.get(""))
        channels = len(images[0])
        if target is None and len({image.shape for image in images}) > 1:
            return None
        # A target may have the few rows and columns more that the scale did not divide.
        height, width = (min(image.shape[axis] for image in images) for axis in (1, 2))
        if classes:
            images = [i.argmax(0, keepdim=True).float() if len(i) > 1 else i for i in images]
        else:
            images = [to_grey(i) if (len(i), channels) == (3, 1) else i for i in images]
            if any(len(image) != channels for image in images):
                return None
        if mask is not None:
            if mask.shape[1] < height or mask.shape[2] < width:
                return None
            view.valid[band] = (mask[:, :height, :width] != 0).all(0)
        if target is not None and lead.ignore is not None:
            labelled = images[0][0, :height, :width] != lead.ignore
            view.valid[band] = labelled & view.valid.get(band, True)
        holders = [*([] if target is None else [view.target]), *view.predictions.values()]
        for holder, image in zip(holders, images, strict=True):
            holder[band] = image[:, :height, :width]
    return view if all(view.predictions.values()) else None


def _inputs(batch: Mapping[str, Any]) -> dict[str, Bands]:
    """Each of a model's input images and frames, with NaN where its mask is 0."""
    found: dict[str, Bands] = {}
    alphas = batch.get("alphas")
    for field in (field for field in batch if not (field.endswith("_mask") or is_kernel(field))):
        masks = _by_band(batch.get(f"{field}_mask"))
        for band, value in _by_band(batch.get(field)).items():
            if value.ndim not in (4, 5):
                continue
            image, mask = value[0].detach().cpu().float(), masks.get(band)
            if mask is not None and mask.ndim == value.ndim and mask.shape[2:] == value.shape[2:]:
                image = image.where((mask[0].cpu() != 0).all(0), torch.nan)
            if image.ndim == 3:
                found.setdefault(field, {})[band] = image
                continue
            for index, frame in enumerate(image.unbind(1)):
                if alphas is None or alphas.shape[1] != image.shape[1] or alphas[0, index] > 0:
                    found.setdefault(f"{field} {index + 1}", {})[band] = frame
    return found


def _by_band(value: Any) -> dict[str, Tensor]:
    bands = value if isinstance(value, Mapping) else {"": value}
    return {str(band): each for band, each in bands.items() if isinstance(each, Tensor)}


def _bands(value: Any) -> Bands:
    return {
        band: each[0].detach().cpu().float().reshape(-1, *each.shape[-2:])
        for band, each in _by_band(value).items()
        if each.ndim in (3, 4)
    }
