"""A model compiled by OpenVINO, for inputs of one shape."""

import copy
import functools
import importlib.util
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from types import ModuleType

import torch
from torch import Tensor, nn

from srforge.data import Entry
from srforge.dataset.staged import leaves, nested
from srforge.errors import require
from srforge.models import Model
from srforge.tiling import Pictures
from srforge.tiling.probe import inputs_of, pictures_from

_TELEMETRY = "openvino_telemetry"


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


def imported() -> ModuleType:
    """OpenVINO, which would report its import to Intel if it found its package for that."""
    if hides := _TELEMETRY not in sys.modules:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino", "The runtime openvino")
    finally:
        if hides:
            del sys.modules[_TELEMETRY]


class Graph:
    """Call it on batches like the one it was made from. It raises if the model does not convert."""

    def __init__(self, model: Model, batch: Entry, precision: str) -> None:
        self._model, self._openvino = model, imported()
        from openvino.frontend import FrontEndManager
        from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

        inputs = dict(leaves(inputs_of(model, batch)))
        # A copy, since a model that keeps what it has worked out would keep the tracer's stand-ins.
        function = _OnTensors(copy.deepcopy(model), list(inputs))
        with _silently(), function.model.weights_fixed():
            example = tuple(tensor.contiguous() for tensor in inputs.values())
            program = torch.export.export(function, example, strict=False)
            decoder = TorchFXPythonDecoder.from_exported_program(program, dynamic_shapes=False)
            frontend = FrontEndManager().load_by_framework("pytorch")
            converted = frontend.convert(frontend.load(decoder))
        options = {
            "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        self._compiled = self._openvino.Core().compile_model(converted, "CPU", options)
        self._outputs = function.outputs()

    def __call__(self, batch: Entry) -> Pictures:
        request = self._compiled.create_infer_request()
        results = {key: torch.empty(shape, dtype=dtype) for key, shape, dtype in self._outputs}
        for index, result in enumerate(results.values()):
            shared = self._openvino.Tensor(result.numpy(), shared_memory=True)
            request.set_output_tensor(index, shared)
        inputs = [t.contiguous().numpy() for _, t in leaves(inputs_of(self._model, batch))]
        request.infer(inputs, share_outputs=True)
        return results

    def release_memory(self) -> None:
        """Free the layers' results, until the next call."""
        self._compiled.release_memory()


class _OnTensors(nn.Module):
    def __init__(self, model: Model, keys: list[tuple[str, ...]]) -> None:
        super().__init__()
        made: list[tuple[tuple[str, ...], torch.Size, torch.dtype]] = []
        # The tracer takes back any change to an attribute.
        self.model, self.keys, self.note, self.outputs = model, keys, made.extend, made.copy

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        fields = nested(zip(self.keys, tensors, strict=True))
        pictures = pictures_from(self.model, Entry({"name": [""]} | fields), channels_last=False)
        self.note((key, each.shape, each.dtype) for key, each in pictures.items())
        return tuple(pictures.values())


@contextmanager
def _silently() -> Iterator[None]:
    """A model that cannot be traced is no news to the user, but PyTorch prints pages on it."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
