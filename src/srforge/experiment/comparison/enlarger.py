"""Any model file or checkpoint, as a model of a dataset that was not made for it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from srforge.data import Entry, FieldSpec
from srforge.errors import BadValueError
from srforge.files import ImageInfo
from srforge.inference import Predictor
from srforge.inference.predictor import through
from srforge.inference.result_form import stored_like
from srforge.models import Model


class Enlarger(Model):
    """Gives a predictor the field `source` as `predict` would read its files, and adds `output` as
    the dataset would read the saved result. `specs` are the dataset's.
    """

    def __init__(
        self,
        name: str,
        predictor: Predictor,
        specs: Mapping[str, FieldSpec],
        fields: tuple[str, str, str] = ("lr", "sr", "hr"),
    ) -> None:
        super().__init__()
        (self._field, self._read_as), *others = predictor.file_fields().items()
        if others or self._read_as.frames or self._read_as.bands or predictor.gives_logits():
            raise BadValueError(
                f"{name} does not make one image of one image, so only its own run can read its "
                "sets. Name the run's folder, and give the sets under dataset.test."
            )
        predictor.runtime = "torch"  # A score must not depend on which runtime proves faster.
        self.name, self.predictor, self._specs = name, predictor, specs
        self._source, self._output, self._target = fields
        self.set_io({"inputs": {"image": self._source}, "outputs": self._output})

    def forward(self, image: Tensor) -> Tensor:
        return self.run(Entry([""], **{self._source: image}))[self._output]

    def run(self, entry: Entry) -> Entry:
        info = self._input(entry)[1]
        target = self.predictor.specs.get(self.predictor.target or "", FieldSpec())
        result, form = self.predictor(self._given(entry)), stored_like(info, self._read_as, target)
        saved = replace(info, dtype=form.dtype or info.dtype, units=form.units)
        result = _recoded(result, form, _reading(saved, self._spec(entry, self._target)))
        if entry.get(f"{self._target}_grey"):
            result = result.expand(-1, 3, -1, -1)
        return Entry(entry | {self._output: result})

    def network_input(self, entry: Entry) -> Entry:
        return through(self.predictor.transforms, self._given(entry))

    def _given(self, entry: Entry) -> Entry:
        ours, info = self._input(entry)
        image = _recoded(entry[self._source], ours, _reading(info, self._read_as))
        channels = self._read_as.channels or info.channels
        if channels == 1 and entry.get(f"{self._target}_grey"):
            image = image[:, :1]
        elif channels != info.channels:
            raise BadValueError(
                f"{self.name} takes {channels} channel(s), but {entry.name[0]} has "
                f"{info.channels}. Test it on a set that fits."
            )
        given = Entry(entry.name, **{self._field: image})
        if (mask := f"{self._field}_mask") in self.predictor.inputs:
            valid = entry.get(f"{self._source}_mask")
            given[mask] = torch.ones_like(image, dtype=torch.bool) if valid is None else valid
        return given

    def _input(self, entry: Entry) -> tuple[FieldSpec, ImageInfo]:
        """How the dataset has read the input, or the target that it is made of, and that file."""
        listed = self._specs.get(self._source, FieldSpec())
        spec = self._spec(entry, self._source if listed.folder or listed.pattern else self._target)
        _, channels, height, width = entry[self._source].shape
        dtype = spec.dtype or torch.float32
        return replace(spec, dtype=dtype), ImageInfo(
            Path(), height, width, channels, dtype, units=spec.units
        )

    def _spec(self, entry: Entry, field: str) -> FieldSpec:
        return entry.get(f"{field}_stored", [self._specs.get(field, FieldSpec())])[0]


def _reading(info: ImageInfo, spec: FieldSpec) -> FieldSpec:
    return stored_like(info, spec, FieldSpec())


def _recoded(image: Tensor, stored_as: FieldSpec, read_as: FieldSpec) -> Tensor:
    """The values that one reader finds in the file that another would store."""
    ends = torch.ones(2, image.shape[1], 1, 1, device=image.device)
    ends[0] = 0
    one, other = (spec.decode(ends.to(spec.dtype)) for spec in (stored_as, read_as))
    if torch.allclose(one, other, rtol=1e-6, atol=0):
        return image
    recoded = read_as.decode(stored_as.encode(image.nan_to_num()))
    return torch.where(image.isnan(), image, recoded)
