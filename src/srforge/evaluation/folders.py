"""Score image files against their targets."""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from srforge import files
from srforge.data import is_built_in, map_tensors
from srforge.dataset.threads import read_ahead
from srforge.errors import BadValueError, UserError
from srforge.evaluation.label_maps import check_survives_scaling, check_yes_or_no
from srforge.evaluation.listing import LR, MASK, TARGET, Sample, find_samples
from srforge.evaluation.results import BASELINE, Evaluation, Result, View, described
from srforge.evaluation.stored import Stored, read_sample
from srforge.evaluation.views import view_of
from srforge.metrics import PHOTOGRAPHIC_PROTOCOLS, Criterion, LossCombiner, MetricScores
from srforge.metrics import protocol as named_protocol
from srforge.metrics.classification.confusion import ConfusionMetric
from srforge.metrics.fidelity import LARGEST_UNIT_VALUE
from srforge.metrics.preparation import YesOrNo

Place = str | Path


def score(
    predictions: Place | Sequence[Place],
    target: Place,
    *,
    protocol: str | None = None,
    scale: int | None = None,
    metrics: Criterion | Sequence[Any] | None = None,
    mask: Place | None = None,
    lr: Place | None = None,
    max_value: int | None = None,
    allow_missing: bool = False,
    progress: Callable[[float, int], object] | None = None,
) -> Evaluation:
    """Score one or several sets of predictions against the targets of the same names.

    Each place is a folder of images, one file, a pattern such as `scenes/*/HR.png`, or a folder
    that has a folder of band files for each sample.

    Args:
        protocol: The name of a protocol; `rgb` unless `metrics` is given.
        scale: The factor of enlargement, for the protocols that need it.
        metrics: Metrics to use instead. They read `x`, `y` and `y_mask`, with white as 1.
        mask: Masks that are zero where nothing is to be scored, as the targets' no-data is not.
        lr: The low-resolution inputs, which add a result for bicubic enlargement.
        max_value: The stored integer that stands for 1, if not the largest of its type.
        allow_missing: Score the names that every place has, instead of refusing the others.
        progress: Called with the number of samples done, and their total.
    """
    listed = [predictions] if isinstance(predictions, str | Path) else predictions
    methods = [str(each) for each in listed]
    if not methods or len({*methods, TARGET, MASK, LR}) < len(methods) + 3:
        raise BadValueError("Name at least one folder or file of predictions, and each only once.")
    if lr is not None and BASELINE in methods:
        raise BadValueError(f"The inputs add a result called {BASELINE}. Write ./{BASELINE}.")
    scorer = _Scorer(protocol, scale, metrics, max_value)
    extra = {key: place for key, place in ((MASK, mask), (LR, lr)) if place is not None}
    sources = {TARGET: target, **{method: method for method in methods}, **extra}
    samples, omissions = find_samples(sources, allow_missing)

    results = {name: Result() for name in [*methods, *[BASELINE] * (lr is not None)]}
    with closing(scorer.stream(list(samples.values()))) as stream:
        for done, (name, scored) in enumerate(zip(samples, stream, strict=True), 1):
            for method, scores in scored.items():
                results[method].add(name, scores)
            if progress:
                progress(done, len(samples))
    baseline = None if lr is None else BASELINE
    about = scorer.describe()
    about["description"] = " ".join([about["description"], *omissions])
    return Evaluation(about, results, str(target), baseline, lambda n: scorer.view(samples[n]))


def _can_share(part: nn.Module) -> bool:
    """Whether threads may run this at once. Others' code may hold state, and networks are large."""
    ours = is_built_in(part) or type(part) is nn.ModuleList
    return ours and not hasattr(part, "backbone")


