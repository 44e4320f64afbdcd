"""What surrounds the methods that a metric writes: their results, and samples with none."""

from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import batch_size_of, map_tensors, named_tensors
from srforge.errors import BadValueError
from srforge.metrics.core.checks import Check
from srforge.metrics.core.units import Pair
from srforge.ops.masking import blank, per_sample, valid_count


class Measurement(NamedTuple):
    """A metric's result for one band of one batch."""

    raw: Any
    support: Tensor | None = None
    """`[B]`: 0 for each sample with nothing valid to score, whose `raw` is then 0 too."""
    checks: tuple[Check, ...] = ()
    pairs: tuple[Pair, ...] = ()
    """The images that must share their units, unless a kernel has already seen that they do."""


class MaskedScoring:
    """Runs one metric's `calculate_score` under a mask, and finds the samples that it left empty.

    That method returns scores alone, though its mask may shrink to nothing on the way. So the
    steps that it calls on its metric, such as `reduce`, note here how much they found valid.
    """

    def __init__(self) -> None:
        self._notes_by_thread: dict[int, list[tuple[Tensor | None, bool]]] = {}

    def note(self, support: Tensor | None, decisive: bool) -> None:
        """A step that is not `decisive` may be one term of several: it empties only a 0."""
        if self._notes_by_thread and get_ident() in self._notes_by_thread:
            self._notes_by_thread[get_ident()].append((support, decisive))

    def run(
        self,
        calculate: Callable[[dict[str, Any]], Any],
        inputs: dict[str, Any],
        masks: list[Tensor],
    ) -> tuple[Any, Tensor]:
        """The result, with 0 for each empty sample, and the support."""
        support = torch.stack([valid_count(mask, mask) for mask in masks]).sum(0)

        def by_sample(tensor: Tensor) -> Tensor:
            return support.view(-1, *[1] * (tensor.ndim - 1))

        def cut_off(tensor: Tensor) -> Tensor:
            # The 0/0 of an empty sample is hidden below, and must not reach the gradient either.
            trained = tensor.requires_grad and tensor.shape[:1] == support.shape
            return tensor.where(by_sample(tensor) > 0, tensor.detach()) if trained else tensor

        notes: list[tuple[Tensor | None, bool]] = []
        if noting := not torch.compiler.is_compiling():
            self._notes_by_thread[get_ident()] = notes
        try:
            raw = calculate(map_tensors(cut_off, inputs))
        finally:
            if noting:
                self._notes_by_thread.pop(get_ident(), None)
        counts = [count for count, _ in notes if count is not None and count.shape == support.shape]
        if notes and len(counts) == len(notes):
            empty = torch.stack([count == 0 for count in counts]).all(0)
            if isinstance(raw, Tensor) and not all(decisive for _, decisive in notes):
                empty = empty & (per_sample(raw) == 0).all(1)
            support = support.masked_fill(empty, 0)
        return map_tensors(lambda part: blank(part, by_sample(part)), raw), support


def as_sum(mean: Tensor, count: Tensor | None, x: Tensor, aggregate: str) -> Any:
    """A kernel's masked mean over `x` as a sum or, unless under macro, as parts to pool."""
    count = valid_count(x, None) if count is None else count
    total = (mean * count).to(mean.dtype)
    return total if aggregate == "macro" else {"sum": total, "count": count}


def check_rows(where: str, result: Any, inputs: dict[str, Any], one_number: bool) -> None:
    """Refuse a result that has no row, or not `one_number`, for each sample."""
    size = batch_size_of(inputs)
    shape = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
    if shape[:1] != [size] or (one_number and len(shape) > 1):
        raise BadValueError(
            f"{where} must return a tensor of shape [{size}{'' if one_number else ', ...'}], "
            f"with a row for each sample, but returned {shape}. Do not reduce over the batch."
        )


def check_map(where: str, score_map: Any, inputs: dict[str, Any]) -> None:
    """Refuse what is no map of each sample alone."""
    check_rows(where, score_map, inputs, one_number=False)
    shape = score_map.shape
    if shape[0] > 1 and shape[1:2] == shape[:1]:
        shapes = {tensor.shape for _, tensor in named_tensors(inputs)}
        thin = (shape[0], 1, *shape[2:])
        if shape not in shapes and thin in shapes and shape[1:] in shapes:
            raise BadValueError(
                f"{where} broadcast an input of shape {list(shape[1:])} against one of "
                f"{list(thin)}, which mixes the samples. Give both a channel axis."
            )
