"""Named, fixed sets of metrics, so that two people who quote one mean the same number."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from srforge.data.spec import LUMA, FieldSpec
from srforge.errors import BadValueError, check_whole, one_of
from srforge.files import full_scale
from srforge.metrics.classification import MCC, Accuracy, F1Score, IoU, Kappa, Precision, Recall
from srforge.metrics.classification.classes import Classes, check_ignore, class_names
from srforge.metrics.containers import LossCombiner, metrics_in
from srforge.metrics.core.calls import fields_of_call
from srforge.metrics.core.metric import Metric
from srforge.metrics.core.scores import MetricScores
from srforge.metrics.image import ERGAS, SAM, SSIM
from srforge.metrics.preparation import AsSaved, Binarized, Prepared, UnitRange
from srforge.metrics.regression import PSNR
from srforge.metrics.wrappers.corrected import CorrectedLoss
from srforge.metrics.wrappers.normalised import NormalisedScore, NormTable
from srforge.metrics.wrappers.prepared import ProtocolMetric

_LUMA = {"rgb": None, "sr-y": "matlab", "sr-y-float": "bt601"}
_CHANNELS = {
    None: "over all channels",
    "matlab": "on BT.601 limited-range luma rounded to 8 bits, as in MATLAB",
    "bt601": "on unrounded BT.601 limited-range luma, also of grey files",
}
_PROBAV_BORDER = 3

Recipe = tuple[list[Metric], Any, str, dict[str, Any]]
"""The metrics, the preparation of their inputs, the method in words, and the settings."""

PHOTOGRAPHIC_PROTOCOLS = tuple(_LUMA)
"""The protocols that round a prediction as saving it would."""
PROTOCOLS = (*PHOTOGRAPHIC_PROTOCOLS, "probav", "multispectral", "binary", "classes")
"""The names that `protocol` takes."""


class ScoringProtocol(LossCombiner):
    """What `protocol` builds: a combiner that can say what it does."""

    def __init__(
        self,
        name: str,
        scale: int | None,
        levels: int | None,
        is_luma: bool = False,
        norms: NormTable | None = None,
        classes: Any = None,
        ignore: int | None = None,
    ) -> None:
        build = {"probav": _probav, "multispectral": _multispectral, "binary": _binary}.get(name)
        if name == "classes":
            recipe = _classes(classes, ignore)
        else:
            recipe = build(scale, levels) if build else _photographic(name, scale, levels, is_luma)
        metrics, preparation, method, _ = recipe
        members = [ProtocolMetric(m, preparation, method, float(m is metrics[0])) for m in metrics]
        super().__init__([*members, NormalisedScore(members[0], norms)] if norms else members)
        self.name, self._scale, self._given_levels = name, scale, levels
        self._preparation, self._method, self._facts = recipe[1:]
        self._is_luma, self._norms, self._classes, self._ignore = is_luma, norms, classes, ignore

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        fields = fields_of_call("A protocol", args, keywords)
        if fields is None or self.name not in _LUMA:
            return super().forward(*args, **keywords)
        reads = cast(Metric, self._members[0]).binding.fields()
        if stored := fields.get(key := f"{reads['y']}_stored"):
            # The target's file has another depth than most of its dataset.
            target = replace(stored[0], channel_names=LUMA if self._is_luma else None)
            return self.fitted_to(target).forward({**fields, key: None})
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
            grey[reads["x"]] = self._preparation.saved_as_grey(x)
        return super().forward({**fields, **grey})

    def fitted_to(self, target: FieldSpec) -> "ScoringProtocol":
        """A protocol like this one, with the levels of the target's files unless they were given.

        A `max_value` of None stands for the largest value of their type. Classes that were given
        only by their number get the target's names.
        """
        levels = round(target.max_value) if target.max_value else None
        if self.name in _LUMA:
            dtype = target.dtype or torch.uint8
            white = round(full_scale(dtype, None if dtype == torch.uint8 else levels))
            levels = white if white > 1 else 0
        levels = levels if self._given_levels is None else self._given_levels
        is_luma = target.channel_names == LUMA
        named = target.classes and self._classes == len(target.classes)
        classes = target.classes if named else self._classes
        options = self._scale, levels, is_luma, self._norms, classes, self._ignore
        fitted = ScoringProtocol(self.name, *options)
        fitted.weight, fitted._given_levels = self.weight, self._given_levels
        for new, own in zip(metrics_in(fitted), metrics_in(self), strict=True):
            new.name, new.weight, new.binding = own.name, own.weight, own.binding
        return fitted

    def fit_to(self, target: FieldSpec) -> None:
        """Become `fitted_to(target)`, for a dataset's floats: only rounding and names follow it."""
        if self.name in _LUMA or (target.classes and self._classes == len(target.classes)):
            fitted = self.fitted_to(replace(target, max_value=target.max_value or 1))
            self.members, self._members = fitted.members, fitted._members
            self._preparation, self._method = fitted._preparation, fitted._method
            self._facts, self._is_luma = fitted._facts, fitted._is_luma

    def describe(self, integers: bool = True) -> dict[str, Any]:
        """The name, the metrics, the settings and a sentence that states them, ready for JSON.

        Without `integers`, it leaves out how it scales them, for images that came as floats.
        """
        method = self._method
        if integers and isinstance(self._preparation, UnitRange):
            levels = self._preparation.levels
            white = levels if levels > 255 else "the largest value of their type"
            method += f", with integers divided by {white}"
        names = [metric.name for metric in metrics_in(self)]
        *first, last = names[:-1] if self._norms else names
        sentence = f"{', '.join(first)} and {last} {method}."
        if self._norms:
            sentence += (
                f" {names[-1]} is the mean of each image's value in {self._norms.path.name} "
                f"divided by its {names[0]}."
            )
        return {"name": self.name, "metrics": names, **self._facts, "description": sentence}


