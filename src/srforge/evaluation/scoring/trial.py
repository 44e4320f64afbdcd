"""One model on one dataset, beside bicubic enlargement of the same inputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry, FieldSpec, as_batch, map_tensors, named_tensors
from srforge.dataset import EvaluationBatches
from srforge.dataset.base import specs_of, transforms_of
from srforge.dataset.sources.baseline import bicubic
from srforge.evaluation.report.views import view_of
from srforge.evaluation.results import BASELINE, MEAN_FRAME, MODEL, View
from srforge.metrics import Criterion, Metric, MetricScores, terms_in, traits_of
from srforge.ops.color import quantize
from srforge.transform import DataTransform
from srforge.transform.lineage import Lineage, UnknownUnitsError


class Trial:
    """A model, the dataset that it runs on, and what its results meet on their way to a score.

    Without `tiled` the model gets whole images, as one that cuts its own tiles must.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        criterion: Criterion,
        postprocessing: Sequence[Callable[[Entry], Entry]],
        device: torch.device,
        tiled: bool = True,
    ) -> None:
        from srforge.models import as_model  # Scoring files should not wait for the networks.

        self.model, self.tiled = as_model(model).to(device).eval(), tiled
        self.dataset, self.postprocessing, self.device = dataset, postprocessing, device
        self.criterion, self.lead = criterion.to(device).eval(), lead_of(criterion)
        self.metrics = [metric for metric, _ in terms_in(criterion)]
        self.reads = {} if self.lead is None else self.lead.binding.fields()
        specs = specs_of(dataset)
        self.target = target = specs.get(self.reads.get("y", ""), FieldSpec())
        lineage = Lineage.of(self.model.input_fields()[0], transforms_of(dataset))
        self.stored, self.rescalings = specs.get(lineage.source, FieldSpec()), _rescalings(lineage)
        self.classes = (
            target.kind != "image"
            or (self.lead is not None and traits_of(self.lead).task == "binary")
            or (self.lead is not None and "y" in self.lead.labels)
        )

    def batches(self, first: int = 0, step: int = 1) -> EvaluationBatches:
        return EvaluationBatches(
            self.dataset, rank=first, world_size=step, device=self.device, keep=False
        )

    def predictions(self, batch: Entry, baseline: bool) -> dict[str, Entry]:
        """The entry as the model leaves it, and as the baseline would in its place."""
        from srforge.tiling import run_in_tiles

        field = self.model.input_fields()[0]
        source = batch.get(field)
        for step in reversed(self.rescalings):
            source = _applied(step.inverse(), source)
        run = partial(run_in_tiles, self.model) if self.tiled else self.model
        entries = {MODEL: run(as_batch(batch))}
        output = self.model.output_fields()[0]
        given = source, batch.get(f"{field}_mask"), entries[MODEL][output], batch.get("alphas")
        if baseline and not self.classes and (enlarged := self._bicubic(*given)) is not None:
            for step in self.rescalings:
                enlarged = _applied(step, enlarged)
            stacked = any(frames.ndim == 5 for _, frames in named_tensors({"": source}))
            entries[MEAN_FRAME if stacked else BASELINE] = Entry(
                entries[MODEL] | {output: enlarged}
            )
        for step in self.postprocessing:
            entries = {method: step(entry) for method, entry in entries.items()}
        return entries

    def _bicubic(self, source: Any, valid: Any, output: Any, alphas: Tensor | None) -> Any:
        """`source` at the size of `output`; None unless that is an enlargement of like channels."""
        if isinstance(output, Mapping) and isinstance(source, Mapping):
            masks = valid if isinstance(valid, Mapping) else {}
            bands = {
                b: self._bicubic(source.get(b), masks.get(b), output[b], alphas) for b in output
            }
            return None if any(band is None for band in bands.values()) else bands
        if not (isinstance(source, Tensor) and isinstance(output, Tensor) and output.ndim == 4):
            return None
        if source.ndim == 5:
            source = _mean_frame(source, alphas)
        if source.ndim != 4 or source.shape[1] != output.shape[1]:
            return None
        if source.shape[-1] >= output.shape[-1] or not source.is_floating_point():
            return None
        valid = valid != 0 if isinstance(valid, Tensor) and valid.shape == source.shape else None
        # A set may mix depths, and a transform may have left the levels of its files.
        eight_bit = torch.allclose(quantize(source), source, rtol=0, atol=1e-6)
        eight_bit &= not (self.stored.dtype and self.stored.dtype.is_floating_point)
        return bicubic(source, valid, (output.shape[2], output.shape[3]), eight_bit)

    def sums(self, entry: Entry) -> Tensor:
        """The error, the target and the squares of both, summed over a picture's valid pixels."""
        x, y, valid = (entry.get(self.reads.get(key, "")) for key in ("x", "y", "y_mask"))
        if y is None or (view := view_of(y, {BASELINE: x}, valid, False)) is None:
            return torch.zeros(4)
        band, target = next(iter(view.target.items()))
        both = torch.stack([view.predictions[BASELINE][band] - target, target])
        both = both * view.valid.get(band, 1)
        return torch.cat([both.nansum((1, 2, 3)), both.square_().nansum((1, 2, 3))])

    def comparable(self, scores: MetricScores) -> MetricScores:
        """Without the metrics that read what only the model gives, such as its uncertainty."""
        others = set(self.model.output_fields()[1:])
        names = {m.name for m in self.metrics if others.isdisjoint(m.binding.fields().values())}
        return MetricScores({name: entry for name, entry in scores if name in names})

    def view(self, batch: Entry, made: Entry, predictions: Mapping[str, Any]) -> View | None:
        """The pictures of a sample, of which this model has `made` an entry."""
        assert self.lead is not None
        reads = self.reads
        target = made.get(reads["y"])
        if target is None:
            return None
        if made.get(f"{reads['y']}_grey"):
            target = target[:, :1]
        fields = [f + end for f in [*self.model.input_fields(), "alphas"] for end in ("", "_mask")]
        inputs, valid = {f: batch.get(f) for f in fields}, made.get(reads.get("y_mask", ""))
        lead = traits_of(self.lead)
        return view_of(target, predictions, valid, self.classes, inputs, lead, self.target)

    def shown(self, entry: Entry) -> Any:
        """The prediction for a view. A map is cut where this method's own metric cuts it."""
        assert self.lead is not None
        x, lead = entry[self.reads["x"]], traits_of(self.lead)
        x = map_tensors(Tensor.sigmoid, x) if self.classes and lead.logits else x
        if (cut := lead.threshold) is None or cut == 0.5:
            return x
        return map_tensors(lambda probability: probability >= cut, x)


