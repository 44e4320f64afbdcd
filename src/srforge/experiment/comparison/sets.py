"""The sets and metrics that a comparison is given, in place of those of its runs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srforge.dataset import ImageFolders
from srforge.dataset.base import specs_of
from srforge.errors import BadValueError
from srforge.evaluation.scoring.networks import several_scales
from srforge.evaluation.scoring.scorer import combined
from srforge.experiment.comparison.methods import Place
from srforge.metrics import Criterion, metrics_in
from srforge.metrics.groups import Groups


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """What to test on, and with what. Whatever is left out is as the runs' configs have it.

    Attributes:
        on: For each set's name, a folder of targets, or that and a folder of inputs.
        protocol, scale, metrics, norm, classes, ignore: As in `evaluation.score`. The scale is that
            of the methods unless given.
        max_value: The stored integer that is scored as 1 in the sets of `on`.
        groups: As in `evaluation.by_group`.
    """

    on: Mapping[str, Place | Sequence[Place]] = field(default_factory=dict)
    protocol: str | None = None
    scale: int | None = None
    metrics: Criterion | Sequence[Any] | None = None
    norm: Place | None = None
    classes: int | Sequence[str] | None = None
    ignore: int | None = None
    max_value: int | None = None
    groups: Groups | None = None

    def common_scale(self, scales: Mapping[str, int | None]) -> int | None:
        """The factor by which all these methods enlarge, as far as they say."""
        known = {name: s for name, s in ({"--scale": self.scale} | dict(scales)).items() if s}
        if len(set(known.values())) > 1:
            raise several_scales(known)
        return next(iter(known.values()), None)

    def criterion(self, scale: int | None) -> Criterion | None:
        """None leaves it to the runs."""
        options = self.norm, self.classes, self.ignore
        if not (self.on or self.protocol or self.metrics) and options == (None, None, None):
            return None
        ignored = self.metrics is not None and self.protocol is None
        return combined(self.protocol, None if ignored else scale, self.metrics, *options)

    def datasets(self, scale: int | None) -> dict[str, ImageFolders]:
        """The sets of `on`, whose headers are sound."""
        if self.max_value and not self.on:
            raise BadValueError(
                "--max-value is for the sets of --on. A run's own sets state theirs."
            )
        if self.on and scale is None:
            raise BadValueError("No method states its factor of enlargement. Add one: --scale 4.")
        sets = {}
        for name, places in self.on.items():
            folders = [places] if isinstance(places, str | Path) else places
            if not name or len(folders) not in (1, 2) or not all(folders):
                raise BadValueError(
                    f"The set {name!r} is not NAME=HR_FOLDER or NAME=HR_FOLDER,LR_FOLDER."
                )
            fields = dict(zip(("hr", "lr"), folders, strict=False))
            sets[name] = ImageFolders(fields, scale, max_value=self.max_value)
            for problem in sets[name].problems():
                raise problem
        return sets


def bound(criterion: Criterion, dataset: Any, fields: Mapping[str, str]) -> Criterion:
    """A copy that reads the `x`, `y` and `y_mask` of `fields`, or else the target's own mask."""
    specs, target = specs_of(dataset), fields.get("y", "")
    mask = f"{target}_mask"
    masked = mask in specs or (target in specs and specs[target].nodata)
    inputs = ({"y_mask": mask} if masked else {}) | dict(fields)
    if not any("y" in metric.binding.parameters.names for metric in metrics_in(criterion)):
        inputs = {"x": fields["x"]}
    own: Any = copy.deepcopy(criterion)
    return own.set_io({"inputs": inputs})