class _Scorer:
    """A protocol at the depth of each target, or a user's metrics."""

    def __init__(
        self, protocol: str | None, scale: int | None, metrics: Any, max_value: int | None
    ) -> None:
        if protocol is not None and metrics is not None:
            raise BadValueError("Give a protocol or a list of metrics, not both.")
        if scale is not None and metrics is not None:
            raise BadValueError(
                "The scale belongs to a protocol, and a list of metrics would ignore it. Give them "
                "their own options, such as '{_target: PSNR, params: {crop_border: 4}}' or "
                "'{_target: ERGAS, params: {scale: 4}}'."
            )
        files.full_scale(torch.uint8, max_value)
        self.name, self.scale, self.max_value = protocol or "rgb", scale, max_value
        self.own: Criterion | None = None
        if metrics is not None:
            self.own = metrics if isinstance(metrics, Criterion) else LossCombiner(list(metrics))
        members = (self.own or named_protocol(self.name, scale, max_value)).metrics()
        self.classes = all(isinstance(metric, ConfusionMetric) for metric in members)
        self.counts = any(isinstance(metric, ConfusionMetric) for metric in members)
        self.unmasked = [m.name for m in members if "y_mask" not in m.binding.parameters.names]
        self.ranges = {m.name: _data_range(m) for m in members if m.preparation is None}
        self.protocols: dict[int | None, Criterion] = {}
        self.masked = False

    def stream(self, samples: list[Sample]) -> Generator[dict[str, MetricScores], None, None]:
        """The scores of each sample, in order."""
        threads = torch.get_num_threads()
        parts = () if self.own is None else self.own.modules()
        # A few files gain more from torch's own threads.
        if len(samples) <= threads or not all(map(_can_share, parts)):
            yield from map(self._score, samples, read_ahead(self._read, samples))
            return
        with _one_thread_each():
            yield from read_ahead(lambda s: self._score(s, self._read(s)), samples, threads)

    def describe(self) -> dict[str, Any]:
        white = self.max_value or "the largest value of their type"
        remark = "" if self.classes else f", with integers divided by {white}"
        used = [self.own] if self.own is not None else self.protocols.values()
        accounts = [described(criterion, remark) for criterion in used]
        sentences = sorted({account["description"] for account in accounts})
        masked = " Masked and no-data pixels are left out." * self.masked
        facts = accounts[0] | ({"levels": None} if len(accounts) > 1 else {})
        return facts | {"description": " For other files: ".join(sentences) + masked}

    def view(self, sample: Sample) -> View | None:
        stored = self._as_numbers(self._read(sample))
        return view_of(stored.target, stored.predictions, stored.valid, self.classes)

    def _read(self, sample: Sample) -> Stored:
        stored = read_sample(sample, "labels" if self.classes else "image", self.scale)
        if self.counts and not self.max_value and isinstance(stored.target, Tensor):
            for key, labels in {TARGET: stored.target, **stored.predictions}.items():
                path = sample.get(key) or sample[LR]
                if self.classes:
                    check_yes_or_no(labels, stored.valid, path, key == TARGET)
                else:
                    check_survives_scaling(labels, path)
        return stored

    @torch.no_grad()
    def _score(self, sample: Sample, stored: Stored) -> dict[str, MetricScores]:
        if self.own is None:
            if self.max_value and not self.classes:
                map_tensors(self._check_white, stored.target)
            criterion = self._protocol(stored.target)
        else:
            map_tensors(self._check_ranges, stored.target)
            criterion, stored = self.own, self._as_numbers(stored)
        fields = {"y": stored.target}
        if stored.valid is not None:
            fields["y_mask"], self.masked = stored.valid, True
            if self.unmasked:
                raise BadValueError(
                    f"{self.unmasked[0]} takes no mask, so it would score the masked or no-data "
                    f"pixels of {sample[TARGET]}. Leave it out."
                )
        scored = {}
        for method, prediction in stored.predictions.items():
            try:
                scored[method] = criterion({"x": prediction, **fields})
            except UserError as error:
                path = sample.get(method) or sample[LR]
                message = f"Cannot score {path} against {sample[TARGET]}:\n{error}"
                raise BadValueError(message) from error
        return scored

    def _check_ranges(self, target: Tensor) -> Tensor:
        """A `data_range` of 255, on values already divided by it, would add 48 dB."""
        white = files.full_scale(target.dtype, self.max_value)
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
        white = files.full_scale(target.dtype, self.max_value)
        if white != files.full_scale(target.dtype) and (target.itemsize == 1 or white <= 255):
            raise BadValueError(
                f"The protocol {self.name} cannot take {white:g} as white in "
                f"{str(target.dtype).removeprefix('torch.')} files. Leave --max-value out, or name "
                "the metrics instead of a protocol: --metrics PSNR SSIM."
            )
        return target

    def _protocol(self, target: Any) -> Criterion:
        levels = self.max_value
        if self.name in PHOTOGRAPHIC_PROTOCOLS and isinstance(target, Tensor):
            floats = target.is_floating_point()
            levels = 0 if floats else int(files.full_scale(target.dtype, levels))
        if levels not in self.protocols:
            self.protocols[levels] = named_protocol(self.name, self.scale, levels)
        return self.protocols[levels]

    def _as_numbers(self, stored: Stored) -> Stored:
        """Floats in which white, or the positive class, is 1."""

        def convert(image: Tensor) -> Tensor:
            if not self.classes:
                return files.to_float(image, self.max_value)
            valid = stored.valid if isinstance(stored.valid, Tensor) else None
            decided, _ = YesOrNo(self.max_value or 0)({"x": image, "y": None, "y_mask": valid})
            return decided["x"].float()

        converted = functools.partial(map_tensors, convert)
        return Stored(converted(stored.target), stored.valid, converted(stored.predictions))


def _data_range(metric: nn.Module) -> float:
    """The largest range that a metric, or one that it wraps, was given."""
    stated = [getattr(part, "data_range", None) for part in metric.modules()]
    return max((float(torch.as_tensor(r).max()) for r in stated if r is not None), default=1)


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """With a file on every core, torch's own threads would only spin and take the cores away."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
