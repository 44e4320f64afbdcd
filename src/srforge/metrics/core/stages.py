"""Call the stages that a metric class writes, and find which samples had nothing to score."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import batch_size_of, map_tensors, named_tensors
from srforge.errors import BadValueError
from srforge.metrics.core.checks import Check
from srforge.metrics.core.masks import mask_for_map, sum_and_count
from srforge.metrics.core.traits import MASK
from srforge.metrics.core.units import Pair
from srforge.ops.masking import blank, per_sample, valid_count

if TYPE_CHECKING:
    from srforge.metrics.core.metric import Metric


class Measurement(NamedTuple):
    """A metric's result for one band of one batch."""

    raw: Any
    support: Tensor | None = None
    """`[B]`: 0 for each sample with nothing valid to score, whose `raw` is then 0 too."""
    checks: tuple[Check, ...] = ()
    pairs: tuple[Pair, ...] = ()
    """The images that must share their units, unless a kernel has already seen that they do."""


# `calculate_score` returns scores alone, though its mask may shrink to nothing on the way.
_notes: ContextVar[list[tuple[Tensor | None, bool]] | None] = ContextVar("notes", default=None)


def note_support(support: Tensor | None, decisive: bool) -> None:
    """Tell the `calculate_score` that is running how much of each sample a step of it scored.

    A step that is not `decisive` may be one term of several, so it empties only a score of 0.
    """
    if not torch.compiler.is_compiling() and (notes := _notes.get()) is not None:
        notes.append((support, decisive))


def scores_of(measurement: Measurement) -> Any:
    """What a built-in's `calculate_score` returns to a subclass."""
    note_support(measurement.support, decisive=True)
    return measurement.raw


def in_wanted_form(metric: "Metric", mean: Tensor, count: Tensor | None, x: Tensor) -> Any:
    """The masked mean over `x`, as the sum or the parts that the metric's options may ask for."""
    if metric.aggregate == "macro" and metric.reduction == "mean":
        return mean
    count = valid_count(x, None) if count is None else count
    total = (mean * count).to(mean.dtype)
    return total if metric.aggregate == "macro" else {"sum": total, "count": count}


def run_stages(metric: "Metric", inputs: dict[str, Any]) -> Measurement:
    """The result of `calculate_score`, or else `pointwise`, for prepared inputs."""
    checks = metric.check_values(inputs)
    masks = [mask for _, mask in named_tensors({MASK: inputs.get(MASK)})]
    stage = _by_image if metric.traits.calculate_score else _by_element
    return Measurement(*stage(metric, inputs, masks), checks)


def _by_element(metric: "Metric", inputs: dict[str, Any], masks: list[Tensor]) -> tuple[Any, Any]:
    score_map = metric.pointwise(**{name: v for name, v in inputs.items() if name != MASK})
    _check_result(metric, score_map, inputs, is_map=True)
    mask = None
    for each in masks:
        fitted = mask_for_map(each, score_map, metric.name)
        mask = fitted if mask is None or fitted is None else torch.minimum(mask, fitted)
    raw = (metric.reduce if metric.aggregate == "macro" else sum_and_count)(score_map, mask)
    return raw, None if mask is None else valid_count(mask, mask)


def _by_image(metric: "Metric", inputs: dict[str, Any], masks: list[Tensor]) -> tuple[Any, Any]:
    if not masks:
        return _check_result(metric, metric.calculate_score(**inputs), inputs), None
    support = torch.stack([valid_count(mask, mask) for mask in masks]).sum(0)

    def by_sample(tensor: Tensor) -> Tensor:
        return support.view(-1, *[1] * (tensor.ndim - 1))

    def cut_off(tensor: Tensor) -> Tensor:
        # The 0/0 of an empty sample is hidden below, and must not reach the gradient either.
        trained = tensor.requires_grad and tensor.shape[:1] == support.shape
        return torch.where(by_sample(tensor) > 0, tensor, tensor.detach()) if trained else tensor

    notes: list[tuple[Tensor | None, bool]] = []
    token = None if torch.compiler.is_compiling() else _notes.set(notes)
    try:
        raw = _check_result(metric, metric.calculate_score(**map_tensors(cut_off, inputs)), inputs)
    finally:
        if token is not None:
            _notes.reset(token)
    counts = [count for count, _ in notes if count is not None and count.shape == support.shape]
    if notes and len(counts) == len(notes):
        empty = torch.stack([count == 0 for count in counts]).all(0)
        if isinstance(raw, Tensor) and not all(decisive for _, decisive in notes):
            empty = empty & (per_sample(raw) == 0).all(1)
        support = support.masked_fill(empty, 0)
    return map_tensors(lambda part: blank(part, by_sample(part)), raw), support


def _check_result(
    metric: "Metric", result: Any, inputs: dict[str, Any], is_map: bool = False
) -> Any:
    size = batch_size_of(inputs)
    where = f"{type(metric).__name__}.{'pointwise' if is_map else 'calculate_score'}"
    has_parts = not is_map and metric.aggregate != "macro"
    is_score = not is_map and not has_parts and metric.reduction != "none"
    for part in result.values() if has_parts and isinstance(result, dict) else [result]:
        shape = list(part.shape) if isinstance(part, Tensor) else type(part).__name__
        if shape[:1] != [size] or (is_score and len(shape) > 1):
            raise BadValueError(
                f"{where} must return a tensor of shape [{size}{'' if is_score else ', ...'}], "
                f"with a row for each sample, but returned {shape}. Do not reduce over the batch."
            )
    if is_map and size > 1 and result.shape[1:2] == (size,):
        shapes = {tensor.shape for _, tensor in named_tensors(inputs)}
        thin = (size, 1, *result.shape[2:])
        if result.shape not in shapes and thin in shapes and result.shape[1:] in shapes:
            raise BadValueError(
                f"{where} broadcast an input of shape {list(result.shape[1:])} against one of "
                f"{list(thin)}, which mixes the samples. Give both a channel axis."
            )
    return result
