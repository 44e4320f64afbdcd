"""What a network costs: its parameters, and the arithmetic and time of one call."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import interpolate
from torch.utils.flop_counter import FlopCounterMode

from srforge.data import Entry, map_tensors
from srforge.evaluation.results import Cost

if TYPE_CHECKING:
    from srforge.models import Model

_RESULT = 720, 1280  # The size for which papers count.
_TIMED_CALLS = 3


@torch.no_grad()
def cost_of(network: "Model", batch: Entry, device: torch.device) -> Cost:
    """On an input that gives 1280×720 pixels or, unless it takes one image, on `batch` itself.

    FLOPs are those of convolutions, matrix products and attention.
    """
    field, *others = network.input_fields()

    def call() -> tuple[Entry, float]:
        given = Entry(map_tensors(Tensor.clone, batch))
        wait()
        start = time.perf_counter()
        result = network(given)
        wait()
        return result, time.perf_counter() - start

    def wait() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    with network.eval().weights_fixed():
        image, result = batch[field], call()[0][network.output_fields()[0]]
        what = "the first sample"
        if not others and all(isinstance(t, Tensor) and t.ndim == 4 for t in (image, result)):
            size = [-(-side * image.shape[-1] // result.shape[-1]) for side in _RESULT]
            batch = Entry(batch.name, **{field: interpolate(image, size)})
            what = "a result of {1}×{0}".format(*_RESULT)
        with _plain_attention(), FlopCounterMode(display=False) as counter:
            call()
        # The first of these calls only warms up.
        seconds = statistics.median([call()[1] for _ in range(1 + _TIMED_CALLS)][1:])
    threads = torch.get_num_threads()
    where = f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else str(device)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else where
    parameters = sum(weight.numel() for weight in network.parameters())
    return Cost(parameters, counter.get_total_flops(), seconds, f"{what}, on {where}")


@contextmanager
def _plain_attention() -> Iterator[None]:
    """The counter knows no formula for some fused kernels, and would take them to be free."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
