"""A score relative to a reference method's on each sample, as in ESA's PROBA-V challenge."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from srforge.errors import BadFileError, BadValueError
from srforge.metrics.core.calls import fields_of_call
from srforge.metrics.core.scores import MetricScores
from srforge.metrics.wrappers.prepared import ProtocolMetric

_ROW = re.compile(r"""\s*"?([^,;"]+?)"?(?:\s*[,;]\s*|\s+)"?([^\s,;"]+)"?\s*""")


class NormTable:
    """A text file with a sample's name and a positive number on each line, and maybe a header."""

    def __init__(self, path: str | Path) -> None:
        self.path, self._norms = Path(path).expanduser(), dict[str, float]()
        if not self.path.is_file():
            raise self._refusal("is no file")
        try:
            lines = self.path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise self._refusal("cannot be read as UTF-8 text") from error
        filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;")]
        for number, line in filled:
            name, text = row.groups() if (row := _ROW.fullmatch(line)) else ("", "")
            try:
                value = float(text)
            except ValueError:
                if row and number == filled[0][0]:
                    continue
                value = math.nan
            # The line is not quoted: a stranger's run may name any file.
            if not 0 < value < math.inf:
                raise self._refusal(f"has no name and positive number in line {number}")
            if self._norms.setdefault(name, value) != value:
                raise self._refusal(f"gives a sample a second value in line {number}")

    def __getitem__(self, sample: str) -> float:
        """The value under its name or, as for `RED_imgset0000`, under that less its folders."""
        for start in [0, *(found.end() for found in re.finditer("[_/]", sample))]:
            if sample[start:] in self._norms:
                return self._norms[sample[start:]]
        raise BadValueError(
            f"{self.path} has no line for the sample {sample!r}. Add one, or leave norm out."
        )

    def _refusal(self, problem: str) -> Exception:
        return BadFileError(
            f"The norm {self.path} {problem}. It needs a line such as 'imgset0000 52.35' for each "
            "sample, as the challenge's norm.csv has."
        ).at(None, "params.norm")


class NormalisedScore(ProtocolMetric):
    """For each sample, its value in a table divided by a protocol's PSNR. Below 1 is better."""

    def __init__(self, lead: ProtocolMetric, table: NormTable) -> None:
        super().__init__(lead.base_metric, lead.preparation, lead.method, 0)
        self.name, self.best_min, self._table = "score", True, table

    def forward(self, *args: Any, **keywords: Any) -> MetricScores:
        fields: Mapping[str, Any] = fields_of_call(self.name, args, keywords) or {}
        psnr = super().forward(*args, **keywords)[self.name]
        names, values, valid = fields.get("name"), psnr.raw_batch(), psnr.scored_samples()
        if not isinstance(names, list | tuple) or len(names) != len(values):
            raise BadValueError(
                f"{self.name} looks each sample up in {self._table.path}, so the field 'name' "
                "must list the samples of the batch."
            ).at(self, "params.norm")
        norms = values.new_tensor([self._table[str(name)] for name in names])
        # A diverged prediction has a PSNR below 0, whose quotient would pass for the best.
        ratios = torch.where(valid, norms / values.clamp_min(0), 0)
        how = {"best_min": True, "weight": self.weight, "support": valid.float()}
        return MetricScores.single(self.name, ratios, **how)  # type: ignore[arg-type]

    def _instance_traits(self) -> dict[str, Any]:
        return super()._instance_traits() | {"unit": "", "decimals": 4, "cap": None}
