"""Score a model on a dataset, beside bicubic enlargement of the same inputs."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry
from srforge.dataset import Dataset, EvaluationBatches
from srforge.distributed import pick_device
from srforge.evaluation.results import BASELINE, MODEL, Evaluation, Result, View, described
from srforge.evaluation.views import frames_merged, view_of
from srforge.metrics import Criterion, MetricScores
from srforge.metrics.classification.confusion import ConfusionMetric
from srforge.ops.color import quantize
from srforge.ops.resize import resize


def score_model(
    model: nn.Module,
    dataset: Any,
    criterion: Criterion,
    *,
    postprocessing: Sequence[Callable[[Entry], Entry]] = (),
    title: str = "test",
    device: str | torch.device = "auto",
    progress: Callable[[float, int], object] | None = None,
) -> Evaluation:
    """Score each sample as validation does. The model is moved to `device`, in eval mode.

    Where the model enlarges its first input, the bicubic enlargement of that input (of the mean
    frame, for a stack) is scored as well.
    """
    trial = _Trial(model, dataset, criterion, postprocessing, pick_device(device))
    results = {MODEL: Result(), BASELINE: Result()}
    indices: dict[str, int] = {}
    with torch.no_grad():
        for index, batch in enumerate(trial.batches()):
            name = str(batch.name[0]) if batch.name else f"sample {index}"
            name = f"{name} ({index})" if name in indices else name
            indices[name] = index
            for method, entry in trial.predictions(batch).items():
                scores = criterion(entry).detached()
                results[method].add(name, scores if method == MODEL else trial.comparable(scores))
            if progress:
                progress(index + 1, len(dataset))
    has_baseline = len(results[BASELINE].images) == len(indices) and len(results[BASELINE].scores)
    if not has_baseline:
        del results[BASELINE]
    baseline = BASELINE if has_baseline else None
    about = described(criterion)
    # The dataset has scaled the files, so what a protocol would do to integers does not apply.
    about["description"] = re.sub(r", with integers divided by [^.]*", "", about["description"])
    return Evaluation(about, results, title, baseline, lambda name: trial.view(indices[name]))


class _Trial:
    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        criterion: Criterion,
        postprocessing: Sequence[Callable[[Entry], Entry]],
        device: torch.device,
    ) -> None:
        from srforge.models import as_model  # Scoring files should not wait for the networks.

        self.model = as_model(model).to(device).eval()
        self.dataset, self.postprocessing, self.device = dataset, postprocessing, device
        terms = sorted(criterion.to(device).eval().terms(), key=lambda term: not term[1])
        self.metrics = [metric for metric, _ in terms]
        self.lead = next((m for m in self.metrics if "y" in m.binding.fields()), None)
        self.reads = {} if self.lead is None else self.lead.binding.fields()
        scaling = dataset.scaling() if isinstance(dataset, Dataset) else {}
        self.classes = (
            scaling.get(self.reads.get("y", ""), {}).get("kind") in ("labels", "mask")
            or isinstance(self.lead, ConfusionMetric)
            or (self.lead is not None and "y" in self.lead.labels)
        )

    def batches(self, first: int = 0, step: int = 1) -> EvaluationBatches:
        return EvaluationBatches(
            self.dataset, rank=first, world_size=step, device=self.device, keep=False
        )

    def predictions(self, batch: Entry) -> dict[str, Entry]:
        """The entry as the model leaves it, and as the baseline would in its place."""
        source = batch.get(self.model.input_fields()[0])
        entries = {MODEL: self.model(batch)}
        output = self.model.output_fields()[0]
        enlarged = None if self.classes else _bicubic(source, entries[MODEL][output], batch)
        if enlarged is not None:
            entries[BASELINE] = Entry(entries[MODEL] | {output: enlarged})
        for step in self.postprocessing:
            entries = {method: step(entry) for method, entry in entries.items()}
        return entries

    def comparable(self, scores: MetricScores) -> MetricScores:
        """Without the metrics that read what only the model gives, such as its uncertainty."""
        others = set(self.model.output_fields()[1:])
        names = {m.name for m in self.metrics if others.isdisjoint(m.binding.fields().values())}
        return MetricScores({name: entry for name, entry in scores if name in names})

    @torch.no_grad()
    def view(self, index: int) -> View | None:
        if "x" not in self.reads:
            return None
        (batch,) = self.batches(index, step=len(self.dataset))
        entries = self.predictions(batch)
        made, reads = entries[MODEL], self.reads
        predictions = {method: entry[reads["x"]] for method, entry in entries.items()}
        if self.classes and getattr(self.lead, "from_logits", False):
            predictions = {method: logits.sigmoid() for method, logits in predictions.items()}
        target = made[reads["y"]]
        if made.get(f"{reads['y']}_grey"):
            target = target[:, :1]
        inputs = {field: batch.get(field) for field in self.model.input_fields()}
        return view_of(target, predictions, made.get(reads.get("y_mask", "")), self.classes, inputs)


def _bicubic(source: Any, output: Any, batch: Entry) -> Any:
    """`source` at the size of `output`; None unless that is an enlargement of like channels."""
    if isinstance(output, Mapping) and isinstance(source, Mapping):
        bands = {band: _bicubic(source.get(band), each, batch) for band, each in output.items()}
        return None if any(band is None for band in bands.values()) else bands
    if not (isinstance(source, Tensor) and isinstance(output, Tensor) and output.ndim == 4):
        return None
    if source.ndim == 5:
        source = frames_merged(source, batch.get("alphas"))
    if source.ndim != 4 or source.shape[1] != output.shape[1]:
        return None
    if source.shape[-1] >= output.shape[-1] or not source.is_floating_point():
        return None
    # On 8-bit images the literature's baseline is MATLAB's, which rounds after each axis.
    levels = 255 if torch.allclose(quantize(source), source, rtol=0, atol=1e-6) else None
    return resize(source, size=(output.shape[2], output.shape[3]), levels=levels)
