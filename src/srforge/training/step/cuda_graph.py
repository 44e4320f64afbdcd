"""A training step recorded once as a CUDA graph, and replayed."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srforge.data import Entry, map_tensors
from srforge.metrics import MetricScores
from srforge.training.state.randomness import host_state, set_host_state
from srforge.training.step.update import Update

log = logging.getLogger(__name__)

# Ordinary steps come first: they set up kernels, workspaces and the optimizer's state.
EAGER_STEPS = 2
TOLERATED_MISSES = 8


class Outcome(NamedTuple):
    """What a step leaves: the last entry, each batch's scores, and whether it was skipped."""

    entry: Entry
    scores: list[MetricScores]
    skipped: Tensor


Step = Callable[[list[Entry]], Outcome]


class StepGraphs:
    """Gives a runner a graph for each epoch, and counts the steps that were replayed."""

    def __init__(self, device: torch.device) -> None:
        self.replays = 0
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._explained: set[str] = set()
        self._unrecordable: object = None

    def for_epoch(
        self, step: Step, updates: Sequence[Update], terms: object, cleanup: ExitStack
    ) -> Step:
        """The step with a graph, unless recording has failed with the same `terms` in the loss."""
        if terms == self._unrecordable:
            return step
        graph = CudaGraphStep(step, updates, self._stream, self.explain)

        @cleanup.callback
        def release() -> None:
            self.replays += graph.replays
            self._unrecordable = terms if graph.failed else None
            graph.release()

        return graph

    def explain(self, reason: str) -> None:
        if reason not in self._explained:
            self._explained.add(reason)
            log.info("The training step runs eagerly, not as a CUDA graph: %s.", reason)


class CudaGraphStep:
    """Calls `step` on each group of batches: through a graph whenever that means the same.

    A graph serves one epoch. So it holds no memory during validation, and whatever changes
    between epochs, such as a loss schedule, is recorded anew. Learning rates are inputs of the
    graph. A step whose shapes or other optimizer settings differ from those recorded runs eagerly,
    once the graph has given up its memory.

    Args:
        explain: Told why steps run eagerly.
    """

    def __init__(
        self,
        step: Step,
        updates: Sequence[Update],
        stream: torch.cuda.Stream,
        explain: Callable[[str], None],
    ) -> None:
        self._step, self._updates, self._stream, self._explain = step, updates, stream, explain
        self._groups = [group for update in updates for group in update.optimizer.param_groups]
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outcome: Outcome | None = None
        self._inputs: list[Tensor] = []
        self._key: tuple[list[Any], list[Any]] = ([], [])
        self._repeats = self._misses = self.replays = 0
        self._patience = EAGER_STEPS
        self.failed = False

    def __call__(self, batches: list[Entry]) -> Outcome:
        tensors: list[Tensor] = []
        unnamed = [Entry(batch | {"name": []}) for batch in batches]
        key = _layout(unnamed, tensors), self._settings()
        if key != self._key:
            self._miss(key)
        elif self._graph is None and not self.failed:
            self._repeats += all(update.has_stepped for update in self._updates)
            if self._repeats >= self._patience:
                self._record(unnamed)
        if self._graph is None or self._outcome is None:
            with self._on_own_stream():
                return self._step(batches)
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor)
        for rate, group in zip(self._rates, self._groups, strict=True):
            rate.fill_(group["lr"])
        self._graph.replay()
        for update in self._updates:
            update.end_replayed_step()
        self.replays += 1
        entry, scores, skipped = self._outcome
        copies = [each.detached(cpu=False) for each in scores]
        return Outcome(
            Entry(batches[-1] | entry | {"name": batches[-1].name}), copies, skipped.clone()
        )

    def release(self) -> None:
        """Free the graph now: the garbage collector might do it while the next is recorded."""
        self._graph = None
        # These tensors, like the gradients, lie in the graph's pool and would keep it.
        self._outcome, self._inputs = None, []
        for update in self._updates:
            update.clear()

    def _settings(self) -> list[Any]:
        settings = [{k: v for k, v in g.items() if k not in ("params", "lr")} for g in self._groups]
        return map_tensors(id, settings)

    def _miss(self, key: tuple[list[Any], list[Any]]) -> None:
        self._misses += 1
        if self._misses == TOLERATED_MISSES:
            self._explain(
                "the batches differ in shape, or in a field that is not a tensor"
                if key[0] != self._key[0]
                else "a setting of the optimizer other than its rate changes from step to step"
            )
        if self._graph is not None:
            # An eager step cannot use the graph's pool, so the two would need twice the memory.
            self.release()
            torch.cuda.empty_cache()
            self._patience *= 2  # Shapes that keep changing are not worth a recording each.
        self._key, self._repeats = key, 0

    def _record(self, batches: list[Entry]) -> None:
        static = map_tensors(Tensor.clone, batches)
        self._inputs = []
        _layout(static, self._inputs)
        self._rates = [torch.zeros((), device=self._stream.device) for _ in self._groups]
        graph, drawn, obstacle = torch.cuda.CUDAGraph(), host_state(), None
        try:
            with (
                self._rates_as_inputs(),
                self._on_own_stream(),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                _waiting_forbidden(),
            ):
                self._outcome = self._step(static)
        except Exception as error:  # A real fault comes up again in the eager step that follows.
            obstacle = f"it cannot be recorded ({str(error).strip().partition(chr(10))[0]})"
        if host_state() != drawn:
            set_host_state(drawn)
            obstacle = "it draws random numbers on the CPU"
        if obstacle:
            self.failed, self._outcome = True, None
            self._explain(obstacle)
        else:
            self._graph = graph

    @contextmanager
    def _rates_as_inputs(self) -> Iterator[None]:
        originals = [dict(group) for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, original in zip(self._groups, originals, strict=True):
                group.clear()
                group.update(original)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        # Recording needs a stream of its own, and what it reuses must have been set up there.
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Raise before a call that waits for the GPU can reach it, and break the recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _layout(value: Any, tensors: list[Tensor]) -> Any:
    """All that a graph would freeze of `value`. Its tensors are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, Mapping):
        return [(key, _layout(item, tensors)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_layout(item, tensors) for item in value]
    return value if isinstance(value, str | int | float | None) else object()