def lead_of(criterion: Criterion) -> Metric | None:
    """The metric whose fields say what is compared: the first that has a weight and a target."""
    terms = sorted(terms_in(criterion), key=lambda term: not term[1])
    compared = [metric for metric, _ in terms if "y" in metric.binding.fields()]
    return min(compared, key=lambda m: "y" in m.binding.parameters.defaults, default=None)


def _rescalings(lineage: Lineage) -> list[Any]:
    """The steps that took an input out of the units of its files, where bicubic works."""
    try:
        steps = lineage.rescalings()
    except UnknownUnitsError:
        return []
    plain = all(
        isinstance(s, DataTransform) and len(s.binding.parameters.names) == 1 for s in steps
    )
    return steps if plain else []


def _applied(step: DataTransform, value: Any) -> Any:
    """By keyword, or a dict of bands would be taken for an entry."""
    return step(**{step.binding.parameters.names[0]: value})


def _mean_frame(stack: Tensor, weights: Tensor | None) -> Tensor:
    """The mean of the real frames of a `[B, C, T, H, W]` stack."""
    real = torch.ones_like(stack[:, 0, :, 0, 0]) if weights is None else (weights > 0).to(stack)
    real = real[:, None, :, None, None]
    return (stack * real).sum(2) / real.sum(2)