def protocol(
    name: str,
    scale: int | None = None,
    levels: int | None = None,
    norm: str | Path | None = None,
    classes: Classes | None = None,
    ignore: int | None = None,
) -> ScoringProtocol:
    """The metrics of a protocol. The first has weight 1, and the others are only watched.

    Images are floats in [0, 1], or integers as files store them. `levels` is the stored value of
    white. `rgb`, `sr-y` and `sr-y-float` clamp and round predictions to it (255 unless given, and
    0 for no rounding), so that a prediction scores as its saved file does. `scale` is the border
    that the `sr-y` protocols crop, and the resolution ratio in ERGAS. `norm` is a file of a
    baseline's PSNR on each sample, such as PROBA-V's `norm.csv`, and adds the metric `score`.
    `classes`, their number or names, and the label to `ignore` are for the protocol `classes`.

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
    if norm is not None and name in ("binary", "classes"):
        raise BadValueError(
            f"A norm is divided by each image's PSNR, which the protocol {name} lacks. "
            "Leave it out."
        ).at(None, "params.norm")
    if name != "classes" and (classes, ignore) != (None, None):
        raise BadValueError(
            f"The protocol {name} has no classes and ignores no label. Choose the protocol classes."
        ).at(None, "params.name")
    norms = None if norm is None else NormTable(norm)
    return ScoringProtocol(name, scale, levels, False, norms, classes, ignore)


def _photographic(name: str, scale: int | None, given_levels: int | None, is_luma: bool) -> Recipe:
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
    facts = {"scale": scale, "luma": luma, "crop_border": border, "levels": levels or None}
    return [PSNR(saved.peak), SSIM(data_range=saved.peak)], saved, "; ".join(steps), facts


def _probav(scale: int | None, levels: int | None) -> Recipe:
    metrics: list[Metric] = [
        CorrectedLoss(base, border=_PROBAV_BORDER, name=f"c{base.name}")
        for base in (PSNR(), SSIM())
    ]
    method = (
        f"as in ESA's PROBA-V challenge: the best of all shifts up to {_PROBAV_BORDER} pixels, "
        f"over clear pixels, with the mean brightness difference removed; peak 1"
    )
    facts = {"crop_border": _PROBAV_BORDER, "levels": levels or None}
    return metrics, UnitRange(levels or 0), method, facts


def _multispectral(scale: int | None, levels: int | None) -> Recipe:
    method = f"over all bands; SAM in radians; ERGAS at scale {scale or 1}; peak 1"
    facts = {"scale": scale or 1, "levels": levels or None}
    return [PSNR(), SSIM(), SAM(), ERGAS(scale or 1)], UnitRange(levels or 0), method, facts


def _binary(scale: int | None, levels: int | None) -> Recipe:
    metrics: list[Metric] = [F1Score(), IoU(), Precision(), Recall(), MCC()]
    method = "of the positive class, pooled over all pixels; positive from half the full scale"
    return metrics, Binarized(levels or 0), method, {"levels": levels or None}


def _classes(classes: Any, ignore: int | None) -> Recipe:
    if classes is None:
        raise BadValueError(
            "The protocol classes needs the number of classes or their names, as in classes: 6 "
            "in a config, or --classes 6."
        ).at(None, "params.classes")
    names = class_names("The protocol classes", classes)
    check_ignore("The protocol classes", ignore)
    kinds = {"mIoU": IoU, "OA": Accuracy, "Kappa": Kappa}
    kinds |= {"mF1": F1Score, "mPrecision": Precision, "mRecall": Recall}
    metrics: list[Metric] = [k(classes=names, ignore=ignore, name=n) for n, k in kinds.items()]
    method = (
        f"of {len(names)} classes, pooled over all pixels"
        f"{'' if ignore is None else f' but those labelled {ignore}'}; "
        "means are over the classes that the target or the prediction has"
    )
    return metrics, Prepared, method, {"classes": list(names), "ignore": ignore}
