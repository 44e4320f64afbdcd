"""What training and validation have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry, as_batch, map_tensors
from srforge.distributed import World, pick_device
from srforge.errors import BadTypeError, BadValueError, one_of
from srforge.metrics import Criterion, MetricScores
from srforge.models import Model, as_model
from srforge.ops.precision import PRECISIONS
from srforge.tiling import run_in_tiles
from srforge.training.context import RunnerContext
from srforge.training.criteria import finalizers, follow_schedules
from srforge.training.hooks.hook import Hook, Hooks, checked_hooks
from srforge.training.step.epoch_scores import EpochScores

Loader = Iterable[Mapping[str, Any]]
Postprocessor = Callable[[Entry], Entry] | Sequence[Callable[[Entry], Entry]] | None


def map_fields(function: Callable[[Tensor], Tensor], batch: Mapping[str, Any]) -> Entry:
    """`map_tensors` without a visit to each sample's name, which would be most of its work."""
    return Entry({k: v if k == "name" else map_tensors(function, v) for k, v in batch.items()})


@contextmanager
def unsupervised(_: RunnerContext, loader: Loader, start: Callable[[], None]) -> Iterator[Loader]:
    """Start an epoch and give its batches. A trainer that saves has its own way to do that."""
    start()
    yield loader


class EpochRunner:
    """The base of the runners.

    Args:
        device: `auto` is a GPU if there is one.
        precision: `fp32`, or `bf16` or `fp16` for the model; scores are never below float32.
        postprocessor: Transforms applied to the entry between the model and the criterion.
        hooks: Hooks for this runner alone.
    """

    training = False
    to_file_units: Sequence[Callable[[Entry], Entry]] = ()
    """Steps between the postprocessor and the criterion that undo a normalisation of the target."""

    def __init__(
        self,
        device: str | torch.device | None = "auto",
        precision: str = "fp32",
        postprocessor: Postprocessor = None,
        hooks: Hook | Sequence[Hook] | None = None,
    ) -> None:
        one_of(type(self).__name__, "precision", precision, PRECISIONS)
        self.device, self.precision = pick_device(device), precision
        steps = postprocessor if isinstance(postprocessor, Sequence) else [postprocessor]
        self.postprocessor = [step for step in steps if step is not None]
        self.hooks = checked_hooks(hooks)
        self.trainer_hooks: list[Hook] = []
        self.supervise: Callable[..., AbstractContextManager[Loader]] = unsupervised
        self._hooks = Hooks()

    def run_epoch(
        self,
        model: nn.Module,
        data_loader: Loader,
        epoch: int,
        criterion: Criterion,
        *,
        hooks: bool = True,
    ) -> MetricScores:
        """Go once through the loader. Returns the scores of all processes' samples."""
        model = self.prepare(model, criterion)
        follow_schedules(self.criteria(criterion), epoch)
        for part in (data_loader, getattr(data_loader, "sampler", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]
        self._hooks = Hooks([*self.hooks, *self.trainer_hooks] if hooks else ())
        batches = len(data_loader) if isinstance(data_loader, Sized) else None
        with self._context(model, epoch, batches) as ctx:
            start = partial(self._hooks, "on_epoch_start", ctx)
            with self.supervise(ctx, data_loader, start) as loader:
                self._run(ctx, loader, criterion)
            scores = self._close(ctx, finalizers(self.criteria(criterion)))
            self._hooks("on_epoch_end", ctx)
        return scores

    def try_batch(
        self, model: Model, batch: Mapping[str, Any], criterion: Criterion
    ) -> RunnerContext:
        """Score one batch without hooks or updates, so that a mistake comes up early."""
        self._hooks = Hooks()
        with self._context(self.prepare(model, criterion), 0, 1) as ctx:
            # The batch is tried again later, and a model may work in place.
            ctx.entry = map_fields(Tensor.clone, self._on_device(batch))
            self._try(ctx, criterion)
        ctx.entry, ctx.scores = map_fields(Tensor.detach, ctx.entry), ctx.scores.detached(cpu=False)
        return ctx

    def check_precision(self, model: nn.Module) -> None:
        """Refuse a precision in which any part of the model says that it does not work."""
        for part in model.modules():
            works = {
                "fp16": getattr(part, "supports_half", True),
                "bf16": getattr(part, "supports_bfloat16", True),
            }
            if not works.get(self.precision, True):
                name = part.binding.owner if isinstance(part, Model) else type(part).__name__
                others = " or ".join([*filter(works.get, works), "fp32"])
                raise BadValueError(
                    f"This {name} network does not work in {self.precision}, where its results "
                    f"overflow or lose their digits. Use precision: {others}."
                )

    def criteria(self, criterion: Criterion) -> list[Criterion]:
        """The given criterion, and those that the runner holds itself."""
        return [criterion]

    def prepare(self, model: nn.Module, criterion: Criterion) -> Model:
        """Put everything on the device."""
        for part in (model, *self.criteria(criterion), *self.postprocessor):
            if isinstance(part, nn.Module):
                part.to(self.device)
        return as_model(model)

    def _run(self, ctx: RunnerContext, loader: Loader, criterion: Criterion) -> None:
        raise NotImplementedError

    def _close(self, ctx: RunnerContext, finalizers: dict[str, Any]) -> MetricScores:
        return ctx.accumulated.close(ctx.world, finalizers)

    def _try(self, ctx: RunnerContext, criterion: Criterion) -> None:
        raise NotImplementedError

    @contextmanager
    def _context(self, model: Model, epoch: int, batches: int | None) -> Iterator[RunnerContext]:
        with ExitStack() as cleanup, torch.set_grad_enabled(self.training):
            if self.device.type == "cuda":
                cleanup.enter_context(torch.cuda.device(self.device))
            model.train(self.training)
            world = World.current()
            yield RunnerContext(
                model, epoch, self.training, batches, world, cleanup, EpochScores(epoch)
            )

    def _on_device(self, batch: Mapping[str, Any]) -> Entry:
        if not isinstance(batch, Mapping):
            raise BadTypeError(
                f"A batch must be an Entry or a dict of fields, but the loader gave a "
                f"{type(batch).__name__}. Let the dataset return dicts, such as {{'lr': ..., "
                "'hr': ...}."
            )
        # Copies to the CPU are not safe to read until they have been waited for.
        device, at_once = self.device, self.device.type == "cuda"
        return map_fields(lambda tensor: tensor.to(device, non_blocking=at_once), as_batch(batch))

    def _call(self, model: Model, inputs: Any) -> Any:
        """The model's result at this runner's precision, with its floats back in float32."""
        dtype = PRECISIONS[self.precision]
        if dtype is None:
            return model(inputs)
        # Cached casts of the weights would go stale inside a CUDA graph.
        with torch.autocast(self.device.type, dtype, cache_enabled=False):
            result = model(inputs)

        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype == dtype else tensor

        return map_tensors(widen, result)

    def predict(self, model: Model, entry: Entry) -> Entry:
        """A batch that is on the device, after the model and the steps up to the criterion."""
        call = partial(self._call, model)
        entry = call(entry) if self.training else run_in_tiles(model, entry, call)
        for transform in (*self.postprocessor, *self.to_file_units):
            entry = transform(entry)
        return entry
