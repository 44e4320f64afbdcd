"""Named, fixed sets of metrics, so that two people who quote one mean the same number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from srforge.data.spec import LUMA, FieldSpec
from srforge.errors import BadValueError, check_whole, one_of
from srforge.metrics.classification import MCC, F1Score, IoU, Precision, Recall
from srforge.metrics.containers import LossCombiner
from srforge.metrics.core.criterion import fields_of_call
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.scores import MetricScores
from srforge.metrics.image import ERGAS, SAM, SSIM
from srforge.metrics.preparation import AsSaved, Binarized, UnitRange
from srforge.metrics.regression import PSNR
from srforge.metrics.wrappers.corrected import CorrectedLoss

_LUMA = {"rgb": None, "sr-y": "matlab", "sr-y-float": "bt601"}
_CHANNELS = {
    None: "over all channels",
    "matlab": "on BT.601 limited-range luma rounded to 8 bits, as in MATLAB",
    "bt601": "on unrounded BT.601 limited-range luma, also of grey files",
}
_PROBAV_BORDER = 3

PHOTOGRAPHIC_PROTOCOLS = tuple(_LUMA)
PROTOCOLS = (*PHOTOGRAPHIC_PROTOCOLS, "probav", "multispectral", "binary")


class ScoringProtocol(LossCombiner):
    """What `protocol` builds: a combiner that can say what it does."""

    given_levels: int | None = None

    def __init__(
        self, name: str, metrics: Sequence[Metric], preparation: Any, method: str, **facts: Any
    ) -> None:
        for index, metric in enumerate(metrics):
            metric.weight, metric.preparation = float(index == 0), preparation
        super().__init__(metrics)
        self.name, self._method, self._facts = name, method, facts

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        fields = fields_of_call("A protocol", args, keywords)
        if fields is None or self.name not in _LUMA:
            return super().forward(*args, **keywords)
        lead = next(self.terms())[0]
        reads = lead.binding.fields()
        if not fields.get(f"{reads['y']}_grey"):
            return super().forward(fields)
        # A dataset repeated the target's grey file to RGB. It is scored as that file would be.
        repeated = [fields.get(reads[name]) for name in ("y", "y_mask")]
        grey = {
            reads[name]: value[:, :1]
            for name, value in zip(("y", "y_mask"), repeated, strict=True)
            if value is not None and value.ndim == 4
        }
        x = fields.get(reads["x"])
        if self.name == "sr-y-float" and isinstance(x, Tensor) and x.shape[1:-2] == (3,):
            grey[reads["x"]] = lead.preparation.saved_as_grey(x)
        return super().forward({**fields, **grey})

    def fit_to(self, target: FieldSpec) -> None:
        """Round to the levels of the target's files, unless they were given, as `score` does."""
        if self.name not in _LUMA:
            return
        levels = self.given_levels
        if levels is None and target.dtype not in (None, torch.uint8):
            levels = round(target.max_value or 0) if target.is_scaled else 0
        fitted = _photographic(
            self.name, self._facts["scale"], levels, target.channel_names == LUMA
        )
        self._method, self._facts = fitted._method, fitted._facts
        for own, new in zip(self.metrics(), fitted.metrics(), strict=True):
            own.preparation, own.data_range = new.preparation, new.data_range

    def describe(self) -> dict[str, Any]:
        """The name, the metrics, the settings and a sentence that states them, ready for JSON."""
        names = [metric.name for metric in self.metrics()]
        listed = f"{', '.join(names[:-1])} and {names[-1]}"
        sentence = f"{listed} {self._method}."
        return {"name": self.name, "metrics": names, **self._facts, "description": sentence}


def protocol(name: str, scale: int | None = None, levels: int | None = None) -> ScoringProtocol:
    """The metrics of a protocol. The first has weight 1, and the others are only watched.

    Images are floats in [0, 1], or integers as files store them. `levels` is the stored value of
    white. `rgb`, `sr-y` and `sr-y-float` clamp and round predictions to it (255 unless given, and
    0 for no rounding), so that a prediction scores as its saved file does. `scale` is the border
    that the `sr-y` protocols crop, and the resolution ratio in ERGAS.

    >>> print(protocol("sr-y-float", scale=2).describe()["description"].replace("; ", "\\n"))
    PSNR and SSIM on unrounded BT.601 limited-range luma, also of grey files
    2 pixels cropped from each side
    predictions clamped and rounded to 0..255.
    """
    one_of("protocol", "name", name, PROTOCOLS)
    if scale is not None:
        check_whole(f"The protocol {name}", "scale", scale, minimum=1)
    if levels is not None:
        check_whole(f"The protocol {name}", "levels", levels, minimum=0)
    if name in _LUMA:
        return _photographic(name, scale, levels)
    if name == "binary":
        return _binary(levels)
    return _probav(levels) if name == "probav" else _multispectral(scale or 1, levels)


def _photographic(
    name: str, scale: int | None, given_levels: int | None, is_luma: bool = False
) -> ScoringProtocol:
    luma, levels = _LUMA[name], 255 if given_levels is None else given_levels
    if luma and scale is None:
        raise BadValueError(
            f"The protocol {name} crops as many pixels as the enlargement factor, so it needs the "
            "scale, such as 2 or 4."
        ).at(None, "params.scale")
    border = scale if luma and scale else 0
    saved = AsSaved(name, levels, None if is_luma else luma, border)
    steps = [
        _CHANNELS[luma],
        f"{border} pixel{'s' * (border > 1)} cropped from each side"
        if border
        else "nothing cropped",
        f"predictions clamped and rounded to 0..{levels}" if levels else "predictions not rounded",
    ]
    metrics = [PSNR(data_range=saved.peak), SSIM(data_range=saved.peak)]
    facts = {"scale": scale, "luma": luma, "crop_border": border, "levels": levels or None}
    built = ScoringProtocol(name, metrics, saved, "; ".join(steps), **facts)
    built.given_levels = given_levels
    return built


def _probav(levels: int | None) -> ScoringProtocol:
    metrics = [
        CorrectedLoss(base, border=_PROBAV_BORDER, name=f"c{base.name}")
        for base in (PSNR(), SSIM())
    ]
    method = (
        f"as in ESA's PROBA-V challenge: the best of all shifts up to {_PROBAV_BORDER} pixels, "
        f"over clear pixels, with the mean brightness difference removed; {_scaling(levels)}"
    )
    facts = {"crop_border": _PROBAV_BORDER, "levels": levels or None}
    return ScoringProtocol("probav", metrics, UnitRange(levels or 0), method, **facts)


def _multispectral(scale: int, levels: int | None) -> ScoringProtocol:
    metrics = [PSNR(), SSIM(), SAM(), ERGAS(scale)]
    method = f"over all bands; SAM in radians; ERGAS at scale {scale}; {_scaling(levels)}"
    facts = {"scale": scale, "levels": levels or None}
    return ScoringProtocol("multispectral", metrics, UnitRange(levels or 0), method, **facts)


def _binary(levels: int | None) -> ScoringProtocol:
    metrics = [F1Score(), IoU(), Precision(), Recall(), MCC()]
    method = "of the positive class, pooled over all pixels; positive from half the full scale"
    return ScoringProtocol("binary", metrics, Binarized(levels or 0), method, levels=levels or None)


def _scaling(levels: int | None) -> str:
    white = levels if levels and levels > 255 else "the largest value of their type"
    return f"peak 1, with integers divided by {white}"
