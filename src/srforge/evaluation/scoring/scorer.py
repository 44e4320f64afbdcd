"""Score one sample's files, giving each protocol and metric the values that it takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge import files
from srforge.data import FieldSpec, map_tensors
from srforge.distributed import World
from srforge.errors import BadValueError, UserError
from srforge.evaluation.description import described_parts, parts_of
from srforge.evaluation.report.views import view_of
from srforge.evaluation.results import View
from srforge.evaluation.scoring.label_maps import BinaryMaps
from srforge.evaluation.scoring.listing import LR, TARGET, Sample, path_of
from srforge.evaluation.scoring.stored import Reading, SampleReader, Stored
from srforge.metrics import (
    PHOTOGRAPHIC_PROTOCOLS,
    Criterion,
    LossCombiner,
    MetricScores,
    metrics_in,
    terms_in,
    traits_of,
)
from srforge.metrics import protocol as named_protocol
from srforge.metrics.classification.classes import Classes
from srforge.metrics.fidelity import LARGEST_UNIT_VALUE
from srforge.metrics.protocols import ScoringProtocol

Read = dict[Reading, Stored]


class Scorer:
    """A protocol, a list of metrics, or both. Each part scores as it would alone."""

    def __init__(
        self,
        protocol: str | None,
        scale: int | None,
        metrics: Any,
        spec: FieldSpec,
        **options: Any,
    ) -> None:
        if scale is not None and metrics is not None and protocol is None:
            raise BadValueError(
                "The scale belongs to a protocol, and a list of metrics would ignore it. Give them "
                "their own options, such as '{_target: PSNR, params: {crop_border: 4}}' or "
                "'{_target: ERGAS, params: {scale: 4}}'."
            )
        max_value: Any = spec.max_value
        self.criterion = combined(protocol, scale, metrics, **options)
        self.parts = [_Part(*each, spec) for each in parts_of(self.criterion)]
        self.readings = list(dict.fromkeys(part.reading for part in self.parts))
        self.numbered = self.readings != ["image"] and not spec.colours
        stated = (p.protocol.get("levels") for p in self.parts if p.reading == "binary")
        maps = BinaryMaps(next(filter(None, stated), max_value), self._paths)
        makes_luma = any(part.protocol.get("luma") for part in self.parts)
        all_bands = any(part.protocol.get("name") == "multispectral" for part in self.parts)
        self.reader = SampleReader(spec, scale, maps, makes_luma, all_bands)
        self.samples: Sequence[Sample] = ()
        self.masked, self.has_targets = False, True
        members = [metric for part in self.parts for metric in metrics_in(part.criterion)]
        self.unmasked = [m.name for m in members if "y_mask" not in m.binding.parameters.names]
        compares = any("y" in m.binding.parameters.names for m in members)
        self.slack = max(part.slack for part in self.parts) if compares else None

    def without_targets(self) -> None:
        """Refuse a metric that needs a target. The others are not given what stands in for one."""
        self.has_targets, self.slack = False, None
        for metric in metrics_in(self.criterion):
            if "y" in metric.binding.required().values():
                raise BadValueError(
                    f"{metric.name} compares each image with its target. Add --target, or name "
                    "only metrics that need none, as in --metrics TBE TotalVariation."
                )

    def read(self, sample: Sample) -> Read:
        return {reading: self.reader.read(sample, reading) for reading in self.readings}

    @torch.no_grad()
    def score(self, name: str, sample: Sample, read: Read) -> dict[str, MetricScores]:
        scored: dict[str, MetricScores] = {}
        numbers: dict[Any, Stored] = {}
        for part in self.parts:
            stored = read[part.reading]
            criterion = part.suited_to(stored.target)
            if not part.protocol:
                if part.form not in numbers:
                    numbers[part.form] = part.as_numbers(_cut(stored, self.slack), self.reader)
                stored = numbers[part.form]
            fields = {"y": stored.target} if self.has_targets else {}
            if stored.valid is not None:
                fields["y_mask"], self.masked = stored.valid, True
                if self.unmasked:
                    raise BadValueError(
                        f"{self.unmasked[0]} takes no mask, so it would score the masked or "
                        f"no-data pixels of {path_of(sample, TARGET)}. Leave it out."
                    )
            in_colour = stored.in_colour if part.is_photographic() else {}
            for method, prediction in (stored.predictions | in_colour).items():
                # 8-bit files share units, however dark one is. Metrics trust a list of names.
                files_of = read[part.reading].target, read[part.reading].predictions[method]
                names = [name] if _are_bytes(files_of) else (name,)
                try:
                    scores = criterion({"x": prediction, **fields, "name": names})
                except UserError as error:
                    given = method in next(iter(sample.values()))
                    path = path_of(sample, method if given else LR)
                    against = f" against {path_of(sample, TARGET)}" * self.has_targets
                    raise BadValueError(f"Cannot score {path}{against}:\n{error}") from error
                for metric, entry in scores:
                    entry.weight *= part.weight
                    scored.setdefault(method, MetricScores())[metric] = entry
        return scored

    def join(self, world: World) -> None:
        """Learn what the other ranks have met in their files, for the description."""
        met = self.masked, self.reader.remarks, [list(part.at_depth) for part in self.parts]
        for masked, remarks, depths in world.gather(met):
            self.masked |= masked
            self.reader.remarks |= remarks
            for part, dtypes in zip(self.parts, depths, strict=True):
                for dtype in dtypes:
                    part.fitted_to(dtype)

    def describe(self) -> dict[str, Any]:
        """A protocol that met files of several depths is stated for each."""
        depths = range(max(len(part.used()) for part in self.parts))
        accounts = [
            described_parts([(p.used()[: depth + 1][-1], p.remark()) for p in self.parts])
            for depth in depths
        ]
        sentences = sorted({account["description"] for account in accounts})
        masked = " Masked and no-data pixels are left out." * self.masked
        masked += "".join(f" {remark}" for remark in sorted(self.reader.remarks))
        facts = accounts[0] | ({"levels": None} if len(accounts) > 1 else {})
        return facts | {"description": " For other files: ".join(sentences) + masked}

    def view(self, sample: Sample) -> View | None:
        """The pictures as the metric that ranks sees them."""
        lead = min(
            self.parts, key=lambda p: not any(p.weight * w for _, w in terms_in(p.criterion))
        )
        stored = lead.as_numbers(self.reader.read(sample, lead.reading), self.reader)
        metric = min(terms_in(lead.criterion), key=lambda term: not term[1])[0]
        images = stored.target if self.has_targets else None, stored.predictions, stored.valid
        return view_of(*images, lead.reading != "image", None, traits_of(metric), lead.spec)

    def _paths(self, source: str) -> list[Any]:
        return [each[source] for sample in self.samples for each in sample.values()]


class _Part:
    """A protocol or a metric, and what it needs of the files."""

    def __init__(self, criterion: Criterion, weight: float, spec: FieldSpec) -> None:
        self.criterion, self.weight, self.spec = criterion, weight, spec
        members = metrics_in(criterion)
        self.protocol = criterion.describe() if isinstance(criterion, ScoringProtocol) else {}
        self.slack = max(self.protocol.get("crop_border", 0) - 1, 0) * self.is_photographic()
        self.reading = _reading(members)
        self.form = self.reading, any(metric.labels for metric in members)
        self.ranges = {metric.name: traits_of(metric).white or 1 for metric in members}
        self.at_depth: dict[torch.dtype | None, Criterion] = {}

    def suited_to(self, target: Any) -> Criterion:
        """A protocol whose levels are the default takes them from the target."""
        if self.reading == "image":
            map_tensors(self._check_white if self.protocol else self._check_ranges, target)
        return self.fitted_to(getattr(target, "dtype", None) if self.is_photographic() else None)

    def fitted_to(self, dtype: torch.dtype | None) -> Criterion:
        if not isinstance(self.criterion, ScoringProtocol):
            return self.criterion
        if dtype not in self.at_depth:
            self.at_depth[dtype] = self.criterion.fitted_to(replace(self.spec, dtype=dtype))
        return self.at_depth[dtype]

    def used(self) -> list[Criterion]:
        return list(self.at_depth.values()) or [self.criterion]

    def as_numbers(self, stored: Stored, reader: SampleReader) -> Stored:
        """Images as floats in which white is 1. Classes stay as they are."""
        if self.form == ("classes", True):
            return stored
        convert = reader.as_float if self.reading == "image" else Tensor.float
        target, predictions = map_tensors(convert, (stored.target, stored.predictions))
        if self.form == ("binary", True):
            target = map_tensors(lambda probability: (probability >= 0.5).long(), target)
        return Stored(target, stored.valid, predictions)

    def remark(self) -> str:
        white = self.spec.max_value or "the largest value of their type"
        if (self.spec.max_value or 0) > 255:
            white = f"{white} (8-bit ones by 255)"
        return {
            "image": f", with integers divided by {white}",
            "classes": ", on the stored class numbers",
            "binary": ", on maps of yes and no",
        }[self.reading]

    def is_photographic(self) -> bool:
        return self.protocol.get("name") in PHOTOGRAPHIC_PROTOCOLS

    def _check_ranges(self, target: Tensor) -> Tensor:
        """A `data_range` of 255, on values already divided by it, would add 48 dB."""
        white = files.full_scale(target.dtype, self.spec.max_value_for(target.dtype))
        for name, data_range in self.ranges.items():
            if white > 1 and data_range > LARGEST_UNIT_VALUE:
                raise BadValueError(
                    f"{name} has a data_range of {data_range:g}, but the files are divided by "
                    f"{white:g} first. Leave data_range out, or keep the stored values with "
                    "--max-value 1."
                )
        return target

    def _check_white(self, target: Tensor) -> Tensor:
        """A protocol takes another white only for files, and values, of more than 8 bits."""
        white = files.full_scale(target.dtype, self.spec.max_value)
        if white != files.full_scale(target.dtype) and (target.itemsize == 1 or white <= 255):
            raise BadValueError(
                f"The protocol {self.protocol['name']} cannot take {white:g} as white in "
                f"{str(target.dtype).removeprefix('torch.')} files. Leave --max-value out, or name "
                "the metrics instead of a protocol: --metrics PSNR SSIM."
            )
        return target


def combined(
    protocol: str | None,
    scale: int | None,
    metrics: Any,
    norm: str | Path | None = None,
    classes: Classes | None = None,
    ignore: int | None = None,
) -> Criterion:
    """What the options of `score` stand for."""
    if norm is not None and protocol is None:
        raise BadValueError("A norm belongs to a protocol. Add one, such as --protocol probav.")
    if protocol is None and (classes, ignore) != (None, None):
        raise BadValueError(
            "Classes and a label to ignore belong to a protocol. Add --protocol classes, or give a "
            "metric its own, as in '{_target: IoU, params: {classes: 6, ignore: 255}}'."
        )
    if metrics is None:
        return named_protocol(protocol or "rgb", scale, None, norm, classes, ignore)
    own = metrics if isinstance(metrics, Criterion) else LossCombiner(list(metrics))
    if protocol is None:
        return own
    first = named_protocol(protocol, scale, None, norm, classes, ignore)
    for name in sorted({m.name for m in metrics_in(first)} & {m.name for m in metrics_in(own)}):
        raise BadValueError(
            f"The protocol {protocol} already has a metric named {name}. Leave yours out, or give "
            f"it another name, as in '{{_target: {name}, params: {{name: my_{name}}}}}'."
        )
    return LossCombiner([first, own])


def _reading(metrics: Sequence[Any]) -> Reading:
    """What the files are to these metrics, or to the ones that they wrap."""
    if any(traits_of(metric).task == "binary" for metric in metrics):
        # A threshold above 1 speaks of the stored values.
        return "classes" if any(getattr(m, "threshold", 0) > 1 for m in metrics) else "binary"
    return "classes" if any(metric.labels for metric in metrics) else "image"


def _are_bytes(images: Sequence[Any]) -> bool:
    return all(isinstance(image, Tensor) and image.dtype == torch.uint8 for image in images)


def _cut(stored: Stored, slack: int | None) -> Stored:
    """Without the target's last rows and columns, where a protocol beside lets them be missing."""
    if not slack or not isinstance(stored.target, Tensor):
        return stored
    height, width = (min(p.shape[axis] for p in stored.predictions.values()) for axis in (2, 3))
    images = stored.target, stored.valid, stored.predictions
    return Stored(*map_tensors(lambda image: image[..., :height, :width], images))
